"""Keeping a slow or dead tier from holding anyone up."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.cache.sealing import Damaged
from kvfabric.cache.store import Store, TierFull
from kvfabric.scheduler.rate import Rate

log = logging.getLogger(__name__)

THREADS = 4
REST_S = 3.0
"""After a failure a tier rests: it is left alone for this many seconds."""

Result = TypeVar("Result")


class TierFailed(KVFabricError):
    """A tier raised an error, or did not answer in time. A request treats this as a miss."""


class TierExecutor:
    """Runs one store's blocking calls on threads of its own, and tracks the tier's health.

    The threads are daemons, unlike a ThreadPoolExecutor's, so a hung disk cannot keep the process
    from exiting. The cache's event loop owns it, but the thread that consumes a `Loading` also
    calls `submit` and `failure`, and updates `rate`.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.name = store.name
        self.rate = Rate()
        self._resting_until = 0.0
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        for _ in range(THREADS):
            threading.Thread(target=self._work, name=f"kvfabric-{self.name}", daemon=True).start()

    def _work(self) -> None:
        while True:
            call = self._calls.get()
            if call is None:
                return
            future, function = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
            del call, future, function  # or an idle thread would keep a chunk's bytes alive

    def close(self) -> None:
        """Tell the threads to end after the calls that are queued. It does not wait for them."""
        for _ in range(THREADS):
            self._calls.put(None)

    @property
    def is_resting(self) -> bool:
        """Whether the tier has failed within the last `REST_S` seconds, and should be skipped."""
        return time.monotonic() < self._resting_until

    def submit(self, function: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        """Queue a call for the tier's threads. The caller passes any error to `failure`."""
        future: Future[Result] = Future()
        self._calls.put((future, lambda: function(*arguments)))
        return future

    async def call(
        self, timeout: float, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Await a call on the tier's threads. A timeout or a fault comes out as TierFailed."""
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(self.submit(function, *arguments))
        except UsageError:
            raise
        except Exception as error:
            raise self.failure(error) from error

    def failure(self, error: Exception) -> TierFailed:
        """Count and log a fault, and return the error to raise for it.

        The tier then rests, unless it is only full or had a damaged entry: it can still be read.
        """
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else describe(error)
        is_full = isinstance(error, TierFull) or "No space" in cause or "maxmemory" in cause
        is_damage = isinstance(error, Damaged)
        if not is_damage:  # the store counts damage itself
            self.store.counters["full" if is_full else "errors"] += 1
        # A full tier refuses every write, so only one refusal in 100 is logged.
        is_repeat = is_full and self.store.counters["full"] % 100 != 1
        if not self.is_resting and not is_repeat:
            log.warning("the %s tier failed: %s", self.name, cause)
        if not is_full and not is_damage:
            self._resting_until = time.monotonic() + REST_S
        return TierFailed(f"the {self.name} tier failed: {cause}")
