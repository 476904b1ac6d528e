"""Keeping other weights' blocks from hitting in vLLM's pool, whose hashes leave the weights out.

Each request gets a tag that stands for its weights and its adapter. It extends its `cache_salt`,
and so guards all that goes by the salt or by the hashes, such as another connector.

But Dynamo loses track of tokens that it has known under another hash, on any worker. So where it
is safe, an engine that publishes KV events puts the tag in front of each hash instead. Events show
only a hash's last 64 bits, which are then a plain vLLM's.
"""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

_MARK = ":kvfabric:"


def new_tag() -> bytes:
    """Return a tag that no other weights have."""
    return secrets.token_bytes(16)


def salted(salt: str | None, tag: bytes) -> str | None:
    """Return a request's own salt, extended by a tag. The last mark in the result is ours."""
    own = salt or ""
    return f"{own}{_MARK}{tag.hex()}" if tag or _MARK in own else salt


def set_salt(request: Any, salt: str | None) -> bool:
    """Give the salt to a request that has no blocks, and tell whether its hashes have changed."""
    if salt == request.cache_salt:
        return False
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()
    return True


def show_own_salt(event: Any) -> None:
    """Take the tag out of a `BlockStored`, since a router knows a prompt by the client's salt."""
    if event.parent_block_hash is None and event.extra_keys and event.extra_keys[0]:
        own = (
            key.rpartition(_MARK)[0] if isinstance(key, str) and _MARK in key else key
            for key in event.extra_keys[0]
        )
        event.extra_keys[0] = tuple(filter(None, own)) or None


class _TaggedHasher(NamedTuple):
    """Takes the place of a request's own hasher, which goes on from the last plain hash."""

    plain: Callable[[Any], list[bytes]]
    tag: bytes

    def __call__(self, request: Any) -> list[bytes]:
        hashes = request.block_hashes
        last = hashes[-1:]
        hashes[-1:] = [each[len(self.tag) :] for each in last]
        try:
            return list(map(self.tag.__add__, self.plain(request)))
        finally:
            hashes[-1:] = last


def tag_hashes(request: Any, tag: bytes) -> bool:
    """Tag each hash of a request that has no blocks, and tell whether they have changed."""
    hasher = request._block_hasher
    plain, old = hasher if isinstance(hasher, _TaggedHasher) else (hasher, b"")
    if tag == old:
        return False
    request._block_hasher = _TaggedHasher(plain, tag)
    untagged = [each[len(old) :] for each in request.block_hashes] if old else request.block_hashes
    request.block_hashes[:] = list(map(tag.__add__, untagged))
    return True
