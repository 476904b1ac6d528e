"""The hashes of a prompt's prefixes. Those of the next turn are continued from them."""

from array import array
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from kvfabric.control.routing import PAGE_TOKENS, Adapter, Prompt
from kvfabric.kv.keys import Key, Scope, chained_keys, pack_tokens
from kvfabric.router.misses.history import Trail, continue_digests, digest_seed
from kvfabric.router.sessions.tokens import PagedTokens
from kvfabric.router.workers.cluster import Revision
from kvfabric.scheduler.scheduler import Hints

_KEY_BYTES = 32


@lru_cache(maxsize=1024)
def _usual_root(base: Scope, tenant: str | None, lossy: bool, adapter: Adapter | None) -> Key:
    return Prompt([], None, tenant, lossy, adapter).scope(base).root()


class _Cut(msgspec.Struct, frozen=True, gc=False):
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


_Hashed = tuple["array[int]", bytes]
"""The hints of a prompt's first blocks, and the keys from which they can be continued."""

_NO_TOKENS = PagedTokens()
_NO_NUMBERS = array("q")
_NOTHING = _NO_NUMBERS, b""


class Prefixes:
    """Gives one prompt's hints. They depend on the weights, so each revision has its own."""

    __slots__ = ("_by_revision", "_digests", "_hashed", "media", "sharing", "tokens")

    def __init__(
        self, prompt: Prompt, tokens: PagedTokens | None = None, media: tuple[str, ...] = ()
    ) -> None:
        """Beside `tokens`, the `prompt` has none, and only says who may share their KV."""
        if prompt.tokens:
            tokens, prompt = PagedTokens.of(pack_tokens(prompt.tokens)), replace(prompt, tokens=[])
        self.tokens = _NO_TOKENS if tokens is None else tokens
        self.sharing = prompt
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
                later._hashed[cut] = hints[:blocks], anchors[: blocks // cut.stride * _KEY_BYTES]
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
        sharing, scope, scheduler = self.sharing, revision.scope, revision.scheduler
        if sharing.salt or self.media:  # These may be very long, and so are not kept.
            root = replace(sharing.scope(scope), media=self.media).root()
        else:
            root = _usual_root(scope, sharing.tenant, sharing.lossy, sharing.adapter)
        blocks = {}
        for size in scheduler.block_sizes:
            blocks[size] = self._hints(_Cut(root, size, scope.lookahead))
        if len(scheduler.indexes) == 1:  # No worker has a tier.
            return Hints(blocks, (), revision.chunk_tokens)
        chunks = self._hints(_Cut(root, revision.chunk_tokens, scope.lookahead))
        return Hints(blocks, chunks, revision.chunk_tokens)

    def _hints(self, cut: _Cut) -> "array[int]":
        hints, anchors = self._hashed.get(cut, _NOTHING)
        if len(hints) < cut.blocks_in(len(self.tokens)):
            stride = cut.stride
            first = len(anchors) // _KEY_BYTES * stride
            parent = Key(anchors[-_KEY_BYTES:]) or cut.root
            rest = self.tokens.packed(first * cut.block_tokens)
            keys = chained_keys(parent, rest, cut.block_tokens, cut.lookahead)
            added = array("q", keys)[::4]
            hints = hints[:first] + added if first else added
            for end in range(stride * _KEY_BYTES, len(keys) + 1, stride * _KEY_BYTES):
                anchors += keys[end - _KEY_BYTES : end]
            self._hashed[cut] = hints, anchors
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
