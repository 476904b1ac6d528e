"""Simulates a pool or a tier, with the real code for eviction."""

from typing import Any

from kvfabric.kv.keys import Key
from kvfabric.kv.pool import BlockPool


class SimulatedCache:
    """A cache of a trace's blocks, which remembers what it has yet to tell the scheduler."""

    def __init__(self, name: str, blocks: int, bytes_per_s: float = float("inf")) -> None:
        self.name = name
        self.bytes_per_s = bytes_per_s
        self.holders: list[str] = []
        """The workers that can load from it."""
        self._changes: dict[Any, bool] = {}
        self.pool = BlockPool(blocks, on_findable=self._changes.__setitem__)

    def count(self, keys: list[Key]) -> int:
        """Count the leading blocks of a prompt that are here."""
        return len(self.pool.match(keys))

    def store(self, keys: list[Key]) -> None:
        """Keep as many of a prompt's leading blocks as fit. Those that are here count as hits."""
        keys = keys[: self.pool.total]
        blocks = self.pool.reserve(len(keys), keys)
        assert blocks
        blocks.publish(keys)
        blocks.release()

    def take_changes(self) -> tuple[list[int], list[int]]:
        """Return the blocks that have come, and those that have gone, since the last call."""
        added = [key for key, is_held in self._changes.items() if is_held]
        removed = [key for key, is_held in self._changes.items() if not is_held]
        self._changes.clear()
        return added, removed
