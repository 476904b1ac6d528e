/* Copies a grid of spans between two lists of buffers in one launch. Each span is cut into tiles,
   and a group of 8 to 32 threads takes a tile at a time, so any number of blocks can do the work. */
#include "copy_plan.h"

/* Every load comes before the first store, which keeps PCIe and NVLink busy. The streaming hints
   keep the copy from pushing an engine's data out of the L2 cache. */
template <typename word>
__device__ void copy_words(bytes_t to, bytes_t from, unsigned length, unsigned lane, unsigned lanes)
{
    unsigned words = length / sizeof(word);
    for (unsigned first = lane; first < words; first += LANE_WORDS * lanes) {
        word held[LANE_WORDS];
#pragma unroll
        for (unsigned i = 0; i < LANE_WORDS; i++)
            if (first + i * lanes < words)
                held[i] = __ldcs((const word *)from + first + i * lanes);
#pragma unroll
        for (unsigned i = 0; i < LANE_WORDS; i++)
            if (first + i * lanes < words)
                __stcs((word *)to + first + i * lanes, held[i]);
    }
}

__device__ void copy_bytes(bytes_t to, bytes_t from, unsigned length, unsigned lane, unsigned lanes)
{
    for (unsigned at = lane; at < length; at += lanes)
        __stcs((unsigned char *)to + at, __ldcs((const unsigned char *)from + at));
}

/* Both addresses lie equally far from a boundary of `word`. */
template <typename word>
__device__ void copy_aligned(bytes_t to, bytes_t from, unsigned length, unsigned lane, unsigned lanes)
{
    unsigned head = (0 - to) % sizeof(word);
    head = head < length ? head : length;
    unsigned body_end = length - (length - head) % sizeof(word);
    copy_bytes(to, from, head, lane, lanes);
    copy_words<word>(to + head, from + head, body_end - head, lane, lanes);
    copy_bytes(to + body_end, from + body_end, length - body_end, lane, lanes);
}

__device__ void copy_stretch(bytes_t to, bytes_t from, unsigned length, unsigned lane, unsigned lanes)
{
    if ((to ^ from) % sizeof(uint4) == 0)
        copy_aligned<uint4>(to, from, length, lane, lanes);
    else if ((to ^ from) % sizeof(unsigned) == 0)
        copy_aligned<unsigned>(to, from, length, lane, lanes);
    else
        copy_words<unsigned char>(to, from, length, lane, lanes);
}

/* The run that a tile belongs to. Where the runs are equally long, the guess is right. */
__device__ const plan_run_t *run_of(const plan_run_t *runs, unsigned count, unsigned tile, unsigned guess)
{
    if (guess < count && runs[guess].first_tile <= tile && (guess + 1 == count || runs[guess + 1].first_tile > tile))
        return runs + guess;
    for (unsigned left = count; left > 1; left -= left / 2)
        runs += runs[left / 2].first_tile <= tile ? left / 2 : 0;
    return runs;
}

/* Returns the address of `offset`, and shortens `length` to the end of its buffer. */
__device__ bytes_t address_of(const plan_buffer_t *buffer, unsigned count, bytes_t offset, unsigned &length)
{
    for (unsigned left = count; left > 1; left -= left / 2)
        buffer += buffer[left / 2].start <= offset ? left / 2 : 0;
    bytes_t room = buffer[1].start - offset;
    length = room < length ? (unsigned)room : length;
    return buffer->address + (offset - buffer->start);
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
copy_grid(const plan_run_t *__restrict__ runs, const plan_t plan)
{
    const plan_shift_t *shifts_end = (const plan_shift_t *)(runs + plan.runs) + plan.shifts;
    const plan_buffer_t *sources = (const plan_buffer_t *)shifts_end;
    const plan_buffer_t *targets = sources + plan.source_buffers + 1;
    unsigned thread = blockIdx.x * BLOCK_THREADS + threadIdx.x, lane = thread % plan.lanes;
    unsigned groups = gridDim.x * BLOCK_THREADS / plan.lanes;
    unsigned tile_bytes = plan.lanes * LANE_BYTES, mean_tiles = plan.tiles / plan.runs;

    for (unsigned tile = thread / plan.lanes; tile < plan.tiles; tile += groups) {
        plan_run_t run = *run_of(runs, plan.runs, tile, tile / mean_tiles);
        unsigned span_tiles = ((unsigned)run.length + tile_bytes - 1) / tile_bytes;
        unsigned within_run = tile - (unsigned)run.first_tile;
        unsigned repeat = within_run / span_tiles, skipped = within_run % span_tiles * tile_bytes;
        bytes_t source = run.source + skipped, target = run.target + skipped;

        const plan_shift_t *shifts = shifts_end;
#pragma unroll
        for (int axis = PLAN_AXES - 1; axis >= 0; axis--) {
            unsigned count = plan.axis_counts[axis];
            if (count == 0)
                continue;
            shifts -= count;
            source += shifts[repeat % count].source;
            target += shifts[repeat % count].target;
            repeat /= count;
        }

        unsigned left = (unsigned)run.length - skipped;
        left = left < tile_bytes ? left : tile_bytes;
        while (left) { /* more than once only where a tile crosses from one buffer into the next */
            unsigned length = left;
            bytes_t from = address_of(sources, plan.source_buffers, source, length);
            bytes_t to = address_of(targets, plan.target_buffers, target, length);
            copy_stretch(to, from, length, lane, plan.lanes);
            source += length;
            target += length;
            left -= length;
        }
    }
}
