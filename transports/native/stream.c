/* A request is a header and its extents. The reply is a status and the extents' bytes. */
#include "core.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#define MAGIC 0x3146564bu /* "KVF1" */
#define SERVED 1
#define REFUSED 2
/* Below this, pinning a page costs more than copying from it. */
#define LENT_SPAN_BYTES (3 * KIB)

typedef struct { uint32_t magic, count; extent_t extents[SLICE_SPANS]; } request_t;
#define HEADER_BYTES offsetof(request_t, extents)
/* A whole cache line: bytes that lie askew in the kernel's buffers are copied at half the speed. */
typedef struct { _Alignas(64) uint64_t code; } status_t;

/* ---- the reading side ---- */

typedef struct {
    int socket;
    size_t sent;
    uint64_t status[sizeof(status_t) / sizeof(uint64_t)];
    request_t request;
    struct msghdr reply;
    struct iovec pieces[SLICE_SPANS + 1];
} channel_t;

static void prepare(channel_t *channel, const slice_t *slice)
{
    channel->request.magic = MAGIC;
    channel->request.count = slice->count;
    channel->sent = channel->status[0] = 0;
    channel->pieces[0] = (struct iovec){channel->status, sizeof channel->status};
    for (size_t i = 0; i < slice->count; i++) {
        span_t span = slice_span(slice, i);
        channel->request.extents[i] = (extent_t){span.remote, span.length};
        channel->pieces[i + 1] = (struct iovec){slice->job->local + span.local, span.length};
    }
    channel->reply = (struct msghdr){.msg_iov = channel->pieces, .msg_iovlen = slice->count + 1};
}

static step_t step(void *state, int index, const slice_t *slice, bool first, bool patient,
                   fault_t *fault)
{
    channel_t *channel = (channel_t *)state + index;
    if (first)
        prepare(channel, slice);
    size_t request_bytes = HEADER_BYTES + slice->count * sizeof(extent_t);
    step_t asked = socket_ask(channel->socket, &channel->request, request_bytes, &channel->sent, patient, fault);
    if (asked != MOVED)
        return asked;
    ssize_t got = recvmsg(channel->socket, &channel->reply, patient ? MSG_WAITALL : MSG_DONTWAIT);
    if (got <= 0)
        return socket_stalled(got, fault);
    message_consume(&channel->reply, got);
    if (channel->reply.msg_iov != channel->pieces && channel->status[0] != SERVED) {
        fail(fault, FAILED, "the peer refused the read: a span lies outside its region");
        return BROKEN;
    }
    if (channel->reply.msg_iovlen)
        return PENDING;
    /* Lent pages (see lend()) may change once the peer has closed. On the socket for small reads,
       word of that does not queue behind them. */
    struct pollfd lifeline = {((channel_t *)state)->socket, POLLRDHUP, 0};
    return slice->bytes > SMALL_READ && poll(&lifeline, 1, 0) > 0 ? socket_stalled(0, fault) : MOVED;
}

reader_t *stream_reader(const int *sockets, int count, fault_t *fault)
{
    static const mover_t mover = {step, free, 4 * MIB};
    channel_t *channels = calloc(count, sizeof *channels);
    for (int i = 0; channels && i < count; i++)
        socket_wake_each_tick(channels[i].socket = sockets[i]);
    return crew_start(&mover, channels, count, fault);
}

/* ---- the serving side: one blocking thread a connection, ended by shutting the socket down ---- */

typedef struct { int ends[2]; enum { UNOPENED, OPEN, UNUSABLE } state; } pipe_t;

static void close_pipe(pipe_t *pipe)
{
    if (pipe->state == OPEN) {
        close(pipe->ends[0]);
        close(pipe->ends[1]);
    }
    pipe->state = UNUSABLE;
}

static void open_pipe(pipe_t *pipe)
{
    sigset_t broken_pipe; /* splice() has no MSG_NOSIGNAL */
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, NULL);
    pipe->state = pipe2(pipe->ends, O_CLOEXEC) == 0 ? OPEN : UNUSABLE;
    if (pipe->state == OPEN && fcntl(pipe->ends[0], F_SETPIPE_SZ, (int)MIB) < 0)
        close_pipe(pipe);
}

/* Hands the socket our pages instead of a copy of them. Where a sandbox or the kind of memory
   forbids that, it leaves the rest of the message to be sent. False: the socket has failed. */
static bool lend(int socket, pipe_t *pipe, struct msghdr *message)
{
    if (pipe->state == UNOPENED)
        open_pipe(pipe);
    while (pipe->state == OPEN && message->msg_iovlen) {
        ssize_t lent = vmsplice(pipe->ends[1], message->msg_iov, message->msg_iovlen, SPLICE_F_NONBLOCK);
        if (lent <= 0) {
            close_pipe(pipe);
            break;
        }
        message_consume(message, lent);
        for (ssize_t sent; lent; lent -= sent > 0 ? sent : 0) {
            sent = splice(pipe->ends[0], NULL, socket, NULL, lent, message->msg_iovlen ? SPLICE_F_MORE : 0);
            if (sent == 0 || (sent < 0 && errno != EINTR))
                return false;
        }
    }
    return true;
}

static bool answer_requests(int socket, pipe_t *pipe, const char *memory, uint64_t size, fault_t *fault)
{
    static const status_t served = {SERVED}, refused = {REFUSED};
    request_t request;
    struct iovec pieces[SLICE_SPANS + 1];
    int64_t poll_until = 0;
    while (socket_receive(socket, &request, HEADER_BYTES, poll_until)) {
        if (request.magic != MAGIC || request.count == 0 || request.count > SLICE_SPANS)
            return fail(fault, FAILED, "it sent something that is not a read request");
        if (!socket_receive(socket, request.extents, request.count * sizeof(extent_t), 0))
            break;
        uint64_t bytes = 0;
        pieces[0] = (struct iovec){(void *)&served, sizeof served};
        for (size_t i = 0; i < request.count; i++) {
            extent_t extent = request.extents[i];
            if (!extent_fits(extent, size)) {
                send(socket, &refused, sizeof refused, MSG_NOSIGNAL);
                return fail(fault, FAILED, "it asked for a span outside the region");
            }
            pieces[i + 1] = (struct iovec){(char *)memory + extent.offset, extent.length};
            bytes += extent.length;
        }
        struct msghdr reply = {.msg_iov = pieces, .msg_iovlen = request.count + 1};
        bool worth_lending = bytes > SMALL_READ && bytes / request.count >= LENT_SPAN_BYTES;
        if ((worth_lending && !lend(socket, pipe, &reply)) || !socket_send(socket, &reply))
            break;
        poll_until = patience_after(bytes);
    }
    return true;
}

bool stream_serve(int socket, const char *memory, uint64_t size, fault_t *fault)
{
    pipe_t pipe = {.state = UNOPENED};
    bool ok = answer_requests(socket, &pipe, memory, size, fault);
    close_pipe(&pipe);
    return ok;
}
