/* The calls that the copier makes to CUDA's driver, which is loaded at run time. They are declared
   here so that building needs no CUDA. The GPU stand-in of the tests checks them against cuda.h. */
#pragma once
#include <stddef.h>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUstream_st;

#ifndef CAPTURE_MODE
#define CAPTURE_MODE int
#endif

/* Each returns a CUresult, which is 0 for success. */
#define CUDA_FUNCTIONS(X)                                                                            \
    X(cuCtxPushCurrent_v2, struct CUctx_st *)                                                        \
    X(cuCtxPopCurrent_v2, struct CUctx_st **)                                                        \
    X(cuThreadExchangeStreamCaptureMode, CAPTURE_MODE *)                                             \
    X(cuCtxGetStreamPriorityRange, int *, int *)                                                     \
    X(cuStreamCreateWithPriority, struct CUstream_st **, unsigned, int)                              \
    X(cuStreamSynchronize, struct CUstream_st *)                                                     \
    X(cuEventCreate, struct CUevent_st **, unsigned)                                                 \
    X(cuEventRecord, struct CUevent_st *, struct CUstream_st *)                                      \
    X(cuEventQuery, struct CUevent_st *)                                                             \
    X(cuEventSynchronize, struct CUevent_st *)                                                       \
    X(cuMemAlloc_v2, unsigned long long *, size_t)                                                   \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                     \
    X(cuMemcpyHtoDAsync_v2, unsigned long long, const void *, size_t, struct CUstream_st *)          \
    X(cuLaunchKernel, struct CUfunc_st *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
      unsigned, struct CUstream_st *, void **, void **)

enum {
    CUDA_NOT_READY = 600,
    CUDA_CAPTURE_MODE_RELAXED = 2,
    CUDA_STREAM_NON_BLOCKING = 1,
    CUDA_EVENT_BLOCKING_SYNC = 1,
    CUDA_EVENT_DISABLE_TIMING = 2,
};
