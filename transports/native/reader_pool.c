/* A reader made of threads. Each thread moves one slice at a time on a channel of its own, such as a
 * socket. Channel 0, the express channel, is kept for small reads, which start on the caller's thread. */
#include "core.h"

#include <sched.h>
#include <stdlib.h>

#define EXPRESS 0

typedef struct reader_pool reader_pool_t;
typedef struct { reader_pool_t *pool; int channel; pthread_t thread; } pool_thread_t;

struct reader_pool {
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
    int started_threads, bulk_threads;
    pool_thread_t threads[];
};

static void fail_pool(reader_pool_t *pool, const fault_t *fault)
{
    pthread_mutex_lock(&pool->lock);
    if (pool->broken.outcome == OK)
        pool->broken = *fault;
    queue_stop(&pool->queue, &pool->broken);
    pthread_cond_broadcast(&pool->work);
    pthread_cond_broadcast(&pool->express_work);
    pthread_mutex_unlock(&pool->lock);
}

static void end_slice(reader_pool_t *pool, int channel, slice_t *slice, const fault_t *fault)
{
    if (fault)
        fail_pool(pool, fault);
    if (channel == EXPRESS) {
        pthread_mutex_lock(&pool->lock);
        pool->express_busy = false;
        if (pool->broken.outcome != OK)
            pthread_cond_broadcast(&pool->express_work);
        pthread_mutex_unlock(&pool->lock);
    }
    job_return(slice, fault);
}

static bool may_go_on(reader_pool_t *pool, const slice_t *slice, fault_t *fault)
{
    int64_t now = now_ns();
    pthread_mutex_lock(&pool->lock);
    queue_expire(&pool->queue, now);
    *fault = now > slice->job->deadline ? FAULT_DEADLINE : pool->broken;
    pthread_mutex_unlock(&pool->lock);
    return fault->outcome == OK;
}

static void move_slice(reader_pool_t *pool, int channel, slice_t *slice, bool first)
{
    fault_t fault;
    step_t step = pool->mover->step(pool->state, channel, slice, first, true, &fault);
    while (step == PENDING && may_go_on(pool, slice, &fault))
        step = pool->mover->step(pool->state, channel, slice, false, true, &fault);
    end_slice(pool, channel, slice, step == MOVED ? NULL : &fault);
}

/* A read too short to give each thread a full slice is still shared among them. */
static limits_t next_limits(const reader_pool_t *pool)
{
    limits_t limits = {pool->slice_bytes, WIRE_SPANS, WIRE_SPANS};
    const job_t *job = pool->queue.head ? pool->queue.head->job : NULL;
    if (job && !job->is_staged_chunk) {
        uint64_t share = job->table->bytes / pool->bulk_threads + SMALL_READ - 1;
        limits.bytes = lesser(limits.bytes, greater(share / SMALL_READ, 1) * SMALL_READ);
    }
    return limits;
}

static void *run_bulk(void *argument)
{
    pool_thread_t *worker = argument;
    reader_pool_t *pool = worker->pool;
    pthread_mutex_lock(&pool->lock);
    while (pool->broken.outcome == OK) {
        slice_t slice;
        if (!queue_take(&pool->queue, &slice, next_limits(pool))) {
            pthread_cond_wait(&pool->work, &pool->lock);
            continue;
        }
        pthread_mutex_unlock(&pool->lock);
        move_slice(pool, worker->channel, &slice, true);
        pthread_mutex_lock(&pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

/* Outlives any caller that holds the express channel, so joining it waits for that caller too. */
static void *run_express(void *argument)
{
    reader_pool_t *pool = ((pool_thread_t *)argument)->pool;
    pthread_mutex_lock(&pool->lock);
    while (pool->broken.outcome == OK || pool->express_busy) {
        slice_t slice = pool->overdue;
        if (!slice.job) {
            pthread_cond_wait(&pool->express_work, &pool->lock);
            continue;
        }
        pool->overdue.job = NULL;
        pthread_mutex_unlock(&pool->lock);
        move_slice(pool, EXPRESS, &slice, false);
        pthread_mutex_lock(&pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void start_on_this_thread(reader_pool_t *pool, slice_t *slice)
{
    fault_t fault;
    step_t step = pool->mover->step(pool->state, EXPRESS, slice, true, false, &fault);
    for (int64_t until = now_ns() + PATIENCE_NS; step == PENDING && now_ns() < until;) {
        sched_yield(); /* the peer may need this very core */
        step = pool->mover->step(pool->state, EXPRESS, slice, false, false, &fault);
    }
    if (step != PENDING) {
        end_slice(pool, EXPRESS, slice, step == MOVED ? NULL : &fault);
        return;
    }
    pthread_mutex_lock(&pool->lock);
    pool->overdue = *slice;
    pthread_cond_signal(&pool->express_work);
    pthread_mutex_unlock(&pool->lock);
}

static void reader_pool_submit(reader_t *reader, job_t *job)
{
    reader_pool_t *pool = (reader_pool_t *)reader;
    slice_t slice = {0};
    bool queued = false;
    pthread_mutex_lock(&pool->lock);
    if (pool->broken.outcome != OK) {
        job_stop(job, &pool->broken);
    } else if (job_is_small(job) && !pool->express_busy) {
        pool->express_busy = job_take(job, &slice, (limits_t){SMALL_READ, MAX_IOVECS, MAX_IOVECS});
    } else {
        queue_add(&pool->queue, job);
        queued = true;
    }
    pthread_mutex_unlock(&pool->lock);
    if (queued)
        pthread_cond_broadcast(&pool->work);
    if (slice.job)
        start_on_this_thread(pool, &slice);
}

static void reader_pool_close(reader_t *reader)
{
    reader_pool_t *pool = (reader_pool_t *)reader;
    fail_pool(pool, &FAULT_CLOSED);
    pthread_mutex_lock(&pool->closing);
    while (pool->started_threads)
        pthread_join(pool->threads[--pool->started_threads].thread, NULL);
    pool->mover->release(pool->state);
    pool->state = NULL;
    pthread_mutex_unlock(&pool->closing);
}

static void reader_pool_destroy(reader_t *reader)
{
    reader_pool_close(reader);
    free(reader);
}

reader_t *reader_pool_start(const mover_t *mover, void *state, int channels, uint64_t slice_bytes,
                            fault_t *fault)
{
    reader_pool_t *pool = state ? calloc(1, sizeof *pool + channels * sizeof(pool_thread_t)) : NULL;
    if (!pool) {
        mover->release(state);
        fail(fault, FAILED, "no memory for a reader");
        return NULL;
    }
    pool->reader = (reader_t){reader_pool_submit, reader_pool_close, reader_pool_destroy};
    pool->mover = mover;
    pool->state = state;
    pool->slice_bytes = greater(slice_bytes, SMALL_READ);
    pool->bulk_threads = channels - 1;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_mutex_init(&pool->closing, NULL);
    pthread_cond_init(&pool->work, NULL);
    pthread_cond_init(&pool->express_work, NULL);
    for (; pool->started_threads < channels; pool->started_threads++) {
        pool_thread_t *worker = &pool->threads[pool->started_threads];
        *worker = (pool_thread_t){.pool = pool, .channel = pool->started_threads};
        if (!start_thread(&worker->thread, "kvfabric-read",
                          worker->channel == EXPRESS ? run_express : run_bulk, worker)) {
            reader_pool_destroy(&pool->reader);
            fail(fault, FAILED, "cannot start a thread");
            return NULL;
        }
    }
    return &pool->reader;
}
