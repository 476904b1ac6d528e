"""Whether a load from a tier will beat computing the same tokens, by measured rates."""

import asyncio
import contextlib
import logging
import queue
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.base.sizes import GIB
from kvfabric.cache.backends.tier import means_full
from kvfabric.cache.format.sealing import Damaged
from kvfabric.cache.store.host_store import HostStore
from kvfabric.cache.store.index import Index, State
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import Store

log = logging.getLogger(__name__)

MARGIN_S = 0.05
"""A load is declined only if it would lose by more than this. It also spares the device work."""
STALE_S = 10.0
"""A tier whose loads are declined is measured again in the background after this long."""
_CONCLUSIVE_S = 0.5
"""A first load includes warming up, so it counts alone only if it took longer than this."""


class Prefill(NamedTuple):
    """Says what computing would cost an engine now."""

    queued_tokens: int
    tokens_per_s: float
    """This is 0 until the engine has measured it."""

    def seconds_for(self, tokens: int) -> float | None:
        """Estimate when the engine would have those tokens, which may be in its queue already."""
        return max(self.queued_tokens, tokens) / self.tokens_per_s if self.tokens_per_s else None


UNMEASURED = Prefill(0, 0.0)


class _Samples:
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
        self._small = _Samples()
        self._large = _Samples()

    def _like(self, size: int) -> _Samples:
        return self._small if size < self._parallel_bytes else self._large

    def add(self, size: int, seconds: float) -> None:
        """Record how many bytes the tier has delivered, to all its loads, during one of them."""
        samples = self._like(size)
        samples.loads.append((size, seconds))
        samples.measured = time.monotonic()

    @property
    def bytes_per_s(self) -> float:
        """This is 0 until it is known."""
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


REST_S = 3.0
"""After a failure a tier rests: it is left alone for this many seconds."""
MOST_BYTES_BEING_READ = GIB
_CONTROL_THREADS = 4

Result = TypeVar("Result")


class TierFailed(KVFabricError):
    """A tier raised an error, or did not answer in time. A request treats this as a miss."""


