/* A write is a request that the other side read. This is the channel that carries such requests. */
#pragma once
#include "core.h"

/* A request has at most this many runs, and as many shifts on each axis. */
#define WRITE_ENTRIES (1 << 20)
/* A reader that runs answers this soon after the deadline, if only to say that it is draining. */
#define WRITE_GRACE_NS 2000000000

typedef struct { int socket; seals_t seals; } write_channel_t;

/* Says which of the reader's links a request is for. */
typedef struct { uint64_t source, target, is_scattered; } link_key_t;

typedef enum {
    WRITTEN,
    NOT_WRITTEN, /* the read has failed, and has ended */
    OUTDATED,    /* the reader does not know one of the two regions, or no longer */
    SILENT,      /* the deadline has passed without a word, so a reader that thaws will not go on */
    CUT,         /* the connection has ended, and the read may still run */
    DRAINING,    /* between the two sides only: the read is late, but has not let go of the memory */
} verdict_t;

/* `text` names the route, or says what went wrong. `clock` is the reader's. */
typedef struct { uint64_t verdict; int64_t clock; char text[sizeof(((fault_t *)0)->text)]; } answer_t;

/* Without a grid it only asks for an answer. Each deadline is on its own side's clock. */
answer_t write_ask(write_channel_t *, link_key_t, const grid_t *grid_or_null, int64_t our_deadline,
                   int64_t their_deadline);

typedef struct {
    link_key_t key;
    void *holder; /* keeps all that follows alive */
    reader_t *reader;
    memory_t *target;
    uint64_t source_size;
    int64_t valid_until;
    atomic_ulong *totals; /* bytes, and nanoseconds */
    const char *route;
    bool has_failed;
} write_link_t;

/* Fills the slot anew for its key, and may block. WRITTEN means that the link is ready. */
typedef verdict_t (*find_link_t)(void *state, write_link_t *slot, int64_t deadline, fault_t *);

#define WRITE_LINKS 16

/* Reads for one writer until its socket ends. `links` has WRITE_LINKS slots, which begin as zeros. */
bool write_serve(write_channel_t *, write_link_t *links, find_link_t, void *state, fault_t *);
