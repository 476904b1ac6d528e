"""From tokens in two block tables to the grids of spans that copy one onto the other."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfabric.kv.layout import Layout
from kvfabric.transports import Spans

Offsets = NDArray[np.int64]
Axis = tuple[Offsets, Offsets]


class SequenceInPool(NamedTuple):
    """Says where a sequence lies in a pool: its block `skipped + i` is the pool's `table[i]`."""

    layout: Layout
    table: Offsets
    skipped: int = 0


def spans_between(
    source: SequenceInPool, target: SequenceInPool, layers: range, heads: range, tokens: range
) -> Spans:
    """Return the spans that copy those tokens. `layers` and `heads` count over all ranks.

    They are a grid of layers, blocks and the spans within a block. A first or last block that is
    wanted only in part has other spans, and so a grid of its own.
    """
    # Within a stretch of this many tokens neither side crosses a block.
    unit = math.gcd(source.layout.block_tokens, target.layout.block_tokens)
    whole = target.layout.whole_tokens
    start, stop = tokens.start // whole * whole, -(-tokens.stop // whole) * whole
    if target.layout.engine_block_tokens:
        source = _padded(source, tokens.stop, stop)
    body_start = min(-(-start // unit) * unit, stop)
    body_stop = max(stop // unit * unit, body_start)

    layer_axis = _layer_offsets(source.layout, layers), _layer_offsets(target.layout, layers)
    grids = []
    for part in (range(start, body_start), range(body_start, body_stop), range(body_stop, stop)):
        if not part:
            continue
        stretch_tokens = min(len(part), unit)
        firsts = part[::stretch_tokens]
        block_axis = (
            _stretch_offsets(source, heads, firsts),
            _stretch_offsets(target, heads, firsts),
        )
        rows = target.layout.rows_for(stretch_tokens)
        inner_axes, length = _axes_within_block(source.layout, target.layout, len(heads), rows)
        grids.append(([layer_axis, block_axis, *inner_axes], length))
    return Spans._of_grids(grids)


def _padded(source: SequenceInPool, tokens: int, stop: int) -> SequenceInPool:
    """Repeat the last block up to `stop`. What follows the `tokens` need only be KV of its type."""
    layout, length = source.layout, source.skipped + len(source.table)
    missing = layout.blocks_for(stop) - length
    if missing <= 0 or layout.blocks_for(tokens) > length:
        return source
    return source._replace(table=np.pad(source.table, (0, missing), mode="edge"))


def _layer_offsets(layout: Layout, layers: range) -> Offsets:
    first = layers.start - layout.first_layer
    return _as_array(layout.layer_offsets)[first : first + len(layers)]


@lru_cache(maxsize=256)
def _as_array(offsets: tuple[int, ...]) -> Offsets:
    return np.array(offsets, np.int64)


def _stretch_offsets(placed: SequenceInPool, heads: range, firsts: range) -> Offsets:
    """Return where, within a layer, the first of `heads` lies for each of those tokens."""
    layout = placed.layout
    if firsts.start < placed.skipped * layout.block_tokens:
        raise IndexError("the block table begins after the tokens do")
    if firsts.step == layout.block_tokens:
        # Whole blocks are the usual case, and a long prompt has thousands of them.
        first_block = firsts.start // layout.block_tokens - placed.skipped
        blocks = placed.table[first_block : first_block + len(firsts)]
        if len(blocks) < len(firsts):
            raise IndexError("the block table ends before the tokens do")
        offsets = blocks * layout.block_stride
    else:
        places, tokens = np.divmod(
            np.arange(firsts.start, firsts.stop, firsts.step), layout.block_tokens
        )
        blocks = placed.table[places - placed.skipped]
        offsets = blocks * layout.block_stride + tokens * layout.token_stride
    if heads.start != layout.first_head:
        offsets += (heads.start - layout.first_head) * layout.head_stride
    return offsets


def _axes_within_block(
    theirs: Layout, ours: Layout, heads: int, rows: int
) -> tuple[list[Axis], int]:
    """Return the axes within a stretch of tokens, and the length of each span."""
    axes, length = [], ours.row_bytes
    for remote_stride, local_stride, count in sorted(
        [
            (theirs.token_stride, ours.token_stride, rows),
            (theirs.head_stride, ours.head_stride, heads),
            (theirs.part_stride, ours.part_stride, ours.parts),
        ]
    ):
        if remote_stride == local_stride == length:
            length *= count
        elif count > 1:
            axes.append((_steps(count, remote_stride), _steps(count, local_stride)))
    return axes, length


@lru_cache(maxsize=256)
def _steps(count: int, stride: int) -> Offsets:
    return np.arange(count) * stride
