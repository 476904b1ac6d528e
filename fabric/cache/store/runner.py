"""One tier as an event loop sees it: its threads, its health, its speed, and its latest changes."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import takewhile
from typing import Any, TypeVar

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.event_loop import DaemonThreads, EventLoop
from kvfabric.base.sizes import GIB
from kvfabric.cache.backends.tier import TierFailed, means_full
from kvfabric.cache.format.codecs import CodecError
from kvfabric.cache.format.sealing import Damaged
from kvfabric.cache.slab import Slot
from kvfabric.cache.store.hot import HotEntries
from kvfabric.cache.store.index import Entry, Index, IndexState, Spared
from kvfabric.cache.store.records import Pin
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import Filled, Store
from kvfabric.control.routing import TierUse
from kvfabric.kv.keys import Key

log = logging.getLogger(__name__)

BACKOFF_S = 3.0
"""After a failure, a tier is left alone for this many seconds."""
SLOWEST_BYTES_PER_S = 5e6
"""A read or a write gets more time for its bytes, at this rate."""
MOST_BYTES_BEING_READ = GIB
SYNC_S = 2.0
SYNC_TIMEOUT_S = 30.0
STALE_S = 10.0
"""A tier whose loads are declined is measured again in the background after this long."""
_CONCLUSIVE_S = 0.5
"""A first load includes warming up, so it counts alone only if it took longer than this."""
_SHORTEST_PAUSE_S = 0.05
_CONTROL_THREADS = 5
"""A scan may keep one of them for long."""

Result = TypeVar("Result")
OnHints = Callable[[str, list[int], list[int]], None]
"""Gets a tier's name, and the hints that its hot part has gained and lost."""


class _RecentLoads:
    """The last few loads of one size. The best counts, so one hiccup turns no good tier off."""

    def __init__(self) -> None:
        self.loads: deque[tuple[int, float]] = deque(maxlen=3)
        self.measured = 0.0

    @property
    def bytes_per_s(self) -> float:
        if len(self.loads) == 1 and self.loads[0][1] < _CONCLUSIVE_S:
            return 0.0
        return max((size / seconds for size, seconds in self.loads), default=0.0)


class LoadSpeed:
    """Measures one tier's loads. It belongs to the cache's event loop.

    A load of less than `parallel_bytes` leaves some of the tier's threads idle. So it says nothing
    of a larger one, and the two kinds are measured apart.
    """

    def __init__(self, parallel_bytes: int) -> None:
        self.delivered_bytes = 0
        self.queued_bytes = 0
        """The loads under way have yet to read this many."""
        self._parallel_bytes = parallel_bytes
        self._small = _RecentLoads()
        self._large = _RecentLoads()

    def _like(self, size: int) -> _RecentLoads:
        return self._small if size < self._parallel_bytes else self._large

    def add(self, size: int, seconds: float) -> None:
        """Record how many bytes the tier has delivered, to all its loads, during one of them."""
        samples = self._like(size)
        samples.loads.append((size, seconds))
        samples.measured = time.monotonic()

    @property
    def bytes_per_s(self) -> float:
        """0 until it is known."""
        return self._large.bytes_per_s or self._small.bytes_per_s

    def seconds_for(self, size: int) -> float:
        """Estimate a new load's time. An unmeasured one takes none, and so is tried."""
        rate = self._like(self.queued_bytes + size).bytes_per_s
        return (self.queued_bytes + size) / rate if rate else 0.0

    def claim_measurement(self, size: int) -> bool:
        """Tell whether the caller should measure such a load again. Only one caller is told so."""
        samples = self._like(size)
        is_stale = time.monotonic() > samples.measured + STALE_S
        if is_stale:
            samples.measured = time.monotonic()
        return is_stale


