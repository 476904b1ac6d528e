/* The encrypted TCP lane. A request is a count and one record of extents. The reply is a record for
   each extent, or for each part of a long one, so that the cipher itself gathers and scatters.
   Each direction numbers its records, and a record's number is its nonce. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

#define TAG_BYTES 32
#define RECORD_BYTES (64 * KIB)
#define PREFETCH_BYTES (4 * KIB)
/* Small enough to stay in the core's cache between the cipher and the socket. */
#define BATCH_BYTES (256 * KIB + 64 * TAG_BYTES)

typedef struct { uint8_t key[SEALED_KEY_BYTES]; uint64_t nonce[2]; } direction_t;
typedef struct { uint64_t count; uint8_t record[SLICE_SPANS * sizeof(extent_t) + TAG_BYTES]; } request_t;

typedef struct {
    cipher_t cipher;
    direction_t requests, replies;
    request_t request;
    extent_t extents[SLICE_SPANS];
    _Alignas(64) uint8_t batch[BATCH_BYTES];
} session_t;

static void start_session(session_t *session, cipher_t cipher, const uint8_t *keys)
{
    session->cipher = cipher;
    session->requests = session->replies = (direction_t){0};
    memcpy(session->requests.key, keys, SEALED_KEY_BYTES);
    memcpy(session->replies.key, keys + SEALED_KEY_BYTES, SEALED_KEY_BYTES);
}

static void seal(const session_t *session, direction_t *way, uint8_t *record, const void *plain, size_t bytes)
{
    way->nonce[0]++;
    session->cipher.encrypt(record, NULL, plain, bytes, NULL, 0, NULL, (uint8_t *)way->nonce, way->key);
}

static bool unseal(const session_t *session, direction_t *way, void *plain, const uint8_t *record, size_t bytes,
                   fault_t *fault)
{
    way->nonce[0]++;
    return session->cipher.decrypt(plain, NULL, NULL, record, bytes + TAG_BYTES, NULL, 0,
                                   (uint8_t *)way->nonce, way->key) == 0 ||
           fail(fault, FAILED, "a record fails authentication");
}

typedef struct { const extent_t *next, *end; uint64_t within; } cursor_t;

/* Takes the next record's extent, if there is one and it fits into the batch. */
static bool take(cursor_t *cursor, size_t batched, extent_t *part)
{
    if (cursor->next == cursor->end)
        return false;
    uint64_t left = cursor->next->length - cursor->within;
    *part = (extent_t){cursor->next->offset + cursor->within, left < RECORD_BYTES ? left : RECORD_BYTES};
    if (batched + part->length + TAG_BYTES > BATCH_BYTES)
        return false;
    cursor->next += part->length == left;
    cursor->within = part->length == left ? 0 : cursor->within + part->length;
    return true;
}

/* The CPU's own prefetching cannot guess where the next page lies. */
static void prefetch_next(const cursor_t *cursor, const char *memory)
{
    if (cursor->next == cursor->end)
        return;
    uint64_t left = cursor->next->length - cursor->within;
    for (uint64_t at = 0; at < left && at < PREFETCH_BYTES; at += 64)
        __builtin_prefetch(memory + cursor->next->offset + cursor->within + at, 0, 2);
}

/* ---- the reading side ---- */

typedef struct { int socket; size_t sent, received; cursor_t cursor; session_t session; } channel_t;

static void prepare(channel_t *channel, const slice_t *slice)
{
    session_t *session = &channel->session;
    extent_t theirs[SLICE_SPANS];
    for (size_t i = 0; i < slice->count; i++) {
        span_t span = slice_span(slice, i);
        theirs[i] = (extent_t){span.remote, span.length};
        session->extents[i] = (extent_t){span.local, span.length};
    }
    session->request.count = slice->count;
    seal(session, &session->requests, session->request.record, theirs, slice->count * sizeof(extent_t));
    channel->sent = channel->received = 0;
    channel->cursor = (cursor_t){session->extents, session->extents + slice->count};
}

static size_t request_bytes(uint64_t count)
{
    return offsetof(request_t, record) + count * sizeof(extent_t) + TAG_BYTES;
}

