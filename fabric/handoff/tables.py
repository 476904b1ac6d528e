"""Checking the blocks and tokens that a caller names, against the layouts of its pool."""

import operator
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvfabric.base.errors import UsageError
from kvfabric.control.handoff import Terms
from kvfabric.handoff.pools import LocalPool
from kvfabric.handoff.streaming import Destination
from kvfabric.kv.block_table import FEW_BLOCKS, BlockIds, BlockTable
from kvfabric.kv.layout import Layout
from kvfabric.transports.events import fence_now

MAX_METADATA_BYTES = 1 << 20

Blocks = BlockIds | Sequence[BlockIds]
"""One sequence's block ids, or a list of such ids for each KV group."""


def terms_of(
    layouts: list[Layout],
    blocks: Blocks,
    tokens: int | None,
    key: bytes,
    metadata: bytes,
    growing: bool,
) -> Terms:
    """Return an offer's terms. Without `tokens`, it offers as many as its blocks hold."""
    check_bytes(key=key, metadata=metadata)
    tables = _tables_of(blocks, layouts)
    room = _room_in(tables, layouts)
    if tokens is None:
        if growing and room is not None:
            raise UsageError("a growing offer must say how many `tokens` it will have")
        return Terms(key, room or 0, tables, growing, metadata)
    tokens = token_count(tokens)
    if not growing and room is not None and tokens > room:
        raise UsageError(
            f"the blocks hold {room} tokens, not {tokens}. If more will follow, pass growing=True."
        )
    return Terms(key, tokens, tables, growing, metadata)


def destination_in(
    pool: LocalPool | None, blocks: Blocks, tokens: range | None, after: Any
) -> Destination:
    """Return a load's destination. Call this on the thread whose GPU work the load must follow."""
    if pool is None:
        raise UsageError("this agent has no memory to load into. Load with each rank's own agent.")
    tables = _tables_of(blocks, pool.layouts)
    for table in tables:
        words = memoryview(table.packed).cast("I")
        if len(words) <= FEW_BLOCKS and len(set(words)) == len(words):
            continue
        ids = np.sort(table.ids)
        repeated = ids[1:][ids[1:] == ids[:-1]]
        if repeated.size:
            raise UsageError(f"block {repeated[0]} is named twice, so one load would be lost")
    if tokens is not None:
        if not isinstance(tokens, range) or tokens.step != 1 or tokens.start < 0:
            raise UsageError(
                f"`tokens` must be a range of positions, such as range(64): {tokens!r}"
            )
        room = _room_in(tables, pool.layouts)
        if room is None and tokens.start > 0:
            raise UsageError("without a `token_axis` blocks move whole, so no token can be skipped")
        if tokens and room is not None and tokens.stop > room:
            raise UsageError(f"the blocks hold {room} tokens, not {tokens.stop}")
    return Destination(tables, tokens, fence_now(after, pool.region.memory.gpu))


def token_count(tokens: int) -> int:
    """Return a caller's count of tokens as a plain int, or refuse it."""
    if not hasattr(tokens, "__index__") or not 0 <= operator.index(tokens) < 1 << 31:
        raise UsageError(f"`tokens` must be a count of tokens, not {tokens!r}")
    return operator.index(tokens)


def check_bytes(**values: object) -> None:
    """Refuse any of the named arguments that is not a short string of bytes."""
    for name, value in values.items():
        if not isinstance(value, bytes):
            raise UsageError(f"`{name}` must be bytes, not {type(value).__name__}")
        if len(value) > MAX_METADATA_BYTES:
            raise UsageError(f"`{name}` may have {MAX_METADATA_BYTES} bytes, not {len(value)}")


def _tables_of(blocks: Any, layouts: list[Layout]) -> list[BlockTable]:
    if not _is_sequence(blocks):
        raise UsageError(f"`blocks` must be a list of block ids, not {type(blocks).__name__}")
    is_nested = len(blocks) > 0 and _is_sequence(blocks[0])
    by_group = blocks if is_nested else [blocks]
    if len(by_group) != len(layouts) or not all(map(_is_sequence, by_group)):
        raise UsageError(f"`blocks` must hold a list of ids for each of {len(layouts)} KV groups")
    return [
        BlockTable.of(ids.tolist() if _is_on_a_device(ids) else ids, layout.blocks)
        for ids, layout in zip(by_group, layouts, strict=True)
    ]


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | range | array) or getattr(value, "ndim", 0) > 0


def _room_in(tables: list[BlockTable], layouts: list[Layout]) -> int | None:
    """Return how many tokens the tables hold, or None if no group has a token axis."""
    rooms = [
        table.length * layout.block_tokens
        for table, layout in zip(tables, layouts, strict=True)
        if layout.has_token_axis
    ]
    return min(rooms, default=None)


def _is_on_a_device(ids: object) -> bool:
    return hasattr(ids, "__cuda_array_interface__")
