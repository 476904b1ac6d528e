#include "core.h"

#include <stdlib.h>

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