class Threads:
    """Runs calls on up to `most` threads, in order. It belongs to the cache's event loop.

    The threads are daemons, unlike a ThreadPoolExecutor's, so a hung disk cannot keep the process
    from exiting.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self._count = 0
        self._idle = threading.Semaphore(0)
        self._queue: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
        self._calls: dict[Future[Any], Callable[[], Any]] = {}

    def submit(self, function: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        """Queue a call. Cancelling it drops its arguments at once, even if every thread hangs."""
        future: Future[Result] = Future()
        self._calls[future] = lambda: function(*arguments)
        future.add_done_callback(self._calls.pop)
        self._queue.put(future)
        if self._count < self._most and not self._idle.acquire(blocking=False):
            self._count += 1
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        return future

    def _work(self) -> None:
        while (future := self._queue.get()) is not None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._calls[future]())
                except Exception as error:
                    future.set_exception(error)
            del future  # or an idle thread would keep a slot of the slab
            self._idle.release()

    def close(self) -> None:
        """Tell the threads to end after the calls that are queued. It does not wait for them."""
        for _ in range(self._count):
            self._queue.put(None)


class TierExecutor:
    """Runs one store's blocking calls, and tracks its health. It belongs to the cache's loop.

    Searches, reads and writes have threads of their own, so that none queues behind the others.
    """

    def __init__(self, store: Store, chunk_bytes: int = 1) -> None:
        self.store = store
        self.name = store.name
        parallel = store.tier._parallel_calls
        self.control = Threads(f"kvfabric-{self.name}", _CONTROL_THREADS)
        self.readers = Threads(f"kvfabric-{self.name}-read", parallel)
        self.writers = Threads(f"kvfabric-{self.name}-write", parallel)
        self.read_slots = max(min(2 * parallel, MOST_BYTES_BEING_READ // chunk_bytes), 2)
        """Its loads may take this many of the slab's slots, so they starve no other tier."""
        self.speed = LoadSpeed(min(parallel, self.read_slots) * chunk_bytes)
        self.read_permits = asyncio.Semaphore(self.read_slots)
        self._resting_until = 0.0

    def close(self) -> None:
        """Let the threads end."""
        for threads in (self.control, self.readers, self.writers):
            threads.close()

    @property
    def is_resting(self) -> bool:
        """Whether the tier has failed within the last `REST_S` seconds, and should be skipped."""
        return time.monotonic() < self._resting_until

    async def call(
        self, timeout: float, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Await a call on the control threads. A timeout or a fault comes out as TierFailed."""
        return await self.result_of(self.control.submit(function, *arguments), timeout)

    async def result_of(self, future: "Future[Result]", timeout: float | None) -> Result:
        """Await a call that has been submitted, as `call` does."""
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(future)
        except UsageError:
            raise
        except Exception as error:
            raise self.failure(error) from error

    def failure(self, error: Exception) -> TierFailed:
        """Count and log a fault, and return the error to raise for it.

        The tier then rests, unless it only refuses writes or had a damaged entry.
        """
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else describe(error)
        code = getattr(error, "sqlite_errorcode", 0)
        is_locked = code & 0xFF == sqlite3.SQLITE_BUSY  # A frozen worker holds the index's lock.
        is_full = means_full(error) or is_locked
        is_damage = isinstance(error, Damaged)
        if not is_damage:  # the store counts damage itself
            self.store.counters["full" if is_full else "errors"] += 1
        if isinstance(error, sqlite3.DatabaseError):
            self.control.submit(self.store.on_index_error, error)
        # A full tier refuses every write, so only one refusal in 100 is logged.
        is_repeat = is_full and self.store.counters["full"] % 100 != 1
        if not self.is_resting and not is_repeat:
            log.warning("the %s tier failed: %s", self.name, cause)
        if not is_full and not is_damage:
            self._resting_until = time.monotonic() + REST_S
        return TierFailed(f"the {self.name} tier failed: {cause}")


SYNC_S = 2.0
SYNC_TIMEOUT_S = 30.0
FIRST_HINTS = 20_000
"""The router is told of this many of the newest entries that a worker finds at its start."""
_STARTING_SYNC_S = 0.05

OnHints = Callable[[str, list[tuple[int, bool]], bool], None]
"""Gets a tier's name, hints with whether each is now held, and whether these replace all others."""


class _News(NamedTuple):
    followed: Index
    state: State
    last_change: int
    hints: list[tuple[int, bool]]
    starts_over: bool
    """This is true for a worker that has fallen too far behind the changes, or has just begun."""


class Follower:
    """Keeps one tier's totals, pins and hints up to date. It belongs to the cache's event loop."""

    def __init__(self, executor: TierExecutor, layout: str, on_hints: OnHints) -> None:
        self.state = State(0, 0, 0, 0.0, is_scanning=True, knows_pins=False)
        self.is_indexed = isinstance(executor.store, HostStore)
        """This turns true once the index has everything that the tier held at our start."""
        self._executor = executor
        self._store = executor.store
        self._layout = executor.store.number_of(layout)
        self._on_hints = on_hints
        self._followed: Index | None = None
        self._last_change = 0
        self._turn = asyncio.Lock()
        self._is_due = asyncio.Event()

    def wake(self) -> None:
        """Look for changes soon."""
        if isinstance(self._store, HostStore):
            self._publish(self._read_changes())
        else:
            self._is_due.set()

    async def run(self) -> None:
        """Follow a shared tier, scan it and trim it when that is due, until cancelled."""
        scanning: asyncio.Task[None] | None = None
        pause = _STARTING_SYNC_S
        with contextlib.closing(Threads(f"kvfabric-{self._store.name}-scan", 1)) as scanner:
            try:
                while True:
                    self._is_due.clear()
                    with contextlib.suppress(KVFabricError):
                        await self.catch_up()
                        is_due = self.state.next_scan <= time.time()
                        is_over = self.state.used > self._store.budget
                        if (is_due or is_over) and (not scanning or scanning.done()):
                            scanning = asyncio.create_task(self._scan(scanner, is_due=is_due))
                    await asyncio.sleep(_STARTING_SYNC_S)
                    pause = min(2 * pause, SYNC_S)  # Another worker's first scan may end soon.
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._is_due.wait(), pause)
            finally:
                if scanning is not None:
                    scanning.cancel()

    async def _scan(self, scanner: Threads, *, is_due: bool) -> None:
        with contextlib.suppress(KVFabricError):
            await self._executor.result_of(scanner.submit(scan, self._store), None)
        if is_due:  # Pins may keep a tier over its budget, and then each trim would call the next.
            self.wake()

    async def catch_up(self) -> None:
        """Read the tier's pins and the index's changes now. It raises TierFailed."""
        if isinstance(self._store, HostStore):
            return self.wake()
        async with self._turn:
            self._publish(await self._executor.call(SYNC_TIMEOUT_S, self._read_changes))

    async def until_indexed(self) -> None:
        """Wait for a scan that was due at our start, for as long as the tier answers."""
        while not self.is_indexed and not self._executor.is_resting:
            await asyncio.sleep(_STARTING_SYNC_S)

    def _read_changes(self) -> _News:
        index = self._store.sync()
        state = index.state()
        changes = index.changes_after(self._last_change, FIRST_HINTS)
        has_gap = bool(changes) and changes[0][0] != self._last_change + 1
        starts_over = index is not self._followed or has_gap or len(changes) == FIRST_HINTS
        if not starts_over:
            last = changes[-1][0] if changes else self._last_change
            ours = [(hint, held) for _, hint, layout, held in changes if layout == self._layout]
        else:
            last, newest = index.newest(self._layout, FIRST_HINTS)
            ours = [(hint, True) for hint in newest]
        hints = self._store.seal.reveal([hint for hint, _ in ours])
        are_held = (held for _, held in ours)
        return _News(index, state, last, list(zip(hints, are_held, strict=True)), starts_over)

    def _publish(self, news: _News) -> None:
        self._on_hints(self._store.name, news.hints, news.starts_over)
        self._followed = news.followed
        self._last_change = news.last_change
        self.state = news.state
        self.is_indexed |= not news.state.is_scanning and news.state.next_scan > time.time()
