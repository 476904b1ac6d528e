"""A prefix on its way up from the tiers.

A `Finder` searches them, and decides what is worth loading. Its `Loading` then reads that into the
slab, and each part goes to the pool while the next are read. Until then a `Watcher` notices if the
search goes stale.
"""

import asyncio
import contextlib
import time
import weakref
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from kvfabric.base.event_loop import EventLoop
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.copier import FarSlab
from kvfabric.cache.format.chunks import Chain, Checkpoint, Form, piece_key
from kvfabric.cache.format.sealing import Damaged
from kvfabric.cache.slab import Slab, Slot
from kvfabric.cache.store.index import Entry
from kvfabric.cache.store.runner import SLOWEST_BYTES_PER_S, TierRunner
from kvfabric.cache.store.store import Store
from kvfabric.control.ranks import Part, Piece
from kvfabric.kv.keys import Key, Scope

SEARCH_TIMEOUT_S = 2.0
SHORTEST_SEARCH_TIMEOUT_S = 1.0
"""A search may take no longer than computing the prompt would, but always this long."""
READ_TIMEOUT_S = 5.0
MARGIN_S = 0.05
"""A load is declined only if it would lose by more than this. It also spares the device work."""
WATCH_PAUSE_S = 0.05
PAUSE_FOR_EACH_WATCH_S = 0.0005
"""Each watch lengthens the pause between two looks, so that they take little of the loop's time."""
WATCHES_A_TURN = 256


class PrefillCost(NamedTuple):
    """Says what computing would cost an engine now."""

    queued_tokens: int
    tokens_per_s: float
    """0 until the engine has measured it."""

    def seconds_for(self, tokens: int) -> float | None:
        """Estimate when the engine would have those tokens, which may be in its queue already."""
        return max(self.queued_tokens, tokens) / self.tokens_per_s if self.tokens_per_s else None


UNMEASURED = PrefillCost(0, 0.0)


class ChunkRun(NamedTuple):
    """Consecutive chunks that one tier holds."""

    tier: TierRunner
    entries: list[Entry]


class Premise(NamedTuple):
    """A search's result rests on whether a tier has the entry of that name."""

    tier: TierRunner
    name: str
    is_held: bool


class Watch:
    """Tells any thread whether a search would now find something else."""

    def __init__(self, premises: list[Premise]) -> None:
        self.premises = premises
        self.is_stale = False
        self.on_stale: Callable[[], None] = lambda: None


class Watcher:
    """Compares the watches with the tiers' indexes. It belongs to the cache's event loop.

    A watch ends when its holder drops it. The tiers themselves are not asked.
    """

    def __init__(self, tiers: list[TierRunner], loop: EventLoop) -> None:
        self._tiers = tiers
        self._loop = loop
        self._watches: list[weakref.ref[Watch]] = []

    def watch(self, premises: list[Premise]) -> Watch:
        """Return a watch that turns stale soon after one of the premises has become false."""
        watch = Watch(premises)
        if not self._watches:
            self._loop.spawn(self._keep_looking())
        self._watches.append(weakref.ref(watch))
        return watch

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(WATCH_PAUSE_S + PAUSE_FOR_EACH_WATCH_S * len(self._watches))
            self._watches = list(filter(_is_fresh, self._watches))
            if not self._watches:
                return
            await self._look()

    async def _look(self) -> None:
        for start in range(0, len(self._watches), WATCHES_A_TURN):
            some = self._watches[start : start + WATCHES_A_TURN]
            watches = [watch for each in some if (watch := each())]
            for tier in self._tiers:
                if not tier.is_backing_off:
                    with contextlib.suppress(TierFailed):
                        await _look_at(tier, watches)
                await asyncio.sleep(0)


def _is_fresh(reference: "weakref.ref[Watch]") -> bool:
    watch = reference()
    return watch is not None and not watch.is_stale


