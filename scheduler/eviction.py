"""Which cached entry goes next.

It is LRU, except that an entry which has been asked for again gets a grace: conversations that have
come back once tend to come back. The grace tunes itself. It grows when such entries are missed
just after their eviction, and shrinks when the others are, so at worst this is LRU.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import islice
from typing import Generic, TypeVar

REMEMBERED = 8
"""How many cachefuls of evicted keys are remembered."""
_STEP = 2

Key = TypeVar("Key", bound=Hashable)


class Eviction(Generic[Key]):
    """Time is counted in entries stored. Offer a prefix's tail before its head."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._now = 0
        self._grace = float(capacity)
        self._returned: set[Key] = set()
        # Indexed by whether the entry has returned.
        self._queues: tuple[OrderedDict[Key, int], ...] = (OrderedDict(), OrderedDict())
        self._evictions = [1.0, 1.0]
        self._ghosts: OrderedDict[Key, tuple[bool, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._queues[0]) + len(self._queues[1])

    def was_evicted(self, key: Key) -> bool:
        return key in self._ghosts

    def stored(self, key: Key) -> None:
        self._now += 1
        if ghost := self._ghosts.pop(key, None):
            self._returned.add(key)
            had_returned, when = ghost
            if self._now - when < self.capacity:
                step = _STEP * sum(self._evictions) / self._evictions[had_returned]
                self._grace += step if had_returned else -step
                self._grace = min(max(self._grace, 0), REMEMBERED * self.capacity / 2)

    def hit(self, key: Key) -> None:
        """It is in use, and cannot be evicted until it is offered again."""
        self.withdraw(key)
        self._returned.add(key)

    def offer(self, key: Key) -> None:
        self._queues[key in self._returned][key] = self._now

    def withdraw(self, key: Key) -> None:
        self._queues[key in self._returned].pop(key, None)

    def forget(self, key: Key) -> None:
        self.withdraw(key)
        self._returned.discard(key)

    def evict(self) -> Key:
        once, again = self._queues
        returned = bool(again) and (
            not once or next(iter(again.values())) + self._grace < next(iter(once.values()))
        )
        key, _ = self._queues[returned].popitem(last=False)
        return self._evicted(key, returned)

    def evict_among(self, may_go: Callable[[Key], bool]) -> Key | None:
        firsts = [
            (queue[key] + returned * self._grace, bool(returned), key)
            for returned, queue in enumerate(self._queues)
            for key in islice(filter(may_go, queue), 1)
        ]
        if not firsts:
            return None
        _, returned, key = min(firsts)
        self.withdraw(key)
        return self._evicted(key, returned)

    def _evicted(self, key: Key, returned: bool) -> Key:
        self._returned.discard(key)
        self._evictions[returned] += 1
        if self._evictions[0] + self._evictions[1] > 4 * self.capacity:
            self._evictions = [count / 2 + 1 for count in self._evictions]
        self._ghosts[key] = returned, self._now
        if len(self._ghosts) > REMEMBERED * self.capacity:
            self._ghosts.popitem(last=False)
        return key
