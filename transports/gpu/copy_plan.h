/* What one launch of the copy kernel is told. Both copy.cu and native/gpu_copier.c include this. */
#pragma once

#define PLAN_AXES 7
#define BLOCK_THREADS 256
/* A thread holds this many words at a time, so a tile of `lanes` threads has `lanes` * LANE_BYTES. */
#define LANE_WORDS 8
#define LANE_BYTES (LANE_WORDS * 16)

typedef unsigned long long bytes_t;

/* The table in the GPU's memory holds the runs, each axis's shifts, the source's buffers and the
   target's buffers, in that order. Each list of buffers has one more entry, which starts at its end. */
typedef struct { bytes_t source, target, length, first_tile; } plan_run_t;
typedef struct { bytes_t source, target; } plan_shift_t;
typedef struct { bytes_t start, address; } plan_buffer_t;

typedef struct {
    unsigned runs, shifts, source_buffers, target_buffers;
    unsigned tiles, lanes;
    unsigned axis_counts[PLAN_AXES]; /* 0 for each axis that is not there */
} plan_t;