class TierRunner:
    """Runs a store's blocking calls, so that a slow or dead tier holds nobody up.

    It belongs to the event loop that made it. Each `function` that it is given gets the store as
    its first argument. Searches, reads and writes have threads of their own, so that none queues
    behind the others. `on_hints` hears of the entries with that `layout`.
    """

    is_shared = True
    """Whether other workers use the tier too, and it outlasts this one."""
    is_indexed = False
    """Turns true once the index has everything that the tier held at our start."""

    def __init__(
        self,
        store: Store,
        chunk_bytes: int = 1,
        layout: str = "",
        on_hints: OnHints = lambda *hints: None,
    ) -> None:
        self.store = store
        self.name = store.name
        self.counters = store.counters
        self._directory = store.directory
        self.names_of = store.names_of
        parallel = store.tier.parallel_calls
        self._loop = EventLoop(asyncio.get_running_loop())
        self._control = DaemonThreads(f"kvfabric-{self.name}", _CONTROL_THREADS)
        self._readers = DaemonThreads(f"kvfabric-{self.name}-read", parallel)
        self._writers = DaemonThreads(f"kvfabric-{self.name}-write", parallel)
        self._chunk_bytes = chunk_bytes
        self.read_slots = max(min(2 * parallel, MOST_BYTES_BEING_READ // chunk_bytes), 2)
        """Its loads may take this many of the slab's slots, so they starve no other tier."""
        self.read_permits = asyncio.Semaphore(self.read_slots)
        self.speed = LoadSpeed(min(parallel, self.read_slots) * chunk_bytes)
        self._backoff_end = 0.0
        self._state = IndexState(0, 0, 0, 0.0, is_scanning=True, knows_pins=False)
        self._hot = HotEntries(store.seal, store.number_of(layout))
        self._on_hints = on_hints
        self._following = asyncio.Lock()
        self._has_changed = asyncio.Event()

    def close(self) -> None:
        """Let the threads end."""
        for threads in (self._control, self._readers, self._writers):
            threads.shutdown()

    # ---- what is known without asking the tier ----

    @property
    def budget(self) -> int:
        """The tier may hold this many bytes."""
        return self.store.budget

    @property
    def slab_slots(self) -> int:
        """The tier needs this many of the slab's slots, besides those of saves."""
        return self.read_slots

    def slot_of(self, entry: Entry) -> Slot | None:
        """Return the slot in which an entry lies already, if there is one."""
        return None

    def count_known(self, hints: Sequence[int]) -> int:
        """Count the leading hints whose entries the tier had a moment ago. Any thread may ask."""
        return len(list(takewhile(self._hot.hints.__contains__, hints)))

    def known_hints(self) -> list[int]:
        """Return all hints that `on_hints` has heard of, or is about to."""
        return list(self._hot.hints)

    def has_room_after(self, chunks: int, tenant: str | None) -> bool:
        """Tell whether a prefix of that many chunks leaves room for another. Any thread may ask."""
        state = self._state
        return (chunks + 1) * (state.used // max(state.entries, 1)) <= self.store.limit_of(tenant)

    def use(self) -> TierUse:
        """Return the budget, the fill and the counters."""
        return TierUse(self.budget, self._state.used, self._state.entries, dict(self.counters))

    def live_pins(self) -> list[Pin]:
        """Return the unexpired pins that the tier records, of all workers and models."""
        return self._directory.live_pins()

    def has_pin(self, pin: Pin) -> bool:
        """Tell whether the tier records some version of a pin."""
        return self._directory.has(pin)

    def was_unpinned(self, pin: Pin) -> bool:
        """Tell whether a user has lately removed a pin, and not made it again."""
        return self._directory.was_unpinned(pin)

    @property
    def losses(self) -> tuple[str, int] | None:
        """Changes when the tier was emptied or lost a pin's record. None until it has answered."""
        return (self.store.epoch, self._directory.losses) if self.store.epoch else None

    # ---- calling the store ----

    async def call(
        self, timeout: float | None, function: Callable[..., Result], *more: Any
    ) -> Result:
        """Await a call on the control threads. A timeout or a fault comes out as TierFailed."""
        return await self.result_of(self._control.submit(function, self.store, *more), timeout)

    async def look_up(self, timeout: float, function: Callable[..., Result], *more: Any) -> Result:
        """Await a short search that a request or a save waits for, as `call` does."""
        return await self.call(timeout, function, *more)

    def begin_read(self, function: Callable[..., Result], *more: Any) -> "Future[Result]":
        """Queue a call that reads an entry's layers."""
        return self._readers.submit(function, self.store, *more)

    def begin_write(self, function: Callable[..., Result], *more: Any) -> "Future[Result]":
        """Queue a call that writes an entry."""
        return self._writers.submit(function, self.store, *more)

    def begin_save(
        self,
        chunks: list[Filled],
        layout: str,
        spared: set[str],
        is_wanted: Callable[[], bool],
        on_done: Callable[[list[Key]], None],
    ) -> list["Future[None]"]:
        """Store chunks while that `is_wanted`, and return the writes that are under way.

        `on_done` gets the keys whose writes have ended, however that was. It may raise TierFailed.
        """

        def write(store: Store, chunk: Filled) -> None:
            if not is_wanted() or self.is_backing_off:
                return
            if not store.held(store.names_of([chunk.label.key])):  # Another worker may be quicker.
                store.write_slot(chunk, layout, spared=Spared(spared, chunk.label))

        def begin(chunk: Filled) -> "Future[None]":
            writing, keys = self.begin_write(write, chunk), [chunk.label.key]
            writing.add_done_callback(lambda _: self._loop.post(on_done, keys))
            return writing

        return [begin(chunk) for chunk in chunks]

    def begin_ranking(self, function: Callable[..., None], *more: Any) -> "Future[None]":
        """Queue a short call that changes the index's order of eviction."""
        ranking = self.begin_write(function, *more)
        ranking.add_done_callback(lambda _: self._loop.post(self.wake))
        return ranking

    def touch(
        self, names: list[str], entry_bytes: int, *, hit: bool, earlier: Sequence[Key] = ()
    ) -> "Future[None]":
        """Mark a prefix as just used. Nobody need wait for that, and its failure is harmless."""
        return self.begin_ranking(
            lambda store: store.touch(store.names_of(earlier) + names, entry_bytes, hit=hit)
        )

    async def result_of(self, future: "Future[Result]", timeout: float | None) -> Result:
        """Await a call that has begun. A timeout or a fault comes out as TierFailed."""
        try:
            if future.done():
                return future.result()
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(future)
        except CodecError:
            raise
        except Exception as error:
            raise self.failure(error) from error

    # ---- health ----

    @property
    def is_backing_off(self) -> bool:
        """Whether the tier has failed within the last `BACKOFF_S`, and should be skipped."""
        return time.monotonic() < self._backoff_end

    def failure(self, error: Exception) -> TierFailed:
        """Count and log a fault, and return the error to raise for it.

        We then back off, unless the tier only refuses writes or had a damaged entry.
        """
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else describe(error)
        is_full = means_full(error)
        is_damage = isinstance(error, Damaged)
        if not is_damage:  # the store counts damage itself
            self.counters["full" if is_full else "errors"] += 1
        if type(error) is sqlite3.DatabaseError:  # Its subclasses are for locks, room and the like.
            self._control.submit(self.store.discard_index)
        # A full tier refuses every write, so only one refusal in 100 is logged.
        is_repeat = is_full and self.counters["full"] % 100 != 1
        if not self.is_backing_off and not is_repeat:
            log.warning("the %s tier failed: %s", self.name, cause)
        if not is_full and not is_damage:
            self._backoff_end = time.monotonic() + BACKOFF_S
        return TierFailed(f"the {self.name} tier failed: {cause}")

    # ---- following our own and other workers' changes ----

    async def follow(self) -> None:
        """Keep the totals, pins and hints fresh, and scan and trim when due, until cancelled."""
        scanning: asyncio.Task[None] | None = None
        pause, next_sync = _SHORTEST_PAUSE_S, 0.0
        try:
            while True:
                self._has_changed.clear()
                with contextlib.suppress(KVFabricError):
                    if time.monotonic() < next_sync:  # A change of ours shows in the index alone.
                        await self._take_changes(lambda store: store.index)
                    else:
                        pause = min(2 * pause, SYNC_S)  # Another worker's first scan may end soon.
                        next_sync = time.monotonic() + pause
                        await self.catch_up()
                    is_due = self._state.next_scan <= time.time()
                    is_over = self._state.used > self.budget
                    if (is_due or is_over) and (not scanning or scanning.done()):
                        scanning = asyncio.create_task(self._scan(is_due=is_due))
                await asyncio.sleep(_SHORTEST_PAUSE_S)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_changed.wait(), pause)
        finally:
            if scanning is not None:
                scanning.cancel()

    async def _scan(self, *, is_due: bool) -> None:
        with contextlib.suppress(KVFabricError):
            await self.call(None, scan)
        if is_due:  # Pins may keep a tier over its budget, and then each trim would call the next.
            self.wake()

    def wake(self) -> None:
        """Have the index's changes reported soon."""
        self._has_changed.set()

    async def catch_up(self) -> None:
        """Read the tier's pins and budget, and the index's changes, now. It raises TierFailed."""
        await self._take_changes(Store.sync)

    async def _take_changes(self, index_of: Callable[[Store], Index]) -> None:
        async with self._following:
            self._publish(
                await self.call(SYNC_TIMEOUT_S, lambda store: self._read_changes(index_of(store)))
            )

    async def until_indexed(self) -> None:
        """Wait for a scan that was due at our start, for as long as the tier answers."""
        while not self.is_indexed and not self.is_backing_off:
            await asyncio.sleep(_SHORTEST_PAUSE_S)

    async def until_pins_are_known(self) -> None:
        """Learn of the pins that other workers have made or removed, if the tier answers."""
        if not self.is_backing_off:
            with contextlib.suppress(TierFailed):
                await self.catch_up()
        while not self._state.knows_pins and not self.is_backing_off:
            await asyncio.sleep(_SHORTEST_PAUSE_S)

    def _read_changes(self, index: Index) -> IndexState:
        state = index.state()
        self._hot.follow(index)
        return state

    def _publish(self, state: IndexState) -> None:
        for added, removed in self._hot.take_changes():
            self._on_hints(self.name, added, removed)
        self._state = state
        self.is_indexed |= not state.is_scanning and state.next_scan > time.time()
