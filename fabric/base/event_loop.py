"""An asyncio event loop that other threads can give work to."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from kvfabric.base.lifecycle import Work

log = logging.getLogger(__name__)

Result = TypeVar("Result")

STOP_TIMEOUT_S = 5.0


class EventLoop:
    """Runs functions and coroutines on one asyncio loop, for callers on any thread.

    It uses the loop that it is given, or else runs one on a daemon thread of its own. Work that one
    thread gives it starts in the order in which it was given.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.loop = loop or asyncio.new_event_loop()
        self._pid = os.getpid()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._thread: threading.Thread | None = None
        if loop is None:
            self._thread = threading.Thread(target=self._run, name="kvfabric", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        with contextlib.closing(self.loop):
            self.loop.run_forever()

    @property
    def is_current(self) -> bool:
        """This is true if the caller runs on this loop, and so must not block on it."""
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False

    @property
    def is_alive(self) -> bool:
        """This is false once the loop has stopped."""
        return self._thread.is_alive() if self._thread else self.loop.is_running()

    @property
    def is_inherited(self) -> bool:
        """This is true in a forked child. It lacks the thread, and shares its parent's sockets."""
        return os.getpid() != self._pid

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call a function on the loop: at once if the caller is on it, and otherwise soon."""
        if self.is_current:
            function(*arguments)
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed, so the work is moot.
            self.loop.call_soon_threadsafe(function, *arguments)

    def submit(self, work: Coroutine[Any, Any, Result]) -> "Future[Result]":
        """Start a coroutine on the loop, and return a future that any thread can wait for."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Run a coroutine on the loop, and block the calling thread until it has a result."""
        return self.submit(work).result()

    def spawn(self, work: Work) -> None:
        """Start a task that nobody waits for. Its error is logged, and `cancel_tasks` ends it."""
        self.post(lambda: self.create_task(work).add_done_callback(_log_error))

    def create_task(self, work: Coroutine[Any, Any, Result]) -> "asyncio.Task[Result]":
        """Start a task that `cancel_tasks` will end. Call this on the loop."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def cancel_tasks(self) -> None:
        """Cancel the spawned tasks, and wait until they have cleaned up. Await this on the loop."""
        await asyncio.sleep(0)  # A task that is cancelled before its first step skips its clean-up.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def stop(self) -> None:
        """Stop the loop's own thread, if it has one. Call this from another thread."""
        if self._thread is not None:
            self.post(self.loop.stop)
            self._thread.join(STOP_TIMEOUT_S)


async def until_done(future: "Future[Any]") -> None:
    """Wait for a future that any thread may end. Cancelling the wait leaves the future alone."""
    if not future.done():
        ours = EventLoop(asyncio.get_running_loop())
        ended = asyncio.Event()
        future.add_done_callback(lambda _: ours.post(ended.set))
        await ended.wait()


async def in_new_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """Await a blocking call. Unlike `asyncio.to_thread`, it works after the main thread's end."""
    future: Future[Result] = Future()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, name="kvfabric-call", daemon=True).start()
    await until_done(future)
    return future.result()


def _log_error(task: "asyncio.Task[Any]") -> None:
    error = None if task.cancelled() else task.exception()
    if error is not None:
        log.error("%s", error, exc_info=error)
