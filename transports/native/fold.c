/* Finding the grid in a flat list of spans, as engines give them for paged KV. */
#include "spans.h"

#include <stdlib.h>
#include <string.h>

/* A shorter list costs less than the search. */
#define FEWEST_SPANS 64
/* How many evenly spaced spans become one run of a grid. */
#define GROUP 16

static bool same_step(const span_t *one, const span_t *other)
{
    return one[0].remote - one[-1].remote == other[0].remote - other[-1].remote &&
           one[0].local - one[-1].local == other[0].local - other[-1].local;
}

static shift_t least_of(const span_t *spans, size_t count, size_t stride)
{
    shift_t least = {UINT64_MAX, UINT64_MAX};
    for (const span_t *span = spans; count--; span += stride)
        least = (shift_t){lesser(least.remote, span->remote), lesser(least.local, span->local)};
    return least;
}

/* ---- a pattern that repeats: the same pages in each layer, or the same tokens in each page ---- */

static bool repeats_at(const span_t *spans, size_t period, size_t i, bool starts_period)
{
    return spans[i].length == spans[i - period].length && (starts_period || same_step(spans + i, spans + i - period));
}

/* What refuted one period mostly refutes the next too, so `doubt` is looked at first. */
static bool has_period(const span_t *spans, size_t count, size_t period, size_t *doubt)
{
    if (*doubt >= period && !repeats_at(spans, period, *doubt, *doubt % period == 0))
        return false;
    for (size_t start = period; start < count; start += period)
        for (size_t i = start; i < start + period; i++)
            if (!repeats_at(spans, period, i, i == start)) {
                *doubt = i;
                return false;
            }
    return true;
}

/* The period that leaves the fewest entries, or 0. */
static size_t best_period(const span_t *spans, size_t count)
{
    size_t root = 1, doubt = 0;
    while ((root + 1) * (root + 1) <= count)
        root++;
    for (size_t factor = root; factor > 1; factor--) {
        if (count % factor)
            continue;
        if (has_period(spans, count, factor, &doubt))
            return factor;
        if (has_period(spans, count, count / factor, &doubt))
            return count / factor;
    }
    return 0;
}

static bool has_one_length(const span_t *spans, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if (spans[i].length != spans[0].length)
            return false;
    return true;
}

/* The runs are the periods, which keeps the list's order. But only runs have lengths of their own. */
static grid_t *fold_periods(const span_t *spans, size_t count, size_t period, fault_t *fault)
{
    bool keeps_order = has_one_length(spans, period);
    size_t run_count = keeps_order ? count / period : period, run_stride = keeps_order ? period : 1;
    size_t shift_count = count / run_count, shift_stride = keeps_order ? 1 : period;
    grid_t *grid = grid_new(run_count, 1, &(axis_t){shift_count}, fault);
    if (!grid)
        return NULL;
    shift_t least = least_of(spans, shift_count, shift_stride);
    for (size_t i = 0; i < shift_count; i++)
        grid->axes[0].shifts[i] = (shift_t){spans[i * shift_stride].remote - least.remote,
                                            spans[i * shift_stride].local - least.local};
    for (size_t i = 0; i < run_count; i++) {
        grid->runs[i] = spans[i * run_stride];
        grid->runs[i].remote -= grid->axes[0].shifts[0].remote;
        grid->runs[i].local -= grid->axes[0].shifts[0].local;
    }
    return grid;
}

/* ---- stretches of any length with one stride, as when a page has a single token ---- */

static bool is_like(const span_t *one, const span_t *other)
{
    return same_step(one, other) && one[0].length == other[0].length && one[-1].length == other[0].length;
}

/* A span whose step most others share, if most share any. This is Boyer and Moore's vote. */
static const span_t *typical_span(const span_t *spans, size_t count)
{
    const span_t *typical = NULL;
    for (size_t i = 1, lead = 0; i < count; i++) {
        typical = lead ? typical : spans + i;
        lead += !lead || is_like(spans + i, typical) ? 1 : -1;
    }
    return typical;
}

/* Returns a grid of the whole groups and a list of what is left over, or NULL if there is no group. */
static grid_t *fold_strides(const span_t *spans, size_t count, fault_t *fault)
{
    const span_t *typical = typical_span(spans, count);
    grid_t *grid = grid_new(count / GROUP, 1, &(axis_t){GROUP}, fault);
    grid_t *rest = grid ? grid_new(count, 0, NULL, fault) : NULL;
    if (!rest) {
        free(grid);
        return NULL;
    }
    grid->run_count = rest->run_count = 0;
    shift_t *shifts = grid->axes[0].shifts;
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < lesser(count, first + GROUP) && is_like(spans + end, typical);)
            end++;
        if (end - first < GROUP) {
            memcpy(rest->runs + rest->run_count, spans + first, (end - first) * sizeof(span_t));
            rest->run_count += end - first;
            continue;
        }
        shift_t least = least_of(spans + first, 2, GROUP - 1);
        for (size_t i = 0; !grid->run_count && i < GROUP; i++)
            shifts[i] = (shift_t){spans[first + i].remote - least.remote, spans[first + i].local - least.local};
        grid->runs[grid->run_count++] = (span_t){least.remote, least.local, typical->length};
    }
    grid->next = grid->run_count && rest->run_count ? rest : NULL;
    if (!grid->next)
        free(rest);
    if (grid->run_count)
        return grid;
    free(grid);
    return NULL;
}

grid_t *grid_fold(const grid_t *flat, fault_t *fault)
{
    if (flat->axis_count || flat->run_count < FEWEST_SPANS)
        return NULL;
    size_t period = best_period(flat->runs, flat->run_count);
    return period ? fold_periods(flat->runs, flat->run_count, period, fault)
                  : fold_strides(flat->runs, flat->run_count, fault);
}
