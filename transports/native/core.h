/* What the parts of the C core share. Only module.c knows Python. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)

/* With a header in front, a slice still fits one vectored system call (IOV_MAX is 1024). */
#define SLICE_SPANS 1023
/* Up to this size a read starts on the caller's thread: waking another one costs more. */
#define SMALL_READ (256 * KIB)
/* The longest a caller polls for a small read, and a server for the request after one. */
#define PATIENCE_NS 200000
/* How often a thread that waits for a peer looks at deadlines. Idle threads do not wake. */
#define TICK_MS 50

int64_t now_ns(void);
bool start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* Until when a server polls after a read. Small ones come in runs, and waking up would cost as
   much as serving one. */
static inline int64_t patience_after(uint64_t bytes) { return bytes <= SMALL_READ ? now_ns() + PATIENCE_NS : 0; }

typedef enum { OK, CANCELLED, TIMED_OUT, FAILED } outcome_t;
typedef struct { outcome_t outcome; char text[240]; } fault_t;

/* Fills in a fault and returns false, so that callers can `return fail(...)`. */
bool fail(fault_t *fault, outcome_t outcome, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* ---- spans.c: checked, merged, immutable span lists ---- */

typedef struct { uint64_t remote, local, length; } span_t;
typedef struct {
    atomic_int references;
    size_t count;
    uint64_t bytes, remote_end, local_end;
    span_t spans[];
} table_t;

table_t *table_new(const int64_t *remote, const int64_t *local, const int64_t *length,
                   bool one_length, size_t count, fault_t *fault);
void table_drop(table_t *table);
/* The spans lie end to end on one side: the local one to gather, the remote one to scatter. That
   side's buffer holds only the bytes from `start` to `stop`. */
void table_copy(const table_t *, const char *from, char *to, uint64_t start, uint64_t stop, bool gathers);

/* ---- job.c: one read, cut into slices. It is done only once every slice has come back. ---- */

typedef struct job {
    atomic_int references;
    atomic_bool done;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    table_t *table;
    char *local;
    void *local_handle; /* what a one-sided lane made of that memory when it was registered */
    size_t next_span;
    uint64_t next_offset;
    int slices_out, event_fd;
    int64_t deadline;
    fault_t fault;
    struct job *behind; /* guarded by the queue's owner */
} job_t;

typedef struct {
    job_t *job;
    const span_t *spans;
    size_t count;
    uint64_t skipped, last_end, bytes; /* the first and last spans may be taken in part */
} slice_t;

static inline span_t slice_span(const slice_t *slice, size_t index)
{
    span_t span = slice->spans[index];
    if (index + 1 == slice->count)
        span.length = slice->last_end;
    if (index == 0) {
        span.remote += slice->skipped;
        span.local += slice->skipped;
        span.length -= slice->skipped;
    }
    return span;
}

static inline bool job_is_small(const job_t *job)
{
    return job->table->bytes <= SMALL_READ && job->table->count <= SLICE_SPANS;
}

job_t *job_new(table_t *table, char *local, void *local_handle, int64_t deadline);
void job_drop(job_t *job);
bool job_take(job_t *job, slice_t *slice, uint64_t max_bytes, size_t max_spans);
void job_return(slice_t *slice, const fault_t *fault_or_null);
void job_stop(job_t *job, const fault_t *fault);
bool job_wait(job_t *job, int64_t until);
int job_event_fd(job_t *job);

/* Jobs take turns slice by slice, and small ones go first. The owner does the locking. */
typedef struct { job_t *head, *tail; } queue_t;

void queue_add(queue_t *queue, job_t *job);
bool queue_take(queue_t *queue, slice_t *slice, uint64_t max_bytes, size_t max_spans);
void queue_expire(queue_t *queue, int64_t now);
void queue_stop(queue_t *queue, const fault_t *fault);

extern const fault_t FAULT_CANCELLED, FAULT_CLOSED, FAULT_DEADLINE;

/* Runs jobs from one peer's memory into ours. After `close` returns, nothing writes any more. */
typedef struct reader {
    void (*submit)(struct reader *, job_t *);
    void (*close)(struct reader *);
    void (*destroy)(struct reader *);
} reader_t;

/* ---- crew.c: a reader made of threads, each moving one slice at a time on its own channel ---- */

typedef enum { MOVED, PENDING, BROKEN } step_t;
typedef struct {
    /* `first` is set on a slice's first step. A patient step may block for one tick. */
    step_t (*step)(void *state, int channel, const slice_t *, bool first, bool patient, fault_t *);
    void (*release)(void *state_or_null);
    uint64_t slice_bytes;
} mover_t;

/* Channel 0 is kept for small reads. The crew owns `state`, even when it cannot start. */
reader_t *crew_start(const mover_t *mover, void *state, int channels, fault_t *fault);

/* ---- copy.c ---- */

/* Copies past the cache. Call copy_fence() before another thread may look at the bytes. */
extern void (*copy_streaming)(char *to, const char *from, size_t length);
void copy_fence(void);
/* Picks the widest instruction set that the CPU has, or the one named. NULL: it lacks that one. */
const char *copy_choose(const char *wanted_or_null);

/* ---- shm.c: `pid` 0 means that `remote` is mapped here. `lifeline` closes with the peer. ---- */

reader_t *shm_reader(uint64_t remote, int pid, int lifeline, int threads, fault_t *fault);

/* ---- sockets.c ---- */

/* For a reader's steps. */
void socket_wake_each_tick(int socket);
step_t socket_stalled(ssize_t result, fault_t *fault);
step_t socket_ask(int socket, const void *request, size_t bytes, size_t *sent, bool patient, fault_t *);
/* For a server, which blocks. False: the connection has ended. */
bool socket_receive(int socket, void *into, size_t bytes, int64_t poll_until);
bool socket_send(int socket, struct msghdr *message);
void message_consume(struct msghdr *message, size_t bytes);

/* ---- sealed.c: as stream.c, but encrypted. `keys` has two a socket: for requests, then replies. ---- */

#define SEALED_KEY_BYTES 16

/* libsodium's crypto_aead_aegis128l_encrypt and _decrypt. */
typedef struct {
    int (*encrypt)(uint8_t *record, unsigned long long *, const uint8_t *plain, unsigned long long bytes,
                   const uint8_t *, unsigned long long, const uint8_t *, const uint8_t *nonce, const uint8_t *key);
    int (*decrypt)(uint8_t *plain, unsigned long long *, uint8_t *, const uint8_t *record, unsigned long long bytes,
                   const uint8_t *, unsigned long long, const uint8_t *nonce, const uint8_t *key);
} cipher_t;

reader_t *sealed_reader(const int *sockets, int count, cipher_t, const uint8_t *keys, fault_t *);
bool sealed_serve(int socket, const char *memory, uint64_t size, cipher_t, const uint8_t *keys, fault_t *);

/* ---- stream.c: reads over connected sockets, which the caller owns ---- */

reader_t *stream_reader(const int *sockets, int count, fault_t *fault);
bool stream_serve(int socket, const char *memory, uint64_t size, fault_t *fault);

/* What a reader asks of a server, in the byte order of x86-64 and aarch64. */
typedef struct { uint64_t offset, length; } extent_t;

static inline bool extent_fits(extent_t extent, uint64_t size)
{
    return extent.offset <= size && extent.length <= size - extent.offset;
}
