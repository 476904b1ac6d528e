/* Reads, and the lanes that need no library. Only the py_*.c files know Python. */
#pragma once
#include "spans.h"

#include <sys/socket.h>

/* What one vectored system call takes (IOV_MAX). */
#define MAX_IOVECS 1024
/* Up to this size a read starts on the caller's thread: waking another one costs more. */
#define SMALL_READ (256 * KIB)
/* The longest a caller polls for a small read, and a server for the request after one. */
#define PATIENCE_NS 200000
/* How often a thread that waits for a peer looks at deadlines. Idle threads do not wake. */
#define TICK_MS 50

/* Until when a server polls after a read. Small ones come in runs, and waking up would cost as
   much as serving one. */
static inline int64_t patience_after(uint64_t bytes) { return bytes <= SMALL_READ ? now_ns() + PATIENCE_NS : 0; }

/* ---- job.c: one read, cut into slices. It is done only once every slice has come back. ---- */

typedef struct job {
    atomic_int references;
    atomic_bool done;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    table_t *table;
    memory_t *local;
    cursor_t cursor;
    int slices_out, event_fd;
    int64_t deadline;
    fault_t fault;
    /* It is one of many that run side by side, so sharing it among threads would gain nothing. */
    bool is_staged_chunk;
    /* The reader that it was given to, where several readers share one queue. */
    struct reader *reader;
    /* If set, a thread that waits for the job calls this first, to learn of its end sooner. */
    void (*assist)(struct job *, bool may_block);
    void *assist_state;
} job_t;

typedef struct {
    job_t *job;
    grid_t *grid;
    bool is_last;
} slice_t;

static inline bool job_is_small(const job_t *job)
{
    return job->table->bytes <= SMALL_READ && job->table->spans < MAX_IOVECS;
}

job_t *job_new(table_t *table, memory_t *local, int64_t deadline);
/* Takes over the grid, even if it fails. If the grid is NULL, `fault` must say why already. */
job_t *job_of_grid(grid_t *grid, memory_t *local, int64_t deadline, fault_t *fault);
void job_drop(job_t *job);
/* For lanes on which no server checks the spans against the region's true size. */
bool job_fits(const job_t *job, const memory_t *remote, fault_t *fault);
bool job_is_stopped(job_t *job);
bool job_take(job_t *job, slice_t *slice, limits_t limits);
void job_return(slice_t *slice, const fault_t *fault_or_null);
void job_stop(job_t *job, const fault_t *fault);
bool job_wait(job_t *job, int64_t until);
int job_event_fd(job_t *job);

extern const fault_t FAULT_CANCELLED, FAULT_CLOSED, FAULT_DEADLINE;

/* ---- queue.c: jobs take turns slice by slice, and small ones go first. The owner does the
   locking. A job may stand in several queues, whose owners then share its slices. ---- */

typedef struct place { job_t *job; struct place *behind; } place_t;
typedef struct { place_t *head, *tail; } queue_t;

void queue_add(queue_t *queue, job_t *job);
bool queue_take(queue_t *queue, slice_t *slice, limits_t limits);
/* The first job, which must exist, gives up its turn. */
void queue_pass(queue_t *queue);
void queue_expire(queue_t *queue, int64_t now);
void queue_stop(queue_t *queue, const fault_t *fault);

/* Runs jobs from one peer's memory into ours. After `close` returns, nothing writes any more. */
typedef struct reader {
    void (*submit)(struct reader *, job_t *);
    void (*close)(struct reader *);
    void (*destroy)(struct reader *);
} reader_t;

/* ---- reader_pool.c: a reader made of threads, each moving one slice at a time on its own channel ---- */

typedef enum { MOVED, PENDING, BROKEN } step_t;
typedef struct {
    /* `first` is set on a slice's first step. A patient step may block for one tick. */
    step_t (*step)(void *state, int channel, const slice_t *, bool first, bool patient, fault_t *);
    void (*release)(void *state_or_null);
} mover_t;

/* Channel 0 is kept for small reads. The pool owns `state`, even when it cannot start. */
reader_t *reader_pool_start(const mover_t *mover, void *state, int channels, uint64_t slice_bytes,
                            fault_t *fault);

