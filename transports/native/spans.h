/* What a read copies (grids of spans), and where (maps of memory). */
#pragma once
#include "base.h"

#include <sys/uio.h>

/* Far beyond any memory, and small enough that sums of offsets and lengths cannot overflow. */
#define LARGEST ((uint64_t)1 << 56)

/* ---- memory.c: a region's buffers. Offsets run through them, end to end. ---- */

typedef struct {
    uint64_t start;
    char *address;
    void *handle; /* what a one-sided lane made of the buffer when it was registered */
} buffer_t;

typedef struct {
    atomic_int references;
    size_t count;
    uint64_t size;
    buffer_t buffers[]; /* one more than `count`: the last starts at `size` */
} memory_t;

/* `places` holds an address and a size for each buffer. */
memory_t *memory_new(const uint64_t *places, size_t count, fault_t *fault);
/* NULL if there is no room for it. */
memory_t *memory_copy(const memory_t *memory);
memory_t *memory_hold(memory_t *memory);
void memory_drop(memory_t *memory_or_null);
void memory_read(const memory_t *memory, uint64_t offset, void *into, uint64_t length);
void memory_write(const memory_t *memory, uint64_t offset, const void *from, uint64_t length);

/* Here and below, `offset` must lie within the memory. */
static inline const buffer_t *memory_find(const memory_t *memory, uint64_t offset)
{
    const buffer_t *buffer = memory->buffers;
    for (size_t left = memory->count; left > 1; left -= left / 2)
        buffer += buffer[left / 2].start <= offset ? left / 2 : 0;
    return buffer;
}

/* Returns the address of `offset`, and shortens `length` to the end of the buffer. */
static inline char *buffer_at(const buffer_t *buffer, uint64_t offset, uint64_t *length)
{
    *length = lesser(*length, buffer[1].start - offset);
    return buffer->address + (offset - buffer->start);
}

static inline char *memory_at(const memory_t *memory, uint64_t offset, uint64_t *length)
{
    return buffer_at(memory_find(memory, offset), offset, length);
}

/* ---- grid.c ---- */

#define MAX_AXES 7

typedef enum { REMOTE, LOCAL } side_t;
typedef struct { uint64_t remote, local, length; } span_t;
typedef struct { uint64_t remote, local; } shift_t;
typedef struct { size_t count; shift_t *shifts; } axis_t;

/* Each run is repeated once for every combination of one shift from each axis. For paged KV, the
   runs are the blocks, and the axes are the layers and the parts of a block. A flat list of spans
   has no axes. A grid is never empty, and is one allocation. */
typedef struct grid {
    struct grid *next; /* in its table */
    size_t run_count;
    span_t *runs;
    int axis_count;
    axis_t axes[MAX_AXES];
    uint64_t repeats, bytes;
} grid_t;

/* One axis of a grid as its user gave it. */
typedef struct { const int64_t *remote, *local; size_t count; } columns_t;

/* The caller fills in the runs, the shifts and `bytes`. */
grid_t *grid_new(size_t run_count, int axis_count, const axis_t *axes_like, fault_t *fault);
grid_t *grid_copy(const grid_t *grid, fault_t *fault);
/* These two check and merge. NULL without a fault means that there are no bytes to copy. */
grid_t *grid_of_spans(columns_t columns, const int64_t *lengths, bool one_length, fault_t *fault);
grid_t *grid_of_axes(const columns_t *axes, int count, int64_t length, fault_t *fault);
/* Sets `bytes`, and raises `ends` to the end of the furthest span on each side. */
bool grid_measure(grid_t *grid, shift_t *ends, fault_t *fault);
/* Lays the spans end to end on one side, from `start`. The order depends only on the grid's shape. */
void grid_pack(grid_t *grid, side_t side, uint64_t start);
void grid_swap_sides(grid_t *grid);

static inline uint64_t grid_spans(const grid_t *grid) { return grid->run_count * grid->repeats; }

/* Appends a run, or lengthens the last one if they touch on both sides. Returns the new count. */
static inline size_t add_run(span_t *runs, size_t count, span_t span)
{
    span_t *last = runs + (count ? count - 1 : 0);
    if (count && last->remote + last->length == span.remote && last->local + last->length == span.local) {
        last->length += span.length;
        return count;
    }
    runs[count] = span;
    return count + 1;
}

/* ---- fold.c ---- */

