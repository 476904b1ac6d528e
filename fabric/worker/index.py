"""The prefixes in an engine's pool, as the router and the cache's controller know them."""

from collections import OrderedDict

from kvfabric.cache.catalog import Catalog, Label
from kvfabric.kv.keys import Key, checkpoint_key
from kvfabric.scheduler.scheduler import POOL
from kvfabric.worker.events import KVEventBuffer

_REMEMBERED_POOLS = 4
"""Evictions are remembered until this many times the pool's blocks have followed them."""


class PoolIndex:
    """Lists the pool's cached blocks, and reports changes. It belongs to the worker's loop."""

    def __init__(
        self, events: KVEventBuffer, blocks: int, *, has_checkpoints: bool = False
    ) -> None:
        self.catalog = Catalog(has_checkpoints=has_checkpoints)
        self._events = events
        self._evicted: OrderedDict[Key, None] = OrderedDict()
        self._most_evicted = _REMEMBERED_POOLS * blocks

    def add(self, label: Label) -> None:
        """Record a block whose KV has been written, and that later requests can find."""
        self.catalog.add(label)
        self._evicted.pop(label.key, None)
        self._events.note(POOL, label.key, True)

    def remove(self, key: Key) -> bool:
        """Forget a block, and tell whether it was listed."""
        if self.catalog.remove(key) is None:
            return False
        self._events.note(POOL, key, False)
        return True

    def note_checkpoint(self, key: Key, *, is_held: bool) -> None:
        """Record that the pool has the checkpoint at the end of a block, or no longer has it."""
        if is_held:
            self.catalog.checkpoints.add(key)
        else:
            self.catalog.checkpoints.discard(key)
        self._events.note(POOL, checkpoint_key(key), is_held)

    def note_eviction(self, key: Key) -> None:
        """Forget a block that the engine has given up for lack of room."""
        if self.remove(key):
            self._evicted[key] = None
            if len(self._evicted) > self._most_evicted:
                self._evicted.popitem(last=False)

    def was_evicted(self, key: Key) -> bool:
        """Tell whether the engine has lately given that block up."""
        return key in self._evicted
