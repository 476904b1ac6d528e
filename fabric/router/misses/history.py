"""What the router has served, ingested and cleared, from which it tells why a prompt missed."""

import enum
import struct
import time
from array import array
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvfabric.control.routing import Prompt
from kvfabric.router.misses import _history


class Trail(NamedTuple):
    """Names each prefix of a prompt that ends with a whole block, within this process."""

    sharing: Prompt
    """Says who may share its KV."""
    tokens: Sequence[int]
    block_tokens: int
    hints: "array[int]"
    """These are placement's hints, which depend on the tenant and the salt."""
    variant: int
    """Stands for what else changes the KV and is not in the hints: an adapter's name."""
    digests: "array[int]"
    """These depend on the tenant and the variant, but not on the salt."""
    salt: int


def digest_seed(tenant: str | None, variant: str, media: tuple[str, ...]) -> int:
    """Return what a trail's digests depend on besides its tokens."""
    return hash(("digests", tenant, variant, media))


def continue_digests(
    earlier: "array[int]", packed: bytes, block_tokens: int, seed: int
) -> "array[int]":
    """Return the digests of a prompt's `earlier` blocks, and of those whose tokens are `packed`."""
    before, position = earlier[-1] if earlier else seed, len(earlier) * block_tokens
    added = array("q", _history.digests(packed, block_tokens, seed, before, position))
    return earlier + added if earlier else added


BLOCKS = 1 << 20
CLEARS = 256

_TIMES = struct.Struct("dd")


class Miss(enum.StrEnum):
    """Why the rest of a prompt was not served from a cache. These are a receipt's values."""

    NEW = "new"
    EVICTED = "evicted"
    CLEARED = "cleared"
    DECLINED = "declined"
    ANOTHER_SALT = "another salt"
    """Only an admin is told this, because it confirms a guess at someone else's prompt."""


class Finding(NamedTuple):
    """Why a prompt missed from its first uncached block on."""

    miss: Miss
    until: int | None = None
    """The cause holds up to this token, if that is known. Whatever follows is new."""

    def within_salt(self) -> "Finding":
        """Return what would have been found if no other salt had ever been used."""
        return Finding(Miss.NEW) if self.miss is Miss.ANOTHER_SALT else self


class KnownBlocks(NamedTuple):
    """What the history knew of each block of a prompt at one moment."""

    trail: Trail
    is_known: bytes
    is_known_with_other_salt: bytes
    """Each of these has a 1 or a 0 for each block."""
    times: bytes
    """For each known block, this says when it was computed and when it was last used."""


class _ClearedPrefix(NamedTuple):
    """The prompt that a `clear` named, without the bulk of its tokens."""

    salt: str | None
    digests: Sequence[int]
    tail: list[int]
    """These tokens follow its last whole block."""

    def covers(self, trail: Trail, block: int) -> bool:
        """Tell whether the block is one of this prefix, or of a prompt that begins with it."""
        if trail.sharing.salt != self.salt:
            return False
        whole = len(self.digests)
        if block < whole:
            return self.digests[block] == trail.digests[block]
        if whole and self.digests[-1] != trail.digests[whole - 1]:
            return False
        start = whole * trail.block_tokens
        return list(trail.tokens[start : start + len(self.tail)]) == self.tail


class _PastClear(NamedTuple):
    time: float
    tenant: str | None
    older_than: float
    prefix: _ClearedPrefix | None
    salt: str | None


class History:
    """Remembers blocks in two tables of a fixed size. It belongs to the event loop.

    A block has one slot in each, and takes it from whichever block had it. A prompt is known as
    long as any of its blocks is, because a block's numbers name all that comes before it too. They
    depend on the tenant, so one tenant's prompts never match another's.
    """

    def __init__(self, blocks: int = BLOCKS) -> None:
        # NumPy puts so large an array on huge pages, which makes random access quicker.
        self._table = np.zeros(blocks * _history.SLOT_BYTES, np.uint8).data
        self._clears: deque[_PastClear] = deque(maxlen=CLEARS)

    def recall(self, trail: Trail) -> KnownBlocks:
        """Copy what is known of the prompt now, before requests that run beside it add to that."""
        found = _history.recall(self._table, trail.hints, trail.variant, trail.digests, trail.salt)
        return KnownBlocks(trail, *found)

    def note_cached(self, trail: Trail, tokens: int, reused: int) -> None:
        """Note that the prompt's first `tokens` are cached now, and that `reused` already were."""
        size = trail.block_tokens
        numbers = trail.hints, trail.variant, trail.digests, trail.salt
        _history.note(self._table, *numbers, tokens // size, reused // size, time.monotonic())

    def note_cleared(
        self,
        tenant: str | None,
        older_than: float | None,
        trail: Trail | None,
        salt: str | None = None,
    ) -> None:
        """Note a `clear` that has just ended. An argument that is None selected everything."""
        prefix = None
        if trail is not None:
            tenant = trail.sharing.tenant
            tail = trail.tokens[len(trail.digests) * trail.block_tokens :]
            prefix = _ClearedPrefix(trail.sharing.salt, trail.digests, list(tail))
        self._clears.append(_PastClear(time.monotonic(), tenant, older_than or 0, prefix, salt))

    def why_missed(self, past: KnownBlocks, cached_tokens: int) -> Finding:
        """Say why the block that follows the cached tokens was not cached."""
        trail = past.trail
        size = trail.block_tokens
        first = cached_tokens // size
        nearest = past.is_known.find(1, first)
        if nearest >= 0:
            miss = Miss.CLEARED if self._was_cleared(past, first, nearest) else Miss.EVICTED
            return Finding(miss, (past.is_known.rfind(1) + 1) * size)
        last_salted = past.is_known_with_other_salt.rfind(1, first)
        if last_salted >= 0:
            return Finding(Miss.ANOTHER_SALT, (last_salted + 1) * size)
        return Finding(Miss.NEW)

    def _was_cleared(self, past: KnownBlocks, block: int, nearest_known: int) -> bool:
        computed, used = _TIMES.unpack_from(past.times, nearest_known * _TIMES.size)
        for clear in reversed(self._clears):
            if clear.time < used:
                break
            if (
                clear.tenant in (None, past.trail.sharing.tenant)
                and clear.salt in (None, past.trail.sharing.salt or "")
                and clear.time - computed >= clear.older_than
                and (clear.prefix is None or clear.prefix.covers(past.trail, block))
            ):
                return True
        return False
