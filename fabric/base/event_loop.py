"""An asyncio event loop that other threads can give work to, and threads that work for a loop."""

import asyncio
import contextlib
import logging
import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from typing import Any, Protocol, TypeVar

import uvloop

from kvfabric.base.lifecycle import Work

log = logging.getLogger(__name__)

Result = TypeVar("Result")

STOP_TIMEOUT_S = 5.0
MOST_UNATTENDED_CALLS = 256
LONGEST_GIVING_WAY_S = 0.001
BETWEEN_GIVING_WAY_S = 0.0005


class EventLoop:
    """Runs functions and coroutines on one asyncio loop, for callers on any thread.

    It uses the loop that it is given, or else runs one on a daemon thread of its own. Work that one
    thread gives it starts in the order in which it was given.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        # asyncio's own loop gives the GIL away at each system call, and an engine is slow to
        # give it back.
        self.loop: asyncio.AbstractEventLoop = loop or uvloop.new_event_loop()
        self._pid = os.getpid()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._thread: threading.Thread | None = None
        self._has_had_its_turn: threading.Lock | None = None
        self._gives_way_from = 0.0
        self._in_turn: deque[tuple[float, Callable[[], object]]] = deque()
        self._is_taking_turns = False
        if loop is None:
            self._thread = threading.Thread(target=self._run, name="kvfabric", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        with contextlib.closing(self.loop):
            self.loop.run_forever()

    @property
    def is_current(self) -> bool:
        """True if the caller runs on this loop, and so must not block on it."""
        return asyncio._get_running_loop() is self.loop

    @property
    def is_alive(self) -> bool:
        """False once the loop has stopped."""
        return self._thread.is_alive() if self._thread else self.loop.is_running()

    @property
    def is_inherited(self) -> bool:
        """True in a forked child. It lacks the thread, and shares its parent's sockets."""
        return os.getpid() != self._pid

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call a function on the loop: at once if the caller is on it, and otherwise soon."""
        if self.is_current:
            function(*arguments)
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed, so the work is moot.
            self.loop.call_soon_threadsafe(function, *arguments)

    def post_in_turn(self, share: float, function: Callable[[], object]) -> None:
        """Call a function on the loop soon, but spread a burst of such calls over several turns.

        The work that it begins takes that `share` of a turn, so timers and sockets are served
        meanwhile. These calls keep their order, but other work may overtake them.
        """
        self._in_turn.append((share, function))
        if not self._is_taking_turns:
            self._is_taking_turns = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, so the work is moot.
                self.loop.call_soon_threadsafe(self._take_turn)

    def _take_turn(self) -> None:
        self._is_taking_turns = False  # This comes first, so that no later call is left behind.
        try:
            self._call_in_turn(1.0)
        finally:
            if self._in_turn and not self._is_taking_turns:
                self._is_taking_turns = True
                self.loop.call_soon(self._take_turn)

    def _call_in_turn(self, turns: float) -> None:
        while self._in_turn and turns > 0:
            share, function = self._in_turn.popleft()
            turns -= share
            function()

    def give_way(self) -> None:
        """Let the loop do what is due, for at most a millisecond. Many calls in a row wait once.

        A thread that gives the GIL away often but briefly, as an engine's does, can keep it from
        the loop for many milliseconds: Python forces a switch only if it is never given away.
        """
        if time.monotonic() < self._gives_way_from or self.is_current or self.is_inherited:
            return
        gate = self._has_had_its_turn
        if gate is None:  # Otherwise the loop has not yet come to the last call.
            gate = self._has_had_its_turn = threading.Lock()
            gate.acquire()
            # Posted work makes a task in one turn, and starts it in the next.
            self.post(self.loop.call_soon, self._end_giving_way, gate)
        gate.acquire(timeout=LONGEST_GIVING_WAY_S)
        self._gives_way_from = time.monotonic() + BETWEEN_GIVING_WAY_S

    def _end_giving_way(self, gate: "threading.Lock") -> None:
        self._has_had_its_turn = None
        gate.release()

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
        self._call_in_turn(math.inf)
        await asyncio.sleep(0)  # A task that is cancelled before its first step skips its clean-up.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def stop(self) -> None:
        """Stop the loop's own thread, if it has one. Call this from another thread."""
        if self._thread is not None:
            self.post(self.loop.stop)
            self._thread.join(STOP_TIMEOUT_S)


