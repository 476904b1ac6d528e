"""Names for KV. Equal keys mean interchangeable bytes, in every process."""

from collections.abc import Sequence
from hashlib import sha256
from typing import NewType

import msgspec
import numpy as np

Key = NewType("Key", bytes)


class Scope(msgspec.Struct, frozen=True, kw_only=True):
    """Everything but the tokens that changes the KV, or who may share it."""

    model: str
    revision: str
    dtype: str
    adapter: str | None = None
    media: tuple[str, ...] = ()
    tenant: str | None = None
    salt: str | None = None
    lossy: bool = False

    def root(self) -> Key:
        # A map of named, length-prefixed values: a salt can never pass for an adapter.
        return _hash(b"scope", msgspec.msgpack.encode(self, order="sorted"))


def _hash(tag: bytes, *parts: bytes) -> Key:
    return Key(sha256(b"".join([b"kvfabric/1/", tag, b"\0", *parts])).digest())


def _pack(tokens: Sequence[int]) -> bytes:
    return np.asarray(tokens, "<u4").tobytes()


def block_keys(parent: Key, tokens: Sequence[int], block_tokens: int) -> list[Key]:
    """A key for each full block, chained so that it names the whole prefix."""
    packed, step = _pack(tokens), 4 * block_tokens
    keys = []
    for end in range(step, len(packed) + 1, step):
        # As `_hash` would. The router does this for each block of each request.
        parent = Key(sha256(b"kvfabric/1/block\0" + parent + packed[end - step : end]).digest())
        keys.append(parent)
    return keys


def bound_key(key: Key, layout: str) -> Key:
    """Names the same KV in one arrangement of its bytes."""
    return _hash(b"layout", key, layout.encode()) if layout else key


def hint_of(key: Key) -> int:
    """A key cut short for the router's index, where a collision only misplaces a request."""
    return int.from_bytes(key[:8], "little", signed=True)


def prompt_key(root: Key, tokens: Sequence[int]) -> Key:
    """Names exactly these tokens, whatever the block size."""
    return _hash(b"prompt", root, _pack(tokens))


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