static step_t step(void *state, int index, const slice_t *slice, bool first, bool patient, fault_t *fault)
{
    channel_t *channel = (channel_t *)state + index;
    session_t *session = &channel->session;
    if (first)
        prepare(channel, slice);
    step_t asked = socket_ask(channel->socket, &session->request, request_bytes(slice->count),
                              &channel->sent, patient, fault);
    if (asked != MOVED)
        return asked;
    extent_t part;
    size_t batched = 0;
    for (cursor_t ahead = channel->cursor; take(&ahead, batched, &part);)
        batched += part.length + TAG_BYTES;
    ssize_t got = recv(channel->socket, session->batch + channel->received, batched - channel->received,
                       patient ? MSG_WAITALL : MSG_DONTWAIT);
    if (got <= 0)
        return socket_stalled(got, fault);
    if ((channel->received += got) < batched)
        return PENDING;
    channel->received = 0;
    for (size_t at = 0; take(&channel->cursor, at, &part); at += part.length + TAG_BYTES) {
        prefetch_next(&channel->cursor, slice->job->local);
        if (!unseal(session, &session->replies, slice->job->local + part.offset, session->batch + at,
                    part.length, fault))
            return BROKEN;
    }
    return channel->cursor.next == channel->cursor.end ? MOVED : PENDING;
}

reader_t *sealed_reader(const int *sockets, int count, cipher_t cipher, const uint8_t *keys, fault_t *fault)
{
    static const mover_t mover = {step, free, 4 * MIB};
    channel_t *channels = aligned_alloc(_Alignof(channel_t), count * sizeof *channels);
    for (int i = 0; channels && i < count; i++) {
        socket_wake_each_tick(channels[i].socket = sockets[i]);
        start_session(&channels[i].session, cipher, keys + i * 2 * SEALED_KEY_BYTES);
    }
    return crew_start(&mover, channels, count, fault);
}

/* ---- the serving side: one blocking thread a connection, ended by shutting the socket down ---- */

static bool send_reply(int socket, session_t *session, const char *memory, size_t count)
{
    for (cursor_t cursor = {session->extents, session->extents + count}; cursor.next != cursor.end;) {
        struct iovec batch = {session->batch, 0};
        for (extent_t part; take(&cursor, batch.iov_len, &part); batch.iov_len += part.length + TAG_BYTES) {
            prefetch_next(&cursor, memory);
            seal(session, &session->replies, session->batch + batch.iov_len, memory + part.offset, part.length);
        }
        if (!socket_send(socket, &(struct msghdr){.msg_iov = &batch, .msg_iovlen = 1}))
            return false;
    }
    return true;
}

static bool answer_requests(int socket, session_t *session, const char *memory, uint64_t size, fault_t *fault)
{
    request_t *request = &session->request;
    int64_t poll_until = 0;
    while (socket_receive(socket, &request->count, sizeof request->count, poll_until)) {
        if (request->count == 0 || request->count > SLICE_SPANS)
            return fail(fault, FAILED, "it sent something that is not a read request");
        uint64_t bytes = 0, extent_bytes = request->count * sizeof(extent_t);
        if (!socket_receive(socket, request->record, extent_bytes + TAG_BYTES, 0))
            break;
        if (!unseal(session, &session->requests, session->extents, request->record, extent_bytes, fault))
            return false;
        for (size_t i = 0; i < request->count; bytes += session->extents[i++].length)
            if (!extent_fits(session->extents[i], size))
                return fail(fault, FAILED, "it asked for a span outside the region");
        if (!send_reply(socket, session, memory, request->count))
            break;
        poll_until = patience_after(bytes);
    }
    return true;
}

bool sealed_serve(int socket, const char *memory, uint64_t size, cipher_t cipher, const uint8_t *keys,
                  fault_t *fault)
{
    session_t *session = aligned_alloc(_Alignof(session_t), sizeof *session);
    if (!session)
        return fail(fault, FAILED, "no memory for a reader");
    start_session(session, cipher, keys);
    bool ok = answer_requests(socket, session, memory, size, fault);
    free(session);
    return ok;
}
