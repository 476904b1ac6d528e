"""Who holds which prefix. A hint is a number that names a block and everything before it."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, groupby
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

    def __len__(self) -> int:
        return len(self._masks)

    def _enter(self, holder: Holder) -> None:
        if holder not in self._bits:
            if None not in self._holders:
                self._holders.append(None)
            self._holders[place := self._holders.index(None)] = holder
            self._bits[holder], self._held[holder] = 1 << place, set()

    def add(self, holder: Holder, hints: Iterable[int]) -> None:
        """A full index ignores what is new."""
        self._enter(holder)
        held, masks, bit = self._held[holder], self._masks, self._bits[holder]
        for hint in hints:
            if self._room and hint not in held:
                held.add(hint)
                masks[hint] = masks.get(hint, 0) | bit
                self._room -= 1

    def remove(self, holder: Holder, hints: Iterable[int]) -> None:
        held, masks = self._held.get(holder, set()), self._masks
        for hint in hints:
            if hint in held:
                held.remove(hint)
                self._room += 1
                if mask := masks.pop(hint) ^ self._bits[holder]:
                    masks[hint] = mask

    def drop(self, holder: Holder) -> None:
        if holder in self._bits:
            self.remove(holder, list(self._held[holder]))
            self._holders[self._bits.pop(holder).bit_length() - 1] = None
            del self._held[holder]

    def holders(self) -> list[Holder]:
        return list(self._bits)

    def match(self, hints: Sequence[int]) -> dict[Holder, int]:
        """For each holder of the first hint, how many it has without a gap. The most come last."""
        found: dict[Holder, int] = {}
        count, alive, holders = 0, self._masks.get(hints[0], 0) if hints else 0, self._holders
        # Python runs only where the holders change. None, at the end, is nobody.
        for mask, run in groupby(chain(map(self._masks.get, hints), [None])):
            gone = alive ^ (alive := alive & mask if mask else 0)
            while gone:
                gone ^= 1 << (place := gone.bit_length() - 1)
                found[holders[place]] = count  # type: ignore[index]
            if not alive:
                break
            count += len([*run])
        return found
