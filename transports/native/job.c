#include "core.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

const fault_t FAULT_CANCELLED = {CANCELLED, "the read was cancelled"};
const fault_t FAULT_CLOSED = {CANCELLED, "the connection was closed"};
const fault_t FAULT_DEADLINE = {TIMED_OUT, "the peer did not deliver before the deadline"};

job_t *job_new(table_t *table, memory_t *local, int64_t deadline)
{
    job_t *job = calloc(1, sizeof *job);
    if (!job)
        return NULL;
    atomic_init(&job->references, 1);
    atomic_init(&job->done, table->spans == 0);
    pthread_mutex_init(&job->lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&job->ended, &monotonic);
    atomic_fetch_add(&table->references, 1);
    job->table = table;
    job->local = memory_hold(local);
    job->cursor.grid = table->grids;
    job->deadline = deadline;
    job->event_fd = -1;
    return job;
}

job_t *job_of_grid(grid_t *grid, memory_t *local, int64_t deadline, fault_t *fault)
{
    table_t *table = grid ? table_new(grid, fault) : NULL;
    if (!table)
        return NULL;
    job_t *job = job_new(table, local, deadline);
    table_drop(table);
    if (!job)
        fail(fault, FAILED, "no memory for a read");
    return job;
}

bool job_fits(const job_t *job, const memory_t *remote, fault_t *fault)
{
    return job->table->ends.remote <= remote->size ||
           fail(fault, FAILED, "a span lies outside the peer's region");
}

void job_drop(job_t *job)
{
    if (atomic_fetch_sub(&job->references, 1) != 1)
        return;
    if (job->event_fd >= 0)
        close(job->event_fd);
    table_drop(job->table);
    memory_drop(job->local);
    free(job);
}

static bool has_more(const job_t *job)
{
    return job->fault.outcome == OK && job->cursor.grid;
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

bool job_is_stopped(job_t *job)
{
    pthread_mutex_lock(&job->lock);
    bool is_stopped = job->fault.outcome != OK;
    pthread_mutex_unlock(&job->lock);
    return is_stopped;
}

bool job_take(job_t *job, slice_t *slice, limits_t limits)
{
    fault_t fault;
    grid_t *grid = NULL;
    pthread_mutex_lock(&job->lock);
    if (has_more(job) && now_ns() > job->deadline)
        settle(job, &FAULT_DEADLINE);
    if (has_more(job) && !(grid = cursor_cut(&job->cursor, limits, &fault)))
        settle(job, &fault);
    if (grid) {
        *slice = (slice_t){job, grid, !job->cursor.grid};
        job->slices_out++;
        atomic_fetch_add(&job->references, 1);
    }
    pthread_mutex_unlock(&job->lock);
    return grid;
}

void job_return(slice_t *slice, const fault_t *fault)
{
    job_t *job = slice->job;
    free(slice->grid);
    *slice = (slice_t){0};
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
