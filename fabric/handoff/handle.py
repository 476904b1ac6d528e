"""The base of offers and loads: work on the agent's loop that any thread can wait for."""

import asyncio
import concurrent.futures
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, Generic, Self, TypeVar

from kvfabric.base.errors import TransferCancelled, TransferTimeout, UsageError
from kvfabric.base.event_loop import EventLoop, until_done

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_LONGEST_WAIT_S = threading.TIMEOUT_MAX / 2
TASKS_A_TURN = 64
"""A turn of the loop starts or cancels this many, so that a burst delays no heartbeat."""


def pending_future() -> "concurrent.futures.Future[Any]":
    """Return a future that only its maker can end: a waiter that is cancelled leaves it alone."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    return future


class Handle(ABC, Generic[Result]):
    """Stands for work that holds blocks until it is done. Any thread may use it.

    It is its own future, because an engine polls it at every step, and Python's would take a lock.
    """

    _result: Result
    _ends_soon = False
    """True if no prefill is left to wait for, so that the loop's delay would count most."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._is_done = False
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Any], object]] = []
        self._gate = threading.Lock()
        """This is held until the work ends. Each waiter then passes through it."""
        self._gate.acquire()

    @abstractmethod
    def _request_cancel(self) -> None:
        """Have the work end soon, without blocking."""

    def _succeed(self, result: Result) -> None:
        self._result = result
        self._end()

    def _end(self) -> None:
        with self._lock:
            self._is_done = True
            callbacks, self._callbacks = self._callbacks, []
        self._gate.release()
        for callback in callbacks:
            self._call(callback)

    def _call(self, callback: Callable[[Self], object]) -> None:
        try:
            callback(self)
        except Exception:
            log.exception("a handoff's callback failed")

    def done(self) -> bool:
        """Tell whether it has ended, so that its blocks may be reused. `wait` then says how."""
        if self._ends_soon and not self._is_done:
            self._loop.give_way()
        return self._is_done

    def wait(self, timeout: float | None = None) -> Result:
        """Block until it has ended, and return its result or raise its error.

        If `timeout` seconds pass first, this raises TransferTimeout, and the blocks are still in
        use. Wait again, or cancel.
        """
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"the timeout must not be negative, as {timeout} is")
        self._block_until_done(timeout)
        if self._error is not None:
            raise self._error
        return self._result

    def _block_until_done(self, timeout: float | None = None) -> None:
        if self._is_done:
            return
        if self._loop.is_inherited:
            raise UsageError("a forked child cannot wait for its parent's handoff")
        if self._loop.is_current:
            raise UsageError(
                "blocking on the agent's own event loop would never end: "
                "use `await`, or cancel(wait=False)"
            )
        if self._gate.acquire(timeout=-1 if timeout is None else min(timeout, _LONGEST_WAIT_S)):
            self._gate.release()
        if not self._is_done:
            raise TransferTimeout(f"the handoff is still under way after {timeout:g} s")

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Have `callback(self)` called once it has ended: on the agent's loop, or else at once."""
        with self._lock:
            if not self._is_done:
                self._callbacks.append(callback)
                return
        self._call(callback)

    def __await__(self) -> Generator[Any, None, Result]:
        """Wait from any event loop.

        Cancelling the task cancels this too. The task sees CancelledError only once it has ended.
        """
        return self._finish().__await__()

    async def _finish(self) -> Result:
        interruption: asyncio.CancelledError | None = None
        self._ends_soon = False  # Nobody polls it, and the caller's loop must not block.
        while not self._is_done:
            try:
                await until_done(self)
            except asyncio.CancelledError as error:
                interruption = error
                self._request_cancel()
        if interruption is not None:
            raise interruption
        return self.wait()


class TaskHandle(Handle[Result]):
    """A handle whose work is one coroutine. It is done only once that has cleaned up."""

    _task: "asyncio.Task[None]"

    def __init__(self, loop: EventLoop, work: Coroutine[Any, Any, Result]) -> None:
        super().__init__(loop)
        if loop.is_current:
            self._start(work)
        else:
            loop.post_in_turn(1 / TASKS_A_TURN, partial(self._start, work))

    def _start(self, work: Coroutine[Any, Any, Result]) -> None:
        self._task = self._loop.create_task(self._run(work))
        self._task.add_done_callback(self._on_task_done)

    async def _run(self, work: Coroutine[Any, Any, Result]) -> None:
        self._succeed(await work)  # The task's callback would come a turn later.

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        if not self._is_done:
            self._error = (
                TransferCancelled("the load was cancelled")
                if task.cancelled()
                else task.exception()
            )
            self._end()

    def _request_cancel(self) -> None:
        if not self._is_done:
            # It takes two turns, so that the task has begun. If not, it would skip its clean-up.
            cancel_soon = partial(self._loop.loop.call_soon, lambda: self._task.cancel())
            self._loop.post_in_turn(1 / TASKS_A_TURN, cancel_soon)

    def cancel(self, *, wait: bool = True) -> None:
        """Stop it, and block until nothing writes to its blocks.

        With `wait=False` this returns at once, and the blocks are in use until `done()`.
        """
        if self._loop.is_inherited:
            return
        self._request_cancel()
        if wait:
            self._block_until_done()
