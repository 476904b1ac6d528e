/* A read is launched on its caller's thread. The copier's own thread sleeps on each launch's event,
   ends the slices that have landed, and launches what did not fit into the window. */
#include "gpu.h"

#include "../gpu/copy_plan.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(PLAN_AXES == MAX_AXES && sizeof(plan_shift_t) == sizeof(shift_t), "copy_plan.h follows spans.h");

#define FLIGHTS 8
#define SLICE_ENTRIES 16384
/* However short the spans are, a slice takes about as long, and its tiles can be counted in 32 bits. */
#define LEAST_SPAN_COST 256
/* A slice has at most 2^22 spans, so its runs and axes together have less than twice SLICE_ENTRIES. */
#define TABLE_BYTES \
    (SLICE_ENTRIES * (sizeof(plan_run_t) + sizeof(plan_shift_t)) + 2 * (MAX_BUFFERS + 1) * sizeof(plan_buffer_t))

typedef struct {
    reader_t reader;
    copier_t *copier;
    const memory_t *source;
    int lifeline;
    int in_flight;
    bool closed;
} link_t;

typedef struct {
    slice_t slice;
    char *table; /* pinned, and read by the GPU until the flight has landed */
    struct CUevent_st *landed;
} flight_t;

struct copier {
    struct CUctx_st *context;
    struct CUfunc_st *kernel;
    struct CUstream_st *stream;
    unsigned long long table; /* on the GPU. The stream's order lets every launch use the same one. */
    unsigned blocks;
    limits_t limits;
    pthread_mutex_t lock;
    pthread_cond_t has_flights, has_landed;
    queue_t queue;
    _Atomic uint64_t launched, landed; /* flight n is flights[n % FLIGHTS] */
    uint64_t bytes_in_flight;
    flight_t flights[FLIGHTS];
};

static char *write_buffers(char *table, const memory_t *memory)
{
    plan_buffer_t *buffers = (plan_buffer_t *)table;
    for (size_t i = 0; i <= memory->count; i++)
        buffers[i] = (plan_buffer_t){memory->buffers[i].start, (bytes_t)memory->buffers[i].address};
    return (char *)(buffers + memory->count + 1);
}

/* Returns the table's size. */
static size_t write_plan(plan_t *plan, char *table, const grid_t *grid, const memory_t *source,
                         const memory_t *target)
{
    /* Short spans get few threads each, but not fewer than make a request of 128 bytes. */
    uint64_t mean_length = grid->bytes / grid_spans(grid);
    unsigned lanes = mean_length > 16 * LANE_BYTES ? 32 : mean_length > 8 * LANE_BYTES ? 16 : 8;
    unsigned tile_bytes = lanes * LANE_BYTES, tile_shift = __builtin_ctz(tile_bytes);
    *plan = (plan_t){.runs = grid->run_count, .source_buffers = source->count,
                     .target_buffers = target->count, .lanes = lanes};

    plan_run_t *runs = (plan_run_t *)table;
    uint64_t tiles = 0;
    for (size_t i = 0; i < grid->run_count; i++) {
        span_t run = grid->runs[i];
        runs[i] = (plan_run_t){run.remote, run.local, run.length, tiles};
        tiles += ((run.length + tile_bytes - 1) >> tile_shift) * grid->repeats;
    }
    plan->tiles = tiles;

    char *end = (char *)(runs + grid->run_count);
    for (int axis = 0; axis < grid->axis_count; axis++) {
        size_t count = grid->axes[axis].count;
        plan->axis_counts[axis] = count;
        plan->shifts += count;
        end = mempcpy(end, grid->axes[axis].shifts, count * sizeof(shift_t));
    }
    return write_buffers(write_buffers(end, source), target) - table;
}

static bool launch(copier_t *copier, flight_t *flight, const link_t *link, fault_t *fault)
{
    plan_t plan;
    size_t bytes = write_plan(&plan, flight->table, flight->slice.grid, link->source, flight->slice.job->local);
    unsigned groups = BLOCK_THREADS / plan.lanes;
    unsigned blocks = lesser((plan.tiles + groups - 1) / groups, copier->blocks);
    void *arguments[] = {&copier->table, &plan};
    if (cuda_check(cuda.cuMemcpyHtoDAsync_v2(copier->table, flight->table, bytes, copier->stream),
                   "upload a table of spans", fault) &&
        cuda_check(cuda.cuLaunchKernel(copier->kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, copier->stream,
                                       arguments, NULL),
                   "launch the copy", fault) &&
        cuda_check(cuda.cuEventRecord(flight->landed, copier->stream), "record an event", fault))
        return true;
    cuda.cuStreamSynchronize(copier->stream); /* what did get queued has no event to wait for */
    return false;
}

