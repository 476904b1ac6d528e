"""An event loop beside vLLM's own thread, so that no message waits for an engine step."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from kvfabric.base.lifecycle import Work

log = logging.getLogger(__name__)

CALL_TIMEOUT_S = 60.0

Result = TypeVar("Result")


class Background:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kvfabric", daemon=True)
        self._thread.start()

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Posts and calls run in the order in which they were made."""
        self._loop.call_soon_threadsafe(function, *arguments)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        async def run() -> Result:
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(CALL_TIMEOUT_S)

    def start(self, work: Work) -> "asyncio.Task[Any]":
        """Only on the loop."""
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("%s", error, exc_info=error)

    def stop(self, last: Callable[[], Work] | None = None) -> None:
        """`last` gets a few seconds first."""

        async def cancel_all() -> None:
            if last:
                await asyncio.wait([self.start(last())], timeout=3)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        if self._thread.is_alive():
            with contextlib.suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result(5)
            self.post(self._loop.stop)
            self._thread.join(5)
