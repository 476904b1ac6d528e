/* Streaming stores skip the read that an ordinary store makes of its cache line. */
#include "core.h"

#include <string.h>

static void copy_portable(char *to, const char *from, size_t length) { memcpy(to, from, length); }

void (*copy_streaming)(char *, const char *, size_t) = copy_portable;

#ifdef __x86_64__
#include <immintrin.h>

#define LINE 64
#define DEFINE_COPY(name, isa, vector, load, stream)                                    \
    __attribute__((target(isa))) static void name(char *to, const char *from, size_t length) \
    {                                                                                   \
        size_t head = -(uintptr_t)to % LINE;                                            \
        if (length < head + 4 * LINE) {                                                 \
            memcpy(to, from, length);                                                   \
            return;                                                                     \
        }                                                                               \
        size_t body_end = length - (length - head) % LINE;                              \
        if (head)                                                                       \
            memcpy(to, from, head);                                                     \
        _Pragma("GCC unroll 4")                                                         \
        for (size_t at = head; at < body_end; at += sizeof(vector))                     \
            stream((vector *)(to + at), load((const vector *)(from + at)));             \
        if (body_end < length)                                                          \
            memcpy(to + body_end, from + body_end, length - body_end);                  \
    }

DEFINE_COPY(copy_avx512, "avx512f", __m512i, _mm512_loadu_si512, _mm512_stream_si512)
DEFINE_COPY(copy_avx2, "avx2", __m256i, _mm256_loadu_si256, _mm256_stream_si256)
DEFINE_COPY(copy_sse2, "sse2", __m128i, _mm_loadu_si128, _mm_stream_si128)

void copy_fence(void) { _mm_sfence(); }
#else
void copy_fence(void) { atomic_thread_fence(memory_order_release); }
#endif

const char *copy_choose(const char *wanted)
{
    struct { const char *name; bool usable; void (*copy)(char *, const char *, size_t); } all[] = {
#ifdef __x86_64__
        {"avx512", __builtin_cpu_supports("avx512f"), copy_avx512},
        {"avx2", __builtin_cpu_supports("avx2"), copy_avx2},
        {"sse2", true, copy_sse2},
#endif
        {"portable", true, copy_portable},
    };
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
        if (all[i].usable && (!wanted || strcmp(wanted, all[i].name) == 0)) {
            copy_streaming = all[i].copy;
            return all[i].name;
        }
    }
    return NULL;
}

void copy_grid(const grid_t *grid, const memory_t *remote, const memory_t *local, bool streaming)
{
    void (*copy)(char *, const char *, size_t) = streaming ? copy_streaming : copy_portable;
    /* Listed first: between copies, the walk's own stores would queue behind the streaming ones. */
    struct iovec from[MAX_IOVECS], to[MAX_IOVECS];
    for (walk_t walk = walk_start(grid); walk.rest.length;) {
        size_t count = walk_take_pairs(&walk, remote, local, from, to, MAX_IOVECS);
        for (size_t i = 0; i < count; i++) {
            /* Hardware prefetch cannot guess the next page. */
            for (int line = 0; line < 4 && i + 1 < count; line++)
                __builtin_prefetch((char *)from[i + 1].iov_base + 64 * line);
            copy(to[i].iov_base, from[i].iov_base, to[i].iov_len);
        }
    }
    copy_fence();
}
