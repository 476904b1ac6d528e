#include "core.h"

#include <sched.h>
#include <stdlib.h>

#define EXPRESS 0

typedef struct crew crew_t;
typedef struct { crew_t *crew; int channel; pthread_t thread; } hand_t;

struct crew {
    reader_t reader;
    const mover_t *mover;
    void *state;
    uint64_t slice_bytes;
    pthread_mutex_t lock, closing;
    pthread_cond_t work, express_work;
    queue_t queue;
    fault_t broken;   /* a half-moved slice leaves its channel unusable, so one fault ends all */
    bool express_busy;
    slice_t overdue;  /* a small read that outlasted its caller's patience */
    int hands, bulk_hands;
    hand_t hand[];
};

static void break_up(crew_t *crew, const fault_t *fault)
{
    pthread_mutex_lock(&crew->lock);
    if (crew->broken.outcome == OK)
        crew->broken = *fault;
    queue_stop(&crew->queue, &crew->broken);
    pthread_cond_broadcast(&crew->work);
    pthread_cond_broadcast(&crew->express_work);
    pthread_mutex_unlock(&crew->lock);
}

static void end_slice(crew_t *crew, int channel, slice_t *slice, const fault_t *fault)
{
    if (fault)
        break_up(crew, fault);
    if (channel == EXPRESS) {
        pthread_mutex_lock(&crew->lock);
        crew->express_busy = false;
        if (crew->broken.outcome != OK)
            pthread_cond_broadcast(&crew->express_work);
        pthread_mutex_unlock(&crew->lock);
    }
    job_return(slice, fault);
}

static bool may_go_on(crew_t *crew, const slice_t *slice, fault_t *fault)
{
    int64_t now = now_ns();
    pthread_mutex_lock(&crew->lock);
    queue_expire(&crew->queue, now);
    *fault = now > slice->job->deadline ? FAULT_DEADLINE : crew->broken;
    pthread_mutex_unlock(&crew->lock);
    return fault->outcome == OK;
}

static void see_through(crew_t *crew, int channel, slice_t *slice, bool first)
{
    fault_t fault;
    step_t step = crew->mover->step(crew->state, channel, slice, first, true, &fault);
    while (step == PENDING && may_go_on(crew, slice, &fault))
        step = crew->mover->step(crew->state, channel, slice, false, true, &fault);
    end_slice(crew, channel, slice, step == MOVED ? NULL : &fault);
}

/* A read too short to give each thread a full slice is still shared among them. */
static limits_t next_limits(const crew_t *crew)
{
    limits_t limits = {crew->slice_bytes, WIRE_SPANS, WIRE_SPANS};
    const job_t *job = crew->queue.head ? crew->queue.head->job : NULL;
    if (job && !job->is_staged_chunk) {
        uint64_t share = job->table->bytes / crew->bulk_hands + SMALL_READ - 1;
        limits.bytes = lesser(limits.bytes, greater(share / SMALL_READ, 1) * SMALL_READ);
    }
    return limits;
}

static void *run_bulk(void *argument)
{
    hand_t *hand = argument;
    crew_t *crew = hand->crew;
    pthread_mutex_lock(&crew->lock);
    while (crew->broken.outcome == OK) {
        slice_t slice;
        if (!queue_take(&crew->queue, &slice, next_limits(crew))) {
            pthread_cond_wait(&crew->work, &crew->lock);
            continue;
        }
        pthread_mutex_unlock(&crew->lock);
        see_through(crew, hand->channel, &slice, true);
        pthread_mutex_lock(&crew->lock);
    }
    pthread_mutex_unlock(&crew->lock);
    return NULL;
}

