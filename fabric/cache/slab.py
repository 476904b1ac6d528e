"""The host memory that all KV passes through between a pool and the tiers.

A `SlabCopier` copies between it and one rank's pool. On a GPU a kernel does that.
"""

import asyncio
import contextlib
import gc
import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvfabric.base.errors import TransferError, UsageError
from kvfabric.base.event_loop import in_new_thread
from kvfabric.base.host_memory import available_memory
from kvfabric.base.sizes import format_size
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.format.chunks import Form
from kvfabric.control.ranks import Part
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.pools import read_all
from kvfabric.kv.block_table import BlockIds, BlockTable
from kvfabric.kv.layout import Layout
from kvfabric.kv.mapping import SequenceInPool, spans_between
from kvfabric.transports import Spans
from kvfabric.transports.events import Fence, fence_now
from kvfabric.transports.gpu.numa import fault_in_near
from kvfabric.transports.memory import memory_of
from kvfabric.transports.shared_memory import HUGE_PAGE, fault_in, map_file, sparse_file

TAKE_TIMEOUT_S = 30.0
_ALIGNMENT = 64
_STARVED_S = 1.0
_WRITTEN = fence_now(None, None)


class Slot(NamedTuple):
    """Room for one chunk. It returns to its slab when `data`, and every view of that, has gone.

    So a thread that hangs in a tier can never find another chunk in the memory that it was given.
    """

    offset: int
    data: memoryview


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


class Slab:
    """One file in memory, cut into slots. It belongs to the event loop that made it.

    Each of the engine's ranks maps `file`, and pins it if its pool is on a GPU. Otherwise a slot
    takes no memory until its first use.
    """

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self._slot_bytes = slot_bytes
        self._stride = slot_bytes + -slot_bytes % _ALIGNMENT
        self._end = slots * self._stride
        self.file, size = sparse_file(self._end)
        weakref.finalize(self, os.close, self.file).atexit = False
        try:
            self.memory = map_file(self.file, size, writable=True, lazily=True)
        except OSError as error:
            raise UsageError(
                f"cannot map {format_size(size)} for --host-cache and the cache's buffers "
                f"({error.strerror}): {format_size(available_memory())} of memory is available. "
                "Make --host-cache smaller."
            ) from None
        self._loop = asyncio.get_running_loop()
        self._free: list[int] = []
        self._first_unused = 0
        self._backed_bytes = 0
        self._returned = asyncio.Event()
        self._taking = asyncio.Lock()
        self._has_waiter = False

    async def take(self, count: int) -> list[Slot]:
        """Wait until that many slots are free, and take them. It may raise TimeoutError."""
        async with asyncio.timeout(TAKE_TIMEOUT_S), self._taking:
            while len(self._free) < count:
                lacking = (count - len(self._free)) * self._stride
                if self._first_unused < self._end:
                    await self._grow_to(min(self._first_unused + lacking, self._end))
                else:
                    await self._wait_for_a_slot(count)
            return [self._slot_at(self._free.pop()) for _ in range(count)]

    async def _grow_to(self, end: int) -> None:
        if end > self._backed_bytes:
            stop = min(end + -end % HUGE_PAGE, len(self.memory))
            await in_new_thread(self._back, self._backed_bytes, stop)
            self._backed_bytes = stop
        self._free += reversed(range(self._first_unused, end, self._stride))
        self._first_unused = end

    def _back(self, start: int, stop: int) -> None:
        os.posix_fallocate(self.file, start, stop - start)
        fault_in(self.memory.ctypes.data + start, stop - start)

    async def _wait_for_a_slot(self, count: int) -> None:
        self._returned.clear()
        self._has_waiter = True
        try:
            if len(self._free) < count:
                await asyncio.wait_for(self._returned.wait(), _STARVED_S)
        except TimeoutError:
            gc.collect()  # The tracebacks of failed reads and writes may hold slots in cycles.
        finally:
            self._has_waiter = False

    def _slot_at(self, offset: int) -> Slot:
        view = self.memory[offset : offset + self._slot_bytes]
        weakref.finalize(view, self._give_back, offset).atexit = False
        return Slot(offset, view.data)

    def _give_back(self, offset: int) -> None:
        """Free a slot, on whichever thread has dropped it last."""
        self._free.append(offset)
        if self._has_waiter:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._returned.set)


