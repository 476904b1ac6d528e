"""What the router has served, ingested and cleared, from which it tells why a prompt missed."""

import enum
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from kvfabric.router.trail import Trail

BLOCKS = 1 << 20
CLEARS = 256

_BLOCK = np.dtype([("hint", "u8"), ("computed", "f8"), ("used", "f8")])
_SALT = np.dtype([("digest", "u8"), ("salt", "u8")])


class Miss(enum.StrEnum):
    """Why the rest of a prompt was not served from a cache. These are a receipt's values."""

    NEW = "new"
    EVICTED = "evicted"
    CLEARED = "cleared"
    DECLINED = "declined"
    ANOTHER_SALT = "another salt"


class Finding(NamedTuple):
    """Why a prompt missed from its first uncached block on."""

    miss: Miss
    until: int | None = None
    """The cause holds up to this token, if that is known. Whatever follows is new."""


class Recollection(NamedTuple):
    """What the history knew of each block of a prompt at one moment."""

    trail: Trail
    blocks: np.ndarray
    """A block's row is its own only if it has the block's hint."""
    salts: np.ndarray


class _Prefix(NamedTuple):
    """The prompt that a `clear` named, without the bulk of its tokens."""

    salt: str | None
    digests: np.ndarray
    tail: list[int]
    """These tokens follow its last whole block."""

    def covers(self, trail: Trail, block: int) -> bool:
        """Tell whether the block is one of this prefix, or of a prompt that begins with it."""
        if trail.prompt.salt != self.salt:
            return False
        whole = len(self.digests)
        if block < whole:
            return bool(self.digests[block] == trail.digests[block])
        if whole and self.digests[-1] != trail.digests[whole - 1]:
            return False
        start = whole * trail.block_tokens
        return trail.prompt.tokens[start : start + len(self.tail)] == self.tail


class _Clear(NamedTuple):
    time: float
    tenant: str | None
    older_than: float
    prefix: _Prefix | None


class History:
    """Remembers blocks in two tables of a fixed size. It belongs to the event loop.

    A block has one slot in each, and takes it from whichever block had it. A prompt is known as
    long as any of its blocks is, because a block's numbers name all that comes before it too. They
    depend on the tenant, so one tenant's prompts never match another's.
    """

    def __init__(self, blocks: int = BLOCKS) -> None:
        self._blocks = np.zeros(blocks, _BLOCK)
        self._salts = np.zeros(blocks, _SALT)
        self._clears: deque[_Clear] = deque(maxlen=CLEARS)

    def _slots_of(self, numbers: np.ndarray) -> np.ndarray:
        slots: np.ndarray = numbers % np.uint64(len(self._blocks))
        return slots.astype(np.intp)

    def recall(self, trail: Trail) -> Recollection:
        """Copy what is known of the prompt now, before requests that run beside it add to that."""
        blocks = self._blocks.take(self._slots_of(trail.hints))
        salts = self._salts.take(self._slots_of(trail.digests))
        return Recollection(trail, blocks, salts)

    def note_cached(self, trail: Trail, tokens: int, reused: int) -> None:
        """Note that the prompt's first `tokens` are cached now, and that `reused` already were."""
        count = tokens // trail.block_tokens
        hints = trail.hints[:count]
        slots = self._slots_of(hints)
        now = time.monotonic()
        rows = self._blocks.take(slots)
        is_fresh = rows["hint"] != hints
        is_fresh[reused // trail.block_tokens :] = True
        rows["hint"] = hints
        rows["computed"][is_fresh] = now
        rows["used"] = now
        self._blocks[slots] = rows

        digests = trail.digests[:count]
        slots = self._slots_of(digests)
        self._salts["digest"][slots] = digests
        self._salts["salt"][slots] = trail.salt

    def note_cleared(
        self, tenant: str | None, older_than: float | None, trail: Trail | None
    ) -> None:
        """Note a `clear` that has just ended. An argument that is None selected everything."""
        prefix = None
        if trail is not None:
            tenant = trail.prompt.tenant
            tail = trail.prompt.tokens[len(trail.digests) * trail.block_tokens :]
            prefix = _Prefix(trail.prompt.salt, trail.digests, tail)
        self._clears.append(_Clear(time.monotonic(), tenant, older_than or 0, prefix))

    def why_missed(self, past: Recollection, cached_tokens: int) -> Finding:
        """Say why the block that follows the cached tokens was not cached."""
        trail = past.trail
        size = trail.block_tokens
        first = cached_tokens // size
        known = np.flatnonzero(past.blocks["hint"][first:] == trail.hints[first:]) + first
        if len(known):
            miss = Miss.CLEARED if self._was_cleared(past, first, known[0]) else Miss.EVICTED
            return Finding(miss, int(known[-1] + 1) * size)

        salts = past.salts[first:]
        has_same_tokens = salts["digest"] == trail.digests[first:]
        salted = np.flatnonzero(has_same_tokens & (salts["salt"] != trail.salt)) + first
        if len(salted):
            return Finding(Miss.ANOTHER_SALT, int(salted[-1] + 1) * size)
        return Finding(Miss.NEW)

    def _was_cleared(self, past: Recollection, block: int, nearest_known: int) -> bool:
        _, computed, used = past.blocks[nearest_known].item()
        for clear in reversed(self._clears):
            if clear.time < used:
                break
            if (
                clear.tenant in (None, past.trail.prompt.tenant)
                and clear.time - computed >= clear.older_than
                and (clear.prefix is None or clear.prefix.covers(past.trail, block))
            ):
                return True
        return False
