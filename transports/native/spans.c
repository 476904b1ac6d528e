#include "core.h"

#include <stdlib.h>
#include <string.h>

/* Far beyond any memory, and small enough that sums of offsets and lengths cannot overflow. */
#define LARGEST ((uint64_t)1 << 56)

table_t *table_new(const int64_t *remote, const int64_t *local, const int64_t *length,
                   bool one_length, size_t count, fault_t *fault)
{
    table_t *table = malloc(sizeof *table + count * sizeof(span_t));
    if (!table) {
        fail(fault, FAILED, "no memory for %zu spans", count);
        return NULL;
    }
    span_t *last = NULL;
    size_t kept = 0;
    uint64_t bytes = 0, remote_end = 0, local_end = 0;
    for (size_t i = 0; i < count; i++) {
        span_t span = {remote[i], local[i], length[one_length ? 0 : i]};
        if ((span.remote | span.local | span.length | bytes) >= LARGEST) {
            fail(fault, FAILED, "span %zu is negative or too large: remote %ld, local %ld, length %ld",
                 i, (long)span.remote, (long)span.local, (long)span.length);
            free(table);
            return NULL;
        }
        if (span.length == 0)
            continue;
        bytes += span.length;
        if (span.remote + span.length > remote_end)
            remote_end = span.remote + span.length;
        if (span.local + span.length > local_end)
            local_end = span.local + span.length;
        if (last && last->remote + last->length == span.remote &&
            last->local + last->length == span.local)
            last->length += span.length;
        else
            *(last = &table->spans[kept++]) = span;
    }
    atomic_init(&table->references, 1);
    table->count = kept;
    table->bytes = bytes;
    table->remote_end = remote_end;
    table->local_end = local_end;
    return table;
}

void table_drop(table_t *table)
{
    if (atomic_fetch_sub(&table->references, 1) == 1)
        free(table);
}

void table_copy(const table_t *table, const char *from, char *to, uint64_t start, uint64_t stop,
                bool gathers)
{
#define PACKED(span) (gathers ? (span)->local : (span)->remote)
    const span_t *span = table->spans, *end = span + table->count;
    for (size_t left = table->count; left > 1; left -= left / 2)
        if (PACKED(span + left / 2) <= start)
            span += left / 2;
    for (uint64_t at = start, size; span < end && at < stop; span++, at += size) {
        uint64_t skipped = at - PACKED(span);
        size = span->length - skipped < stop - at ? span->length - skipped : stop - at;
        if (gathers)
            memcpy(to + (at - start), from + span->remote + skipped, size);
        else
            copy_streaming(to + span->local + skipped, from + (at - start), size);
    }
    copy_fence();
}