/* Returns one or two grids with the same spans as a flat list. NULL without a fault: it has no pattern. */
grid_t *grid_fold(const grid_t *flat, fault_t *fault);

/* ---- table.c: the immutable grids of one read, and cutting them into slices ---- */

typedef struct {
    atomic_int references;
    grid_t *grids;
    uint64_t spans, bytes;
    shift_t ends;
} table_t;

/* Takes over the list of grids, even if it fails. */
table_t *table_new(grid_t *grids_or_null, fault_t *fault);
void table_drop(table_t *table);
void grids_free(grid_t *grids_or_null);
void table_list(const table_t *table, span_t *spans);

/* `entries` bounds the runs and each axis. */
typedef struct { uint64_t bytes, spans, entries; } limits_t;
/* `grid` is NULL at the end of the table. */
typedef struct { const grid_t *grid; size_t run; uint64_t repeat, within; } cursor_t;

/* Returns the next slice as a grid of its own, which the caller frees. */
grid_t *cursor_cut(cursor_t *cursor, limits_t limits, fault_t *fault);

/* ---- visiting a grid's spans ---- */

typedef struct {
    span_t rest; /* what is left of the present span; its length is 0 at the end of the grid */
    const grid_t *grid;
    size_t run, index[MAX_AXES];
} walk_t;

static inline void walk_load(walk_t *walk)
{
    const grid_t *grid = walk->grid;
    span_t span = grid->runs[walk->run];
    for (int axis = 0; axis < grid->axis_count; axis++) {
        span.remote += grid->axes[axis].shifts[walk->index[axis]].remote;
        span.local += grid->axes[axis].shifts[walk->index[axis]].local;
    }
    walk->rest = span;
}

static inline walk_t walk_start(const grid_t *grid)
{
    walk_t walk = {.grid = grid};
    walk_load(&walk);
    return walk;
}

/* `bytes` is at most what is left of the present span. */
static inline void walk_advance(walk_t *walk, uint64_t bytes)
{
    walk->rest.remote += bytes;
    walk->rest.local += bytes;
    walk->rest.length -= bytes;
    if (walk->rest.length)
        return;
    int axis = walk->grid->axis_count - 1;
    while (axis >= 0 && ++walk->index[axis] == walk->grid->axes[axis].count)
        walk->index[axis--] = 0;
    if (axis >= 0 || ++walk->run < walk->grid->run_count)
        walk_load(walk);
}

/* Takes the next bytes that lie in one buffer on that side, and at most `most` of them. */
static inline struct iovec walk_take(walk_t *walk, side_t side, const memory_t *memory, uint64_t most)
{
    uint64_t length = lesser(walk->rest.length, most);
    char *address = memory_at(memory, side == REMOTE ? walk->rest.remote : walk->rest.local, &length);
    walk_advance(walk, length);
    return (struct iovec){address, length};
}

/* Takes up to `most` iovecs that each lie in one buffer on both sides, and returns how many. */
static inline size_t walk_take_pairs(walk_t *walk, const memory_t *remote, const memory_t *local,
                                     struct iovec *from, struct iovec *to, size_t most)
{
    size_t count = 0;
    for (; count < most && walk->rest.length; count++) {
        uint64_t length = walk->rest.length;
        from[count].iov_base = memory_at(remote, walk->rest.remote, &length);
        to[count] = walk_take(walk, LOCAL, local, length);
        from[count].iov_len = to[count].iov_len;
    }
    return count;
}

/* ---- wire.c: a slice's remote side, as a reader asks a server for it ----

   A request is a shape and a body of 64-bit words, in the byte order of x86-64 and aarch64. The
   body has an offset and a length for each run, then each axis as its count and its offsets. The
   shape's low half counts the runs, and its high half the axes' words. */

#define WIRE_SPANS 16384
#define WIRE_AXIS_WORDS (WIRE_SPANS + 2 * MAX_AXES)
#define WIRE_WORDS (2 * WIRE_SPANS + WIRE_AXIS_WORDS)

/* Returns the shape. The grid has at most WIRE_SPANS spans. */
uint32_t wire_encode(const grid_t *grid, uint64_t *body);
/* The size of the body, or 0 if no request has that shape. */
size_t wire_bytes(uint64_t shape);
/* Refuses a request that is malformed, or reaches past `size`. */
grid_t *wire_decode(uint32_t shape, const uint64_t *body, uint64_t size, fault_t *fault);

extern const fault_t FAULT_NOT_A_REQUEST;
