/* One thread keeps a chunk in every slot. Each chunk is gathered at the source, carried by the lane
   and scattered here, while the chunks around it are at the other stages. */
#include "gpu.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* A chunk gives up its slot before the source has vouched for it, so more chunks are under way. */
#define CHUNKS (2 * SLOTS)
/* A short read is cut finer, so that its stages overlap too. */
#define LEAST_CHUNK_BYTES (512 * KIB)

typedef struct {
    slice_t slice;
    job_t *stage; /* the carry or the scatter that is running, if one is */
    /* How many answers must have come for the chunk to be in the source's slot, and for the source
       to have vouched that the slot was ours until the chunk had been carried. */
    uint64_t gathered_at, vouched_at;
} chunk_t;

typedef struct {
    reader_t reader;
    reader_t *lane, *scatterer;
    memory_t *ring;
    int gatherer, wake_fd;
    pthread_t thread;
    bool has_thread;
    pthread_mutex_t lock, closing;
    queue_t queue;
    fault_t broken;

    /* The rest belongs to the thread. Chunks pass each stage in order, and these count them. */
    uint64_t taken, sent_off, carried, scattered, returned;
    chunk_t chunks[CHUNKS];
    uint64_t asked, answered;
    seals_t seals;
    size_t request_bytes, request_sent, answer_received;
    uint8_t answer[1 + TAG_BYTES];
    struct { uint32_t padding, shape; uint64_t body[RING_REQUEST_WORDS]; } request;
} stager_t;

static chunk_t *chunk_at(stager_t *stager, uint64_t number) { return &stager->chunks[number % CHUNKS]; }
static uint64_t slot_start(uint64_t number) { return number % SLOTS * SLOT_BYTES; }
static bool has_gatherer(const stager_t *stager) { return stager->gatherer >= 0; }
static bool is_sending(const stager_t *stager) { return stager->request_sent < stager->request_bytes; }

static bool send_request(stager_t *stager, fault_t *fault)
{
    return socket_ask(stager->gatherer, &stager->request.shape, stager->request_bytes,
                      &stager->request_sent, false, fault) != BROKEN;
}

static bool ask(stager_t *stager, const grid_t *grid_or_null, fault_t *fault)
{
    stager->request.shape = grid_or_null ? wire_encode(grid_or_null, stager->request.body) : 0;
    size_t body_bytes = wire_bytes(stager->request.shape);
    stager->seals.requests.nonce[1] = stager->request.shape;
    seal(&stager->seals, &stager->seals.requests, stager->request.body, stager->request.body, body_bytes);
    stager->request_bytes = sizeof stager->request.shape + body_bytes + tag_bytes(&stager->seals);
    stager->request_sent = 0;
    stager->asked++;
    return send_request(stager, fault);
}

static bool hear_answers(stager_t *stager, fault_t *fault)
{
    size_t bytes = ring_answer_bytes(&stager->seals);
    while (stager->answered < stager->asked) {
        ssize_t got = recv(stager->gatherer, stager->answer + stager->answer_received,
                           bytes - stager->answer_received, MSG_DONTWAIT);
        if (got <= 0)
            return socket_stalled(got, fault) != BROKEN;
        if ((stager->answer_received += got) < bytes)
            continue;
        if (!unseal(&stager->seals, &stager->seals.replies, stager->answer, stager->answer, 1, fault))
            return false;
        stager->answer_received = 0;
        stager->answered++;
    }
    return true;
}

static bool take_slice(stager_t *stager, slice_t *slice)
{
    pthread_mutex_lock(&stager->lock);
    uint64_t share = stager->queue.head ? stager->queue.head->job->table->bytes / SLOTS : 0;
    limits_t limits = {lesser(greater(share, LEAST_CHUNK_BYTES), SLOT_BYTES), WIRE_SPANS, WIRE_SPANS};
    bool taken = queue_take(&stager->queue, slice, limits);
    pthread_mutex_unlock(&stager->lock);
    return taken;
}

