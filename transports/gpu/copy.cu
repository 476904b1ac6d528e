/* Copies any list of spans in one launch. The spans, laid end to end, are cut into tiles, and a
   warp takes a tile at a time: the work is even whether they are pages, gigabytes or a mix. */

typedef long long bytes_t;
struct span { bytes_t source, target, length; };
struct __align__(16) wide { unsigned long long low, high; };

#define WARP 32
#define TILE 8192
#define UNROLL 4

template <typename word>
__device__ void copy_words(char *to, const char *from, int length, int lane)
{
    word *__restrict__ target = (word *)to;
    const word *__restrict__ source = (const word *)from;
    int words = length / (int)sizeof(word), at = lane;
    /* Several loads before the first store keep the memory system busy. */
    for (; at + (UNROLL - 1) * WARP < words; at += UNROLL * WARP) {
        word loaded[UNROLL];
#pragma unroll
        for (int i = 0; i < UNROLL; i++)
            loaded[i] = source[at + i * WARP];
#pragma unroll
        for (int i = 0; i < UNROLL; i++)
            target[at + i * WARP] = loaded[i];
    }
    for (; at < words; at += WARP)
        target[at] = source[at];
}

/* Both addresses lie equally far from a boundary of `word`. */
template <typename word>
__device__ void copy_aligned(char *to, const char *from, int length, int lane)
{
    int head = (int)((0 - (unsigned long long)to) % sizeof(word));
    head = head < length ? head : length;
    int body_end = length - (length - head) % (int)sizeof(word);
    if (lane < head)
        to[lane] = from[lane];
    copy_words<word>(to + head, from + head, body_end - head, lane);
    if (body_end + lane < length)
        to[body_end + lane] = from[body_end + lane];
}

__device__ void copy_piece(char *to, const char *from, int length, int lane)
{
    unsigned long long askew = (unsigned long long)to ^ (unsigned long long)from;
    if (askew % sizeof(wide) == 0)
        copy_aligned<wide>(to, from, length, lane);
    else if (askew % sizeof(unsigned) == 0)
        copy_aligned<unsigned>(to, from, length, lane);
    else
        copy_words<char>(to, from, length, lane);
}

/* The first span that ends after `position`. With equal spans the guess is right. */
__device__ bytes_t span_at(const bytes_t *ends, bytes_t count, bytes_t position)
{
    bytes_t guess = position / (ends[count - 1] / count);
    if (guess < count && ends[guess] > position && (guess == 0 || ends[guess - 1] <= position))
        return guess;
    bytes_t low = 0, high = count - 1;
    while (low < high) {
        bytes_t middle = (low + high) / 2;
        if (ends[middle] > position)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* `table` holds `count` spans, none empty, and then the running total of their lengths. */
extern "C" __global__ void copy_spans(char *target, const char *source, const bytes_t *table,
                                      bytes_t count)
{
    const span *spans = (const span *)table;
    const bytes_t *ends = table + 3 * count, total = ends[count - 1];
    bytes_t warp = ((bytes_t)blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    bytes_t warps = (bytes_t)gridDim.x * blockDim.x / WARP;
    for (bytes_t tile = warp * TILE; tile < total; tile += warps * TILE) {
        bytes_t position = tile, tile_end = tile + TILE < total ? tile + TILE : total;
        for (bytes_t index = span_at(ends, count, tile); position < tile_end; index++) {
            span each = spans[index];
            bytes_t skipped = position - (ends[index] - each.length);
            bytes_t stop = ends[index] < tile_end ? ends[index] : tile_end;
            copy_piece(target + each.target + skipped, source + each.source + skipped,
                       (int)(stop - position), threadIdx.x % WARP);
            position = stop;
        }
    }
}
