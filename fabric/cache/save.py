"""A prefix on its way down to the tiers: the pool is copied to the slab once, for all of them."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from kvfabric.base.sizes import MIB
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.format.chunks import Chain, Checkpoint, Content, Form, Label
from kvfabric.cache.slab import Slab, Slot
from kvfabric.cache.store.runner import SLOWEST_BYTES_PER_S, TierRunner
from kvfabric.cache.store.store import Filled, Store
from kvfabric.control.ranks import Part, Piece
from kvfabric.kv.keys import Key, Scope

WRITE_TIMEOUT_S = 60.0
LOOKUP_TIMEOUT_S = 2.0
PATIENCE_S = 2.0
"""A save holds its blocks for at most this long for a tier that is behind, and then skips it."""
BATCH_BYTES = 256 * MIB
"""One copy out of the pool takes this much, or one chunk."""
_MOST_CHUNKS_A_BATCH = 512
_BATCHES = 2
"""This many copies may run at once. Each shared tier may be as many behind."""

CopyOut = Callable[[Part], Awaitable[None]]
"""Copies a part of the prompt from the pool to the slab."""


def batch_of(form: Form) -> int:
    """Count the chunks of one copy out of the pool."""
    return min(max(BATCH_BYTES // form.chunk_bytes, 1), _MOST_CHUNKS_A_BATCH)


def slots_for_saves(form: Form, tiers: list[TierRunner]) -> int:
    """Count the slab's slots that saves may take, besides the host tier's own."""
    return _BATCHES * batch_of(form) * (1 + sum(tier.is_shared for tier in tiers))


class _Unsaved(NamedTuple):
    """A chunk that is still to be copied, or else a `piece` of a checkpoint."""

    label: Label
    content: Content
    piece: Piece | None


@dataclass(eq=False)
class _Backlog:
    """The chunks that are on their way to one tier."""

    limit: float
    keys: set[Key] = field(default_factory=set)
    has_shrunk: asyncio.Event = field(default_factory=asyncio.Event)

    def remove(self, keys: list[Key]) -> None:
        self.keys.difference_update(keys)
        self.has_shrunk.set()


@dataclass(eq=False)
class _Target:
    """What one save has to do in one tier."""

    tier: TierRunner
    names: list[str]
    lacking: set[int]
    """What the tier is still to get, by number: the prompt's chunks, then checkpoints' pieces."""
    has_failed: bool = False
    patience_s: float = 0.0
    writes: list["asyncio.Task[None]"] = field(default_factory=list)

    def give_up(self) -> None:
        """Write no more, since later chunks could never be reached without the earlier ones."""
        self.has_failed = True
        self.lacking.clear()


class Saver:
    """Writes whole chunks to every tier that lacks them. It belongs to the cache's loop."""

    def __init__(self, tiers: list[TierRunner], slab: Slab, form: Form) -> None:
        self._slab = slab
        self._form = form
        self._batch = batch_of(form)
        self._copies = asyncio.Semaphore(_BATCHES)
        self._backlogs = {
            tier: _Backlog(_BATCHES * self._batch if tier.is_shared else math.inf) for tier in tiers
        }
        self._tasks: set[asyncio.Task[None]] = set()

    def save_behind(
        self,
        scope: Scope,
        tokens: Sequence[int],
        copy_out: CopyOut,
        start: int = 0,
        *,
        checkpoints: Sequence[int] = (),
        is_patient: bool = False,
    ) -> "asyncio.Task[None]":
        """Save a prompt's whole chunks from token `start` on, to every tier that lacks them.

        The caller must hold the prompt's blocks until the returned task ends, which it does once
        the chunks have been copied out of the pool. `flush` waits for the writes as well. Unless it
        `is_patient`, it skips a tier that is far behind. It also saves the `checkpoints` after
        those counts of tokens, which are whole chunks.
        """
        size = self._form.chunk_tokens
        counts = [tokens // size for tokens in checkpoints]
        patience_s = math.inf if is_patient else PATIENCE_S
        chains = self._form.chains(scope, tokens)
        return self._spawn(self._save(chains, start // size, counts, copy_out, patience_s))

    async def flush(self) -> None:
        """Wait until every save that has begun has been written, or has failed."""
        for _ in ("the saves", "the writes that they have started"):
            if self._tasks:
                await asyncio.wait(self._tasks)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _save(
        self,
        chains: list[Chain],
        first: int,
        counts: Sequence[int],
        copy_out: CopyOut,
        patience_s: float,
    ) -> None:
        exact, own = chains[0], chains[-1]  # These differ only if the scope is lossy.
        keys = own.keys
        if own is not exact:
            # A lossy prompt builds on the exact chunks that are stored already.
            targets = await self._targets(exact.keys, 0)
            stored = {at for each in targets for at in set(range(len(own))) - each.lacking}
            keys = [exact.keys[at] if at in stored else key for at, key in enumerate(own.keys)]
        checkpoints = [Checkpoint(self._form, own, count) for count in counts]
        pieces = [(each, index) for each in checkpoints for index in range(len(each.pieces))]
        targets = await self._targets(keys + [each.keys[index] for each, index in pieces], first)
        for target in targets:
            target.patience_s = patience_s
            target.lacking -= {at for at, key in enumerate(keys) if key != own.keys[at]}
        of_a_chunk = self._form.content()

        def unsaved(at: int) -> _Unsaved:
            if at < len(keys):
                parent = keys[at - 1] if at else exact.root
                label = msgspec.structs.replace(own.label(at), parent=parent)
                return _Unsaved(label, of_a_chunk, None)
            checkpoint, index = pieces[at - len(keys)]
            piece = checkpoint.pieces[index]
            return _Unsaved(checkpoint.label(index), self._form.content(piece), piece)

        for batch in self._batches(set().union(*(target.lacking for target in targets))):
            await self._save_batch({at: unsaved(at) for at in batch}, targets, copy_out)
        for target in targets:
            self._spawn(self._finish(target))

    async def _targets(self, keys: list[Key], first: int) -> list[_Target]:
        def look(store: Store, tier: TierRunner) -> _Target:
            names = store.names_of(keys)
            known = store.index.entries(names[first:])
            lacking = {at for at in range(first, len(keys)) if names[at] not in known}
            return _Target(tier, names, lacking)

        targets = []
        for tier in self._backlogs:
            if not tier.is_backing_off:
                with contextlib.suppress(TierFailed):
                    targets.append(await tier.look_up(LOOKUP_TIMEOUT_S, look, tier))
        return targets

    def _batches(self, chunks: set[int]) -> Iterator[list[int]]:
        """Cut the chunks' numbers into consecutive runs that are no longer than a batch."""
        batch: list[int] = []
        for at in sorted(chunks):
            if batch and (at != batch[-1] + 1 or len(batch) == self._batch):
                yield batch
                batch = []
            batch.append(at)
        if batch:
            yield batch

    async def _save_batch(
        self, batch: dict[int, _Unsaved], targets: list[_Target], copy_out: CopyOut
    ) -> None:
        labels = {at: each.label for at, each in batch.items()}
        claims: dict[_Target, list[int]] = {}
        try:
            for target in targets:
                claims[target] = await self._claim(target, labels)
            if not any(claims.values()):
                return
            async with self._copies:
                slots = dict(zip(labels, await self._slab.take(len(labels)), strict=True))
                for part in self._parts(batch, slots):
                    await copy_out(part)
            while claims:
                target, chunks = claims.popitem()
                # Storing waits for the loop's next turn, so that it overlaps the next copy.
                filled = [Filled(labels[at], batch[at].content, slots[at]) for at in chunks]
                if filled:
                    asyncio.get_running_loop().call_soon(self._store, target, filled)
        finally:
            for target, chunks in claims.items():
                self._backlogs[target.tier].remove([labels[at].key for at in chunks])

    def _parts(self, batch: dict[int, _Unsaved], slots: dict[int, Slot]) -> Iterator[Part]:
        """Yield one part for all of a batch's chunks, and one for each piece. None is empty."""
        filled = {at: each.piece for at, each in batch.items() if each.content.layer_bytes}
        chunks = [at for at, piece in filled.items() if piece is None]
        if chunks:
            size = self._form.chunk_tokens
            offsets = [slots[at].offset for at in chunks]
            yield Part(chunks[0] * size, (chunks[-1] + 1) * size, offsets)
        for at, piece in filled.items():
            if piece is not None:
                yield Part(piece.start, piece.stop, [slots[at].offset], piece)

    async def _claim(self, target: _Target, labels: dict[int, Label]) -> list[int]:
        """Wait until a tier has room in its backlog, and return the chunks that it will get."""
        backlog = self._backlogs[target.tier]
        while True:
            chunks = [
                at
                for at, label in labels.items()
                if at in target.lacking and label.key not in backlog.keys
            ]
            if not chunks or len(backlog.keys) + len(chunks) <= backlog.limit:
                backlog.keys.update(labels[at].key for at in chunks)
                return chunks
            backlog.has_shrunk.clear()
            started = time.monotonic()
            try:
                await asyncio.wait_for(backlog.has_shrunk.wait(), target.patience_s)
            except TimeoutError:
                # Later chunks could never be reached without these.
                dropped = sum(at >= chunks[0] for at in target.lacking)
                target.tier.counters["dropped"] += dropped
                target.lacking.clear()
            target.patience_s -= time.monotonic() - started

    def _store(self, target: _Target, chunks: list[Filled]) -> None:
        # A write that hangs keeps its place in the backlog, as it keeps its slot.
        backlog = self._backlogs[target.tier]
        layout, spared = self._form.layout, set(target.names)
        try:
            writes = target.tier.begin_save(
                chunks, layout, spared, lambda: not target.has_failed, backlog.remove
            )
        except TierFailed:
            return target.give_up()
        timeout = WRITE_TIMEOUT_S + len(backlog.keys) * self._form.chunk_bytes / SLOWEST_BYTES_PER_S
        target.writes += [self._spawn(self._watch(target, each, timeout)) for each in writes]

    async def _watch(self, target: _Target, write: "Future[None]", timeout: float) -> None:
        try:
            await target.tier.result_of(write, timeout)
        except TierFailed:
            target.give_up()

    async def _finish(self, target: _Target) -> None:
        """Rank the whole prefix as just used, once all of it has been written."""
        tier = target.tier
        if target.writes:
            await asyncio.wait(target.writes)
        if not tier.is_backing_off:
            with contextlib.suppress(TierFailed):
                touching = tier.touch(target.names, self._form.chunk_bytes, hit=False)
                await tier.result_of(touching, WRITE_TIMEOUT_S)
        tier.wake()
