"""Keeping a slow or dead tier from holding anyone up."""

import asyncio
import logging
import queue
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.base.sizes import GIB
from kvfabric.cache.sealing import Damaged
from kvfabric.cache.speed import LoadSpeed
from kvfabric.cache.store import Store
from kvfabric.cache.tier import means_full

log = logging.getLogger(__name__)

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
