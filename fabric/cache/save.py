"""A prefix on its way down to the tiers: the pool is copied to the slab once, for all of them."""

import asyncio
import contextlib
import math
import time
from array import array
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from kvfabric.base.sizes import MIB
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.format.chunks import Checkpoint, Content, Form, Label, last_piece_keys
from kvfabric.cache.slab import Slab, Slot
from kvfabric.cache.store.retention import Wish
from kvfabric.cache.store.runner import SLOWEST_BYTES_PER_S, TierRunner
from kvfabric.cache.store.store import Filled, Store
from kvfabric.control.ranks import Part, Piece
from kvfabric.kv.keys import Key, Scope, hints_of, packed_range

WRITE_TIMEOUT_S = 60.0
LOOKUP_TIMEOUT_S = 2.0
PATIENCE_S = 2.0
"""A save holds its blocks for at most this long for a tier that is behind, and then skips it."""
BATCH_BYTES = 256 * MIB
"""One copy out of the pool takes this much, or one chunk."""
_MOST_CHUNKS_A_BATCH = 512
_FEW_TASKS = 16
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
class _Progress:
    """What one request's saves have found out in one tier."""

    names: list[str] = field(default_factory=list)
    """Those of its chunks."""
    spared: set[str] = field(default_factory=set)
    has_failed: bool = False
    """Later chunks could never be reached then, so only the last save tries again."""


@dataclass(eq=False)
class _Target:
    """What one save has to do in one tier."""

    tier: TierRunner
    progress: _Progress
    lacking: set[int]
    """What the tier is still to get, by number: the prompt's chunks, then checkpoints' pieces."""
    patience_s: float
    has_failed: bool = False
    writes: list["asyncio.Task[None]"] = field(default_factory=list)

    def give_up(self) -> None:
        """Write no more, since later chunks could never be reached without the earlier ones."""
        self.has_failed = self.progress.has_failed = True
        self.lacking.clear()


class Ending(NamedTuple):
    """Marks a request's last save, after which all that it leaves in the tiers is ranked."""

    prompt_tokens: int
    wishes: Sequence[Wish] = ()


class Saving:
    """The saves of one request, which hash and name each of its chunks once.

    Its methods belong to the engine's thread, which only ever adds to the chains. All else belongs
    to the `Saver`.
    """

    def __init__(self, scope: Scope, form: Form, tiers: list[TierRunner]) -> None:
        self.scope = scope
        self._tokens = array("I")
        self.chains = form.chains(scope, self._tokens)
        self._tiers = tiers
        self.lossy_keys: list[Key] = []
        self.choosing_keys = asyncio.Lock()
        self.progress: defaultdict[TierRunner, _Progress] = defaultdict(_Progress)
        self.checkpoints: list[Checkpoint] = []
        self.copies: set[asyncio.Task[None]] = set()

    def extend(self, tokens: Sequence[int], stop: int) -> None:
        """Name the chunks within the request's first `stop` tokens. It has their lookahead too."""
        self.append(packed_range(tokens, len(self._tokens), stop + self.scope.lookahead))

    def append(self, packed: bytes | memoryview) -> None:
        """Name the chunks that the request's next tokens complete."""
        self._tokens.frombytes(packed)
        for chain in self.chains:
            chain.extend()

    @property
    def token_count(self) -> int:
        """The tokens that it has been given."""
        return len(self._tokens)

    def stored_tokens(self) -> int:
        """Count the leading tokens that no tier seems to want, so that no block need be held.

        A tier that has only just lost some of them gets those from the prompt's next request.
        """
        hints = [hints_of(chain.hints) for chain in self.chains]
        stored = len(hints[0])
        for tier in self._tiers:
            known = 0
            for of_a_chain in hints:
                known += tier.count_known(of_a_chain[known:])
            if not tier.is_backing_off and tier.has_room_after(known, self.scope.tenant):
                stored = min(stored, known)
        return stored * self.chains[0].size


