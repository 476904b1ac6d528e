"""Keeping other weights' blocks from hitting in vLLM's pool, whose hashes leave the weights out.

Each of a request's block hashes gets a tag in front, which stands for its weights and its adapter.
KV events show only a hash's last 64 bits, so routers see a plain vLLM's. They must, because
Dynamo loses track of tokens that it has known under another hash, on any worker.
"""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

TAG_BYTES = 16


def new_tag() -> bytes:
    """Return a tag that no other weights have."""
    return secrets.token_bytes(TAG_BYTES)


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


def set_tag(request: Any, tag: bytes) -> bool:
    """Give the tag to a request that has no blocks, and tell whether its hashes have changed."""
    hasher = request._block_hasher
    plain, old = hasher if isinstance(hasher, _TaggedHasher) else (hasher, b"")
    if tag == old:
        return False
    request._block_hasher = _TaggedHasher(plain, tag)
    untagged = [each[len(old) :] for each in request.block_hashes] if old else request.block_hashes
    request.block_hashes = list(map(tag.__add__, untagged))
    return True
