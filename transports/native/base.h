/* Time, threads and faults, for every part of the C core. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)

static inline uint64_t lesser(uint64_t one, uint64_t other) { return one < other ? one : other; }
static inline uint64_t greater(uint64_t one, uint64_t other) { return one > other ? one : other; }

int64_t now_ns(void);
bool start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

typedef enum { OK, CANCELLED, TIMED_OUT, FAILED } outcome_t;
typedef struct { outcome_t outcome; char text[240]; } fault_t;

/* Fills in a fault and returns false, so that callers can `return fail(...)`. */
bool fail(fault_t *fault, outcome_t outcome, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