async def _look_at(tier: TierRunner, watches: list[Watch]) -> None:
    asked = [(watch, each) for watch in watches for each in watch.premises if each.tier is tier]
    if not asked:
        return
    answers = await tier.look_up(
        READ_TIMEOUT_S, _are_indexed, [premise.name for _, premise in asked]
    )
    for (watch, premise), is_held in zip(asked, answers, strict=True):
        if is_held != premise.is_held and not watch.is_stale:
            watch.is_stale = True
            watch.on_stale()


def _are_indexed(store: Store, names: list[str]) -> list[bool]:
    return list(map(store.index.entries(names).__contains__, names))


class Reach(NamedTuple):
    """Says that one tier supplies these tokens of a load."""

    tier: str
    start: int
    stop: int


class Loading(ABC):
    """The chunks that some cache holds of a prompt, up to token `stop`. It holds no memory yet.

    Any thread may read it. Only the worker's event loop may call `parts`, and only once.
    """

    stop: int
    faults: list[str]
    """Other tiers have made up for these."""
    far: FarSlab | None = None
    """Set if the parts lie in the slab of another host."""

    @abstractmethod
    def reaches(self) -> list[Reach]:
        """Say which tier supplies which tokens."""

    def tokens_by_tier(self, have: int) -> Counter[str]:
        """Count the tokens that each tier supplies beyond the first `have`, which the pool held."""
        counts: Counter[str] = Counter()
        for tier, start, stop in self.reaches():
            counts[tier] += max(stop - max(start, have), 0)
        return counts

    @abstractmethod
    def parts(self, start: int) -> AsyncGenerator[Part, None]:
        """Yield the tokens from `start` on, in order, as soon as they are in the slab and right.

        A part's slots are held until the next is asked for. What was copied from them is right
        only if this ends without an error. That is TierFailed.
        """


@dataclass
class Found:
    """What a search of the tiers has come to."""

    loading: Loading | None = None
    faults: list[str] = field(default_factory=list)
    is_declined: bool = False
    """True if a tier has more of the prompt, but computing that is quicker."""
    shared_tokens: int = 0
    """The tiers' chunks reach this far. A model with checkpoints may have none that far on."""
    watch: Watch | None = None

    @property
    def is_stale(self) -> bool:
        """True soon after the tiers have lost some of what was found, or gained more of it."""
        return self.watch is not None and self.watch.is_stale


