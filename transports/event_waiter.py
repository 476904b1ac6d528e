"""This module holds reads and announcements back until their events have completed.

The waiting is done on the host, in one way for every lane. A wait on the copier's stream would hold
up the reads behind it, and could be neither cancelled nor timed out.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from kvfabric.base.errors import TransferError
from kvfabric.transports.blocking import CANCELLED, CLOSED, Pending, fault_of
from kvfabric.transports.fences import Fence
from kvfabric.transports.interface import Fault

# CUDA cannot wait for the first of several events, and its wait for one spins unless the event's
# maker asked otherwise. So the thread sleeps between looks, for a share of the newest wait.
_SLEEP_SHARE = 1 / 8
_SHORTEST_SLEEP_S = 50e-6
_LONGEST_SLEEP_S = 1e-3

_EVENT_IS_LATE: Fault = ("timeout", "the work that it waits for did not end before the deadline")


class Deferred(Pending):
    """Stands in for a read that has not started. It is done once the read has, or never will."""

    def __init__(self, waiter: "EventWaiter", fence: Fence, timeout: float) -> None:
        super().__init__(timeout)
        self.fence = fence
        self._waiter = waiter

    def cancel(self) -> None:
        self._waiter.cancel(self)


class _Entry(NamedTuple):
    owner: object
    start: Callable[[], None]


class EventWaiter:
    """Watches fences. Any thread may call it, and its own thread runs only while it has some."""

    def __init__(self) -> None:
        self._entries: dict[Deferred, _Entry] = {}
        self._changed = threading.Condition()
        self._is_running = False
        self._last_added = 0.0

    def add(self, deferred: Deferred, owner: object, start: Callable[[], None]) -> None:
        """Have `start` called once the fence is passed, unless the read has ended by then."""
        with self._changed:
            if not self._is_running:
                threading.Thread(target=self._run, name="kvfabric-events", daemon=True).start()
                self._is_running = True
            self._entries[deferred] = _Entry(owner, start)
            self._last_added = time.monotonic()

    async def until_passed(self, fence: Fence, timeout: float) -> None:
        """Wait for a fence from asyncio. Raise TransferError if its work fails or is late."""
        deferred = Deferred(self, fence, timeout)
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

    def cancel(self, deferred: Deferred) -> None:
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

    def _end(self, deferred: Deferred, fault: Fault | None) -> None:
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
