// The copy kernel's own source, on the CPU.
#include "stand_in.h"

#define __global__
#define __device__
#define __launch_bounds__(threads)
struct alignas(16) uint4 { unsigned x, y, z, w; };
static thread_local struct { unsigned x; } blockIdx, threadIdx, gridDim;

// A host address gets the device's bit here, and so faults. So does a misaligned word, as on a GPU.
template <typename word> static word *on_host(const word *address)
{
    if ((uint64_t)address % sizeof(word))
        __builtin_trap();
    return (word *)((uint64_t)address ^ ON_DEVICE);
}
template <typename word> static word __ldcs(const word *from) { return *on_host(from); }
template <typename word> static void __stcs(word *to, word value) { *on_host(to) = value; }

#include "gpu/copy.cu"

static bool are_reachable(int gpu, const plan_buffer_t *buffers, unsigned count, bool for_writing)
{
    for (unsigned i = 0; i < count; i++)
        if (!is_reachable(gpu, buffers[i].address, buffers[i + 1].start - buffers[i].start, for_writing))
            return false;
    return true;
}

void run_kernel(int gpu, unsigned blocks, uint64_t table, const void *given)
{
    const plan_t &plan = *(const plan_t *)given;
    auto runs = (const plan_run_t *)(table ^ ON_DEVICE);
    auto sources = (const plan_buffer_t *)((const plan_shift_t *)(runs + plan.runs) + plan.shifts);
    if (!are_reachable(gpu, sources, plan.source_buffers, false) ||
        !are_reachable(gpu, sources + plan.source_buffers + 1, plan.target_buffers, true)) {
        violate("a kernel ran on memory that its GPU cannot reach");
        return;
    }
    gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < BLOCK_THREADS; threadIdx.x++)
            copy_grid(runs, plan);
}
