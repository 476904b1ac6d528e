#include "core.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

const fault_t FAULT_CANCELLED = {CANCELLED, "the read was cancelled"};
const fault_t FAULT_CLOSED = {CANCELLED, "the connection was closed"};
const fault_t FAULT_DEADLINE = {TIMED_OUT, "the peer did not deliver before the deadline"};

job_t *job_new(table_t *table, char *local, void *local_handle, int64_t deadline)
{
    job_t *job = calloc(1, sizeof *job);
    if (!job)
        return NULL;
    atomic_init(&job->references, 1);
    atomic_init(&job->done, table->count == 0);
    pthread_mutex_init(&job->lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&job->ended, &monotonic);
    atomic_fetch_add(&table->references, 1);
    job->table = table;
    job->local = local;
    job->local_handle = local_handle;
    job->deadline = deadline;
    job->event_fd = -1;
    return job;
}

void job_drop(job_t *job)
{
    if (atomic_fetch_sub(&job->references, 1) != 1)
        return;
    if (job->event_fd >= 0)
        close(job->event_fd);
    table_drop(job->table);
    free(job);
}

static bool has_more(const job_t *job)
{
    return job->fault.outcome == OK && job->next_span < job->table->count;
}

static void settle(job_t *job, const fault_t *fault)
{
    if (job->done)
        return;
    if (fault && job->fault.outcome == OK)
        job->fault = *fault;
    if (job->slices_out || has_more(job))
        return;
    job->done = true;
    pthread_cond_broadcast(&job->ended);
    if (job->event_fd >= 0)
        eventfd_write(job->event_fd, 1);
}

static void cut(job_t *job, slice_t *slice, uint64_t max_bytes, size_t max_spans)
{
    const table_t *table = job->table;
    *slice = (slice_t){job, &table->spans[job->next_span], .skipped = job->next_offset};
    while (job->next_span < table->count && slice->count < max_spans && slice->bytes < max_bytes) {
        uint64_t left = table->spans[job->next_span].length - job->next_offset;
        uint64_t taken = left < max_bytes - slice->bytes ? left : max_bytes - slice->bytes;
        slice->count++;
        slice->bytes += taken;
        slice->last_end = job->next_offset += taken;
        if (taken == left) {
            job->next_span++;
            job->next_offset = 0;
        }
    }
}

bool job_take(job_t *job, slice_t *slice, uint64_t max_bytes, size_t max_spans)
{
    pthread_mutex_lock(&job->lock);
    if (has_more(job) && now_ns() > job->deadline)
        settle(job, &FAULT_DEADLINE);
    bool more = has_more(job);
    if (more) {
        cut(job, slice, max_bytes, max_spans);
        job->slices_out++;
        atomic_fetch_add(&job->references, 1);
    }
    pthread_mutex_unlock(&job->lock);
    return more;
}

void job_return(slice_t *slice, const fault_t *fault)
{
    job_t *job = slice->job;
    slice->job = NULL;
    pthread_mutex_lock(&job->lock);
    job->slices_out--;
    settle(job, fault);
    pthread_mutex_unlock(&job->lock);
    job_drop(job);
}

void job_stop(job_t *job, const fault_t *fault)
{
    pthread_mutex_lock(&job->lock);
    settle(job, fault);
    pthread_mutex_unlock(&job->lock);
}

bool job_wait(job_t *job, int64_t until)
{
    struct timespec limit = {until / 1000000000, until % 1000000000};
    pthread_mutex_lock(&job->lock);
    while (!job->done && pthread_cond_timedwait(&job->ended, &job->lock, &limit) == 0) {}
    pthread_mutex_unlock(&job->lock);
    return job->done;
}

int job_event_fd(job_t *job)
{
    pthread_mutex_lock(&job->lock);
    if (job->event_fd < 0)
        job->event_fd = eventfd(job->done, EFD_CLOEXEC | EFD_NONBLOCK);
    pthread_mutex_unlock(&job->lock);
    return job->event_fd;
}

static void append(queue_t *queue, job_t *job)
{
    job->behind = NULL;
    *(queue->head ? &queue->tail->behind : &queue->head) = job;
    queue->tail = job;
}

static job_t *pop(queue_t *queue)
{
    job_t *job = queue->head;
    if (job)
        queue->head = job->behind;
    return job;
}

void queue_add(queue_t *queue, job_t *job)
{
    atomic_fetch_add(&job->references, 1);
    /* Overtaking only large jobs keeps a stream of small ones in order, so none of them starves. */
    if (queue->head && job_is_small(job) && !job_is_small(queue->head)) {
        job->behind = queue->head;
        queue->head = job;
    } else {
        append(queue, job);
    }
}

bool queue_take(queue_t *queue, slice_t *slice, uint64_t max_bytes, size_t max_spans)
{
    for (job_t *job; (job = pop(queue));) {
        bool taken = job_take(job, slice, max_bytes, max_spans);
        if (taken && job->next_span < job->table->count)
            append(queue, job);
        else
            job_drop(job);
        if (taken)
            return true;
    }
    return false;
}

void queue_expire(queue_t *queue, int64_t now)
{
    for (job_t *job = queue->head; job; job = job->behind)
        if (now > job->deadline)
            job_stop(job, &FAULT_DEADLINE);
}

void queue_stop(queue_t *queue, const fault_t *fault)
{
    for (job_t *job; (job = pop(queue));) {
        job_stop(job, fault);
        job_drop(job);
    }
}