/* One slice runs while the next is queued. More would only make other reads wait, since a launch
   cannot be recalled. */
static bool has_room(const copier_t *copier)
{
    return copier->launched - copier->landed < FLIGHTS && copier->bytes_in_flight <= copier->limits.bytes;
}

/* With the lock held and the context current. */
static void fill_window(copier_t *copier)
{
    while (has_room(copier)) {
        flight_t *flight = &copier->flights[copier->launched % FLIGHTS];
        if (!queue_take(&copier->queue, &flight->slice, copier->limits))
            return;
        link_t *link = (link_t *)flight->slice.job->reader;
        fault_t fault;
        if (!lifeline_holds(link->lifeline, &fault) || !launch(copier, flight, link, &fault)) {
            job_return(&flight->slice, &fault);
            continue;
        }
        link->in_flight++;
        copier->bytes_in_flight += flight->slice.grid->bytes;
        copier->launched++;
    }
}

/* Ends flight `number`, unless another thread has. `status` is what CUDA said of its event. */
static void land(copier_t *copier, uint64_t number, int status)
{
    pthread_mutex_lock(&copier->lock);
    if (copier->landed == number) {
        slice_t *slice = &copier->flights[number % FLIGHTS].slice;
        link_t *link = (link_t *)slice->job->reader;
        fault_t fault;
        bool ok = cuda_check(status, "finish the copy", &fault) && lifeline_holds(link->lifeline, &fault);
        copier->bytes_in_flight -= slice->grid->bytes;
        copier->landed++;
        link->in_flight--;
        job_return(slice, ok ? NULL : &fault);
        pthread_cond_broadcast(&copier->has_landed);
        fill_window(copier);
    }
    pthread_mutex_unlock(&copier->lock);
}

/* Looks at the oldest flight's event without the lock. If that flight has landed meanwhile, the
   event may be a later one's; it then only takes longer, and land() ignores the answer. */
static void land_oldest(copier_t *copier, bool may_block)
{
    uint64_t number = copier->landed;
    if (number == copier->launched)
        return;
    struct CUevent_st *event = copier->flights[number % FLIGHTS].landed;
    int status = may_block ? cuda.cuEventSynchronize(event) : cuda.cuEventQuery(event);
    if (status == CUDA_NOT_READY)
        return;
    if (status)
        cuda.cuStreamSynchronize(copier->stream); /* not every error means that the kernel has stopped */
    land(copier, number, status);
}

/* In the default mode, a wait for any event fails, and spoils a graph that an engine's thread is
   capturing meanwhile. Returns the mode that this thread had. */
