// Streams and events. Queued work runs as late as CUDA allows: only when somebody waits for it, or
// asks after it a second time. So code that leaves out a wait sees, or overwrites, the wrong bytes.
#include "stand_in.h"

#include "gpu/copy_plan.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <time.h>
#include <unistd.h>

using Lock = std::unique_lock<std::mutex>;

struct CUstream_st {
    CUcontext context;
    int priority;
    std::deque<std::function<void()>> work;
    uint64_t queued = 0, ran = 0;
    bool is_running = false;
    uint64_t held_from = UINT64_MAX; // a test keeps the work from this place on from running
};

struct CUevent_st {
    CUcontext context;
    bool sleeps;
    CUstream stream = nullptr;
    uint64_t place = 0;
    bool was_asked = false;
};

// Never destroyed, because the copiers' threads outlive main().
static std::mutex &mutex = *new std::mutex;
static std::condition_variable &changed = *new std::condition_variable;

CUstream new_stream(CUcontext context, int priority) { return new CUstream_st{context, priority}; }

static CUstream resolve(CUstream stream) { return stream ? stream : current_context()->default_stream; }

static CUresult queue(CUstream stream, std::function<void()> work)
{
    Lock lock(mutex);
    stream = resolve(stream);
    if (stream->context != current_context())
        return violate("a stream of another context was used", CUDA_ERROR_INVALID_HANDLE);
    stream->work.push_back(std::move(work));
    stream->queued++;
    return CUDA_SUCCESS;
}

static bool run_until(Lock &lock, CUstream stream, uint64_t place, bool may_block)
{
    while (stream->ran < place) {
        if (stream->is_running || stream->ran >= stream->held_from) {
            if (!may_block)
                return false;
            changed.wait(lock);
            continue;
        }
        auto work = std::move(stream->work.front());
        stream->work.pop_front();
        stream->is_running = true;
        lock.unlock();
        work();
        lock.lock();
        stream->is_running = false;
        stream->ran++;
        changed.notify_all();
    }
    return true;
}

static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
#define UNSAFE_IN_A_CAPTURE()                                                \
    if (probe.is_capturing && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) \
    return violate("a call spoiled another thread's capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CALL();
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

void stand_in_hold(CUstream stream, int is_held)
{
    Lock lock(mutex);
    resolve(stream)->held_from = is_held ? resolve(stream)->queued : UINT64_MAX;
    changed.notify_all();
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    CALL_IN_CONTEXT();
    *least = 0;
    *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
    CALL_IN_CONTEXT();
    *stream = new_stream(current_context(), priority);
    return flags & CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : violate("a blocking stream waits for the default one");
}

CUresult cuStreamQuery(CUstream stream)
{
    CALL_IN_CONTEXT();
    UNSAFE_IN_A_CAPTURE();
    Lock lock(mutex);
    return resolve(stream)->work.empty() && !resolve(stream)->is_running ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    CALL_IN_CONTEXT();
    Lock lock(mutex);
    run_until(lock, resolve(stream), resolve(stream)->queued, true);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    CALL_IN_CONTEXT();
    Lock lock(mutex);
    *event = new CUevent_st{current_context(), (flags & CU_EVENT_BLOCKING_SYNC) != 0};
    probe.events++;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    CALL_IN_CONTEXT();
    Lock lock(mutex);
    delete event;
    probe.events--;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    CALL_IN_CONTEXT();
    Lock lock(mutex);
    stream = resolve(stream);
    if (event->context != stream->context)
        return violate("an event was recorded in another context", CUDA_ERROR_INVALID_HANDLE);
    *event = {event->context, event->sleeps, stream, stream->queued};
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    CALL();
    UNSAFE_IN_A_CAPTURE();
    Lock lock(mutex);
    if (!event->stream || event->stream->ran >= event->place)
        return CUDA_SUCCESS;
    bool was_asked = event->was_asked;
    event->was_asked = true;
    return was_asked && run_until(lock, event->stream, event->place, false) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event)
{
    CALL_IN_CONTEXT();
    UNSAFE_IN_A_CAPTURE();
    Lock lock(mutex);
    if (!event->sleeps)
        return violate("a wait for this event would spin");
    if (event->stream)
        run_until(lock, event->stream, event->place, true);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream)
{
    CALL_IN_CONTEXT();
    return queue(stream, [=] { memset((void *)(to ^ ON_DEVICE), value, size); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
    CALL_IN_CONTEXT();
    if (!is_pinned_table(from) || !is_reachable(current_context()->gpu, to, size, true))
        return violate("an upload is from pageable memory, or past the end of its target");
    return queue(stream, [=] { memcpy((void *)(to ^ ON_DEVICE), from, size); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                        unsigned, unsigned, CUstream stream, void **arguments, void **)
{
    CALL_IN_CONTEXT();
    if ((CUcontext)function != current_context() || threads != BLOCK_THREADS || blocks == 0)
        return violate("a launch has the wrong context or shape");
    if (probe.fails_launches)
        return CUDA_ERROR_LAUNCH_FAILED;
    {
        Lock lock(mutex);
        timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        if (probe.launches++ == 0)
            probe.first_launch_ns = now.tv_sec * 1000000000ll + now.tv_nsec;
        probe.last_blocks = blocks;
        probe.most_blocks = std::max<int>(probe.most_blocks, blocks);
        probe.last_priority = resolve(stream)->priority;
        probe.last_thread = gettid();
    }
    int gpu = current_context()->gpu;
    uint64_t table = *(uint64_t *)arguments[0];
    plan_t plan = *(plan_t *)arguments[1];
    return queue(stream, [=] {
        if (!probe.skips_kernels)
            run_kernel(gpu, blocks, table, &plan);
    });
}
}
