"""The prefixes that a worker holds, as its routers know them."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection

import numpy as np

from kvfabric.control.routing import Change
from kvfabric.kv.keys import Key, hint_of

MOST_HINTS = 100_000
"""The router is told of this many of a lower tier's newest entries. Workers find the others."""


class KVEventBuffer:
    """Collects which prefixes each tier gains and loses. It belongs to the worker's event loop."""

    def __init__(self) -> None:
        self._held: defaultdict[str, OrderedDict[int, None]] = defaultdict(OrderedDict)
        self._changed: defaultdict[str, set[int]] = defaultdict(set)

    def note(self, tier: str, key: Key, is_held: bool) -> None:
        """Record that a tier now holds a prefix, or no longer does."""
        self._note(tier, hint_of(key), is_held)

    def note_hints(self, tier: str, hints: list[tuple[int, bool]], replaces_all: bool) -> None:
        """Record many changes of a lower tier, in their order."""
        held = self._held[tier]
        if replaces_all:
            self._changed[tier].update(held)
            held.clear()
        for hint, is_held in hints:
            self._note(tier, hint, is_held)
        while len(held) > MOST_HINTS:
            self._note(tier, next(iter(held)), False)

    def _note(self, tier: str, hint: int, is_held: bool) -> None:
        if is_held:
            self._held[tier][hint] = None
        elif hint in self._held[tier]:
            del self._held[tier][hint]
        else:
            return
        self._changed[tier].add(hint)

    def everything(self) -> dict[str, Change]:
        """Return all that each tier holds, oldest first."""
        return {tier: Change(_pack(held), b"") for tier, held in self._held.items()}

    def changes(self) -> dict[str, Change]:
        """Return each tier's changes since the last call."""
        changed, self._changed = self._changed, defaultdict(set)
        changes = {}
        for tier, hints in changed.items():
            added = set(filter(self._held[tier].__contains__, hints))
            changes[tier] = Change(_pack(added), _pack(hints - added))
        return changes


def _pack(hints: Collection[int]) -> bytes:
    return np.fromiter(hints, "<i8", len(hints)).tobytes()
