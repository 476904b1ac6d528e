/* Making grids. Everything here costs as much as the axes are long, not as much as their product. */
#include "spans.h"

#include <stdlib.h>
#include <string.h>

static bool too_large(fault_t *fault) { return fail(fault, FAILED, "the spans are too large"); }

/* False if the product would reach LARGEST. */
static bool multiply(uint64_t *product, uint64_t factor)
{
    return !__builtin_mul_overflow(*product, factor, product) && *product < LARGEST;
}

grid_t *grid_new(size_t run_count, int axis_count, const axis_t *axes_like, fault_t *fault)
{
    size_t shift_count = 0;
    uint64_t repeats = 1;
    for (int axis = 0; axis < axis_count; axis++) {
        shift_count += axes_like[axis].count;
        if (!multiply(&repeats, axes_like[axis].count)) {
            too_large(fault);
            return NULL;
        }
    }
    grid_t *grid = malloc(sizeof *grid + run_count * sizeof(span_t) + shift_count * sizeof(shift_t));
    if (!grid) {
        fail(fault, FAILED, "no memory for %zu spans", run_count + shift_count);
        return NULL;
    }
    *grid = (grid_t){.run_count = run_count, .runs = (span_t *)(grid + 1), .axis_count = axis_count,
                     .repeats = repeats};
    shift_t *shifts = (shift_t *)(grid->runs + run_count);
    for (int axis = 0; axis < axis_count; shifts += axes_like[axis++].count)
        grid->axes[axis] = (axis_t){axes_like[axis].count, shifts};
    return grid;
}

grid_t *grid_copy(const grid_t *grid, fault_t *fault)
{
    grid_t *copy = grid_new(grid->run_count, grid->axis_count, grid->axes, fault);
    if (!copy)
        return NULL;
    copy->bytes = grid->bytes;
    memcpy(copy->runs, grid->runs, grid->run_count * sizeof(span_t));
    for (int axis = 0; axis < grid->axis_count; axis++)
        memcpy(copy->axes[axis].shifts, grid->axes[axis].shifts, grid->axes[axis].count * sizeof(shift_t));
    return copy;
}

grid_t *grid_of_spans(columns_t columns, const int64_t *lengths, bool one_length, fault_t *fault)
{
    grid_t *grid = grid_new(columns.count, 0, NULL, fault);
    if (!grid)
        return NULL;
    size_t kept = 0;
    uint64_t bytes = 0;
    for (size_t i = 0; i < columns.count; i++) {
        span_t span = {columns.remote[i], columns.local[i], lengths[one_length ? 0 : i]};
        if ((span.remote | span.local | span.length | bytes) >= LARGEST) {
            fail(fault, FAILED, "span %zu is negative or too large: remote %ld, local %ld, length %ld",
                 i, (long)span.remote, (long)span.local, (long)span.length);
            kept = 0;
            break;
        }
        bytes += span.length;
        if (span.length)
            kept = add_run(grid->runs, kept, span);
    }
    grid->run_count = kept;
    if (kept)
        return grid;
    free(grid);
    return NULL;
}

static bool check_axis(columns_t axis, int number, fault_t *fault)
{
    for (size_t i = 0; i < axis.count; i++)
        if ((uint64_t)(axis.remote[i] | axis.local[i]) >= LARGEST)
            return fail(fault, FAILED, "entry %zu of axis %d is negative or too large: remote %ld, local %ld",
                        i, number, (long)axis.remote[i], (long)axis.local[i]);
    return true;
}

/* How many runs are left of an axis when neighbours merge. It stops counting at `most`. */
static size_t count_runs(columns_t axis, int64_t length, size_t most)
{
    size_t runs = 1;
    for (size_t i = 1; i < axis.count && runs < most; i++)
        runs += axis.remote[i] - axis.remote[i - 1] != length || axis.local[i] - axis.local[i - 1] != length;
    return runs;
}

static void remove_axis(columns_t *axes, int *count, int axis)
{
    for (--*count; axis < *count; axis++)
        axes[axis] = axes[axis + 1];
}

/* An axis that merges into one run only moves and lengthens the span. Returns how many are left. */
static int fold_axes(columns_t *axes, int count, span_t *span, fault_t *fault)
{
    for (int axis = 0; axis < count; axis++) {
        if (count_runs(axes[axis], span->length, 2) > 1)
            continue;
        span->remote += axes[axis].remote[0];
        span->local += axes[axis].local[0];
        if (!multiply(&span->length, axes[axis].count))
            return too_large(fault);
        remove_axis(axes, &count, axis);
        axis = -1; /* the longer span may let an earlier axis merge */
    }
    return count;
}

