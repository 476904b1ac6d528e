"""The rule of eviction. `Eviction` applies it to the built-in engine's blocks, and in simulations.

A tier applies it in SQL, in `Index.evict`, and shares only `Grace`.

The rule is LRU, except that what has been asked for again gets a grace: conversations that have
come back once tend to come back. The grace tunes itself. It grows when such entries are missed
just after their eviction, and shrinks when the others are, so at worst this is LRU.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

REMEMBERED = 8
"""Evicted keys are remembered, up to this many times the capacity."""
_STEP = 2
_LONG_AGO = -1

Key = TypeVar("Key", bound=Hashable)


class Grace:
    """The head start of entries that have returned, in stored entries. It tunes itself."""

    def __init__(self, capacity: int) -> None:
        self.value = float(capacity)
        self._joined = self.value
        self._evictions = [1.0, 1.0]
        """These count recent evictions, by whether the entry had returned."""

    def on_eviction(self, had_returned: bool, capacity: int) -> None:
        """Count an eviction."""
        self._evictions[had_returned] += 1
        if self._evictions[0] + self._evictions[1] > 4 * capacity:
            self._evictions = [count / 2 + 1 for count in self._evictions]

    def on_miss(self, had_returned: bool, since_eviction: int, capacity: int) -> None:
        """Learn from an evicted entry that was wanted again, that many stored entries later."""
        if since_eviction < capacity:
            step = _STEP * sum(self._evictions) / self._evictions[had_returned]
            self._set(self.value + (step if had_returned else -step), capacity)

    def join(self, shared: float | None, capacity: int) -> float:
        """Tune one value together with others: add what we have learned since the last call."""
        if shared is not None:
            self._set(shared + self.value - self._joined, capacity)
        self._joined = self.value
        return self.value

    def _set(self, value: float, capacity: int) -> None:
        self.value = min(max(value, 0), REMEMBERED * capacity / 2)


class Eviction(Generic[Key]):
    """Orders one cache's evictable entries. Its length is their number.

    Its clock counts the entries stored. It has no lock, and belongs to the cache that it serves.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._now = 0
        self._grace = Grace(capacity)
        self._returned: set[Key] = set()
        """These entries have been asked for again, and so get the grace."""
        self._queues: tuple[OrderedDict[Key, int], ...] = (OrderedDict(), OrderedDict())
        """These hold keys with when they were offered, by whether the entry has returned."""
        self._ghosts: OrderedDict[Key, tuple[bool, int]] = OrderedDict()
        """For each evicted key, this says whether it had returned, and when it was evicted."""

    def __len__(self) -> int:
        return len(self._queues[0]) + len(self._queues[1])

    def stored(self, key: Key) -> None:
        """Record a new entry. If it was evicted only just now, that tunes the grace."""
        self._now += 1
        ghost = self._ghosts.pop(key, None)
        if ghost is not None:
            self._returned.add(key)
            had_returned, when = ghost
            self._grace.on_miss(had_returned, self._now - when, self.capacity)

    def hit(self, key: Key) -> None:
        """Record that an entry was reused. It cannot be evicted until it is offered again."""
        self.withdraw(key)
        self._returned.add(key)

    def offer(self, key: Key) -> None:
        """Make an entry evictable. Offer a prefix's tail before its head, so that it goes first."""
        self._queues[key in self._returned][key] = self._now

    def offer_first(self, key: Key) -> None:
        """Make an entry the next to go, unless it is hit first. Offer a head before its tail."""
        self.forget(key)
        self._queues[False][key] = _LONG_AGO
        self._queues[False].move_to_end(key, last=False)

    def withdraw(self, key: Key) -> None:
        """Keep an entry from eviction until it is offered again, without counting a hit."""
        self._queues[key in self._returned].pop(key, None)

    def forget(self, key: Key) -> None:
        """Drop an entry that the cache has removed for a reason other than making room."""
        self.withdraw(key)
        self._returned.discard(key)

    def evict(self) -> Key:
        """Evict the next entry and return its key. At least one must be on offer."""
        once, again = self._queues
        returned = bool(again) and (
            not once or next(iter(again.values())) + self._grace.value < next(iter(once.values()))
        )
        key, _ = self._queues[returned].popitem(last=False)
        self._returned.discard(key)
        self._grace.on_eviction(returned, self.capacity)
        self._ghosts[key] = returned, self._now
        if len(self._ghosts) > REMEMBERED * self.capacity:
            self._ghosts.popitem(last=False)
        return key