static bool start_gathers(stager_t *stager, fault_t *fault)
{
    while (stager->taken - stager->scattered < SLOTS && stager->taken - stager->returned < CHUNKS &&
           !is_sending(stager)) {
        chunk_t *chunk = chunk_at(stager, stager->taken);
        if (!take_slice(stager, &chunk->slice))
            break;
        stager->taken++;
        if (has_gatherer(stager) && !ask(stager, chunk->slice.grid, fault))
            return false;
        chunk->gathered_at = stager->asked;
    }
    return true;
}

/* Has `reader` copy the chunk. On each side that is a ring, the chunk lies packed in its slot. */
static bool start_stage(stager_t *stager, uint64_t number, reader_t *reader, bool from_ring, bool to_ring,
                        fault_t *fault)
{
    chunk_t *chunk = chunk_at(stager, number);
    /* From one ring to another, the order within the slot stays as it is, so it is a single span. */
    span_t slot = {.length = chunk->slice.grid->bytes};
    grid_t *grid = grid_copy(from_ring && to_ring ? &(grid_t){.run_count = 1, .runs = &slot} : chunk->slice.grid, fault);
    if (grid && from_ring)
        grid_pack(grid, REMOTE, slot_start(number));
    if (grid && to_ring)
        grid_pack(grid, LOCAL, slot_start(number));
    const job_t *whole = chunk->slice.job;
    chunk->stage = job_of_grid(grid, to_ring ? stager->ring : whole->local, whole->deadline, fault);
    if (!chunk->stage)
        return false;
    chunk->stage->is_staged_chunk = true;
    reader->submit(reader, chunk->stage);
    return true;
}

static bool has_ended_stage(const chunk_t *chunk) { return !chunk->stage || chunk->stage->done; }

static bool end_stage(chunk_t *chunk, fault_t *fault)
{
    if (!chunk->stage)
        return true;
    *fault = chunk->stage->fault;
    job_drop(chunk->stage);
    chunk->stage = NULL;
    return fault->outcome == OK;
}

static bool start_carries(stager_t *stager, fault_t *fault)
{
    while (stager->sent_off < stager->taken && stager->answered >= chunk_at(stager, stager->sent_off)->gathered_at)
        if (!start_stage(stager, stager->sent_off++, stager->lane, has_gatherer(stager), stager->ring, fault))
            return false;
    return true;
}

static bool start_scatters(stager_t *stager, fault_t *fault)
{
    while (stager->carried < stager->sent_off && has_ended_stage(chunk_at(stager, stager->carried))) {
        chunk_t *chunk = chunk_at(stager, stager->carried);
        if (!end_stage(chunk, fault) ||
            (stager->ring && !start_stage(stager, stager->carried, stager->scatterer, true, false, fault)))
            return false;
        chunk->vouched_at = has_gatherer(stager) ? stager->asked + 1 : 0;
        stager->carried++;
    }
    return true;
}

static bool finish_chunks(stager_t *stager, fault_t *fault)
{
    while (stager->scattered < stager->carried && has_ended_stage(chunk_at(stager, stager->scattered)))
        if (!end_stage(chunk_at(stager, stager->scattered++), fault))
            return false;
    while (stager->returned < stager->scattered && stager->answered >= chunk_at(stager, stager->returned)->vouched_at)
        job_return(&chunk_at(stager, stager->returned++)->slice, NULL);
    return true;
}

/* The answer to a later gather vouches for a chunk. Where none has been asked for, this asks. */
static bool ask_to_vouch(stager_t *stager, fault_t *fault)
{
    bool is_needed = stager->carried > stager->returned &&
                     chunk_at(stager, stager->carried - 1)->vouched_at > stager->asked;
    return !is_needed || is_sending(stager) || ask(stager, NULL, fault);
}

static bool may_go_on(stager_t *stager, fault_t *fault)
{
    int64_t now = now_ns();
    pthread_mutex_lock(&stager->lock);
    queue_expire(&stager->queue, now);
    *fault = stager->broken;
    pthread_mutex_unlock(&stager->lock);
    for (uint64_t number = stager->returned; number < stager->taken && fault->outcome == OK; number++)
        if (now > chunk_at(stager, number)->slice.job->deadline)
            *fault = FAULT_DEADLINE;
    return fault->outcome == OK;
}

static int stage_fd(stager_t *stager, uint64_t number, uint64_t limit)
{
    return number < limit ? job_event_fd(chunk_at(stager, number)->stage) : -1;
}

