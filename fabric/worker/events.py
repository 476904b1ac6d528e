"""The prefixes that a worker holds, as changes for its next report."""

from collections import defaultdict

import numpy as np

from kvfabric.control.messages import Change
from kvfabric.kv.keys import Key, hint_of


class KVEventBuffer:
    """For use on one thread."""

    def __init__(self) -> None:
        self._held: defaultdict[str, set[int]] = defaultdict(set)
        self._changed: defaultdict[str, set[int]] = defaultdict(set)

    def note(self, tier: str, key: Key, is_held: bool) -> None:
        hint = hint_of(key)
        (self._held[tier].add if is_held else self._held[tier].discard)(hint)
        self._changed[tier].add(hint)

    def changes(self, *, everything: bool) -> dict[str, Change]:
        changed = self._held if everything else self._changed
        self._changed = defaultdict(set)
        return {
            tier: Change(_pack(hints & self._held[tier]), _pack(hints - self._held[tier]))
            for tier, hints in list(changed.items())
        }


def _pack(hints: set[int]) -> bytes:
    return np.fromiter(hints, "<i8", len(hints)).tobytes()
