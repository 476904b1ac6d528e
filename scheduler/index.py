"""Who holds which prefix. A hint is a number that names a block and everything before it."""

from array import array
from collections.abc import Iterable, Sequence
from operator import itemgetter

import numpy as np

from kvfabric.scheduler import _hint_table

MAX_ENTRIES = 32_000_000
"""An entry takes 17 to 34 bytes."""
_TABLE_HOLDERS = 32


class PrefixIndex:
    """Maps each hint to the workers that hold it. It belongs to its `Scheduler`'s thread.

    Each 32 holders share a native table, in which a hint has one entry with a bit for each of them.
    So one walk along a prompt matches them all, and a tier that they share takes its room once.
    The workers of one host's cache share even the bit.
    """

    def __init__(self, max_entries: int = MAX_ENTRIES) -> None:
        self._max_entries = max_entries
        self.ignored = 0
        """Counts the hints that were left out because the index was full."""
        self._tables: list[_hint_table.HintTable] = []
        self._slots: dict[str, int] = {}
        self._holders: list[list[str]] = []
        """The holders of each bit of all the tables. A free bit has none."""
        self._owners: dict[str, str] = {}

    def __len__(self) -> int:
        return sum(map(len, self._tables))

    def _place_of(self, holder: str) -> tuple[_hint_table.HintTable, int]:
        """Return the holder's table and its bit there. A new holder gets the first free one."""
        if holder not in self._slots:
            if all(self._holders):
                self._holders += [[] for _ in range(_TABLE_HOLDERS)]
                self._tables.append(_hint_table.HintTable())
            self._slots[holder] = self._holders.index([])
            self._holders[self._slots[holder]].append(holder)
        number, position = divmod(self._slots[holder], _TABLE_HOLDERS)
        return self._tables[number], 1 << position

    def set_owner(self, holder: str, owner: str | None) -> None:
        """Drop a holder, which from now on shares its hints with all others of that owner."""
        self.drop(holder)
        sibling = next((name for name, its in self._owners.items() if its == owner), None)
        if sibling is not None:
            self._slots[holder] = self._slots[sibling]
            self._holders[self._slots[holder]].append(holder)
        if owner is not None:
            self._owners[holder] = owner
            self._place_of(holder)

    def add(self, holder: str, hints: Iterable[int]) -> None:
        """Record that the holder has these hints. A full index leaves new ones out."""
        table, bit = self._place_of(holder)
        self.ignored += table.add(bit, self._max_entries - len(self), _packed(hints))

    def remove(self, holder: str, hints: Iterable[int]) -> None:
        """Record that the holder has lost these hints. Unknown ones are ignored."""
        if holder in self._slots:
            table, bit = self._place_of(holder)
            table.remove(bit, _packed(hints))

    def clear(self, holder: str) -> None:
        """Forget all of a holder's hints, also for those that share them."""
        if holder in self._slots:
            table, bit = self._place_of(holder)
            table.drop(bit)

    def drop(self, holder: str) -> None:
        """Forget a holder. Unless another shares them, its hints and its bit go too."""
        if holder in self._slots:
            sharing = self._holders[self._slots[holder]]
            if sharing == [holder]:
                self.clear(holder)
            sharing.remove(holder)
            del self._slots[holder]
            self._owners.pop(holder, None)

    def match(self, hints: Sequence[int]) -> dict[str, int]:
        """Count the leading hints that each holder has without a gap, leaving out those with none.

        The result is ordered by that count, with the longest prefix last.
        """
        packed = _packed(hints)
        runs = [
            (count, number * _TABLE_HOLDERS, mask)
            for number, table in enumerate(self._tables)
            for count, mask in table.match(packed)
        ]
        found: dict[str, int] = {}
        holders = self._holders
        runs.reverse()
        for count, first_slot, mask in sorted(runs, key=itemgetter(0)):
            while mask:
                position = mask.bit_length() - 1
                mask ^= 1 << position
                for holder in holders[first_slot + position]:
                    found[holder] = count
        return found

    def last_checkpoints(self, hints: Sequence[int], limits: dict[str, int]) -> dict[str, int]:
        """Count the hints up to each holder's last checkpoint within its limit, or else give 0.

        The hint of a checkpoint is that of the block before it, xor 1.
        """
        blocks = np.frombuffer(_packed(hints), np.int64)[: max(limits.values())]
        checkpoints = array("q", (blocks ^ 1).tobytes())
        masks: dict[_hint_table.HintTable, np.ndarray] = {}
        found = {}
        for holder, limit in limits.items():
            table, bit = self._place_of(holder)
            if table not in masks:
                masks[table] = np.frombuffer(table.masks(checkpoints), np.uint32)
            (held,) = (masks[table][:limit] & bit).nonzero()
            found[holder] = int(held[-1]) + 1 if len(held) else 0
        return found


def _packed(hints: Iterable[int]) -> "array[int]":
    return hints if isinstance(hints, array) else array("q", hints)
