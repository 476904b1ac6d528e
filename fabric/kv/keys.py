"""Names for KV. Equal keys mean interchangeable bytes, in every process."""

from collections.abc import Sequence
from hashlib import sha256
from typing import NewType

import msgspec
import numpy as np

Key = NewType("Key", bytes)


class Scope(msgspec.Struct, frozen=True, kw_only=True):
    """A scope holds everything but the tokens that changes the KV, or who may share it."""

    model: str
    revision: str
    dtype: str
    adapter: str | None = None
    media: tuple[str, ...] = ()
    tenant: str | None = None
    salt: str | None = None
    lossy: bool = False
    lookahead: int = 0
    """A drafter's KV at a position also depends on this many of the tokens that follow it."""

    def root(self) -> Key:
        """Return the key of the empty prefix, from which the keys of this scope are chained."""
        # A map of named, length-prefixed values: a salt can never pass for an adapter.
        fields = msgspec.structs.asdict(self)
        if not self.lookahead:  # The first release had no such field, and its keys must stay.
            del fields["lookahead"]
        return _hash(b"scope", msgspec.msgpack.encode(fields, order="sorted"))

    def named_tokens(self, tokens: int, size: int) -> int:
        """Return how many of a prompt's tokens lie in blocks of that size which have a key."""
        return max(tokens - self.lookahead, 0) // size * size


def _hash(tag: bytes, *parts: bytes) -> Key:
    return Key(sha256(b"".join([b"kvfabric/1/", tag, b"\0", *parts])).digest())


def _pack(tokens: Sequence[int]) -> bytes:
    return np.asarray(tokens, "<u4").tobytes()


def block_keys(
    parent: Key, tokens: Sequence[int], block_tokens: int, lookahead: int = 0
) -> list[Key]:
    """Return a key for each full block, chained from `parent` so that it names the whole prefix.

    A key also names the `lookahead` tokens after its block, so a block without them has none.
    """
    packed = _pack(tokens)
    step = 4 * block_tokens
    keys = []
    named = step + 4 * lookahead
    for start in range(0, len(packed) - named + 1, step):
        # This is `_hash` inlined, since the router runs it for each block of each request.
        parent = Key(
            sha256(b"kvfabric/1/block\0" + parent + packed[start : start + named]).digest()
        )
        keys.append(parent)
    return keys


def bound_key(key: Key, layout: str) -> Key:
    """Return the key of the same KV in one arrangement of its bytes, which `layout` names."""
    return _hash(b"layout", key, layout.encode()) if layout else key


def checkpoint_key(key: Key) -> Key:
    """Return the key of the checkpoint at the end of a block. Its hint is the block's, xor 1."""
    return Key(bytes([key[0] ^ 1]) + key[1:])


def hint_of(key: Key) -> int:
    """Cut a key short for the router's index, where a collision only misplaces a request."""
    return int.from_bytes(key[:8], "little", signed=True)


def prompt_key(root: Key, tokens: Sequence[int]) -> Key:
    """Return a key that names exactly these tokens, whatever the block size."""
    return _hash(b"prompt", root, _pack(tokens))


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Return the length of the longest common prefix of two sequences."""
    for index, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return index
    return min(len(one), len(other))