static void sleep_until_news(stager_t *stager)
{
    short wanted = (stager->answered < stager->asked ? POLLIN : 0) | (is_sending(stager) ? POLLOUT : 0);
    struct pollfd events[] = {
        {stager->wake_fd, POLLIN, 0},
        {wanted ? stager->gatherer : -1, wanted, 0},
        {stage_fd(stager, stager->carried, stager->sent_off), POLLIN, 0},
        {stage_fd(stager, stager->scattered, stager->carried), POLLIN, 0},
    };
    poll(events, 4, stager->returned < stager->taken ? TICK_MS : -1);
    eventfd_t ignored;
    if (events[0].revents)
        eventfd_read(stager->wake_fd, &ignored);
}

/* The two rings no longer agree on what each slot holds, so one fault ends every read. */
static void abandon(stager_t *stager, const fault_t *fault)
{
    pthread_mutex_lock(&stager->lock);
    if (stager->broken.outcome == OK)
        stager->broken = *fault;
    queue_stop(&stager->queue, &stager->broken);
    pthread_mutex_unlock(&stager->lock);
    stager->lane->close(stager->lane);
    if (stager->scatterer)
        stager->scatterer->close(stager->scatterer);
    for (; stager->returned < stager->taken; stager->returned++) {
        chunk_t *chunk = chunk_at(stager, stager->returned);
        end_stage(chunk, &(fault_t){OK});
        job_return(&chunk->slice, &stager->broken);
    }
}

static void *run(void *argument)
{
    stager_t *stager = argument;
    fault_t fault;
    while (may_go_on(stager, &fault) && send_request(stager, &fault) && hear_answers(stager, &fault) &&
           start_scatters(stager, &fault) && finish_chunks(stager, &fault) && start_gathers(stager, &fault) &&
           start_carries(stager, &fault) && ask_to_vouch(stager, &fault))
        sleep_until_news(stager);
    abandon(stager, &fault);
    return NULL;
}

static void stager_submit(reader_t *reader, job_t *job)
{
    stager_t *stager = (stager_t *)reader;
    pthread_mutex_lock(&stager->lock);
    if (stager->broken.outcome == OK) {
        queue_add(&stager->queue, job);
        eventfd_write(stager->wake_fd, 1);
    } else {
        job_stop(job, &stager->broken);
    }
    pthread_mutex_unlock(&stager->lock);
}

static void stager_close(reader_t *reader)
{
    stager_t *stager = (stager_t *)reader;
    pthread_mutex_lock(&stager->lock);
    if (stager->broken.outcome == OK)
        stager->broken = FAULT_CLOSED;
    pthread_mutex_unlock(&stager->lock);
    pthread_mutex_lock(&stager->closing);
    if (stager->has_thread) {
        eventfd_write(stager->wake_fd, 1);
        pthread_join(stager->thread, NULL);
        close(stager->wake_fd);
        stager->has_thread = false;
    }
    pthread_mutex_unlock(&stager->closing);
}

static void stager_destroy(reader_t *reader)
{
    stager_close(reader);
    free(reader);
}

reader_t *staging_reader(reader_t *lane, int gatherer, seals_t seals, memory_t *ring, reader_t *scatterer,
                         fault_t *fault)
{
    stager_t *stager = calloc(1, sizeof *stager);
    if (!stager) {
        fail(fault, FAILED, "no memory for a reader");
        return NULL;
    }
    stager->reader = (reader_t){stager_submit, stager_close, stager_destroy};
    stager->lane = lane;
    stager->gatherer = gatherer;
    stager->seals = seals;
    stager->ring = ring;
    stager->scatterer = scatterer;
    pthread_mutex_init(&stager->lock, NULL);
    pthread_mutex_init(&stager->closing, NULL);
    stager->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    stager->has_thread = stager->wake_fd >= 0 && start_thread(&stager->thread, "kvfabric-stage", run, stager);
    if (stager->has_thread)
        return &stager->reader;
    if (stager->wake_fd >= 0)
        close(stager->wake_fd);
    free(stager);
    fail(fault, FAILED, "cannot start a thread");
    return NULL;
}