/* Outlives any caller that holds the express channel, so joining it waits for that caller too. */
static void *run_express(void *argument)
{
    crew_t *crew = ((hand_t *)argument)->crew;
    pthread_mutex_lock(&crew->lock);
    while (crew->broken.outcome == OK || crew->express_busy) {
        slice_t slice = crew->overdue;
        if (!slice.job) {
            pthread_cond_wait(&crew->express_work, &crew->lock);
            continue;
        }
        crew->overdue.job = NULL;
        pthread_mutex_unlock(&crew->lock);
        see_through(crew, EXPRESS, &slice, false);
        pthread_mutex_lock(&crew->lock);
    }
    pthread_mutex_unlock(&crew->lock);
    return NULL;
}

static void start_on_this_thread(crew_t *crew, slice_t *slice)
{
    fault_t fault;
    step_t step = crew->mover->step(crew->state, EXPRESS, slice, true, false, &fault);
    for (int64_t until = now_ns() + PATIENCE_NS; step == PENDING && now_ns() < until;) {
        sched_yield(); /* the peer may need this very core */
        step = crew->mover->step(crew->state, EXPRESS, slice, false, false, &fault);
    }
    if (step != PENDING) {
        end_slice(crew, EXPRESS, slice, step == MOVED ? NULL : &fault);
        return;
    }
    pthread_mutex_lock(&crew->lock);
    crew->overdue = *slice;
    pthread_cond_signal(&crew->express_work);
    pthread_mutex_unlock(&crew->lock);
}

static void crew_submit(reader_t *reader, job_t *job)
{
    crew_t *crew = (crew_t *)reader;
    slice_t slice = {0};
    bool queued = false;
    pthread_mutex_lock(&crew->lock);
    if (crew->broken.outcome != OK) {
        job_stop(job, &crew->broken);
    } else if (job_is_small(job) && !crew->express_busy) {
        crew->express_busy = job_take(job, &slice, (limits_t){SMALL_READ, MAX_PIECES, MAX_PIECES});
    } else {
        queue_add(&crew->queue, job);
        queued = true;
    }
    pthread_mutex_unlock(&crew->lock);
    if (queued)
        pthread_cond_broadcast(&crew->work);
    if (slice.job)
        start_on_this_thread(crew, &slice);
}

static void crew_close(reader_t *reader)
{
    crew_t *crew = (crew_t *)reader;
    break_up(crew, &FAULT_CLOSED);
    pthread_mutex_lock(&crew->closing);
    while (crew->hands)
        pthread_join(crew->hand[--crew->hands].thread, NULL);
    crew->mover->release(crew->state);
    crew->state = NULL;
    pthread_mutex_unlock(&crew->closing);
}

static void crew_destroy(reader_t *reader)
{
    crew_close(reader);
    free(reader);
}

reader_t *crew_start(const mover_t *mover, void *state, int channels, uint64_t slice_bytes, fault_t *fault)
{
    crew_t *crew = state ? calloc(1, sizeof *crew + channels * sizeof(hand_t)) : NULL;
    if (!crew) {
        mover->release(state);
        fail(fault, FAILED, "no memory for a reader");
        return NULL;
    }
    crew->reader = (reader_t){crew_submit, crew_close, crew_destroy};
    crew->mover = mover;
    crew->state = state;
    crew->slice_bytes = greater(slice_bytes, SMALL_READ);
    crew->bulk_hands = channels - 1;
    pthread_mutex_init(&crew->lock, NULL);
    pthread_mutex_init(&crew->closing, NULL);
    pthread_cond_init(&crew->work, NULL);
    pthread_cond_init(&crew->express_work, NULL);
    for (; crew->hands < channels; crew->hands++) {
        hand_t *hand = &crew->hand[crew->hands];
        *hand = (hand_t){.crew = crew, .channel = crew->hands};
        if (!start_thread(&hand->thread, "kvfabric-read",
                          hand->channel == EXPRESS ? run_express : run_bulk, hand)) {
            crew_destroy(&crew->reader);
            fail(fault, FAILED, "cannot start a thread");
            return NULL;
        }
    }
    return &crew->reader;
}
