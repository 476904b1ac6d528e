"""Who holds which prefix. A hint is a number that names a block and everything before it."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress, groupby, repeat
from operator import xor
from typing import Generic, TypeVar

MAX_ENTRIES = 2_000_000

Holder = TypeVar("Holder", bound=Hashable)


class PrefixIndex(Generic[Holder]):
    """Maps each hint to the pools or tiers that hold it. It belongs to its `Scheduler`'s thread.

    A hint's holders are a bit mask, so one walk along a prompt matches them all.
    """

    def __init__(self, max_entries: int = MAX_ENTRIES) -> None:
        self._room = max_entries
        self._masks: dict[int, int] = {}
        self._bits: dict[Holder, int] = {}
        self._holders: list[Holder | None] = []
        """This lists the holder of each bit, or None where the bit is free."""
        self._held: dict[Holder, set[int]] = {}

    def __len__(self) -> int:
        return len(self._masks)

    def _assign_bit(self, holder: Holder) -> None:
        if holder not in self._bits:
            if None not in self._holders:
                self._holders.append(None)
            slot = self._holders.index(None)
            self._holders[slot] = holder
            self._bits[holder] = 1 << slot
            self._held[holder] = set()

    def add(self, holder: Holder, hints: Iterable[int]) -> None:
        """Record that the holder has these hints. A full index ignores new ones."""
        self._assign_bit(holder)
        held = self._held[holder]
        bit = self._bits[holder]
        masks = self._masks
        for hint in hints:
            if self._room and hint not in held:
                held.add(hint)
                masks[hint] = masks.get(hint, 0) | bit
                self._room -= 1

    def remove(self, holder: Holder, hints: Iterable[int]) -> None:
        """Record that the holder has lost these hints. Unknown ones are ignored."""
        held = self._held.get(holder, set())
        masks = self._masks
        for hint in hints:
            if hint in held:
                held.remove(hint)
                self._room += 1
                mask = masks.pop(hint) ^ self._bits[holder]
                if mask:
                    masks[hint] = mask

    def drop(self, holder: Holder) -> None:
        """Forget a holder and all its hints, and free its bit for another."""
        if holder in self._bits:
            self.remove(holder, list(self._held[holder]))
            slot = self._bits.pop(holder).bit_length() - 1
            self._holders[slot] = None
            del self._held[holder]

    def holders(self) -> list[Holder]:
        """List the holders that have been added and not dropped."""
        return list(self._bits)

    def match(self, hints: Sequence[int]) -> dict[Holder, int]:
        """Count the leading hints that each holder has without a gap, leaving out those with none.

        The result is ordered by that count, with the longest prefix last.
        """
        found: dict[Holder, int] = {}
        holders = self._holders
        count = 0
        matching = self._masks.get(hints[0], 0) if hints else 0
        # groupby skips, in C, each run of hints that have the same holders. The None at the end is
        # a hint that nobody holds, so every holder drops out by then.
        for mask, run in groupby(chain(map(self._masks.get, hints), [None])):
            remaining = matching & mask if mask else 0
            dropped = matching ^ remaining
            while dropped:
                slot = dropped.bit_length() - 1
                dropped ^= 1 << slot
                found[holders[slot]] = count  # type: ignore[index]
            if not remaining:
                break
            matching = remaining
            count += len([*run])
        return found

    def last_checkpoints(
        self, hints: Sequence[int], limits: dict[Holder, int]
    ) -> dict[Holder, int]:
        """Count the hints up to each holder's last checkpoint within its limit, or else give 0.

        The hint of a checkpoint is that of the block before it, xor 1.
        """
        found = dict.fromkeys(limits, 0)
        masks = list(map(self._masks.get, map(xor, hints[: max(limits.values())], repeat(1))))
        begins_at: dict[int, int] = {}
        for holder, limit in limits.items():
            begins_at[limit] = begins_at.get(limit, 0) | self._bits[holder]
        waiting = sorted(begins_at.items())
        searching = 0
        for count in reversed(list(compress(range(1, len(masks) + 1), masks))):
            while waiting and waiting[-1][0] >= count:
                searching |= waiting.pop()[1]
            reached = searching & (masks[count - 1] or 0)
            searching ^= reached
            while reached:
                slot = reached.bit_length() - 1
                reached ^= 1 << slot
                found[self._holders[slot]] = count  # type: ignore[index]
            if not (searching or waiting):
                break
        return found
