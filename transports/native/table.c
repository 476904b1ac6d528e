#include "spans.h"

#include <stdlib.h>
#include <string.h>

/* Several grids with no more spans than this become one flat list, and so one slice. */
#define FLATTENED_SPANS 1024

void grids_free(grid_t *grids)
{
    for (grid_t *next; grids; grids = next) {
        next = grids->next;
        free(grids);
    }
}

void table_list(const table_t *table, span_t *spans)
{
    for (const grid_t *grid = table->grids; grid; grid = grid->next)
        for (walk_t walk = walk_start(grid); walk.rest.length; walk_advance(&walk, walk.rest.length))
            *spans++ = walk.rest;
}

static bool flatten(table_t *table, fault_t *fault)
{
    grid_t *flat = grid_new(table->spans, 0, NULL, fault);
    if (!flat)
        return false;
    table_list(table, flat->runs);
    flat->bytes = table->bytes;
    grids_free(table->grids);
    table->grids = flat;
    return true;
}

table_t *table_new(grid_t *grids, fault_t *fault)
{
    table_t *table = calloc(1, sizeof *table);
    if (!table) {
        grids_free(grids);
        fail(fault, FAILED, "no memory for a table of spans");
        return NULL;
    }
    atomic_init(&table->references, 1);
    table->grids = grids;
    bool ok = true;
    for (grid_t *grid = grids; ok && grid; grid = grid->next) {
        ok = grid_measure(grid, &table->ends, fault);
        table->spans += grid_spans(grid);
        table->bytes += grid->bytes;
        ok = ok && (table->bytes < LARGEST || fail(fault, FAILED, "the spans are too large"));
    }
    if (ok && grids && grids->next && table->spans <= FLATTENED_SPANS)
        ok = flatten(table, fault);
    if (ok)
        return table;
    table_drop(table);
    return NULL;
}

void table_drop(table_t *table)
{
    if (atomic_fetch_sub(&table->references, 1) != 1)
        return;
    grids_free(table->grids);
    free(table);
}

/* The cursor's run, moved to the cursor's place on the first `axes` axes. */
static span_t shifted_run(const cursor_t *cursor, int axes)
{
    const grid_t *grid = cursor->grid;
    span_t span = grid->runs[cursor->run];
    uint64_t inner = grid->repeats;
    for (int axis = 0; axis < axes; axis++) {
        inner /= grid->axes[axis].count;
        shift_t shift = grid->axes[axis].shifts[cursor->repeat / inner % grid->axes[axis].count];
        span.remote += shift.remote;
        span.local += shift.local;
    }
    return span;
}

static void pass_runs(cursor_t *cursor, size_t count)
{
    cursor->run += count;
    if (cursor->run == cursor->grid->run_count)
        *cursor = (cursor_t){cursor->grid->next};
}

static void pass_repeats(cursor_t *cursor, uint64_t count)
{
    cursor->repeat += count;
    if (cursor->repeat == cursor->grid->repeats) {
        cursor->repeat = 0;
        pass_runs(cursor, 1);
    }
}

static grid_t *cut_part_of_span(cursor_t *cursor, limits_t limits, fault_t *fault)
{
    span_t whole = shifted_run(cursor, cursor->grid->axis_count);
    span_t part = {whole.remote + cursor->within, whole.local + cursor->within,
                   lesser(whole.length - cursor->within, limits.bytes)};
    grid_t *slice = grid_copy(&(grid_t){.run_count = 1, .runs = &part, .bytes = part.length}, fault);
    cursor->within += part.length;
    if (cursor->within == whole.length) {
        cursor->within = 0;
        pass_repeats(cursor, 1);
    }
    return slice;
}

/* One run, a stretch of `axis`, and the later axes whole, which repeat it `inner` times. */
static grid_t *cut_part_of_axis(cursor_t *cursor, int axis, uint64_t inner, limits_t limits, fault_t *fault)
{
    const grid_t *grid = cursor->grid;
    span_t run = shifted_run(cursor, axis);
    size_t first = cursor->repeat / inner % grid->axes[axis].count, left = grid->axes[axis].count - first;
    uint64_t most = lesser(lesser(limits.bytes / run.length, limits.spans) / inner, limits.entries);
    uint64_t slices = (left + most - 1) / most; /* of equal size, so that the last is no sliver */
    size_t taken = (left + slices - 1) / slices;

    grid_t view = {.run_count = 1, .runs = &run, .axis_count = grid->axis_count - axis,
                   .bytes = run.length * inner * taken};
    memcpy(view.axes, grid->axes + axis, view.axis_count * sizeof(axis_t));
    view.axes[0] = (axis_t){taken, grid->axes[axis].shifts + first};
    pass_repeats(cursor, inner * taken);
    return grid_copy(&view, fault);
}

static grid_t *cut_whole_runs(cursor_t *cursor, limits_t limits, fault_t *fault)
{
    grid_t view = *cursor->grid;
    view.runs += cursor->run;
    size_t most = lesser(lesser(limits.spans / view.repeats, limits.entries), view.run_count - cursor->run);
    uint64_t most_bytes = limits.bytes / view.repeats, bytes = 0;
    size_t count = 0;
    while (count < most && bytes + view.runs[count].length <= most_bytes)
        bytes += view.runs[count++].length;
    view.run_count = count;
    view.bytes = bytes * view.repeats;
    pass_runs(cursor, count);
    return grid_copy(&view, fault);
}

grid_t *cursor_cut(cursor_t *cursor, limits_t limits, fault_t *fault)
{
    const grid_t *grid = cursor->grid;
    uint64_t length = grid->runs[cursor->run].length;
    if (cursor->within || length > limits.bytes)
        return cut_part_of_span(cursor, limits, fault);
    uint64_t most_spans = lesser(limits.bytes / length, limits.spans), inner = 1;
    for (int axis = grid->axis_count - 1; axis >= 0; axis--) {
        uint64_t count = grid->axes[axis].count;
        bool fits_whole = inner * count <= most_spans && count <= limits.entries;
        if (!fits_whole || cursor->repeat % (inner * count))
            return cut_part_of_axis(cursor, axis, inner, limits, fault);
        inner *= count;
    }
    return cut_whole_runs(cursor, limits, fault);
}
