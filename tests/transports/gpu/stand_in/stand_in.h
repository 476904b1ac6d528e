// A CUDA driver with two GPUs on each host, made of host memory. It is compiled against the real cuda.h.
#pragma once
#include <cuda.h>

#include <atomic>
#include <cstdint>

// A device address has this bit set, so that it faults on the host.
constexpr uint64_t ON_DEVICE = 1ull << 55;
constexpr int GPUS = 2;

struct CUctx_st {
    int gpu; // the same in every process, unlike its ordinal
    std::atomic<bool> is_active;
    CUstream default_stream;
};

// What a test may set and see. emulated.py has the same fields.
struct Probe {
    int skips_kernels, refuses_read_only_pins, fails_launches, is_capturing, scatters_pins;
    int has_only_pcie, lacks_imex_daemon, has_cuda_12;
    int host, cluster, clique; // where this process runs. Cluster 0 is a plain host's.
    int most_pins; // more are refused, unless this is 0
    int largest_pin, pages_absent_at_pin;
    int contexts, mappings, pins, pins_made, events;
    int launches, last_blocks, most_blocks, last_priority, last_thread;
    int64_t first_launch_ns;
    char violation[200];
};
extern "C" Probe probe;

// Counts a call. The second form also refuses it if no context is current.
void count_call(const char *name);
#define CALL() count_call(__func__)
#define CALL_IN_CONTEXT()                                                                    \
    CALL();                                                                                  \
    if (!current_context())                                                                  \
    return violate("a call needs a current context", CUDA_ERROR_INVALID_CONTEXT)

CUcontext current_context();
int gpu_with_ordinal(int ordinal); // It is its own inverse.
CUresult violate(const char *what, CUresult status = CUDA_ERROR_INVALID_VALUE);
bool is_reachable(int gpu, uint64_t address, uint64_t size, bool for_writing);
bool is_pinned_table(const void *address);
CUstream new_stream(CUcontext context, int priority);
// Runs the copy kernel's source thread by thread. That shows wrong logic, but no races.
void run_kernel(int gpu, unsigned blocks, uint64_t table, const void *plan);