class Saver:
    """Writes whole chunks to every tier that lacks them. It belongs to the cache's loop."""

    def __init__(self, tiers: list[TierRunner], slab: Slab, form: Form) -> None:
        self._tiers = tiers
        self._slab = slab
        self._form = form
        self._batch = batch_of(form)
        self._turns = asyncio.Lock()
        self._copies = asyncio.Semaphore(_BATCHES)
        self._backlogs = {
            tier: _Backlog(_BATCHES * self._batch if tier.is_shared else math.inf) for tier in tiers
        }
        self._tasks: set[asyncio.Task[None]] = set()

    def begin_saving(self, scope: Scope) -> Saving:
        """Make what a request's saves share. Any thread may call this."""
        return Saving(scope, self._form, self._tiers)

    def save_more(
        self,
        saving: Saving,
        tokens: range,
        copy_out: CopyOut,
        checkpoints: Sequence[int] = (),
        ending: Ending | None = None,
        patience_s: float = PATIENCE_S,
    ) -> "asyncio.Task[None]":
        """Save the chunks of those `tokens`, which `saving` has named, wherever they are lacking.

        The caller must hold their blocks until the returned task ends, which it does once they have
        been copied out of the pool. `flush` waits for the writes as well. It also saves the
        `checkpoints` after those counts of tokens, which are whole chunks.
        """
        size = self._form.chunk_tokens
        chunks = range(tokens.start // size, tokens.stop // size)
        counts = [each // size for each in checkpoints]
        copying = self._spawn(self._save(saving, chunks, counts, copy_out, ending, patience_s))
        saving.copies.add(copying)
        copying.add_done_callback(saving.copies.discard)
        return copying

    def save_behind(
        self, scope: Scope, tokens: Sequence[int], copy_out: CopyOut, *, is_patient: bool = False
    ) -> "asyncio.Task[None]":
        """Save a whole prompt at once. Unless it `is_patient`, it skips a tier that is behind."""
        saving = self.begin_saving(scope)
        saving.extend(tokens, len(tokens))
        named = range(scope.named_tokens(len(tokens), self._form.chunk_tokens))
        patience_s = math.inf if is_patient else PATIENCE_S
        return self.save_more(saving, named, copy_out, (), Ending(len(tokens)), patience_s)

    def release(self, scope: Scope, wishes: Sequence[Wish]) -> None:
        """Have the tiers obey wishes of no seconds, which need no prompt."""
        for tier in self._working():
            for wish in wishes:
                self._spawn(self._rank(tier, Store.retain, wish, scope, self._form.layout, []))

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

    async def _take_turn(self) -> None:
        """Let the loop serve its timers between the requests that end in a burst."""
        if len(self._tasks) > _FEW_TASKS:
            async with self._turns:
                await asyncio.sleep(0)

    def _working(self) -> list[TierRunner]:
        return [tier for tier in self._tiers if not tier.is_backing_off]

    async def _save(
        self,
        saving: Saving,
        chunks: range,
        counts: Sequence[int],
        copy_out: CopyOut,
        ending: Ending | None,
        patience_s: float,
    ) -> None:
        await self._take_turn()
        exact, own = saving.chains[0], saving.chains[-1]  # These differ only if the scope is lossy.
        keys = own.keys
        if own is not exact:
            keys = await self._lossy_keys(saving, len(own) if ending else chunks.stop, ending)
        checkpoints = [Checkpoint(self._form, own, count) for count in counts]
        saving.checkpoints += checkpoints
        pieces = [(each, index) for each in checkpoints for index in range(len(each.pieces))]
        piece_keys = [each.keys[index] for each, index in pieces]
        targets = await self._targets(saving, keys, chunks, piece_keys, ending, patience_s)
        if own is not exact:
            for target in targets:
                target.lacking -= {at for at in chunks if keys[at] != own.keys[at]}
        of_a_chunk = self._form.content()

        def unsaved(at: int) -> _Unsaved:
            if at < chunks.stop:
                parent = keys[at - 1] if at else exact.root
                label = msgspec.structs.replace(own.label(at), parent=parent)
                return _Unsaved(label, of_a_chunk, None)
            checkpoint, index = pieces[at - chunks.stop]
            piece = checkpoint.pieces[index]
            return _Unsaved(checkpoint.label(index), self._form.content(piece), piece)

        for batch in self._batches(set().union(*(target.lacking for target in targets))):
            if not all(target.lacking.isdisjoint(batch) for target in targets):
                await self._save_batch({at: unsaved(at) for at in batch}, targets, copy_out)
        for target in targets:
            self._spawn(self._finish(saving, keys, target, ending))

    async def _lossy_keys(self, saving: Saving, count: int, ending: Ending | None) -> list[Key]:
        """A lossy prompt builds on the exact chunks that are stored already."""
        exact, own = saving.chains
        async with saving.choosing_keys:
            if ending:  # Some of those may have been evicted meanwhile.
                saving.lossy_keys, saving.progress = [], defaultdict(_Progress)
            keys = saving.lossy_keys
            first = len(keys)
            lacking = set(range(count - first))
            for tier in self._working():
                names = tier.names_of(exact.keys[first:count])
                with contextlib.suppress(TierFailed):
                    lacking &= set(await tier.look_up(LOOKUP_TIMEOUT_S, _lacking, names))
            keys += exact.keys[first:count]
            for at in lacking:
                keys[first + at] = own.keys[first + at]
            return keys

    async def _targets(
        self,
        saving: Saving,
        keys: list[Key],
        chunks: range,
        piece_keys: list[Key],
        ending: Ending | None,
        patience_s: float,
    ) -> list[_Target]:
        targets = []
        progress_in = saving.progress
        for tier in self._working():
            progress = progress_in[tier]
            if progress.has_failed and not ending:
                continue
            new, pieces = tier.names_of(keys[len(progress.names) :]), tier.names_of(piece_keys)
            progress.names += new
            progress.spared.update(new, pieces)
            names = progress.names[chunks.start : chunks.stop] + pieces
            with contextlib.suppress(TierFailed):
                found = await tier.look_up(LOOKUP_TIMEOUT_S, _lacking, names) if names else []
                lacking = {chunks.start + at for at in found}
                targets.append(_Target(tier, progress, lacking, patience_s))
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
        slots: dict[int, Slot] = {}
        spared = next((each.progress.spared for each in targets if not each.tier.is_shared), None)
        try:
            for target in targets:
                claims[target] = await self._claim(target, labels)
            if not any(claims.values()):
                return
            async with self._copies:
                taking = self._slab.take(len(labels), self._form.chunk_bytes, spared)
                slots.update(zip(labels, await taking, strict=True))
                for part in self._parts(batch, slots):
                    await copy_out(part)
            while claims:
                target, chunks = claims.popitem()
                # Storing waits for the loop's next turn, so that it overlaps the next copy.
                filled = [Filled(labels[at], batch[at].content, slots[at]) for at in chunks]
                if filled:
                    asyncio.get_running_loop().call_soon(self._store, target, filled)
        finally:
            slots.clear()  # An error's traceback would keep them.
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
        layout, spared = self._form.layout, target.progress.spared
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

    async def _finish(
        self, saving: Saving, keys: list[Key], target: _Target, ending: Ending | None
    ) -> None:
        """Report a save once it has been written. After the last, rank the whole prefix."""
        tier = target.tier
        if target.writes:
            await asyncio.wait(target.writes)
        if ending is None:
            return tier.wake()
        if saving.copies:
            await asyncio.wait(saving.copies)
        await self._until_written(tier, keys, saving.checkpoints)
        if not tier.is_backing_off:
            await self._rank(tier, self._leave_behind, saving, target.progress.names, ending)

    async def _until_written(
        self, tier: TierRunner, keys: list[Key], checkpoints: list[Checkpoint]
    ) -> None:
        """Wait for those of a prefix's writes that other saves have begun."""
        backlog = self._backlogs[tier]
        if not backlog.keys:
            return
        pending = backlog.keys.intersection([*keys, *(each.keys[-1] for each in checkpoints)])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(WRITE_TIMEOUT_S):
                while pending := pending & backlog.keys:
                    backlog.has_shrunk.clear()
                    await backlog.has_shrunk.wait()

    async def _rank(self, tier: TierRunner, function: Callable[..., None], *more: Any) -> None:
        await self._take_turn()
        with contextlib.suppress(TierFailed):
            await tier.result_of(tier.begin_ranking(function, *more), WRITE_TIMEOUT_S)

    def _leave_behind(self, store: Store, saving: Saving, names: list[str], ending: Ending) -> None:
        """Rank what a store holds of a request that has ended, and retain it. This may block."""
        form = self._form
        chunks = names[: next(iter(store.lacking(names)), len(names))]
        store.touch(chunks, form.chunk_bytes, hit=False)
        own = [each.keys[-1] for each in saving.checkpoints if each.chunks <= len(chunks)]
        checkpoints = list(store.index.entries(store.names_of(own))) if own else []
        for name in checkpoints:
            store.touch([name], form.chunk_bytes, hit=False)
        if ending.wishes and form.checkpointed:
            # A next turn that parts within the answer needs the prompt's, whoever has saved it.
            in_prompt = min(ending.prompt_tokens // form.chunk_tokens, len(chunks))
            for chain in saving.chains:
                checkpoints += _last_checkpoint(store, chain.keys[:in_prompt])
        for wish in ending.wishes:
            store.retain(wish, saving.scope, form.layout, chunks[-1:] + checkpoints)


def _lacking(store: Store, names: list[str]) -> list[int]:
    return store.lacking(names)


def _last_checkpoint(store: Store, chunks: list[Key]) -> list[str]:
    """Return the last piece of the last checkpoint among the chunks, if the index has any."""
    stop, count = len(chunks), 2
    while stop > 0:
        names = store.names_of(last_piece_keys(chunks[max(stop - count, 0) : stop]))
        if known := store.index.entries(names):
            return [name for name in names if name in known][-1:]
        stop, count = stop - count, 8 * count
    return []
