"""Which events bring the subscribers up to date with the tiers' chunks.

A block's hash follows from its parent's, and llm-d drops a block whose parent it does not know. So
a chunk is announced only after all before it, and only while each of those is in some tier.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import msgspec
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE

from kvfabric.cache.format.chunks import Label
from kvfabric.cache.store.host_store import HOST
from kvfabric.engines.vllm.events.hashing import Hasher, Origin, without_first
from kvfabric.engines.vllm.events.messages import Blocks, TierChange, Weights
from kvfabric.kv.keys import Key, hint_of

_labels = msgspec.msgpack.Decoder(list[Label])


@dataclass(eq=False, slots=True)
class _Chunk:
    label: Label
    tiers: set[str] = field(default_factory=set)
    origin: Origin | None = None
    """None unless it has been announced. The fields below say how."""
    media: frozenset[str] = frozenset()
    hashes: tuple[Any, ...] = ()
    last_hash: bytes = b""

    @property
    def is_first(self) -> bool:
        return self.label.end == self.label.token_count


class ChunkTree:
    """Follows the tiers' chunks, and what has been announced of them."""

    def __init__(self, hasher: Hasher) -> None:
        self._hasher = hasher
        self._weights: Weights | None = None
        self._by_hint: dict[int, _Chunk] = {}
        self._by_key: dict[Key, _Chunk] = {}
        self._children: defaultdict[Key, set[_Chunk]] = defaultdict(set)
        self._firsts: set[_Chunk] = set()
        self._due: dict[_Chunk, None] = {}
        """These may differ from what was announced. The last goes first, and so do its children."""
        self._users: defaultdict[str, Counter[Any]] = defaultdict(Counter)
        """Counts each medium's chunks by their blocks. Prompts that part in a chunk share some."""
        self._doubtful: defaultdict[str, set[Any]] = defaultdict(set)
        """Only some subscribers know these blocks. Routers count how often each was stored."""

    # ---- what has changed ----

    def change(self, change: TierChange) -> None:
        """Take in what a tier has gained and lost."""
        for hint in array("q", change.removed):
            if chunk := self._by_hint.get(hint):
                chunk.tiers.discard(change.tier)
                self._due[chunk] = None
        for label in _labels.decode(change.labels) if change.labels else ():
            # No other router's request has a tenant, and our names for media are not vLLM's.
            scope = label.scope
            if label.tokens and not (scope.tenant or scope.lossy or scope.media):
                chunk = self._by_key.get(label.key) or self._add(label)
                chunk.tiers.add(change.tier)
                self._due[chunk] = None

    def _add(self, label: Label) -> _Chunk:
        chunk = self._by_key[label.key] = self._by_hint[hint_of(label.hint)] = _Chunk(label)
        (self._firsts if chunk.is_first else self._children[label.parent]).add(chunk)
        return chunk

    def _delete(self, chunk: _Chunk) -> None:
        label = chunk.label
        del self._by_key[label.key]
        self._by_hint.pop(hint_of(label.hint), None)
        self._firsts.discard(chunk)
        self._children[label.parent].discard(chunk)
        if not self._children[label.parent]:
            del self._children[label.parent]

    def set_weights(self, weights: Weights) -> None:
        """Announce what these weights can hit, and nothing else."""
        self._weights = weights
        self._due |= dict.fromkeys(self._firsts)

    def on_cleared(self) -> None:
        """Announce everything again, as the subscribers have forgotten it."""
        self._doubtful.clear()
        self._start_over()

    def on_joined(self) -> None:
        """Announce everything again, as some subscriber has not heard it."""
        self.doubt(self.announced())
        self._start_over()

    def doubt(self, blocks: Blocks) -> None:
        """Take it that subscribers may know these blocks. They are withdrawn, or announced anew."""
        for medium, hashes in blocks.items():
            self._doubtful[medium].update(hashes)

    def announced(self) -> Blocks:
        """Return all the blocks that a subscriber may know."""
        media = {*self._users, *self._doubtful}
        return {each: [*self._users[each], *self._doubtful.get(each, ())] for each in media}

    @property
    def block_count(self) -> int:
        """Count the blocks that `announced` has."""
        return sum(map(len, [*self._users.values(), *self._doubtful.values()]))

    def _start_over(self) -> None:
        self._users.clear()
        for chunk in self._by_key.values():
            chunk.origin, chunk.media = None, frozenset()
        self._due |= dict.fromkeys(self._firsts)

    # ---- the events ----

    @property
    def has_events(self) -> bool:
        """False once the subscribers are up to date."""
        return bool(self._due or self._doubtful)

    def take_events(self, most_blocks: int) -> list[Any]:
        """Return the next events, with about that many blocks at most."""
        events = []
        while self._due and most_blocks > 0:
            for event in self._settle(self._due.popitem()[0]):
                events.append(event)
                most_blocks -= len(event.block_hashes)
        while self._doubtful and not self._due:
            medium, gone = self._doubtful.popitem()
            events += [self._hasher.removal(list(gone), medium)] if gone else []
        return events

    def _origin_of(self, chunk: _Chunk) -> Origin | None:
        """Return None for a chunk that no request can reach."""
        scope, weights = chunk.label.scope, self._weights
        if not chunk.tiers or weights is None:
            return None
        if not chunk.is_first:
            parent = self._by_key.get(chunk.label.parent)
            if parent is None or parent.origin is None:
                return None
            return parent.origin._replace(parent=parent.last_hash)
        lora = weights.loras.get(scope.adapter or "")
        is_ours = msgspec.structs.replace(scope, salt=None, adapter=None) == weights.scope
        if not is_ours or (scope.adapter and not lora):
            return None
        return Origin(scope.salt, weights.tag + (lora.tag if lora else b""), lora, None)

    def _settle(self, chunk: _Chunk) -> Iterator[Any]:
        origin = self._origin_of(chunk)
        media = frozenset(MEDIUM_CPU if tier == HOST else MEDIUM_STORAGE for tier in chunk.tiers)
        kept = chunk.media & media if origin == chunk.origin else frozenset()
        for medium in chunk.media - kept:
            yield from self._withdraw(chunk.hashes, medium)
        if origin != chunk.origin:
            self._due |= dict.fromkeys(self._children.get(chunk.label.key, ()))
        chunk.origin, chunk.media = origin, media if origin else frozenset()
        if origin is not None and media - kept:
            event, chunk.last_hash = self._hasher.describe(chunk.label, origin)
            chunk.hashes = tuple(event.block_hashes)
            for medium in sorted(media - kept):
                yield from self._announce(event, medium)
        if not chunk.tiers:
            self._delete(chunk)

    def _withdraw(self, hashes: tuple[Any, ...], medium: str) -> Iterator[Any]:
        users = self._users[medium]
        users.subtract(hashes)
        gone = [each for each in reversed(hashes) if not users[each]]
        for each in gone:
            del users[each]
        if gone:
            yield self._hasher.removal(gone, medium)

    def _announce(self, event: Any, medium: str) -> Iterator[Any]:
        users, hashes = self._users[medium], event.block_hashes
        shared = len(list(takewhile(users.__contains__, hashes)))
        users.update(hashes)
        new, doubtful = hashes[shared:], self._doubtful.get(medium, set())
        if not doubtful.isdisjoint(new):
            doubtful.difference_update(new)
            yield self._hasher.removal(new[::-1], medium)
        if new:
            yield without_first(event, shared, medium=medium)
