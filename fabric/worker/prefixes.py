"""The prefixes that a worker holds, as its routers know them."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from kvfabric.control.routing import Change
from kvfabric.kv.keys import Key, hint_of
from kvfabric.scheduler.scheduler import POOL


class KVEventBuffer:
    """Collects which prefixes each tier gains and loses. It belongs to the worker's event loop."""

    def __init__(self) -> None:
        self._held: defaultdict[str, set[int]] = defaultdict(set)
        self._changed: defaultdict[str, set[int]] = defaultdict(set)
        self._is_followed = False
        """Changes would pile up for ever in a worker that has no router."""

    def note(self, tier: str, key: Key, is_held: bool) -> None:
        """Record that a tier now holds a prefix, or no longer does."""
        hint = hint_of(key)
        if is_held:
            self._held[tier].add(hint)
        elif hint in self._held[tier]:
            self._held[tier].remove(hint)
        else:
            return
        if self._is_followed:
            self._changed[tier].add(hint)

    def note_hints(self, tier: str, added: Collection[int], removed: Collection[int]) -> None:
        """Record many changes of a tier, with no Python for each."""
        self._held[tier].difference_update(removed)
        self._held[tier].update(added)
        self._note_changed(tier, added, removed)

    def _note_changed(self, tier: str, *hints: Collection[int]) -> None:
        if self._is_followed:
            self._changed[tier].update(*hints)

    def forget_tiers(self) -> None:
        """Record that every tier below the pool has lost all that it held."""
        for tier in self._held.keys() - {POOL}:
            self._note_changed(tier, self._held.pop(tier))

    def everything(self) -> dict[str, Change]:
        """Return all that each tier holds."""
        return {tier: Change(_pack(held), b"") for tier, held in self._held.items()}

    def start_over(self) -> None:
        """Have `changes` begin with `everything` again."""
        self._is_followed = False
        self._changed.clear()

    def changes(self) -> dict[str, Change]:
        """Return each tier's changes since the last call."""
        if not self._is_followed:
            self._is_followed = True
            return self.everything()
        changed, self._changed = self._changed, defaultdict(set)
        changes = {}
        for tier, hints in changed.items():
            added = hints & self._held[tier]
            changes[tier] = Change(_pack(added), _pack(hints - added))
        return changes


def _pack(hints: Collection[int]) -> bytes:
    return np.fromiter(hints, "<i8", len(hints)).tobytes()
