"""The pieces of a prompt, and what a pool holds as a tree of them.

A piece is a block in the pool, or a chunk in a tier. Its parent is the piece before it in the
prompt.
"""

import time
from collections.abc import Iterator, Sequence
from itertools import takewhile

import msgspec
import numpy as np

from kvfabric.kv.keys import Key, Scope, block_keys, bound_key

PAGE_ID_BYTES = 16


class Label(msgspec.Struct, frozen=True):
    """A label identifies one piece of a prompt. It is stored with each entry, so it is fixed."""

    key: Key
    parent: Key
    hint: Key
    """Routers and users know the piece by this key, which is not bound to a layout."""
    scope: Scope
    tokens: bytes
    """These are the piece's own token ids, as little-endian 32-bit numbers."""
    end: int
    """This is the length, in tokens, of the prefix that ends with this piece."""
    created: float
    lookahead: bytes = b""
    """These are the token ids after the piece that its key names too, if its scope has any."""
    pages: bytes = b""
    """An engine that tells only its own hashes gives an id for each page, in place of tokens."""
    page_tokens: int = 0

    @property
    def token_count(self) -> int:
        """The piece has the KV of this many tokens. That of a checkpoint counts none."""
        return len(self.tokens) // 4 + len(self.pages) // PAGE_ID_BYTES * self.page_tokens

    def token_list(self) -> list[int]:
        """Decode `tokens` into token ids."""
        return list(np.frombuffer(self.tokens, "<u4").tolist())

    def lookahead_list(self) -> list[int]:
        """Decode `lookahead` into token ids."""
        return list(np.frombuffer(self.lookahead, "<u4").tolist())


class Chain:
    """A prompt cut into whole pieces of `size` tokens, with the chained hash of each.

    `hints` depend on the scope and the tokens alone. `keys` are also bound to `layout`, which says
    how the pieces' bytes are arranged.
    """

    def __init__(self, scope: Scope, tokens: Sequence[int], size: int, layout: str = "") -> None:
        self.scope = scope
        self.tokens = tokens
        self.size = size
        root = scope.root()
        self.hints = block_keys(root, tokens, size, scope.lookahead)
        self.root = bound_key(root, layout)
        self.keys = [bound_key(hint, layout) for hint in self.hints]

    def __len__(self) -> int:
        return len(self.keys)

    def parent(self, index: int) -> Key:
        """Return the key of the piece before `index`, or the scope's root for the first piece."""
        return self.keys[index - 1] if index else self.root

    def label(self, index: int) -> Label:
        """Make the label to store with piece number `index`, dated now."""
        end = (index + 1) * self.size
        named = self.tokens[end - self.size : end + self.scope.lookahead]
        packed = np.asarray(named, "<u4").tobytes()
        own, ahead = packed[: 4 * self.size], packed[4 * self.size :]
        key, hint = self.keys[index], self.hints[index]
        return Label(key, self.parent(index), hint, self.scope, own, end, time.time(), ahead)


class Catalog:
    """An index of a pool's blocks, by key and by parent. It belongs to the worker's loop."""

    def __init__(self, *, has_checkpoints: bool = False) -> None:
        self.labels: dict[Key, Label] = {}
        self.checkpoints: set[Key] = set()
        """If the model has checkpoints, it can resume only after one of these blocks."""
        self._has_checkpoints = has_checkpoints
        self._children: dict[Key, set[Key]] = {}

    def add(self, label: Label) -> None:
        """Record a piece, in place of any earlier label with its key."""
        self.remove(label.key)
        self.labels[label.key] = label
        self._children.setdefault(label.parent, set()).add(label.key)

    def remove(self, key: Key) -> Label | None:
        """Forget one piece and return its label, if it was here. Its children stay."""
        label = self.labels.pop(key, None)
        if label is not None:
            self._children[label.parent].remove(key)
            if not self._children[label.parent]:
                del self._children[label.parent]
        return label

    def children(self, key: Key) -> list[Label]:
        """Return the pieces that directly follow `key` in some prompt."""
        return [self.labels[child] for child in self._children.get(key, ())]

    def held(self, keys: Sequence[Key]) -> int:
        """Count a prompt's leading pieces that are here without a gap, and can be resumed after."""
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

    def pieces_of(self, chain: Chain) -> list[Key]:
        """Return the keys of the prompt's own pieces that are here, last first."""
        return [key for key in reversed(chain.keys) if key in self.labels]

    def lineage(self, key: Key) -> list[Label]:
        """Return the unbroken run of pieces that ends with `key`, in the prompt's order."""
        labels = []
        while key in self.labels:
            label = self.labels[key]
            labels.append(label)
            key = label.parent
        return labels[::-1]

    def leaves(self) -> Iterator[Label]:
        """Yield the last piece of each cached prefix: those that no other piece follows."""
        return (label for key, label in self.labels.items() if key not in self._children)
