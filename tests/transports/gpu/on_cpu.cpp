// Runs the copy kernel's source thread by thread. It shows wrong logic, but no races.
#include <stdint.h>

#define __global__
#define __device__
#define __align__(bytes) alignas(bytes)
static thread_local struct { unsigned x; } blockIdx, threadIdx, blockDim, gridDim;

#include "copy.cu"

extern "C" void launch(unsigned blocks, unsigned threads, char *target, const char *source,
                       const bytes_t *table, bytes_t count)
{
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            copy_spans(target, source, table, count);
}
