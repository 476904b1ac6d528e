"""Prefixes that workers will hold once the work that is placed on them is done."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Promise:
    """The worker will compute a prompt's blocks from `start` on."""

    worker: str
    hints: Sequence[int]
    start: int

    def shared_with(self, hints: Sequence[int]) -> int:
        """Hints are chained, so two prompts that have parted never agree again."""
        places = range(min(len(hints), len(self.hints)))
        return bisect_left(places, True, self.start, key=lambda at: hints[at] != self.hints[at])


class InflightPrefixes:
    """Each is filed under its first hint alone, so a long prompt costs no more than a short one."""

    def __init__(self) -> None:
        self._by_first: dict[int, list[Promise]] = {}

    def make(self, worker: str, hints: Sequence[int], start: int) -> Promise | None:
        if start >= len(hints):
            return None
        self._by_first.setdefault(hints[start], []).append(promise := Promise(worker, hints, start))
        return promise

    def end(self, promise: Promise) -> None:
        self._by_first[first := promise.hints[promise.start]].remove(promise)
        if not self._by_first[first]:
            del self._by_first[first]

    def extend(self, held: dict[str, int], hints: Sequence[int]) -> None:
        """Adds to the number of a prompt's blocks that each worker holds."""
        for first in filter(self._by_first.__contains__, hints if self._by_first else ()):
            for promise in self._by_first[first]:
                if (count := held.get(promise.worker, 0)) >= promise.start:
                    held[promise.worker] = max(count, promise.shared_with(hints))
