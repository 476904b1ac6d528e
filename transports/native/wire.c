#include "spans.h"

#include <stdlib.h>

const fault_t FAULT_NOT_A_REQUEST = {FAILED, "it sent something that is not a read request"};

static size_t runs_in(uint64_t shape) { return shape & 0xffff; }
static size_t axis_words_in(uint64_t shape) { return shape >> 16; }

uint32_t wire_encode(const grid_t *grid, uint64_t *body)
{
    for (size_t i = 0; i < grid->run_count; i++) {
        *body++ = grid->runs[i].remote;
        *body++ = grid->runs[i].length;
    }
    uint32_t words = 0;
    for (const axis_t *axis = grid->axes; axis < grid->axes + grid->axis_count; axis++) {
        body[words++] = axis->count;
        for (size_t i = 0; i < axis->count; i++)
            body[words++] = axis->shifts[i].remote;
    }
    return grid->run_count | words << 16;
}

size_t wire_bytes(uint64_t shape)
{
    if (runs_in(shape) == 0 || runs_in(shape) > WIRE_SPANS || axis_words_in(shape) > WIRE_AXIS_WORDS)
        return 0;
    return (2 * runs_in(shape) + axis_words_in(shape)) * sizeof(uint64_t);
}

/* Returns how many axes there are, or -1 if the words do not describe few enough spans. */
static int find_axes(uint32_t shape, const uint64_t *words, axis_t *axes)
{
    int found = 0;
    uint64_t spans = runs_in(shape);
    for (size_t at = 0; at < axis_words_in(shape); at += 1 + words[at]) {
        if (found == MAX_AXES || words[at] == 0 || words[at] >= axis_words_in(shape) - at)
            return -1;
        spans *= words[at];
        if (spans > WIRE_SPANS)
            return -1;
        axes[found++].count = words[at];
    }
    return found;
}

grid_t *wire_decode(uint32_t shape, const uint64_t *body, uint64_t size, fault_t *fault)
{
    axis_t axes[MAX_AXES];
    int axis_count = find_axes(shape, body + 2 * runs_in(shape), axes);
    if (axis_count < 0) {
        *fault = FAULT_NOT_A_REQUEST;
        return NULL;
    }
    grid_t *grid = grid_new(runs_in(shape), axis_count, axes, fault);
    if (!grid)
        return NULL;
    bool has_empty_run = false;
    for (size_t i = 0; i < grid->run_count; i++, body += 2) {
        grid->runs[i] = (span_t){.remote = body[0], .length = body[1]};
        has_empty_run |= body[1] == 0;
    }
    for (axis_t *axis = grid->axes; axis < grid->axes + axis_count; body += 1 + axis++->count)
        for (size_t i = 0; i < axis->count; i++)
            axis->shifts[i] = (shift_t){.remote = body[1 + i]};
    shift_t ends = {0};
    if (!has_empty_run && grid_measure(grid, &ends, fault) && ends.remote <= size)
        return grid;
    fail(fault, FAILED, "it asked for a span outside the region");
    free(grid);
    return NULL;
}
