"""Prefixes that workers will hold once the work that is placed on them is done."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class InflightPrefix:
    """A prompt whose blocks, from number `start` on, a worker is about to compute."""

    worker: str
    hints: Sequence[int]
    start: int
    is_divisible: bool
    """False if it can be resumed only at its end, where its checkpoint will be."""

    def shared_with(self, hints: Sequence[int]) -> int:
        """Count the leading blocks that another prompt has in common with this one."""
        # Hints are chained, so two prompts that have parted never agree again.
        blocks = range(min(len(hints), len(self.hints)))
        shared = bisect_left(blocks, True, self.start, key=lambda at: hints[at] != self.hints[at])
        return shared if self.is_divisible or shared == len(self.hints) else 0


class InflightPrefixes:
    """Lets a request follow a prefix that is still being computed.

    Each prefix is filed under its first new hint alone, so a long prompt costs no more than a short
    one. It belongs to its `Scheduler`'s thread.
    """

    def __init__(self) -> None:
        self._by_first: dict[int, list[InflightPrefix]] = {}

    def add(
        self, worker: str, hints: Sequence[int], start: int, *, is_divisible: bool = True
    ) -> InflightPrefix | None:
        """Record that a worker will compute the blocks from `start` on, if there are any."""
        if start >= len(hints):
            return None
        prefix = InflightPrefix(worker, hints, start, is_divisible)
        self._by_first.setdefault(hints[start], []).append(prefix)
        return prefix

    def remove(self, prefix: InflightPrefix) -> None:
        """Forget a prefix that has been computed or abandoned."""
        first = prefix.hints[prefix.start]
        self._by_first[first].remove(prefix)
        if not self._by_first[first]:
            del self._by_first[first]

    def extend(self, held: dict[str, int], hints: Sequence[int]) -> None:
        """Raise each worker's count of a prompt's blocks, in `held`, by those that are to come."""
        if not self._by_first:
            return
        for first in self._firsts_in(hints):
            for prefix in self._by_first[first]:
                count = held.get(prefix.worker, 0)
                shared = prefix.shared_with(hints) if count >= prefix.start else 0
                if shared > count:
                    held[prefix.worker] = shared

    def _firsts_in(self, hints: Sequence[int]) -> Iterable[int]:
        """Return a prompt's hints that some prefix begins at, in order. It walks the fewer."""
        if len(hints) <= 2 * len(self._by_first):
            return filter(self._by_first.__contains__, hints)
        starts = ((prefixes[0].start, first) for first, prefixes in self._by_first.items())
        found = [(at, first) for at, first in starts if at < len(hints) and hints[at] == first]
        return [first for _, first in sorted(found)]