def tables_for(part: Part, blocks: Sequence[BlockIds], form: Form) -> list[BlockTable]:
    """Cut a sequence's block ids in each KV group down to those of one part."""
    tables = [BlockTable(0, b"")] * len(blocks)
    for group, layout in _groups_in(part, form).items():
        first, stop = part.start // layout.block_tokens, part.stop // layout.block_tokens
        tables[group] = BlockTable(first, np.array(blocks[group][first:stop], "<u4").tobytes())
    return tables


def _groups_in(part: Part, form: Form) -> dict[int, Layout]:
    """Return how each KV group that a part has lies in one of its slots."""
    if part.piece is None:
        return dict(enumerate(form.groups))
    return {part.piece.group: form.layout_of(part.piece)}


class SlabCopier:
    """Moves its agent's heads of whole runs of chunks, each run as one grid of spans.

    For a pool on a GPU, making one blocks while the slab is faulted in and pinned. Any event loop
    may then use it, until the agent closes. No copy outlives the call that began it.
    """

    def __init__(self, agent: KVAgent, form: Form, slab: NDArray[np.uint8]) -> None:
        pool = agent._own_pool()
        self._layouts = pool.layouts
        self._form = form
        if pool.region.memory.gpu is not None:
            fault_in_near(slab, pool.region.memory.gpu)
        host = memory_of(slab)
        self._upwards = pool.endpoint._connect_within(host, pool.region.memory)
        self._downwards = pool.endpoint._connect_within(pool.region.memory, host)

    async def load(self, part: Part, tables: Sequence[BlockTable], after: Fence) -> None:
        """Fill a sequence's blocks with a part's tokens, once `after` has passed."""
        spans = self.spans(part, tables, to_pool=True)
        try:
            await read_all([(self._upwards, each) for each in spans], after)
        except TransferError as error:
            raise TierFailed(f"the copy from the cache's host memory failed: {error}") from error

    async def save(self, part: Part, tables: Sequence[BlockTable]) -> None:
        """Copy a part's tokens out of a sequence's blocks, whose KV has been written."""
        spans = self.spans(part, tables, to_pool=False)
        await read_all([(self._downwards, each) for each in spans], _WRITTEN)

    def spans(self, part: Part, tables: Sequence[BlockTable], *, to_pool: bool) -> list[Spans]:
        """Return the spans of each KV group."""
        spans = []
        for slab, pool in self._places(part, tables):
            source, target = (slab, pool) if to_pool else (pool, slab)
            layers, heads = pool.layout.layer_range, pool.layout.head_range
            spans.append(spans_between(source, target, layers, heads, part.tokens))
        return spans

    def _places(
        self, part: Part, tables: Sequence[BlockTable]
    ) -> list[tuple[SequenceInPool, SequenceInPool]]:
        """Return where the part lies in the slab and in the pool, for each KV group."""
        first = (
            part.piece.start if part.piece else part.start - part.start % self._form.chunk_tokens
        )
        places = []
        for group, layout in _groups_in(part, self._form).items():
            # Slots lie anywhere, so the slab's "blocks" are named by their offsets in bytes.
            in_slot = np.arange(layout.blocks) * layout.block_stride
            offsets = np.add.outer(np.array(part.slots), in_slot).ravel()
            in_slab = SequenceInPool(
                replace(layout, block_stride=1), offsets, first // layout.block_tokens
            )
            table = tables[group]
            places.append((in_slab, SequenceInPool(self._layouts[group], table.ids, table.skipped)))
        return places