class Finder:
    """Searches a worker's tiers for prompts. It belongs to the cache's event loop."""

    def __init__(self, tiers: list[TierRunner], slab: Slab, form: Form, loop: EventLoop) -> None:
        self._tiers = tiers
        self._slab = slab
        self._form = form
        self._loop = loop
        self._watcher = Watcher(tiers, loop)

    async def find(
        self, scope: Scope, tokens: Sequence[int], have: int, prefill: PrefillCost = UNMEASURED
    ) -> Found:
        """Find the stored chunks that are worth loading after the pool's `have` tokens.

        A tier that fails counts as a miss.
        """
        found = Found()
        size = self._form.chunk_tokens
        tiers = self._tiers
        if not tiers or have >= scope.named_tokens(len(tokens), size):
            return found
        timeout = SEARCH_TIMEOUT_S + len(tokens) // size / 100  # 10 ms more for each chunk
        computing = prefill.seconds_for(len(tokens) - have)
        timeout = min(timeout, max(computing or timeout, SHORTEST_SEARCH_TIMEOUT_S))
        first = have // size
        chains = self._form.chains(scope, tokens)
        chunks = range(first, len(chains[0]))
        runs = await self._runs(tiers, chains, chunks, timeout, found, prefill)
        first += sum(len(run.entries) for run in runs)
        elsewhere = partial(self._find_elsewhere, chains, timeout, prefill)
        has_more = first < chunks.stop and not found.is_declined
        wanted = [chain.keys[first] for chain in chains] if has_more else []
        used = runs
        if runs:
            found.shared_tokens = first * size
        if runs and not self._form.checkpointed:
            found.loading = _TierLoading(runs, self._slab, self._form, elsewhere)
        elif runs:
            checkpoint = await self._last_checkpoint(
                tiers, chains, have // size, first, timeout, found, prefill
            )
            stop = checkpoint.entries[-1].stop if checkpoint else 0
            if checkpoint is not None:
                runs = _cut_to(runs, stop)
                found.loading = _TierLoading(runs, self._slab, self._form, elsewhere, checkpoint)
                used = [*runs, checkpoint]
            if stop < found.shared_tokens and not found.is_declined:
                wanted += [piece_key(chain.keys[first - 1], 0) for chain in chains]
        found.watch = self._watcher.watch(_premises(tiers, used, wanted))
        return found

    async def _runs(
        self,
        tiers: list[TierRunner],
        chains: list[Chain],
        chunks: range,
        timeout: float,
        found: Found,
        prefill: PrefillCost,
    ) -> list[ChunkRun]:
        """Return runs from the first of the `chunks` on, until one is missing or all are found."""
        runs = []
        first = chunks.start
        while first < chunks.stop:
            run = await self._fastest_run(tiers, chains, first, timeout, found, prefill)
            if run is None:
                break
            runs.append(run)
            first += len(run.entries)
        return runs

    async def _find_elsewhere(
        self,
        chains: list[Chain],
        timeout: float,
        prefill: PrefillCost,
        failed: set[TierRunner],
        tokens: range,
    ) -> list[ChunkRun]:
        """Return those tokens from the tiers that have not `failed`, or nothing if they lack any.

        No tokens stand for the checkpoint at their place.
        """
        tiers = [tier for tier in self._tiers if tier not in failed]
        size, found = self._form.chunk_tokens, Found()
        first, stop = tokens.start // size, tokens.stop // size
        if not tokens:
            run = await self._last_checkpoint(
                tiers, chains, stop - 1, stop, timeout, found, UNMEASURED
            )
            return [run] if run else []
        runs = await self._runs(tiers, chains, range(first, stop), timeout, found, prefill)
        is_whole = runs and runs[-1].entries[-1].stop >= tokens.stop
        return _cut_to(runs, tokens.stop) if is_whole else []

    async def _last_checkpoint(
        self,
        tiers: list[TierRunner],
        chains: list[Chain],
        after: int,
        chunks: int,
        timeout: float,
        found: Found,
        prefill: PrefillCost,
    ) -> ChunkRun | None:
        """Return the last checkpoint that is worth loading, beyond `after` and up to `chunks`."""
        best = None
        reached = after
        for tier in tiers:
            if reached == chunks:
                break
            search = partial(_last_stored, self._form, chains, reached, chunks)
            run = ChunkRun(tier, await self._search(tier, search, timeout, found.faults))
            if not run.entries:
                continue
            count = run.entries[-1].stop // self._form.chunk_tokens
            self._count_hit(run, chains[0].keys[:count])
            if self._is_worth_loading(run, count - after, found, prefill):
                best, reached = run, count
        return best

    async def _fastest_run(
        self,
        tiers: list[TierRunner],
        chains: list[Chain],
        first: int,
        timeout: float,
        found: Found,
        prefill: PrefillCost,
    ) -> ChunkRun | None:
        """Return consecutive chunks from the first tier that has number `first`, and is quick."""
        found.is_declined = False
        for tier in tiers:
            search = partial(_held_run, chains, first)
            run = ChunkRun(tier, await self._search(tier, search, timeout, found.faults))
            if not run.entries:
                continue
            self._count_hit(run, chains[0].keys[:first])
            are_empty = not self._form.groups
            if are_empty or self._is_worth_loading(run, len(run.entries), found, prefill):
                return run
        return None

    async def _search(
        self,
        tier: TierRunner,
        search: Callable[[Store], list[Entry]],
        timeout: float,
        faults: list[str],
    ) -> list[Entry]:
        damaged_before = tier.counters["damaged"]
        try:
            if tier.is_backing_off:
                tier.counters["misses"] += 1
                raise TierFailed(f"the {tier.name} tier has failed lately")
            entries = await tier.look_up(timeout, search)
            if tier.counters["damaged"] == damaged_before:
                return entries
            note = f"the {tier.name} tier had a damaged entry"
        except TierFailed as error:
            entries = []
            note = str(error)
        if note not in faults:
            faults.append(note)
        return entries

    def _count_hit(self, run: ChunkRun, earlier: list[Key]) -> None:
        names = [entry.name for entry in run.entries]
        run.tier.touch(names, self._form.chunk_bytes, hit=True, earlier=earlier)

    def _is_worth_loading(
        self, run: ChunkRun, chunks: int, found: Found, prefill: PrefillCost
    ) -> bool:
        """Tell whether loading a run is quicker than computing that many chunks, and record it."""
        speed, size = run.tier.speed, len(run.entries) * self._form.chunk_bytes
        computing = prefill.seconds_for(chunks * self._form.chunk_tokens)
        found.is_declined = (
            computing is not None and speed.seconds_for(size) >= computing + MARGIN_S
        )
        if found.is_declined:
            run.tier.counters["declined"] += 1
            if speed.claim_measurement(size):
                self._loop.spawn(self._measure(run))
        return not found.is_declined

    async def _measure(self, run: ChunkRun) -> None:
        """Read a run's first chunks and drop them, to learn whether its tier has become quicker."""
        sample = ChunkRun(run.tier, run.entries[: run.tier.read_slots])
        with contextlib.suppress(TierFailed), _RunReader(sample, self._slab, self._form) as reader:
            while reader.unread:
                await reader.next_slots()


