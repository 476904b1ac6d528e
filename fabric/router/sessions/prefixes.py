"""The hashes of a prompt's prefixes. Those of the next turn are continued from them."""

from array import array
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kvfabric.control.routing import PAGE_TOKENS, Prompt
from kvfabric.kv.keys import Key, Scope, chained_keys, pack_tokens
from kvfabric.router.misses.history import Trail, continue_digests, digest_seed
from kvfabric.router.sessions.tokens import PagedTokens
from kvfabric.router.workers.cluster import Revision
from kvfabric.scheduler.scheduler import Hints

_KEY_BYTES = 32
_remembered_root = lru_cache(maxsize=1024)(Scope.root)


class _Cut(NamedTuple):
    """One way to name a prompt's blocks."""

    root: Key
    block_tokens: int
    lookahead: int

    @property
    def stride(self) -> int:
        """A whole key is kept after this many blocks, which is about a page."""
        return max(PAGE_TOKENS // self.block_tokens, 1)

    def blocks_in(self, tokens: int) -> int:
        return max(tokens - self.lookahead, 0) // self.block_tokens


class _Hashed(NamedTuple):
    """The hints of a prompt's first blocks, and the keys from which they can be continued."""

    hints: "array[int]"
    anchors: bytes


_NO_NUMBERS = array("q")
_NOTHING = _Hashed(_NO_NUMBERS, b"")


class Prefixes:
    """Gives one prompt's hints. They depend on the weights, so each revision has its own."""

    def __init__(
        self, prompt: Prompt, tokens: PagedTokens | None = None, media: tuple[str, ...] = ()
    ) -> None:
        """Given `tokens`, the `prompt` only says who may share their KV."""
        self.tokens = PagedTokens.of(pack_tokens(prompt.tokens)) if tokens is None else tokens
        self.sharing = replace(prompt, tokens=[])
        self.media = media
        """The engine's names for the prompt's images, audio and video."""
        self._hashed: dict[_Cut, _Hashed] = {}
        self._digests: dict[tuple[int, int], array[int]] = {}
        self._by_revision: dict[Revision, Hints] = {}

    def prompt(self, length: int | None = None) -> Prompt:
        """Return the prompt, or its first tokens, as a worker takes it."""
        return replace(self.sharing, tokens=self.tokens[:length])

    def followed_by(self, tokens: PagedTokens, shared: int, media: tuple[str, ...]) -> "Prefixes":
        """Return those of a prompt that has `shared` of these tokens, which are not hashed anew."""
        later = Prefixes(self.sharing, tokens, media)
        if shared == len(self.tokens) == len(tokens):
            later._hashed, later._digests = dict(self._hashed), dict(self._digests)
        elif media == self.media:
            for cut, (hints, anchors) in self._hashed.items():
                blocks = cut.blocks_in(shared)
                later._hashed[cut] = _Hashed(
                    hints[:blocks], anchors[: blocks // cut.stride * _KEY_BYTES]
                )
            for (seed, size), digests in self._digests.items():
                later._digests[seed, size] = digests[: shared // size]
        return later

    @property
    def hash_bytes(self) -> int:
        """The memory that its hashes take."""
        hashed = sum(8 * len(hints) + len(anchors) for hints, anchors in self._hashed.values())
        return hashed + sum(8 * len(digests) for digests in self._digests.values())

    def hints(self, revision: Revision) -> Hints:
        """Return the hints for the revision's scheduler."""
        if revision not in self._by_revision:
            self._by_revision[revision] = self._hints_for(revision)
        return self._by_revision[revision]

    def _hints_for(self, revision: Revision) -> Hints:
        scope = self.sharing.scope(revision.scope)
        if self.media:
            scope = replace(scope, media=self.media)
        # A salt may be very long, and so is not kept.
        root = scope.root() if scope.salt or scope.media else _remembered_root(scope)
        scheduler = revision.scheduler
        blocks = {
            size: self._hints(_Cut(root, size, scope.lookahead)) for size in scheduler.block_sizes
        }
        if len(scheduler.indexes) == 1:  # No worker has a tier.
            return Hints(blocks, (), revision.chunk_tokens)
        chunks = self._hints(_Cut(root, revision.chunk_tokens, scope.lookahead))
        return Hints(blocks, chunks, revision.chunk_tokens)

    def _hints(self, cut: _Cut) -> "array[int]":
        hints, anchors = self._hashed.get(cut, _NOTHING)
        if len(hints) < cut.blocks_in(len(self.tokens)):
            first = len(anchors) // _KEY_BYTES * cut.stride
            parent = Key(anchors[-_KEY_BYTES:]) or cut.root
            rest = self.tokens.packed(first * cut.block_tokens)
            keys = chained_keys(parent, rest, cut.block_tokens, cut.lookahead)
            hints = hints[:first] + array("q", keys)[::4]
            if len(keys) >= cut.stride * _KEY_BYTES:
                anchors += np.frombuffer(keys, "V32")[cut.stride - 1 :: cut.stride].tobytes()
            self._hashed[cut] = _Hashed(hints, anchors)
        return hints

    def trail(self, revision: Revision | None) -> Trail:
        """Return the prompt as the history knows it. Without a revision, it has no blocks."""
        sharing = self.sharing
        # vLLM tells adapters apart by their names, which the hints do not depend on.
        variant = sharing.adapter.name if sharing.adapter else ""
        size, blocks = 1, _NO_NUMBERS
        by_size = self.hints(revision).blocks if revision else {}
        if by_size:
            size = max(by_size)
            blocks = by_size[size]  # type: ignore[assignment]
        seed = digest_seed(sharing.tenant, variant, self.media)
        digests = self._digests.get((seed, size), _NO_NUMBERS)[: len(blocks)]
        if len(digests) < len(blocks):
            rest = self.tokens.packed(len(digests) * size, len(blocks) * size)
            digests = self._digests[seed, size] = continue_digests(digests, rest, size, seed)
        return Trail(sharing, self.tokens, size, blocks, hash(variant), digests, hash(sharing.salt))