/* Longest first. A slice takes a part of the first axes and all of the last, which are short. */
static void sort_axes(columns_t *axes, int count)
{
    for (int sorted = 1; sorted < count; sorted++) {
        columns_t moving = axes[sorted];
        int place = sorted;
        for (; place && axes[place - 1].count < moving.count; place--)
            axes[place] = axes[place - 1];
        axes[place] = moving;
    }
}

/* Only one axis can have lengths of its own, so it is the one that gains most by merging. */
static int axis_for_runs(const columns_t *axes, int count, int64_t length)
{
    int best = 0;
    double best_gain = 1;
    for (int axis = 0; axis < count; axis++) {
        double gain = (double)axes[axis].count / count_runs(axes[axis], length, SIZE_MAX);
        if (gain > best_gain) {
            best = axis;
            best_gain = gain;
        }
    }
    return best;
}

grid_t *grid_of_axes(const columns_t *given, int count, int64_t length, fault_t *fault)
{
    static const int64_t zero = 0;
    columns_t axes[MAX_AXES + 1];
    bool is_empty = length == 0;
    if ((uint64_t)length >= LARGEST) {
        fail(fault, FAILED, "the length %ld is negative or too large", (long)length);
        return NULL;
    }
    for (int axis = 0; axis < count; axis++) {
        axes[axis] = given[axis];
        is_empty |= axes[axis].count == 0;
        if (!check_axis(axes[axis], axis, fault))
            return NULL;
    }
    if (is_empty)
        return NULL;

    span_t span = {.length = length};
    count = fold_axes(axes, count, &span, fault);
    if (fault->outcome != OK)
        return NULL;
    if (count == 0)
        axes[count++] = (columns_t){&zero, &zero, 1};
    sort_axes(axes, count);
    int chosen = axis_for_runs(axes, count, span.length);
    columns_t runs = axes[chosen];
    remove_axis(axes, &count, chosen);

    axis_t shape[MAX_AXES];
    for (int axis = 0; axis < count; axis++)
        shape[axis].count = axes[axis].count;
    grid_t *grid = grid_new(runs.count, count, shape, fault);
    if (!grid)
        return NULL;
    size_t kept = 0;
    for (size_t i = 0; i < runs.count; i++)
        kept = add_run(grid->runs, kept,
                       (span_t){span.remote + runs.remote[i], span.local + runs.local[i], span.length});
    grid->run_count = kept;
    for (int axis = 0; axis < count; axis++)
        for (size_t i = 0; i < axes[axis].count; i++)
            grid->axes[axis].shifts[i] = (shift_t){axes[axis].remote[i], axes[axis].local[i]};
    return grid;
}

bool grid_measure(grid_t *grid, shift_t *ends, fault_t *fault)
{
    shift_t end = {0};
    uint64_t bytes = 0, all_bits = 0;
    for (size_t i = 0; i < grid->run_count; i++) {
        span_t run = grid->runs[i];
        bytes += run.length;
        all_bits |= run.remote | run.local | run.length | bytes;
        end.remote = greater(end.remote, run.remote + run.length);
        end.local = greater(end.local, run.local + run.length);
    }
    for (int axis = 0; axis < grid->axis_count; axis++) {
        shift_t furthest = {0};
        for (size_t i = 0; i < grid->axes[axis].count; i++) {
            furthest.remote = greater(furthest.remote, grid->axes[axis].shifts[i].remote);
            furthest.local = greater(furthest.local, grid->axes[axis].shifts[i].local);
        }
        all_bits |= furthest.remote | furthest.local;
        end.remote += furthest.remote;
        end.local += furthest.local;
    }
    if (all_bits >= LARGEST || !multiply(&bytes, grid->repeats))
        return too_large(fault);
    grid->bytes = bytes;
    *ends = (shift_t){greater(ends->remote, end.remote), greater(ends->local, end.local)};
    return true;
}

void grid_pack(grid_t *grid, side_t side, uint64_t start)
{
    uint64_t stride = 0;
    for (span_t *run = grid->runs; run < grid->runs + grid->run_count; stride += run++->length)
        *(side == REMOTE ? &run->remote : &run->local) = start + stride;
    for (int axis = grid->axis_count - 1; axis >= 0; stride *= grid->axes[axis--].count) {
        shift_t *shifts = grid->axes[axis].shifts;
        for (size_t i = 0; i < grid->axes[axis].count; i++)
            *(side == REMOTE ? &shifts[i].remote : &shifts[i].local) = i * stride;
    }
}

void grid_swap_sides(grid_t *grid)
{
    for (span_t *run = grid->runs; run < grid->runs + grid->run_count; run++)
        *run = (span_t){run->local, run->remote, run->length};
    for (axis_t *axis = grid->axes; axis < grid->axes + grid->axis_count; axis++)
        for (shift_t *shift = axis->shifts; shift < axis->shifts + axis->count; shift++)
            *shift = (shift_t){shift->local, shift->remote};
}
