/* The encrypted TCP lane. A request is a shape and one record with a slice. The reply is a record for
   each span, or for each part of a long one, so that the cipher itself gathers and scatters. */
#include "core.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define RECORD_BYTES (64 * KIB)
#define PREFETCH_BYTES (4 * KIB)
/* Small enough to stay in the core's cache between the cipher and the socket. */
#define BATCH_BYTES (256 * KIB + 64 * TAG_BYTES)

typedef struct { uint64_t shape; uint8_t record[WIRE_WORDS * sizeof(uint64_t) + TAG_BYTES]; } request_t;

typedef struct {
    seals_t seals;
    request_t request;
    uint64_t body[WIRE_WORDS];
    uint8_t joined[RECORD_BYTES]; /* for a record that lies in more than one buffer */
    _Alignas(64) uint8_t batch[BATCH_BYTES];
} session_t;

seals_t seals_start(cipher_t cipher, const uint8_t *keys)
{
    seals_t seals = {cipher};
    if (keys) {
        memcpy(seals.requests.key, keys, SEALED_KEY_BYTES);
        memcpy(seals.replies.key, keys + SEALED_KEY_BYTES, SEALED_KEY_BYTES);
    }
    return seals;
}

void seal(const seals_t *seals, direction_t *way, void *record, const void *plain, size_t bytes)
{
    way->nonce[0]++;
    if (seals->cipher.encrypt)
        seals->cipher.encrypt(record, NULL, plain, bytes, NULL, 0, NULL, (uint8_t *)way->nonce, way->key);
    else
        memmove(record, plain, bytes);
}

bool unseal(const seals_t *seals, direction_t *way, void *plain, const void *record, size_t bytes, fault_t *fault)
{
    way->nonce[0]++;
    if (!seals->cipher.decrypt) {
        memmove(plain, record, bytes);
        return true;
    }
    return seals->cipher.decrypt(plain, NULL, NULL, record, bytes + TAG_BYTES, NULL, 0,
                                 (uint8_t *)way->nonce, way->key) == 0 ||
           fail(fault, FAILED, "a record fails authentication");
}

/* Takes the next record's span, if there is one and it fits into the batch. */
static bool take(walk_t *walk, size_t batched, span_t *part)
{
    *part = walk->rest;
    part->length = lesser(part->length, RECORD_BYTES);
    if (!part->length || batched + part->length + TAG_BYTES > BATCH_BYTES)
        return false;
    walk_advance(walk, part->length);
    return true;
}

/* The CPU's own prefetching cannot guess where the next page lies. */
static void prefetch(const memory_t *memory, uint64_t offset, uint64_t length)
{
    if (!length)
        return;
    const char *start = memory_at(memory, offset, &length);
    for (uint64_t at = 0; at < length && at < PREFETCH_BYTES; at += 64)
        __builtin_prefetch(start + at, 0, 2);
}

/* The address of those bytes, or NULL if they lie in more than one buffer. */
static char *in_one_buffer(const memory_t *memory, uint64_t offset, uint64_t length)
{
    uint64_t there = length;
    char *address = memory_at(memory, offset, &there);
    return there == length ? address : NULL;
}

static size_t request_bytes(uint64_t shape)
{
    return offsetof(request_t, record) + wire_bytes(shape) + TAG_BYTES;
}

/* The shape travels in the clear. The record's length fixes only how many words there are, so the
   nonce vouches for how many of them are axes. */
static void bind_shape(session_t *session) { session->seals.requests.nonce[1] = session->request.shape >> 16; }

/* ---- the reading side ---- */

typedef struct { int socket; size_t sent, received; walk_t walk; session_t session; } channel_t;

static void prepare(channel_t *channel, const slice_t *slice)
{
    session_t *session = &channel->session;
    session->request.shape = wire_encode(slice->grid, session->body);
    bind_shape(session);
    seal(&session->seals, &session->seals.requests, session->request.record, session->body,
         wire_bytes(session->request.shape));
    channel->sent = channel->received = 0;
    channel->walk = walk_start(slice->grid);
}

static bool unseal_batch(channel_t *channel, const memory_t *local, fault_t *fault)
{
    session_t *session = &channel->session;
    span_t part;
    for (size_t at = 0; take(&channel->walk, at, &part); at += part.length + TAG_BYTES) {
        prefetch(local, channel->walk.rest.local, channel->walk.rest.length);
        void *to = in_one_buffer(local, part.local, part.length);
        if (!unseal(&session->seals, &session->seals.replies, to ? to : session->joined, session->batch + at,
                    part.length, fault))
            return false;
        if (!to)
            memory_write(local, part.local, session->joined, part.length);
    }
    return true;
}

static step_t step(void *state, int index, const slice_t *slice, bool first, bool patient, fault_t *fault)
{
    channel_t *channel = (channel_t *)state + index;
    session_t *session = &channel->session;
    if (first)
        prepare(channel, slice);
    step_t asked = socket_ask(channel->socket, &session->request, request_bytes(session->request.shape),
                              &channel->sent, patient, fault);
    if (asked != MOVED)
        return asked;
    span_t part;
    size_t batched = 0;
    for (walk_t ahead = channel->walk; take(&ahead, batched, &part);)
        batched += part.length + TAG_BYTES;
    ssize_t got = recv(channel->socket, session->batch + channel->received, batched - channel->received,
                       patient ? MSG_WAITALL : MSG_DONTWAIT);
    if (got <= 0)
        return socket_stalled(got, fault);
    if ((channel->received += got) < batched)
        return PENDING;
    channel->received = 0;
    if (!unseal_batch(channel, slice->job->local, fault))
        return BROKEN;
    return channel->walk.rest.length ? PENDING : MOVED;
}