def _premises(tiers: list[TierRunner], used: list[ChunkRun], wanted: list[Key]) -> list[Premise]:
    """Say that the `used` runs keep both their ends, and that no tier has the `wanted` keys."""
    held = [Premise(tier, entries[end].name, True) for tier, entries in used for end in (0, -1)]
    lacked = (Premise(tier, name, False) for tier in tiers for name in tier.store.names_of(wanted))
    return [*held, *lacked]


def _cut_to(runs: list[ChunkRun], stop: int) -> list[ChunkRun]:
    """Return the runs without their chunks beyond the token `stop`."""
    cut = (ChunkRun(run.tier, [each for each in run.entries if each.stop <= stop]) for run in runs)
    return [run for run in cut if run.entries]


def _last_stored(
    form: Form, chains: list[Chain], after: int, chunks: int, store: Store
) -> list[Entry]:
    """Return the pieces of a prompt's last checkpoint in one store, if it has any in that range."""
    pieces: list[Entry] = []
    for chain in chains:
        last = next(stored_checkpoints(store, form, chain, after, chunks), None)
        if last is not None:
            checkpoint, pieces = last
            after = checkpoint.chunks
    return pieces


def _held_run(chains: list[Chain], first: int, store: Store) -> list[Entry]:
    """Return a prompt's chunks in one store, from number `first` up to the first miss."""
    accepts_lossy = len(chains) > 1
    for chain in chains:
        entries = store.held(store.names_of(chain.keys[first:]))
        entries = list(takewhile(lambda entry: accepts_lossy or entry.codec != "int8", entries))
        if entries:
            return entries
    store.counters["misses"] += 1
    return []


