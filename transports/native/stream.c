/* The plain TCP lane. A request is a header and a slice. The reply is a status and the slice's bytes. */
#include "core.h"

#include <poll.h>
#include <stdlib.h>

#define MAGIC 0x3146564bu /* "KVF1" */
#define SERVED 1
#define REFUSED 2
/* Below this, pinning a page costs more than copying from it. */
#define LENT_SPAN_BYTES (3 * KIB)

typedef struct { uint32_t magic, shape; uint64_t body[WIRE_WORDS]; } request_t;
#define HEADER_BYTES offsetof(request_t, body)
/* A whole cache line: bytes that lie askew in the kernel's buffers are copied at half the speed. */
typedef struct { _Alignas(64) uint64_t code; } status_t;

/* A message of the walk's next iovecs, after the `count` that are there already. */
static struct msghdr next_iovecs(struct iovec *iovecs, size_t count, walk_t *walk, side_t side,
                                 const memory_t *memory)
{
    while (count < MAX_IOVECS && walk->rest.length)
        iovecs[count++] = walk_take(walk, side, memory, LARGEST);
    return (struct msghdr){.msg_iov = iovecs, .msg_iovlen = count};
}

/* ---- the reading side ---- */

typedef struct {
    int socket;
    size_t sent, received;
    uint64_t status[sizeof(status_t) / sizeof(uint64_t)];
    walk_t walk;
    struct msghdr reply;
    struct iovec iovecs[MAX_IOVECS];
    request_t request;
} channel_t;

static void prepare(channel_t *channel, const slice_t *slice)
{
    channel->request.magic = MAGIC;
    channel->request.shape = wire_encode(slice->grid, channel->request.body);
    channel->sent = channel->received = 0;
    channel->walk = walk_start(slice->grid);
    channel->iovecs[0] = (struct iovec){channel->status, sizeof channel->status};
    channel->reply = next_iovecs(channel->iovecs, 1, &channel->walk, LOCAL, slice->job->local);
}

static step_t step(void *state, int index, const slice_t *slice, bool first, bool patient,
                   fault_t *fault)
{
    channel_t *channel = (channel_t *)state + index;
    if (first)
        prepare(channel, slice);
    size_t request_bytes = HEADER_BYTES + wire_bytes(channel->request.shape);
    step_t asked = socket_ask(channel->socket, &channel->request, request_bytes, &channel->sent, patient, fault);
    if (asked != MOVED)
        return asked;
    ssize_t got = recvmsg(channel->socket, &channel->reply, patient ? MSG_WAITALL : MSG_DONTWAIT);
    if (got <= 0)
        return socket_stalled(got, fault);
    message_consume(&channel->reply, got);
    channel->received += got;
    if (channel->received >= sizeof(status_t) && channel->status[0] != SERVED) {
        fail(fault, FAILED, "the peer refused the read: a span lies outside its region");
        return BROKEN;
    }
    if (!channel->reply.msg_iovlen)
        channel->reply = next_iovecs(channel->iovecs, 0, &channel->walk, LOCAL, slice->job->local);
    if (channel->reply.msg_iovlen)
        return PENDING;
    /* Lent pages (see socket_lend()) may change once the peer has closed. On the socket for small reads,
       word of that does not queue behind them. */
    struct pollfd lifeline = {((channel_t *)state)->socket, POLLRDHUP, 0};
    return slice->grid->bytes > SMALL_READ && poll(&lifeline, 1, 0) > 0 ? socket_stalled(0, fault) : MOVED;
}

reader_t *stream_reader(const int *sockets, int count, uint64_t slice_bytes, fault_t *fault)
{
    static const mover_t mover = {step, free};
    channel_t *channels = calloc(count, sizeof *channels);
    for (int i = 0; channels && i < count; i++)
        socket_wake_each_tick(channels[i].socket = sockets[i]);
    return reader_pool_start(&mover, channels, count, slice_bytes, fault);
}

/* ---- the serving side: one blocking thread a connection, ended by shutting the socket down ---- */

static bool send_reply(int socket, pipe_t *pipe, const memory_t *memory, const grid_t *grid)
{
    static const status_t served = {SERVED};
    bool worth_lending = grid->bytes > SMALL_READ && grid->bytes / grid_spans(grid) >= LENT_SPAN_BYTES;
    struct iovec iovecs[MAX_IOVECS];
    iovecs[0] = (struct iovec){(void *)&served, sizeof served};
    size_t leading = 1;
    for (walk_t walk = walk_start(grid); walk.rest.length; leading = 0) {
        struct msghdr reply = next_iovecs(iovecs, leading, &walk, REMOTE, memory);
        if (worth_lending)
            socket_lend(socket, pipe, &reply);
        if (!socket_send(socket, &reply))
            return false;
    }
    return true;
}

static bool answer_requests(int socket, pipe_t *pipe, request_t *request, const memory_t *memory,
                            fault_t *fault)
{
    static const status_t refused = {REFUSED};
    int64_t poll_until = 0;
    bool connected = true;
    while (connected && socket_receive(socket, request, HEADER_BYTES, poll_until)) {
        if (request->magic != MAGIC || !wire_bytes(request->shape)) {
            *fault = FAULT_NOT_A_REQUEST;
            return false;
        }
        if (!socket_receive(socket, request->body, wire_bytes(request->shape), 0))
            break;
        grid_t *grid = wire_decode(request->shape, request->body, memory->size, fault);
        if (!grid) {
            send(socket, &refused, sizeof refused, MSG_NOSIGNAL);
            return false;
        }
        connected = send_reply(socket, pipe, memory, grid);
        poll_until = patience_after(grid->bytes);
        free(grid);
    }
    return true;
}

bool stream_serve(int socket, const memory_t *memory, fault_t *fault)
{
    pipe_t pipe = {.state = UNOPENED};
    request_t *request = malloc(sizeof *request);
    bool ok = request ? answer_requests(socket, &pipe, request, memory, fault)
                      : fail(fault, FAILED, "no memory for a reader");
    free(request);
    pipe_close(&pipe);
    return ok;
}
