"""A cache of hints without KV, which evicts by the rule of a tier's `Index`."""

import heapq
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

import msgspec

from kvfabric.scheduler.eviction import REMEMBERED, Grace


class _Entry(msgspec.Struct, gc=False):
    parent: int | None
    rank: float
    returned: bool
    children: int = 0
    is_queued: bool = False


class ShadowCache:
    """Shows what a host tier of some size would hold. It belongs to the event loop.

    As in a tier, only tails are evicted, so a use ranks only the end of its prefix. A prompt thus
    costs what it adds, where `Eviction` would visit each of its entries.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """It may be changed at any time. The next use evicts the excess."""
        self.clock = 0
        """Counts the entries that have been stored."""
        self._entries: dict[int, _Entry] = {}
        self._tails: list[tuple[float, int]] = []
        """A heap by rank. An entry is checked when its turn comes, as it may have changed since."""
        self._ghosts: OrderedDict[int, tuple[bool, int]] = OrderedDict()
        self._grace = Grace(capacity)

    def __len__(self) -> int:
        return len(self._entries)

    def use(self, hints: Sequence[int], pooled: int) -> int:
        """Store a prompt, and return how many of its hints were here already.

        The first `pooled` were found in an engine's pool, which is no hit for a tier.
        """
        entries = self._entries
        held = bisect_left(hints, True, key=lambda hint: hint not in entries)
        last = hints[held - 1] if held else None
        if held > pooled:
            self._mark_returned(last)
        added = hints[held : self.capacity]
        self._make_room(len(added), spared=last)
        self.clock += len(added)
        for hint in added:
            if hint not in entries:
                self._add(hint, parent=last)
            elif last is not None:  # The sampling has changed, and it follows another entry.
                self._queue(last)
            last = hint
        if last is not None:
            self._rank(hints[: held + len(added)])
            self._queue(last)
        return held

    def _mark_returned(self, hint: int | None) -> None:
        while hint is not None and not self._entries[hint].returned:
            self._entries[hint].returned = True
            hint = self._entries[hint].parent

    def _add(self, hint: int, parent: int | None) -> None:
        ghost = self._ghosts.pop(hint, None)
        if ghost is not None:
            had_returned, when = ghost
            self._grace.on_miss(had_returned, self.clock - when, self.capacity)
        self._entries[hint] = _Entry(parent, self.clock, returned=ghost is not None)
        if parent is not None:
            self._entries[parent].children += 1

    def _rank(self, prefix: Sequence[int]) -> None:
        """Renew a prefix's last entry, and give the grace to the last that has returned."""
        entries = self._entries
        last = entries[prefix[-1]]
        last.rank = max(last.rank, self.clock)
        returned = bisect_left(
            prefix, True, key=lambda hint: hint not in entries or not entries[hint].returned
        )
        if returned:
            last = entries[prefix[returned - 1]]
            last.rank = max(last.rank, self.clock + self._grace.value)

    def _queue(self, hint: int) -> None:
        entry = self._entries[hint]
        if not entry.children and not entry.is_queued:
            entry.is_queued = True
            heapq.heappush(self._tails, (entry.rank, hint))

    def _make_room(self, count: int, spared: int | None) -> None:
        entries = self._entries
        while len(entries) + count > self.capacity and self._tails:
            rank, hint = heapq.heappop(self._tails)
            entry = entries[hint]
            entry.is_queued = False
            if entry.rank > rank:
                self._queue(hint)
            elif not entry.children and hint != spared:
                self._evict(hint)
        while len(self._ghosts) > REMEMBERED * self.capacity:
            self._ghosts.popitem(last=False)

    def _evict(self, hint: int) -> None:
        entry = self._entries.pop(hint)
        self._grace.on_eviction(entry.returned, self.capacity)
        self._ghosts[hint] = entry.returned, self.clock
        if entry.parent is not None:
            self._entries[entry.parent].children -= 1
            self._queue(entry.parent)
