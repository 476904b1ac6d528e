"""Holding reads and announcements back until an event, or the caller's streams, have completed.

The waiting is done on the host, in one way for every lane. A wait on the copier's stream would hold
up the reads behind it, and could be neither cancelled nor timed out.
"""

import asyncio
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from kvfabric.base.errors import TransferError, UsageError
from kvfabric.transports.blocking import CANCELLED, CLOSED, Pending, fault_of
from kvfabric.transports.gpu.device import device
from kvfabric.transports.gpu.driver import has_completed
from kvfabric.transports.interface import Fault

_DEFAULT_STREAM = 0


@dataclass(frozen=True)
class Fence:
    """A fence marks work that may not have completed yet. The fences of one event are equal."""

    key: int
    is_passed: Callable[[], bool] = field(compare=False)
    keep: object = field(default=None, compare=False)


_PASSED = Fence(0, lambda: True)


def fence_now(after: Any, gpu: int | None) -> Fence:
    """Mark what a read that started here would wait for, so that another thread can start it."""
    if after is None and gpu is None:
        return _PASSED
    return fence_for(after, gpu) or _PASSED


def fence_for(after: Any, gpu: int | None) -> Fence | None:
    """Return the fence for a read that has an event or goes to a GPU, or None if it may start."""
    if isinstance(after, Fence):
        return None if after.is_passed() else after
    if after is None and gpu is not None:
        return _fence_for_streams(gpu)
    is_passed = _query_of(after, gpu)
    return None if is_passed() else Fence(id(after), is_passed, after)


def _query_of(event: Any, gpu: int | None) -> Callable[[], bool]:
    # CUDA events are asked through the driver. Their own methods go through CUDA's runtime, which
    # on a new thread would make a context on GPU 0.
    if hasattr(event, "cuda_event"):  # torch's, whose handle is 0 until it is first recorded
        return partial(has_completed, event.cuda_event) if event.cuda_event else lambda: True
    is_stream = hasattr(event, "wait_event")
    if hasattr(event, "ptr") and hasattr(event, "record") and not is_stream:  # CuPy's
        return partial(has_completed, event.ptr)
    if isinstance(event, threading.Event):
        return event.is_set
    if callable(getattr(event, "query", None)):
        return event.query if gpu is None else partial(_query_on, gpu, event)
    raise UsageError(
        f"`after` takes a torch or CuPy event, a threading.Event, or an object with query(), "
        f"not a {type(event).__name__}"
    )


def _query_on(gpu: int, event: Any) -> bool:
    with device(gpu).current():
        return bool(event.query())


def _fence_for_streams(gpu: int) -> Fence | None:
    ours = device(gpu)
    events = ours.record_events_on_busy(_current_streams(gpu))
    if not events:
        return None
    fence = Fence(int(events[0]), lambda: all(map(has_completed, events)))
    weakref.finalize(fence, ours.destroy_events, events).atexit = False
    return fence


def _current_streams(gpu: int) -> set[int]:
    """Return this thread's streams in the libraries that the process has imported."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    streams = {cupy.cuda.get_current_stream(gpu).ptr if cupy else _DEFAULT_STREAM}
    if torch and torch.cuda.is_initialized():
        streams.add(torch.cuda.current_stream(gpu).cuda_stream)
    return streams


# CUDA cannot wait for the first of several events, and its wait for one spins unless the event's
# maker asked otherwise. So the thread sleeps between looks, for a share of the newest wait.
_SLEEP_SHARE = 1 / 8
_SHORTEST_SLEEP_S = 50e-6
_LONGEST_SLEEP_S = 1e-3

_EVENT_IS_LATE: Fault = ("timeout", "the work that it waits for did not end before the deadline")


class DeferredRead(Pending):
    """Stands in for a read that has not started. It is done once the read has, or never will."""

    def __init__(self, waiter: "EventWaiter", fence: Fence, timeout: float) -> None:
        super().__init__(timeout)
        self.fence = fence
        self._waiter = waiter

    def cancel(self) -> None:
        self._waiter.cancel(self)


class _Starter(NamedTuple):
    owner: object
    start: Callable[[], None]


class EventWaiter:
    """Watches fences. Any thread may call it, and its own thread runs only while it has some."""

    def __init__(self) -> None:
        self._entries: dict[DeferredRead, _Starter] = {}
        self._changed = threading.Condition()
        self._is_running = False
        self._last_added = 0.0

    def add(self, deferred: DeferredRead, owner: object, start: Callable[[], None]) -> None:
        """Have `start` called once the fence is passed, unless the read has ended by then."""
        with self._changed:
            if not self._is_running:
                threading.Thread(target=self._run, name="kvfabric-events", daemon=True).start()
                self._is_running = True
            self._entries[deferred] = _Starter(owner, start)
            self._last_added = time.monotonic()

    async def until_passed(self, fence: Fence, timeout: float) -> None:
        """Wait for a fence from asyncio. Raise TransferError if its work fails or is late."""
        deferred = DeferredRead(self, fence, timeout)
        ended = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_reader(deferred.fileno(), ended.set)
        try:
            self.add(deferred, self, lambda: None)
            await ended.wait()
        finally:
            loop.remove_reader(deferred.fileno())
            self.cancel(deferred)
        fault = deferred.fault()
        if fault:
            raise TransferError(fault[1])

    def cancel(self, deferred: DeferredRead) -> None:
        """When this returns, the read has either ended or started."""
        with self._changed:
            if deferred in self._entries:
                self._end(deferred, CANCELLED)

    def abandon(self, owner: object) -> None:
        """End that owner's reads that have not started."""
        with self._changed:
            for deferred, entry in list(self._entries.items()):
                if entry.owner is owner:
                    self._end(deferred, CLOSED)

    def _end(self, deferred: DeferredRead, fault: Fault | None) -> None:
        del self._entries[deferred]
        deferred.finish(fault)

    def _run(self) -> None:
        with self._changed:
            while self._entries:
                sleep = (time.monotonic() - self._last_added) * _SLEEP_SHARE
                self._changed.wait(min(max(sleep, _SHORTEST_SLEEP_S), _LONGEST_SLEEP_S))
                self._start_what_may()
            self._is_running = False

    def _start_what_may(self) -> None:
        passed: dict[Fence, bool] = {}
        for deferred, entry in list(self._entries.items()):
            fence = deferred.fence
            try:
                if fence not in passed:
                    passed[fence] = fence.is_passed()
                if time.monotonic() > deferred.deadline:
                    self._end(deferred, _EVENT_IS_LATE)
                elif passed[fence]:
                    entry.start()
                    self._end(deferred, None)
            except Exception as error:
                self._end(deferred, fault_of(error))
