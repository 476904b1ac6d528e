"""The host memory that all KV passes through between a pool and the tiers."""

import asyncio
import contextlib
import gc
import heapq
import math
import os
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from kvfabric.base.errors import UsageError
from kvfabric.base.event_loop import in_new_thread
from kvfabric.base.host_memory import available_memory
from kvfabric.base.sizes import HUGE_PAGE, format_size
from kvfabric.transports.gpu.numa import fault_in_near_gpus
from kvfabric.transports.shared_memory import give_pages, map_file, sparse_file

TAKE_TIMEOUT_S = 30.0
_ALIGNMENT = 64
_STARVED_S = 1.0

MakeRoom = Callable[[int, set[str]], Awaitable[bool]]
"""Works towards a hole of that size, and spares the named entries. False if it can do nothing."""


class Slot(NamedTuple):
    """Room for one chunk. It returns to its slab when `data`, and every view of that, has gone.

    So a thread that hangs in a tier can never find another chunk in the memory that it was given.
    """

    offset: int
    data: memoryview


class SharedSlab(NamedTuple):
    """The open files by which an engine's processes reach a slab."""

    file: int
    lifeline: int | None = None
    """A host's cache reuses no slot that it has given an engine to fill, until it is told that the
    copy has ended, or every process has closed this. Whoever may write must keep it open."""
    is_filled: bool = False
    """True if all of it has pages already."""


def room_for(slot_bytes: int) -> int:
    """Count the bytes of a slab that one slot takes."""
    return slot_bytes + -slot_bytes % _ALIGNMENT


def check_room(file: int) -> None:
    """Raise UsageError unless there is memory for the whole of a slab's file."""
    available = available_memory()  # First, or pages that other ranks take meanwhile count twice.
    status = os.fstat(file)
    lacking = status.st_size - 512 * status.st_blocks
    if lacking > available:
        raise UsageError(
            f"the cache needs {format_size(lacking)} more of pinned host memory, but only "
            f"{format_size(available)} is available. Make the host tier smaller, "
            "or give a container more memory."
        )


class Holes:
    """The free ranges of a slab. Neighbours merge."""

    def __init__(self) -> None:
        self.total = 0
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._starts_by_size: dict[int, dict[int, None]] = {}

    def add(self, start: int, stop: int) -> None:
        """Mark a range as free."""
        if start in self._start_of:
            start = self._remove(self._start_of[start]).start
        if stop in self._stop_of:
            stop = self._remove(stop).stop
        self._stop_of[start], self._start_of[stop] = stop, start
        self._starts_by_size.setdefault(stop - start, {})[start] = None
        self.total += stop - start

    def _remove(self, start: int) -> range:
        hole = range(start, self._stop_of.pop(start))
        del self._start_of[hole.stop], self._starts_by_size[len(hole)][start]
        if not self._starts_by_size[len(hole)]:
            del self._starts_by_size[len(hole)]
        self.total -= len(hole)
        return hole

    def take(self, size: int, beside: range | None = None) -> int | None:
        """Cut from the smallest hole that fits. It must be another than `beside`, and no larger."""
        largest = math.inf if beside is None else len(beside)
        for each in sorted(each for each in self._starts_by_size if size <= each <= largest):
            for start in reversed(self._starts_by_size[each]):
                if beside is None or start != beside.start:
                    self._remove(start)
                    if each > size:
                        self.add(start + size, start + each)
                    return start
        return None

    def largest(self, count: int) -> list[range]:
        """Return the largest holes, in order."""
        return heapq.nlargest(count, map(range, self._stop_of, self._stop_of.values()), key=len)


class Slab:
    """One file in memory, cut into slots of any size. It belongs to the event loop that made it.

    Each of an engine's ranks maps the file, and pins it if its pool is on a GPU. Otherwise, and
    unless the slab is filled, a slot takes no memory until its first use.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.file, size = sparse_file(size)
        weakref.finalize(self, os.close, self.file).atexit = False
        try:
            self.memory = map_file(self.file, size, writable=True, lazily=True)
        except OSError as error:
            raise UsageError(
                f"cannot map {format_size(size)} for --host-cache and the cache's buffers "
                f"({error.strerror}): {format_size(available_memory())} of memory is available. "
                "Make --host-cache smaller."
            ) from None
        self.make_room: MakeRoom | None = None
        """Set this unless the slab has room for all that its users may take at once."""
        self._loop = asyncio.get_running_loop()
        self._holes = Holes()
        self._given_back: deque[tuple[int, int]] = deque()
        self._first_unused = 0
        self._backed_bytes = 0
        self._returned = asyncio.Event()
        self._taking = asyncio.Lock()
        self._has_waiter = False

    async def fill(self) -> None:
        """Give all of it huge pages near the host's GPUs, so that no save pays for a page fault."""
        check_room(self.file)
        await in_new_thread(fault_in_near_gpus, self.memory)
        self._backed_bytes = len(self.memory)
        await self._grow_to(self.size)

    @property
    def holes(self) -> Holes:
        """The ranges that have been used, or filled, and are free now."""
        while self._given_back:
            self._holes.add(*self._given_back.popleft())
        return self._holes

    @property
    def taken_bytes(self) -> int:
        """The room of all slots that exist."""
        return self._first_unused - self.holes.total

    async def take(self, count: int, slot_bytes: int, spared: set[str] | None = None) -> list[Slot]:
        """Wait until there is room for that many slots, and take it. It may raise TimeoutError."""
        room = room_for(slot_bytes)
        slots: list[Slot] = []
        async with asyncio.timeout(TAKE_TIMEOUT_S), self._taking:
            while len(slots) < count:
                if slot := self.take_now(slot_bytes):
                    slots.append(slot)
                elif self._first_unused < self.size:
                    lacking = (count - len(slots)) * room
                    await self._grow_to(min(self._first_unused + lacking, self.size))
                elif not (self.make_room and await self.make_room(room, spared or set())):
                    await self._wait_for_a_slot()
        return slots

    def take_now(self, slot_bytes: int, beside: range | None = None) -> Slot | None:
        """Return a slot from a hole, as `Holes.take` chooses it, if there is one."""
        room = room_for(slot_bytes)
        offset = self.holes.take(room, beside)
        if offset is None:
            return None
        view = self.memory[offset : offset + slot_bytes]
        weakref.finalize(view, self._give_back, offset, offset + room).atexit = False
        return Slot(offset, view.data)

    async def _grow_to(self, end: int) -> None:
        if end > self._backed_bytes:
            stop = min(end + -end % HUGE_PAGE, len(self.memory))
            await in_new_thread(give_pages, self.memory[self._backed_bytes : stop])
            self._backed_bytes = stop
        self._holes.add(self._first_unused, end)
        self._first_unused = end

    async def _wait_for_a_slot(self) -> None:
        self._returned.clear()
        self._has_waiter = True
        try:
            if not self._given_back:
                await asyncio.wait_for(self._returned.wait(), _STARVED_S)
        except TimeoutError:
            gc.collect()  # The tracebacks of failed reads and writes may hold slots in cycles.
        finally:
            self._has_waiter = False

    def _give_back(self, start: int, stop: int) -> None:
        """Free a slot, on whichever thread has dropped it last."""
        self._given_back.append((start, stop))
        if self._has_waiter:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._returned.set)
