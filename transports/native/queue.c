#include "core.h"

#include <stdlib.h>

static void append(queue_t *queue, place_t *place)
{
    place->behind = NULL;
    *(queue->head ? &queue->tail->behind : &queue->head) = place;
    queue->tail = place;
}

static place_t *pop(queue_t *queue)
{
    place_t *place = queue->head;
    if (place)
        queue->head = place->behind;
    return place;
}

static void leave(place_t *place)
{
    job_drop(place->job);
    free(place);
}

void queue_add(queue_t *queue, job_t *job)
{
    place_t *place = malloc(sizeof *place);
    if (!place) {
        job_stop(job, &(fault_t){FAILED, "no memory for a read"});
        return;
    }
    atomic_fetch_add(&job->references, 1);
    *place = (place_t){job, queue->head};
    /* Overtaking only large jobs keeps a stream of small ones in order, so none of them starves. */
    if (queue->head && job_is_small(job) && !job_is_small(queue->head->job))
        queue->head = place;
    else
        append(queue, place);
}

bool queue_take(queue_t *queue, slice_t *slice, limits_t limits)
{
    for (place_t *place; (place = pop(queue));) {
        bool taken = job_take(place->job, slice, limits);
        if (taken && !slice->is_last)
            append(queue, place);
        else
            leave(place);
        if (taken)
            return true;
    }
    return false;
}

void queue_pass(queue_t *queue) { append(queue, pop(queue)); }

void queue_expire(queue_t *queue, int64_t now)
{
    for (place_t *place = queue->head; place; place = place->behind)
        if (now > place->job->deadline)
            job_stop(place->job, &FAULT_DEADLINE);
}

void queue_stop(queue_t *queue, const fault_t *fault)
{
    for (place_t *place; (place = pop(queue));) {
        job_stop(place->job, fault);
        leave(place);
    }
}
