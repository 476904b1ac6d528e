"""From tokens in two block tables to the byte spans that copy one onto the other."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfabric.kv.layout import Layout
from kvfabric.transports import Spans

Offsets = NDArray[np.int64]


class Placed(NamedTuple):
    """A sequence in a pool: block `i` of the sequence is `table[i]` of the layout."""

    layout: Layout
    table: Offsets


def spans_between(
    source: Placed, target: Placed, layers: range, heads: range, tokens: range
) -> Spans:
    """The fewest regular spans that copy those tokens. `heads` counts over the whole model."""
    # Within a stretch of this many tokens neither side crosses a block.
    unit = math.gcd(source.layout.block_tokens, target.layout.block_tokens)
    start, stop = tokens.start, tokens.stop
    if source.layout.packing:
        start, stop = start // unit * unit, -(-stop // unit) * unit
    body_start = min(-(-start // unit) * unit, stop)
    body_stop = max(stop // unit * unit, body_start)
    stretches = [
        (np.array([start]), body_start - start),
        (np.arange(body_start, body_stop, unit), unit),
        (np.array([body_stop]), stop - body_stop),
    ]
    grids = [
        _grid(source, target, layers, heads, firsts, count)
        for firsts, count in stretches
        if count and firsts.size
    ]
    if len(grids) == 1:
        return Spans(*grids[0])
    if not grids:
        return Spans([], [], [])
    remote, local, lengths = zip(*grids, strict=True)
    return Spans(
        np.concatenate(remote), np.concatenate(local), np.repeat(lengths, [r.size for r in remote])
    )


def _grid(
    source: Placed, target: Placed, layers: range, heads: range, firsts: Offsets, count: int
) -> tuple[Offsets, Offsets, int]:
    """Equal spans for `count` tokens from each of `firsts`."""
    theirs, ours = source.layout, target.layout
    axes = [
        (count, theirs.token_stride, ours.token_stride),
        (len(heads), theirs.head_stride, ours.head_stride),
        (ours.parts, theirs.part_stride, ours.part_stride),
    ]
    length = ours.row_bytes
    remote, local = _corners(source, layers, heads, firsts), _corners(target, layers, heads, firsts)
    for size, remote_stride, local_stride in sorted(axes, key=lambda axis: axis[1]):
        if remote_stride == local_stride == length:
            length *= size
        elif size > 1:
            remote = np.add.outer(remote, np.arange(size) * remote_stride)
            local = np.add.outer(local, np.arange(size) * local_stride)
    return remote.ravel(), local.ravel(), length


def _corners(placed: Placed, layers: range, heads: range, firsts: Offsets) -> Offsets:
    layout = placed.layout
    block, token = np.divmod(firsts, layout.block_tokens)
    within_layer = placed.table[block] * layout.block_stride + token * layout.token_stride
    within_layer += (heads.start - layout.first_head) * layout.head_stride
    layer_offsets = np.array(layout.layer_offsets[layers.start : layers.stop], np.int64)
    corners: Offsets = np.add.outer(layer_offsets, within_layer)
    return corners
