#include "spans.h"

#include <stdlib.h>
#include <string.h>

memory_t *memory_new(const uint64_t *places, size_t count, fault_t *fault)
{
    memory_t *memory = malloc(sizeof *memory + (count + 1) * sizeof(buffer_t));
    if (!memory) {
        fail(fault, FAILED, "no memory for a list of %zu buffers", count);
        return NULL;
    }
    atomic_init(&memory->references, 1);
    memory->count = count;
    memory->size = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t address = places[2 * i], size = places[2 * i + 1];
        if (size == 0 || size >= LARGEST - memory->size) {
            fail(fault, FAILED, "buffer %zu is empty or too large", i);
            free(memory);
            return NULL;
        }
        memory->buffers[i] = (buffer_t){memory->size, (char *)address};
        memory->size += size;
    }
    memory->buffers[count] = (buffer_t){memory->size};
    return memory;
}

memory_t *memory_copy(const memory_t *memory)
{
    memory_t *copy = malloc(sizeof *copy + (memory->count + 1) * sizeof(buffer_t));
    if (!copy)
        return NULL;
    *copy = (memory_t){1, memory->count, memory->size};
    memcpy(copy->buffers, memory->buffers, (memory->count + 1) * sizeof(buffer_t));
    return copy;
}

memory_t *memory_hold(memory_t *memory)
{
    atomic_fetch_add(&memory->references, 1);
    return memory;
}

void memory_drop(memory_t *memory)
{
    if (memory && atomic_fetch_sub(&memory->references, 1) == 1)
        free(memory);
}

void memory_read(const memory_t *memory, uint64_t offset, void *into, uint64_t length)
{
    for (uint64_t done = 0, part; done < length; done += part) {
        part = length - done;
        const char *from = memory_at(memory, offset + done, &part);
        memcpy((char *)into + done, from, part);
    }
}

void memory_write(const memory_t *memory, uint64_t offset, const void *from, uint64_t length)
{
    for (uint64_t done = 0, part; done < length; done += part) {
        part = length - done;
        char *to = memory_at(memory, offset + done, &part);
        memcpy(to, (const char *)from + done, part);
    }
}