static int set_capture_mode(int mode)
{
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

static void *run(void *argument)
{
    copier_t *copier = argument;
    set_capture_mode(CUDA_CAPTURE_MODE_RELAXED);
    cuda.cuCtxPushCurrent_v2(copier->context);
    for (;;) {
        pthread_mutex_lock(&copier->lock);
        while (copier->landed == copier->launched)
            pthread_cond_wait(&copier->has_flights, &copier->lock);
        pthread_mutex_unlock(&copier->lock);
        land_oldest(copier, true);
    }
    return NULL;
}

/* Waking from an event takes longer than a short copy, so for one of those the caller polls
   briefly. For a copy of one slice it sleeps on the event itself, which saves a second wake-up. */
static void assist(job_t *job, bool may_block)
{
    copier_t *copier = job->assist_state;
    struct CUctx_st *popped;
    if (job->table->bytes > copier->limits.bytes || cuda.cuCtxPushCurrent_v2(copier->context))
        return;
    int callers_mode = set_capture_mode(CUDA_CAPTURE_MODE_RELAXED);
    if (job->table->bytes <= copier->limits.bytes / 8)
        for (int64_t until = now_ns() + PATIENCE_NS; !job->done && now_ns() < until;)
            land_oldest(copier, false);
    if (may_block && !job->done)
        land_oldest(copier, true);
    set_capture_mode(callers_mode);
    cuda.cuCtxPopCurrent_v2(&popped);
}

static void link_submit(reader_t *reader, job_t *job)
{
    link_t *link = (link_t *)reader;
    copier_t *copier = link->copier;
    struct CUctx_st *popped;
    fault_t fault;
    if (!job_fits(job, link->source, &fault) ||
        (job->local->count > MAX_BUFFERS && !fail(&fault, FAILED, "the region has too many buffers")) ||
        !cuda_check(cuda.cuCtxPushCurrent_v2(copier->context), "use the GPU", &fault)) {
        job_stop(job, &fault);
        return;
    }
    job->reader = reader;
    job->assist = assist;
    job->assist_state = copier;
    pthread_mutex_lock(&copier->lock);
    if (link->closed) {
        job_stop(job, &FAULT_CLOSED);
    } else {
        queue_add(&copier->queue, job);
        fill_window(copier);
    }
    pthread_mutex_unlock(&copier->lock);
    pthread_cond_signal(&copier->has_flights);
    cuda.cuCtxPopCurrent_v2(&popped);
}

static void link_close(reader_t *reader)
{
    link_t *link = (link_t *)reader;
    copier_t *copier = link->copier;
    pthread_mutex_lock(&copier->lock);
    link->closed = true;
    for (place_t *place = copier->queue.head; place; place = place->behind)
        if (place->job->reader == reader)
            job_stop(place->job, &FAULT_CLOSED);
    while (link->in_flight)
        pthread_cond_wait(&copier->has_landed, &copier->lock);
    pthread_mutex_unlock(&copier->lock);
}

static void link_destroy(reader_t *reader)
{
    link_close(reader);
    free(reader);
}

reader_t *copier_reader(copier_t *copier, const memory_t *source, int lifeline, fault_t *fault)
{
    link_t *link = source->count <= MAX_BUFFERS ? malloc(sizeof *link) : NULL;
    if (!link) {
        fail(fault, FAILED, "no memory for a reader of %zu buffers", source->count);
        return NULL;
    }
    *link = (link_t){{link_submit, link_close, link_destroy}, copier, source, lifeline};
    return &link->reader;
}

static bool make_resources(copier_t *copier, fault_t *fault)
{
    int least, greatest;
    void *tables;
    if (!cuda_check(cuda.cuCtxGetStreamPriorityRange(&least, &greatest), "tell its priorities", fault) ||
        !cuda_check(cuda.cuStreamCreateWithPriority(&copier->stream, CUDA_STREAM_NON_BLOCKING, greatest),
                    "create a stream", fault) ||
        !cuda_check(cuda.cuMemAlloc_v2(&copier->table, TABLE_BYTES), "allocate a table of spans", fault) ||
        !cuda_check(cuda.cuMemHostAlloc(&tables, FLIGHTS * TABLE_BYTES, 0), "pin its tables of spans", fault))
        return false;
    for (int i = 0; i < FLIGHTS; i++) {
        copier->flights[i].table = (char *)tables + i * TABLE_BYTES;
        if (!cuda_check(cuda.cuEventCreate(&copier->flights[i].landed,
                                           CUDA_EVENT_BLOCKING_SYNC | CUDA_EVENT_DISABLE_TIMING),
                        "create an event", fault))
            return false;
    }
    return true;
}

copier_t *copier_start(struct CUctx_st *context, struct CUfunc_st *kernel, unsigned blocks,
                       uint64_t slice_bytes, fault_t *fault)
{
    copier_t *copier = calloc(1, sizeof *copier);
    if (!copier) {
        fail(fault, FAILED, "no memory for a copier");
        return NULL;
    }
    copier->context = context;
    copier->kernel = kernel;
    copier->blocks = blocks;
    copier->limits = (limits_t){slice_bytes, slice_bytes / LEAST_SPAN_COST, SLICE_ENTRIES};
    pthread_mutex_init(&copier->lock, NULL);
    pthread_cond_init(&copier->has_flights, NULL);
    pthread_cond_init(&copier->has_landed, NULL);
    pthread_t thread;
    if (cuda_load(fault) && make_resources(copier, fault) &&
        (start_thread(&thread, "kvfabric-gpu", run, copier) || fail(fault, FAILED, "cannot start a thread")))
        return copier;
    free(copier);
    return NULL;
}
