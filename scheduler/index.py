"""Who holds which prefix. A hint is a number that names a block and everything before it."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

MAX_ENTRIES = 2_000_000

Holder = TypeVar("Holder", bound=Hashable)


class PrefixIndex(Generic[Holder]):
    """Each hint has a bit for each of its holders, so one walk matches them all."""

    def __init__(self, max_entries: int = MAX_ENTRIES) -> None:
        self._room = max_entries
        self._masks: dict[int, int] = {}
        self._bits: dict[Holder, int] = {}
        self._holders: list[Holder | None] = []
        self._held: dict[Holder, set[int]] = {}
        self._promised: dict[Holder, set[int]] = {}

    def __len__(self) -> int:
        return len(self._masks)

    def _enter(self, holder: Holder) -> None:
        if holder not in self._bits:
            if None not in self._holders:
                self._holders.append(None)
            self._holders[place := self._holders.index(None)] = holder
            self._bits[holder] = 1 << place
            self._held[holder], self._promised[holder] = set(), set()

    def add(self, holder: Holder, hints: Iterable[int], *, promised: bool = False) -> None:
        """A promise is for work that is placed but not done. A full index ignores what is new."""
        self._enter(holder)
        entries, masks, bit = self._entries(holder, promised), self._masks, self._bits[holder]
        for hint in hints:
            if self._room and hint not in entries:
                entries.add(hint)
                masks[hint] = masks.get(hint, 0) | bit
                self._room -= 1

    def remove(self, holder: Holder, hints: Iterable[int], *, promised: bool = False) -> None:
        if holder not in self._bits:
            return
        entries, others = self._entries(holder, promised), self._entries(holder, not promised)
        masks, bit = self._masks, self._bits[holder]
        for hint in hints:
            if hint in entries:
                entries.remove(hint)
                self._room += 1
                if hint not in others and (mask := masks.pop(hint) ^ bit):
                    masks[hint] = mask

    def _entries(self, holder: Holder, promised: bool) -> set[int]:
        return (self._promised if promised else self._held)[holder]

    def drop(self, holder: Holder) -> None:
        if holder in self._bits:
            for promised in (False, True):
                self.remove(holder, list(self._entries(holder, promised)), promised=promised)
            self._holders[self._bits.pop(holder).bit_length() - 1] = None
            del self._held[holder], self._promised[holder]

    def holders(self) -> list[Holder]:
        return list(self._bits)

    def match(self, hints: Sequence[int]) -> dict[Holder, int]:
        """For each holder of the first hint, how many it has without a gap. The most come last."""
        found: dict[Holder, int] = {}
        lookup = self._masks.get
        alive = lookup(hints[0], 0) if hints else 0
        for count, hint in enumerate(hints):
            mask = lookup(hint, 0)
            if mask != alive:
                self._note(alive & ~mask, count, found)
                if not (alive := alive & mask):
                    break
        self._note(alive, len(hints), found)
        return found

    def _note(self, mask: int, count: int, found: dict[Holder, int]) -> None:
        while mask:
            place = mask.bit_length() - 1
            mask ^= 1 << place
            found[self._holders[place]] = count  # type: ignore[index]

    def without_promises(self, holder: Holder, hints: Sequence[int], count: int) -> int:
        held = self._held[holder]
        return bisect_left(range(count), True, key=lambda at: hints[at] not in held)