/* ---- copy.c ---- */

/* Copies past the cache. Call copy_fence() before another thread may look at the bytes. */
extern void (*copy_streaming)(char *to, const char *from, size_t length);
void copy_fence(void);
/* Copies a grid between two memories of this process, with one of those ways or with memcpy. */
void copy_grid(const grid_t *grid, const memory_t *remote, const memory_t *local, bool streaming);
/* Picks the widest instruction set that the CPU has, or the one named. NULL: it lacks that one. */
const char *copy_choose(const char *wanted_or_null);

/* ---- shm.c: `pid` 0 means that `remote` is mapped here. `lifeline` closes with the peer. ---- */

reader_t *shm_reader(const memory_t *remote, int pid, int lifeline, int threads, fault_t *fault);

/* ---- sockets.c ---- */

/* For a reader's steps. */
void socket_wake_each_tick(int socket);
step_t socket_stalled(ssize_t result, fault_t *fault);
step_t socket_ask(int socket, const void *request, size_t bytes, size_t *sent, bool patient, fault_t *);
/* A lifeline is a silent connection that the peer closes when it stops serving a region. Ask after
   a copy: a peer that is here then owned its memory during it. A lifeline of -1 always holds. */
bool lifeline_holds(int lifeline, fault_t *fault);
/* For a server, which blocks. False: the connection has ended. */
bool socket_receive(int socket, void *into, size_t bytes, int64_t poll_until);
bool socket_send(int socket, struct msghdr *message);
typedef struct { int ends[2]; enum { UNOPENED, OPEN, UNUSABLE } state; } pipe_t;
/* Hands the socket our pages instead of a copy of them. Where a sandbox or the kind of memory
   forbids that, or the socket fails, it leaves the rest of the message to socket_send(). */
void socket_lend(int socket, pipe_t *pipe, struct msghdr *message);
void pipe_close(pipe_t *pipe);
void message_consume(struct msghdr *message, size_t bytes);

/* ---- sealed.c: as stream.c, but encrypted. `keys` has two a socket: for requests, then replies. ---- */

#define SEALED_KEY_BYTES 16
#define TAG_BYTES 32

/* libsodium's crypto_aead_aegis128l_encrypt and _decrypt. */
typedef struct {
    int (*encrypt)(uint8_t *record, unsigned long long *, const uint8_t *plain, unsigned long long bytes,
                   const uint8_t *, unsigned long long, const uint8_t *, const uint8_t *nonce, const uint8_t *key);
    int (*decrypt)(uint8_t *plain, unsigned long long *, uint8_t *, const uint8_t *record, unsigned long long bytes,
                   const uint8_t *, unsigned long long, const uint8_t *nonce, const uint8_t *key);
} cipher_t;

/* One connection's cipher and keys. Each direction numbers its records, and a record's number is the
   first word of its nonce. Without a cipher, a record is its plain bytes. */
typedef struct { uint8_t key[SEALED_KEY_BYTES]; uint64_t nonce[2]; } direction_t;
typedef struct { cipher_t cipher; direction_t requests, replies; } seals_t;

seals_t seals_start(cipher_t, const uint8_t *keys_or_null);
static inline size_t tag_bytes(const seals_t *seals) { return seals->cipher.encrypt ? TAG_BYTES : 0; }
/* `bytes` counts the plain bytes, and the record has the tag besides. Both may work in place. */
void seal(const seals_t *, direction_t *way, void *record, const void *plain, size_t bytes);
bool unseal(const seals_t *, direction_t *way, void *plain, const void *record, size_t bytes, fault_t *);

reader_t *sealed_reader(const int *sockets, int count, uint64_t slice_bytes, cipher_t, const uint8_t *keys,
                        fault_t *);
bool sealed_serve(int socket, const memory_t *memory, cipher_t, const uint8_t *keys, fault_t *);

/* ---- stream.c: reads over connected sockets, which the caller owns ---- */

reader_t *stream_reader(const int *sockets, int count, uint64_t slice_bytes, fault_t *fault);
bool stream_serve(int socket, const memory_t *memory, fault_t *fault);
