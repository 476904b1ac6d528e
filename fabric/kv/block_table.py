"""A sequence's block table, in the packed form that is checked once and sent to peers."""

import struct
from array import array
from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import UsageError

BlockIds = Sequence[int | None]
"""A sequence's blocks in order. Leading Nones stand for blocks that are left out."""

FEW_BLOCKS = 256
"""Up to this many ids, plain Python checks a table sooner than NumPy does."""


class BlockTable(msgspec.Struct, frozen=True):
    """The blocks that hold one sequence in one KV group's pool.

    The first `skipped` blocks of the sequence are left out, as those behind a sliding window are.
    `packed` holds the ids of the others, as little-endian 32-bit numbers.
    """

    skipped: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
    packed: bytes

    def __post_init__(self) -> None:
        if len(self.packed) % 4:
            raise ValueError("a block table must hold whole block ids")

    @classmethod
    def of(cls, blocks: BlockIds, pool_blocks: int) -> Self:
        """Pack a caller's block ids, and refuse any that a pool of that many blocks lacks."""
        skipped = blocks.count(None) if isinstance(blocks, list | tuple) else 0
        is_short_list = isinstance(blocks, list) and skipped < len(blocks) <= FEW_BLOCKS
        if is_short_list and set(map(type, blocks[skipped:])) == {int}:
            kept: Any = blocks[skipped:]
            if min(kept) >= 0 and max(kept) < pool_blocks:
                return cls(skipped, struct.pack(f"<{len(kept)}I", *kept))
        if isinstance(blocks, array) and blocks.typecode == "I":  # It is packed already.
            packed = blocks.tobytes()
            if np.frombuffer(packed, "<u4").max(initial=0) < pool_blocks:
                return cls(0, packed)
        try:
            ids = np.asarray(blocks[skipped:])
        except ValueError:  # The list has lists in it.
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise UsageError("block ids must be a list of integers, with None only at its start")
        outside = ids[(ids < 0) | (ids >= pool_blocks)]
        if outside.size:
            raise UsageError(f"there is no block {outside[0]}: the pool has {pool_blocks} blocks")
        return cls(skipped, ids.astype("<u4").tobytes())

    @property
    def ids(self) -> NDArray[np.int64]:
        """The ids of the blocks that follow the skipped ones."""
        return np.frombuffer(self.packed, "<u4").astype(np.int64)

    @property
    def length(self) -> int:
        """The number of the sequence's blocks, the skipped ones included."""
        return self.skipped + len(self.packed) // 4

    def extends(self, earlier: "BlockTable") -> bool:
        """Tell whether every block of an earlier table has kept its place in this one."""
        if not earlier.packed:
            return True
        return self.skipped == earlier.skipped and self.packed.startswith(earlier.packed)
