"""Turning the scheduler's blocks into the block tables that an agent takes."""

from array import array
from collections import OrderedDict
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from kvfabric.engines.vllm.pool.groups import LayerGroup
from kvfabric.kv.block_table import BlockIds

STRIDE_BLOCKS = 128
"""A session's next turn is recognised by a block whose place is a multiple of this."""
MOST_STRIDES_A_TURN = 16

_id_of = attrgetter("block_id")
_is_null = attrgetter("is_null")


class BlockRun(NamedTuple):
    """One group's blocks of a sequence, from its block number `first` on."""

    first: int
    blocks: list[Any]


def _kernel_ids(group: LayerGroup, blocks: list[Any], kernel_block_size: int) -> "array[int]":
    """A kernel may take each of the scheduler's blocks as several smaller ones."""
    parts = group.spec.block_size // kernel_block_size
    if parts == 1:
        return array("I", list(map(_id_of, blocks)))
    firsts = np.fromiter(map(_id_of, blocks), np.uint32, len(blocks)) * np.uint32(parts)
    return array("I", np.add.outer(firsts, np.arange(parts, dtype=np.uint32)).tobytes())


def table_of(group: LayerGroup, run: BlockRun, tokens: int, kernel_block_size: int) -> BlockIds:
    """Return the kernel's blocks for a sequence's first `tokens`, given the scheduler's."""
    count = max(-(-tokens // group.spec.block_size) - run.first, 0)
    if group.kind == "state":  # Only the last block holds the state after those tokens.
        return [None if each.is_null else each.block_id for each in run.blocks[count - 1 : count]]
    blocks = run.blocks[:count]
    kept = blocks
    if any(map(_is_null, blocks)):
        kept = list(takewhile(lambda block: not block.is_null, reversed(blocks)))[::-1]
    ids = _kernel_ids(group, kept, kernel_block_size)
    if group.kind == "uncached":
        return ids.tolist()
    left_out = (run.first + len(blocks) - len(kept)) * group.spec.block_size // kernel_block_size
    table: list[int | None] = [None] * left_out
    table += ids
    return table


class _ReadBlocks(NamedTuple):
    blocks: list[Any]
    ids: "array[int]"


class EarlierTurns:
    """Keeps the tables of recent prefills, up to `most_blocks`. It belongs to vLLM's thread."""

    def __init__(self, most_blocks: int) -> None:
        self._room = most_blocks
        self._tables: OrderedDict[tuple[int, int, int], _ReadBlocks] = OrderedDict()

    def put(self, group: LayerGroup, read: _ReadBlocks) -> None:
        """Keep the table of a whole number of strides."""
        name = id(group), len(read.blocks), read.blocks[-1].block_id
        if name not in self._tables:
            self._tables[name] = read
            self._room -= len(read.blocks)
        while self._room < 0:
            self._room += len(self._tables.popitem(last=False)[1].blocks)

    def take(self, group: LayerGroup, blocks: list[Any]) -> _ReadBlocks | None:
        """Return a table that these blocks probably begin with."""
        counts = range(STRIDE_BLOCKS, len(blocks) + 1, STRIDE_BLOCKS)
        for count in reversed(counts[-MOST_STRIDES_A_TURN:]):
            read = self._tables.pop((id(group), count, blocks[count - 1].block_id), None)
            if read is not None:
                self._room += count
                return read
        return None


class GrowingTable:
    """The table of a prefill's full-attention group. It belongs to vLLM's scheduler thread.

    It reads only the blocks that were added since the last call, or since the session's last turn.
    """

    def __init__(
        self, group: LayerGroup, kernel_block_size: int, null_block: Any, earlier: EarlierTurns
    ) -> None:
        self._group = group
        self._kernel_block_size = kernel_block_size
        self._parts = group.spec.block_size // kernel_block_size
        self._null_id = null_block.block_id * self._parts
        self._earlier = earlier
        self._read: _ReadBlocks | None = None

    def of(self, blocks: list[Any], tokens: int) -> BlockIds:
        """Return the table for the first `tokens` in the blocks that the request has now."""
        read = self._read or self._earlier.take(self._group, blocks) or _ReadBlocks([], array("I"))
        new = blocks[len(read.blocks) :]
        read.blocks.extend(new)
        if read.blocks != blocks:  # vLLM has put another block in the place of one.
            read, new = _ReadBlocks(list(blocks), array("I")), blocks
        read.ids.extend(_kernel_ids(self._group, new, self._kernel_block_size))
        self._read = read
        ids = read.ids[: -(-tokens // self._group.spec.block_size) * self._parts]
        if self._null_id in np.asarray(ids):
            return table_of(self._group, BlockRun(0, blocks), tokens, self._kernel_block_size)
        return ids

    def leave_to_next_turn(self) -> None:
        """Give up the table. The next turn has all of its blocks but the last, if it hits."""
        read, self._read = self._read, None
        if read is not None and len(read.blocks) > STRIDE_BLOCKS:
            count = (len(read.blocks) - 1) // STRIDE_BLOCKS * STRIDE_BLOCKS
            del read.blocks[count:], read.ids[count * self._parts :]
            self._earlier.put(self._group, read)