reader_t *sealed_reader(const int *sockets, int count, uint64_t slice_bytes, cipher_t cipher,
                        const uint8_t *keys, fault_t *fault)
{
    static const mover_t mover = {step, free};
    channel_t *channels = aligned_alloc(_Alignof(channel_t), count * sizeof *channels);
    for (int i = 0; channels && i < count; i++) {
        socket_wake_each_tick(channels[i].socket = sockets[i]);
        channels[i].session.seals = seals_start(cipher, keys + i * 2 * SEALED_KEY_BYTES);
    }
    return reader_pool_start(&mover, channels, count, slice_bytes, fault);
}

/* ---- the serving side: one blocking thread a connection, ended by shutting the socket down ---- */

/* A large reply is sealed into an outbox, whose pages the socket borrows. That saves the kernel a copy,
   and allocating and zeroing pages for it. A reader asks again only once it has the whole reply, so the
   next request frees the outbox. It is a mapping of its own: the socket may hold its pages after we have
   let go, and nothing else may be written to them. */
typedef struct { uint8_t *mapping, *start; pipe_t pipe; } outbox_t;

#define HUGE_PAGE (2 * MIB)
#define OUTBOX_BYTES (4 * MIB)
#define OUTBOX_IDLE_MS 10000

static void outbox_open(outbox_t *outbox)
{
    uint8_t *mapping = mmap(NULL, OUTBOX_BYTES + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return;
    outbox->mapping = mapping;
    outbox->start = mapping + -(uintptr_t)mapping % HUGE_PAGE;
    madvise(outbox->start, OUTBOX_BYTES, MADV_HUGEPAGE);
    madvise(mapping, OUTBOX_BYTES + HUGE_PAGE, MADV_DONTFORK);
}

static void outbox_close(outbox_t *outbox)
{
    if (outbox->mapping)
        munmap(outbox->mapping, OUTBOX_BYTES + HUGE_PAGE);
    pipe_close(&outbox->pipe);
    *outbox = (outbox_t){.pipe.state = UNOPENED};
}

/* Returns how many bytes the batch has. */
static size_t seal_batch(session_t *session, walk_t *walk, const memory_t *memory, uint8_t *batch)
{
    size_t bytes = 0;
    for (span_t part; take(walk, bytes, &part); bytes += part.length + TAG_BYTES) {
        prefetch(memory, walk->rest.remote, walk->rest.length);
        const void *from = in_one_buffer(memory, part.remote, part.length);
        if (!from)
            memory_read(memory, part.remote, session->joined, part.length);
        seal(&session->seals, &session->seals.replies, batch + bytes, from ? from : session->joined, part.length);
    }
    return bytes;
}

static bool send_reply(int socket, session_t *session, outbox_t *outbox, const memory_t *memory, const grid_t *grid)
{
    bool worth_lending = grid->bytes > SMALL_READ && outbox->pipe.state != UNUSABLE;
    if (worth_lending && !outbox->start)
        outbox_open(outbox);
    size_t used = 0;
    for (walk_t walk = walk_start(grid); walk.rest.length; used += BATCH_BYTES) {
        bool lends = worth_lending && outbox->start && used + BATCH_BYTES <= OUTBOX_BYTES;
        uint8_t *start = lends ? outbox->start + used : session->batch;
        struct iovec batch = {start, seal_batch(session, &walk, memory, start)};
        struct msghdr message = {.msg_iov = &batch, .msg_iovlen = 1};
        if (lends)
            socket_lend(socket, &outbox->pipe, &message);
        if (!socket_send(socket, &message))
            return false;
    }
    return true;
}

static bool answer_requests(int socket, session_t *session, outbox_t *outbox, const memory_t *memory, fault_t *fault)
{
    request_t *request = &session->request;
    int64_t poll_until = 0;
    bool connected = true;
    while (connected && socket_receive(socket, &request->shape, sizeof request->shape, poll_until)) {
        size_t body_bytes = wire_bytes(request->shape);
        if (!body_bytes) {
            *fault = FAULT_NOT_A_REQUEST;
            return false;
        }
        if (!socket_receive(socket, request->record, body_bytes + TAG_BYTES, 0))
            break;
        bind_shape(session);
        if (!unseal(&session->seals, &session->seals.requests, session->body, request->record, body_bytes, fault))
            return false;
        grid_t *grid = wire_decode(request->shape, session->body, memory->size, fault);
        if (!grid)
            return false;
        connected = send_reply(socket, session, outbox, memory, grid);
        poll_until = patience_after(grid->bytes);
        free(grid);
        if (outbox->start && !poll(&(struct pollfd){socket, POLLIN, 0}, 1, OUTBOX_IDLE_MS))
            outbox_close(outbox);
    }
    return true;
}

bool sealed_serve(int socket, const memory_t *memory, cipher_t cipher, const uint8_t *keys, fault_t *fault)
{
    session_t *session = aligned_alloc(_Alignof(session_t), sizeof *session);
    if (!session)
        return fail(fault, FAILED, "no memory for a reader");
    session->seals = seals_start(cipher, keys);
    outbox_t outbox = {.pipe.state = UNOPENED};
    bool ok = answer_requests(socket, session, &outbox, memory, fault);
    outbox_close(&outbox);
    free(session);
    return ok;
}
