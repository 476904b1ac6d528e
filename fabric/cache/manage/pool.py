"""What the cache's controller needs of a worker's pool."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, Protocol

import msgspec

from kvfabric.cache.format.chunks import Chain, Label
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Manage, Prompt
from kvfabric.kv.keys import Key, Scope


class Catalog:
    """An index of a pool's blocks, by key and by parent. It belongs to the worker's loop."""

    def __init__(self, *, has_checkpoints: bool = False) -> None:
        self.labels: dict[Key, Label] = {}
        self.checkpoints: set[Key] = set()
        """If the model has checkpoints, it can resume only after one of these blocks."""
        self._has_checkpoints = has_checkpoints
        self._children: dict[Key, dict[Key, None]] = {}
        """Unlike sets, dicts of bytes are not walked by the garbage collector."""

    def add(self, label: Label) -> None:
        """Record a block, in place of any earlier label with its key."""
        if label.key in self.labels:
            self.remove(label.key)
        self.labels[label.key] = label
        self._children.setdefault(label.parent, {})[label.key] = None

    def remove(self, key: Key) -> Label | None:
        """Forget one block and return its label, if it was here. Its children stay."""
        label = self.labels.pop(key, None)
        if label is not None:
            del self._children[label.parent][key]
            if not self._children[label.parent]:
                del self._children[label.parent]
        return label

    def children(self, key: Key) -> list[Label]:
        """Return the blocks that directly follow `key` in some prompt."""
        return [self.labels[child] for child in self._children.get(key, ())]

    def first_child(self, key: Key) -> Label | None:
        """Return one of the `children`, if there are any."""
        children = self._children.get(key)
        return self.labels[next(iter(children))] if children else None

    def held(self, keys: Sequence[Key]) -> int:
        """Count a prompt's leading blocks that are here without a gap, and can be resumed after."""
        count = len(list(takewhile(self.labels.__contains__, keys)))
        while self._has_checkpoints and count and keys[count - 1] not in self.checkpoints:
            count -= 1
        return count

    def subtree(self, key: Key) -> list[Key]:
        """Return `key` and all its descendants that are here, children before their parents."""
        keys = [key]
        for each in keys:
            keys.extend(self._children.get(each, ()))
        return [each for each in reversed(keys) if each in self.labels]

    def blocks_of(self, chain: Chain) -> list[Key]:
        """Return the keys of the prompt's own blocks that are here, last first."""
        return [key for key in reversed(chain.keys) if key in self.labels]

    def lineage(self, key: Key) -> list[Label]:
        """Return the unbroken run of blocks that ends with `key`, in the prompt's order."""
        labels = []
        while key in self.labels:
            label = self.labels[key]
            labels.append(label)
            key = label.parent
        return labels[::-1]

    def leaves(self) -> Iterator[Label]:
        """Yield the last block of each cached prefix: those that no other block follows."""
        return (label for key, label in self.labels.items() if key not in self._children)


class PoolFacts(msgspec.Struct, frozen=True):
    """Describes an engine's pool. Only the scope changes, with the weights."""

    scope: Scope
    block_tokens: int
    total_tokens: int
    spare_tokens: int
    """Pins may hold at most this many, so that any request that fits the context can still run."""
    checkpoint_tokens: int = 0
    """A prefix's checkpoint takes as much of the pool as this many of its tokens do."""


class ManagedPool(Protocol):
    """An engine's own KV cache, as the top tier: a `KVWorker`, or a service's handle on one."""

    facts: PoolFacts

    @property
    def scope(self) -> Scope:
        """That of its `facts`."""

    async def held(self, keys: list[Key]) -> int:
        """Do what `Catalog.held` does."""

    async def act(self, job: Manage, pinned: list[Key]) -> list[dict[str, Any]]:
        """Run one of the `TREE_ACTIONS` on the pool, in which pins keep those blocks."""

    async def warm(self, prompt: Prompt, fetch: Ticket | None, hold: str | None) -> None:
        """Get the prompt's KV into the pool from wherever is cheapest, and begin to save it.

        With `hold`, its blocks stay until `release` gets that name.
        """

    def release(self, hold: str) -> None:
        """Let the pool reuse the blocks that were held under that name."""