class Inbox:
    """Holds calls for an event loop, in order, and wakes the loop at most once for all of them.

    Any thread may `put` and `wake`. A call that nobody waits for needs no `wake`, as long as the
    loop's side calls `drain` before it looks at what the calls change.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_waking = False
        self._is_draining = False

    def put(self, function: Callable[..., object], *arguments: Any) -> None:
        """Queue a call. If the caller is on the loop, it is made at once."""
        if self._loop.is_current:
            self.drain()
            function(*arguments)
            return
        self._calls.append((function, arguments))
        if len(self._calls) > MOST_UNATTENDED_CALLS:
            self.wake()

    def wake(self) -> None:
        """Have the loop make this thread's queued calls soon."""
        if self._calls and not self._is_waking and not self._loop.is_current:
            self._is_waking = True
            self._loop.post(self._on_wake)

    def _on_wake(self) -> None:
        self._is_waking = False  # This comes first, so that no later call is left behind.
        self.drain()

    def drain(self) -> None:
        """Make the queued calls. Call this on the loop."""
        if self._is_draining:
            return
        self._is_draining = True
        try:
            for _ in range(len(self._calls)):
                function, arguments = self._calls.popleft()
                try:
                    function(*arguments)
                except Exception as error:
                    log.exception("%s", error)
        finally:
            self._is_draining = False


class _Ending(Protocol):
    def done(self) -> bool: ...
    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


async def until_done(future: _Ending) -> None:
    """Wait for a future that any thread may end. Cancelling the wait leaves the future alone."""
    if not future.done():
        ours = EventLoop(asyncio.get_running_loop())
        ended = asyncio.Event()
        future.add_done_callback(lambda _: ours.post(ended.set))
        await ended.wait()


class DaemonThreads(Executor):
    """Runs calls on up to `most` threads, in order. Any thread may use it.

    The threads are daemons, unlike a ThreadPoolExecutor's, so a hung disk cannot keep the process
    from exiting.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._unstarted = threading.Semaphore(most)
        self._idle = threading.Semaphore(0)
        self._queue: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
        self._calls: dict[Future[Any], Callable[[], Any]] = {}

    def submit(self, call: Callable[..., Result], /, *args: Any, **more: Any) -> "Future[Result]":
        """Queue a call. Cancelling it drops its arguments at once, even if every thread hangs."""
        future: Future[Result] = Future()
        self._calls[future] = lambda: call(*args, **more)
        future.add_done_callback(self._calls.pop)
        self._queue.put(future)
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        return future

    def _work(self) -> None:
        while (future := self._queue.get()) is not None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._calls[future]())
                except Exception as error:
                    future.set_exception(error)
            del future  # or an idle thread would keep the call's result
            self._idle.release()
        self._queue.put(None)  # for the next thread

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Tell the threads to end after the calls that are queued. It never waits for them."""
        self._queue.put(None)


async def in_new_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """Await a blocking call. Unlike `asyncio.to_thread`, it works after the main thread's end."""
    with DaemonThreads("kvfabric-call", 1) as thread:
        future = thread.submit(function, *arguments)
    await until_done(future)
    return future.result()


def _log_error(task: "asyncio.Task[Any]") -> None:
    error = None if task.cancelled() else task.exception()
    if error is not None:
        log.error("%s", error, exc_info=error)


async def until_readable(file: int) -> None:
    """Wait until a descriptor has something to read, or its other end has closed."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(file, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(file)
