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
"""How long a tier that has failed is left alone."""

Result = TypeVar("Result")


class TierFailed(KVFabricError):
    pass


class TierExecutor:
    """Runs a store's calls on daemon threads of its own, which a hung disk may keep for ever."""

    def __init__(self, store: Store) -> None:
        self.store, self.name = store, store.name
        self.rate = Rate()
        self._resting_until = 0.0
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        for _ in range(THREADS):
            threading.Thread(target=self._work, name=f"kvfabric-{self.name}", daemon=True).start()

    def _work(self) -> None:
        while call := self._calls.get():
            future, function = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
            del call, future, function

    def close(self) -> None:
        for _ in range(THREADS):
            self._calls.put(None)

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._resting_until

    def submit(self, function: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        future: Future[Result] = Future()
        self._calls.put((future, lambda: function(*arguments)))
        return future

    async def call(
        self, timeout: float, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(self.submit(function, *arguments))
        except UsageError:
            raise
        except Exception as error:
            raise self.failure(error) from error

    def failure(self, error: Exception) -> TierFailed:
        """Counts it. A full tier can still be read, so only other faults make it rest."""
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else describe(error)
        is_full = isinstance(error, TierFull) or "No space" in cause or "maxmemory" in cause
        if not isinstance(error, Damaged):
            self.store.counters["full" if is_full else "errors"] += 1
        if not self.is_resting and (not is_full or self.store.counters["full"] % 100 == 1):
            log.warning("the %s tier failed: %s", self.name, cause)
        if not is_full and not isinstance(error, Damaged):
            self._resting_until = time.monotonic() + REST_S
        return TierFailed(f"the {self.name} tier failed: {cause}")
