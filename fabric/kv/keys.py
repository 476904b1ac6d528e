"""Names for KV. Equal keys mean interchangeable bytes, in every process."""

from array import array
from collections.abc import Sequence
from hashlib import sha256
from typing import NewType

import msgspec
import numpy as np

from kvfabric.kv import _hashing
from kvfabric.kv.identity.weights import model_name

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

    @property
    def model_name(self) -> str:
        """Users know the model of its entries by this name."""
        return model_name(self.model, self.revision)

    def is_of(self, model: str | None) -> bool:
        """Tell whether a user's `model` selects its entries. None selects all."""
        return model in (None, self.model, self.model_name)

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


def _tagged(tag: bytes, *parts: bytes) -> bytes:
    return b"".join([b"kvfabric/1/", tag, b"\0", *parts])


def _hash(tag: bytes, *parts: bytes) -> Key:
    return Key(sha256(_tagged(tag, *parts)).digest())


def pack_tokens(tokens: Sequence[int]) -> bytes:
    """Return the tokens as they are hashed: as little-endian 32-bit numbers."""
    if type(tokens) is list:
        return _hashing.pack(tokens)
    if isinstance(tokens, array) and tokens.typecode == "I":
        return tokens.tobytes()
    return np.asarray(tokens, "<u4").tobytes()


def packed_range(tokens: Sequence[int], start: int, stop: int | None) -> memoryview:
    """Pack some of the tokens. An array is not copied, and cannot grow while the view lasts."""
    if isinstance(tokens, array) and tokens.typecode in "iI":
        return memoryview(tokens)[start:stop].cast("B")
    return memoryview(pack_tokens(tokens[start:stop]))


def chained_keys(parent: Key, packed: bytes, block_tokens: int, lookahead: int) -> bytes:
    """Return the `block_keys` end to end, given the tokens from `pack_tokens`."""
    start = _tagged(b"block", parent)
    return _hashing.chain(start, packed, 4 * block_tokens, 4 * (block_tokens + lookahead))


def block_keys(
    parent: Key, tokens: Sequence[int], block_tokens: int, lookahead: int = 0
) -> list[Key]:
    """Return a key for each full block, chained from `parent` so that it names the whole prefix.

    A key also names the `lookahead` tokens after its block, so a block without them has none.
    """
    keys = chained_keys(parent, pack_tokens(tokens), block_tokens, lookahead)
    return list(np.frombuffer(keys, "V32").tolist())


def block_hints(parent: Key, packed: bytes, block_tokens: int, lookahead: int = 0) -> "array[int]":
    """Return the hint of each of the `block_keys`, given the tokens from `pack_tokens`."""
    return array("q", chained_keys(parent, packed, block_tokens, lookahead))[::4]


def bound_key(key: Key, layout: str) -> Key:
    """Return the key of the same KV in one arrangement of its bytes, which `layout` names."""
    return _hash(b"layout", key, layout.encode()) if layout else key


def bound_keys(keys: Sequence[Key], layout: str) -> list[Key]:
    """Return the `bound_key` of each key, with no Python for each."""
    if not layout:
        return list(keys)
    bound = _hashing.each(_tagged(b"layout"), b"".join(keys), layout.encode())
    return list(np.frombuffer(bound, "V32").tolist())


def keyed_digests(secret: bytes, start: bytes, keys: Sequence[Key]) -> bytes:
    """Return the HMAC-SHA256 of `start` and each key, end to end. The secret has 32 bytes."""
    block = np.frombuffer(secret.ljust(64, b"\0"), np.uint8)
    inner = _hashing.each((block ^ 0x36).tobytes() + start, b"".join(keys), b"")
    return _hashing.each((block ^ 0x5C).tobytes(), inner, b"")


def hints_of(keys: Sequence[Key]) -> list[int]:
    """Return the `hint_of` each key, with no Python for each."""
    return array("q", b"".join(keys))[::4].tolist()


def token_range(tokens: Sequence[int], start: int, stop: int) -> "array[int]":
    """Copy some of the tokens. vLLM's own array would make an object of each in a slice."""
    copy = array("I")
    copy.frombytes(packed_range(tokens, start, stop))
    return copy


def checkpoint_key(key: Key) -> Key:
    """Return the key of the checkpoint at the end of a block. Its hint is the block's, xor 1."""
    return Key(bytes([key[0] ^ 1]) + key[1:])


def hint_of(key: Key) -> int:
    """Cut a key short for the router's index, where a collision only misplaces a request."""
    return int.from_bytes(key[:8], "little", signed=True)


def prompt_key(root: Key, tokens: Sequence[int], stop: int | None = None) -> Key:
    """Return a key that names exactly these tokens, up to `stop`, whatever the block size."""
    digest = sha256(_tagged(b"prompt", root))
    digest.update(packed_range(tokens, 0, stop))
    return Key(digest.digest())


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Return the length of the longest common prefix of two sequences."""
    for index, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return index
    return min(len(one), len(other))
