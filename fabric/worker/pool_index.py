"""The blocks that a worker's pool has cached, as the routers and the controller know them."""

from kvfabric.cache.format.chunks import Label
from kvfabric.cache.manage.pool import Catalog
from kvfabric.kv.keys import Key, checkpoint_key, hints_of
from kvfabric.scheduler.scheduler import POOL
from kvfabric.worker.prefixes import KVEventBuffer


class PoolIndex:
    """Lists the pool's cached blocks, and reports changes. It belongs to the worker's loop."""

    def __init__(self, events: KVEventBuffer, *, has_checkpoints: bool = False) -> None:
        self.catalog = Catalog(has_checkpoints=has_checkpoints)
        self._events = events

    def add(self, label: Label) -> None:
        """Record a block whose KV has been written, and that later requests can find."""
        self.catalog.add(label)
        self._events.note(POOL, label.key, True)

    def add_all(self, labels: list[Label]) -> None:
        """Do what `add` does for many blocks, in less time."""
        for label in labels:
            self.catalog.add(label)
        self._events.note_hints(POOL, hints_of([label.key for label in labels]), ())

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
