"""The prefixes that a worker holds, as changes for its next report."""

from collections import defaultdict

import numpy as np

from kvfabric.control.messages import Change
from kvfabric.kv.keys import Key, hint_of


class KVEventBuffer:
    """Collects which prefixes each tier gains and loses. It belongs to the worker's event loop."""

    def __init__(self) -> None:
        self._held: defaultdict[str, set[int]] = defaultdict(set)
        self._changed: defaultdict[str, set[int]] = defaultdict(set)

    def note(self, tier: str, key: Key, is_held: bool) -> None:
        """Record that a tier now holds a prefix, or no longer does."""
        hint = hint_of(key)
        if is_held:
            self._held[tier].add(hint)
        else:
            self._held[tier].discard(hint)
        self._changed[tier].add(hint)

    def changes(self, *, everything: bool) -> dict[str, Change]:
        """Return each tier's changes since the last call, or else `everything` that it holds."""
        changed = self._held if everything else self._changed
        self._changed = defaultdict(set)
        return {
            tier: Change(_pack(hints & self._held[tier]), _pack(hints - self._held[tier]))
            for tier, hints in list(changed.items())
        }


def _pack(hints: set[int]) -> bytes:
    return np.fromiter(hints, "<i8", len(hints)).tobytes()