def stored_checkpoints(
    store: Store, form: Form, chain: Chain, after: int, chunks: int
) -> Iterator[tuple[Checkpoint, list[Entry]]]:
    """Yield a store's whole checkpoints beyond the first `after` chunks, up to `chunks`.

    The last comes first. This may block.
    """
    counts = range(chunks, after, -1)
    last_pieces = store.names_of([piece_key(chain.keys[count - 1], 0) for count in counts])
    count_of = dict(zip(last_pieces, counts, strict=True))
    for name in store.each_held(last_pieces):
        checkpoint = Checkpoint(form, chain, count_of[name])
        entries = store.held(store.names_of(checkpoint.keys))
        if len(entries) == len(checkpoint.keys):
            yield checkpoint, entries


class _SlotRead(NamedTuple):
    slot: Slot
    future: "Future[Any] | None"
    """None for an entry that lies in its slot already."""

    @property
    def has_succeeded(self) -> bool:
        return self.future is None or (self.future.done() and self.future.exception() is None)


class _TierLoading(Loading):
    """A load from the tiers of this process.

    If one fails, the others supply the rest, since vLLM gives a request no second load.
    """

    def __init__(
        self,
        runs: list[ChunkRun],
        slab: Slab,
        form: Form,
        elsewhere: Callable[[set[TierRunner], range], Awaitable[list[ChunkRun]]],
        checkpoint: ChunkRun | None = None,
    ) -> None:
        self.runs = runs
        self._checkpoint = checkpoint
        """The pieces of the checkpoint at `stop`, if the model has checkpoints."""
        self._form = form
        self.stop = runs[-1].entries[-1].stop
        self._slab = slab
        self._chunk_tokens = form.chunk_tokens
        self._elsewhere = elsewhere
        self._failed: set[TierRunner] = set()
        self.faults = []

    def reaches(self) -> list[Reach]:
        if self._checkpoint is not None and not self._form.groups:  # Its chunks are empty.
            return [Reach(self._checkpoint.tier.name, 0, self.stop)]
        return [
            Reach(tier.name, entries[0].stop - self._chunk_tokens, entries[-1].stop)
            for tier, entries in self.runs
        ]

    async def parts(self, start: int) -> AsyncGenerator[Part, None]:
        pieces = self._form.pieces(self.stop) if self._checkpoint else []
        unread = deque(at for at, piece in enumerate(pieces) if self._lacking(piece, start))
        while unread and self._checkpoint:
            tier, entries = self._checkpoint
            try:
                run = ChunkRun(tier, [entries[at] for at in unread])
                with _RunReader(run, self._slab, self._form) as reader:
                    while unread:
                        for slot in await reader.next_slots():
                            piece = pieces[unread.popleft()]
                            yield Part(self._lacking(piece, start).start, piece.stop, [slot], piece)
            except TierFailed as error:
                (self._checkpoint,) = await self._replace(tier, error, range(self.stop, self.stop))
        while start < self.stop and self._form.groups:
            tier, entries = next(run for run in self.runs if run.entries[-1].stop > start)
            wanted = [entry for entry in entries if entry.stop > start]
            try:
                with _RunReader(ChunkRun(tier, wanted), self._slab, self._form) as reader:
                    while start < wanted[-1].stop:
                        slots = await reader.next_slots()
                        stop = (start // self._chunk_tokens + len(slots)) * self._chunk_tokens
                        yield Part(start, stop, slots)
                        start = stop
            except TierFailed as error:
                lost = range(start, wanted[-1].stop)
                later = [run for run in self.runs if run.entries[-1].stop > lost.stop]
                replacement = await self._replace(tier, error, lost)
                self.runs = _cut_to(self.runs, start) + replacement + later

    async def _replace(self, tier: TierRunner, error: TierFailed, tokens: range) -> list[ChunkRun]:
        self._failed.add(tier)
        runs = await self._elsewhere(self._failed, tokens)
        if not runs:
            raise error
        self.faults.append(str(error))
        return runs

    def _lacking(self, piece: Piece, start: int) -> range:
        """Return a piece's tokens that a pool lacks which has those before `start`."""
        is_state = self._form.checkpointed[piece.group - len(self._form.groups)].window is None
        return range(piece.start if is_state else max(piece.start, start), piece.stop)


class _RunReader:
    """Reads a run's entries into slots, as many at once as its tier allows, within its `with`."""

    def __init__(self, run: ChunkRun, slab: Slab, form: Form) -> None:
        self._tier, self._entries = run
        self._speed = run.tier.speed
        self._slab = slab
        self._chunk_bytes = form.chunk_bytes
        self._begun: deque[_SlotRead] = deque()
        self._in_use: list[_SlotRead] = []
        self._has_begun = asyncio.Event()
        self._feeder: asyncio.Task[None] | None = None
        self.unread = len(run.entries)
        self._loop = EventLoop(asyncio.get_running_loop())

    def __enter__(self) -> "_RunReader":
        self._speed.queued_bytes += self.unread * self._chunk_bytes
        self._started = time.perf_counter(), self._speed.delivered_bytes
        resident = [self._tier.slot_of(entry) for entry in self._entries]
        if all(resident):
            self._begun.extend(_SlotRead(slot, None) for slot in resident if slot)
        else:
            self._feeder = asyncio.create_task(self._begin_reads(resident))
            self._feeder.add_done_callback(lambda _: self._has_begun.set())
        return self

    async def _begin_reads(self, resident: list[Slot | None]) -> None:
        tier = self._tier
        for entry, slot in zip(self._entries, resident, strict=True):
            future = None
            if slot is None:
                await tier.read_permits.acquire()
                try:
                    (slot,) = await self._slab.take(1, self._chunk_bytes)
                except BaseException:
                    tier.read_permits.release()
                    raise
                future = tier.begin_read(Store.read, entry, slot.data)
            self._begun.append(_SlotRead(slot, future))
            self._has_begun.set()

    async def next_slots(self) -> list[int]:
        """Give up the slots of the last call, and return those of the entries that are ready."""
        self._release(self._in_use)
        timeout = READ_TIMEOUT_S + self._chunk_bytes / SLOWEST_BYTES_PER_S
        try:
            await self._until_begun(timeout)
        except OSError as error:  # That includes a timeout, and a lack of memory.
            raise self._tier.failure(error) from error
        first = self._begun[0].future
        if first is not None:
            await self._tier.result_of(first, timeout)
        while self._begun and self._begun[0].has_succeeded:
            self._in_use.append(self._begun.popleft())
        self._count_as_read(len(self._in_use))
        return [read.slot.offset for read in self._in_use]

    async def _until_begun(self, timeout: float) -> None:
        while not self._begun:
            assert self._feeder is not None
            if self._feeder.done():
                self._feeder.result()
            self._has_begun.clear()
            await asyncio.wait_for(self._has_begun.wait(), timeout)

    def _count_as_read(self, chunks: int) -> None:
        self.unread -= chunks
        self._speed.queued_bytes -= chunks * self._chunk_bytes
        self._speed.delivered_bytes += chunks * self._chunk_bytes

    def _release(self, reads: "list[_SlotRead] | deque[_SlotRead]") -> None:
        """Give back the permits. A read that hangs keeps its own, as it keeps its slot."""
        loop, permits = self._loop, self._tier.read_permits
        for read in reads:
            if read.future is not None:
                read.future.add_done_callback(lambda _: loop.post(permits.release))
        reads.clear()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._feeder is not None:
            self._feeder.cancel()
        # After damage the other reads go on, since they delete what they find damaged too.
        if not isinstance(error and error.__cause__, Damaged):
            for read in self._begun:
                if read.future is not None:
                    read.future.cancel()
        self._release(self._in_use)
        self._release(self._begun)
        self._speed.queued_bytes -= self.unread * self._chunk_bytes
        if error is None and self._entries:
            started, delivered = self._started
            self._speed.add(self._speed.delivered_bytes - delivered, time.perf_counter() - started)
            self._tier.counters["hits"] += len(self._entries)
