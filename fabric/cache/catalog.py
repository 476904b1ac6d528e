"""What a pool or a tier holds, as a tree: each piece of a prompt under the piece before it."""

import time
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from kvfabric.kv.keys import Key, Scope, block_keys, bound_key


class Label(msgspec.Struct, frozen=True):
    key: Key
    parent: Key
    hint: Key
    """The key before it was bound to a layout, which is how routers and users know it."""
    scope: Scope
    tokens: bytes
    """Its own, as little-endian 32-bit numbers."""
    end: int
    """The length of the prefix that it completes."""
    created: float

    def token_list(self) -> list[int]:
        return list(np.frombuffer(self.tokens, "<u4").tolist())


class Chain:
    """A prompt in whole pieces of `size` tokens. `layout` says how their bytes are arranged."""

    def __init__(self, scope: Scope, tokens: Sequence[int], size: int, layout: str = "") -> None:
        self.scope, self.tokens, self.size = scope, tokens, size
        self.hints = block_keys(root := scope.root(), tokens, size)
        self.root, *self.keys = (bound_key(key, layout) for key in (root, *self.hints))

    def __len__(self) -> int:
        return len(self.keys)

    def parent(self, index: int) -> Key:
        return self.keys[index - 1] if index else self.root

    def label(self, index: int) -> Label:
        end = (index + 1) * self.size
        tokens = np.asarray(self.tokens[end - self.size : end], "<u4").tobytes()
        key, hint = self.keys[index], self.hints[index]
        return Label(key, self.parent(index), hint, self.scope, tokens, end, time.time())


class Catalog:
    def __init__(self) -> None:
        self.labels: dict[Key, Label] = {}
        self._children: dict[Key, set[Key]] = {}

    def add(self, label: Label) -> None:
        self.remove(label.key)
        self.labels[label.key] = label
        self._children.setdefault(label.parent, set()).add(label.key)

    def remove(self, key: Key) -> Label | None:
        if label := self.labels.pop(key, None):
            self._children[label.parent].remove(key)
            if not self._children[label.parent]:
                del self._children[label.parent]
        return label

    def children(self, key: Key) -> list[Label]:
        return [self.labels[child] for child in self._children.get(key, ())]

    def held(self, chain: Chain) -> int:
        """The pieces that are here without a gap."""
        return next((at for at, key in enumerate(chain.keys) if key not in self.labels), len(chain))

    def subtree(self, key: Key) -> list[Key]:
        """Tails first."""
        keys = [key]
        for each in keys:
            keys.extend(self._children.get(each, ()))
        return [each for each in reversed(keys) if each in self.labels]

    def covered_by(self, chain: Chain) -> list[Key]:
        """The prompt's own pieces, and those of every longer prompt that begins with it."""
        rest = np.asarray(chain.tokens[len(chain) * chain.size :], "<u4").tobytes()
        longer = (c for c in self.children(chain.parent(len(chain))) if c.tokens.startswith(rest))
        own = [key for key in reversed(chain.keys) if key in self.labels]
        return [key for child in longer for key in self.subtree(child.key)] + own

    def lineage(self, key: Key) -> list[Label]:
        """From the first piece that is still here."""
        labels = []
        while label := self.labels.get(key):
            labels.append(label)
            key = label.parent
        return labels[::-1]

    def leaves(self) -> Iterator[Label]:
        return (label for key, label in self.labels.items() if key not in self._children)
