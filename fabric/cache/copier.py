"""Copies between one rank's pool and a slab: this host's by a kernel, or another's over a lane."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvfabric.base.errors import TransferError
from kvfabric.base.event_loop import in_new_thread
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.slab import SharedSlab, check_room
from kvfabric.control.ranks import Part
from kvfabric.control.records import Receipt
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.pools import CONNECT_TIMEOUT_S, read_all, read_counted
from kvfabric.kv.block_table import BlockIds, BlockTable
from kvfabric.kv.layout import Layout
from kvfabric.kv.mapping import SequenceInPool, spans_between
from kvfabric.transports import Connection, Spans
from kvfabric.transports.events import Fence, fence_now
from kvfabric.transports.gpu.numa import fault_in_near
from kvfabric.transports.memory import memory_of
from kvfabric.transports.shared_memory import map_file

IDLE_S = 60.0
"""A connection to another host's slab is closed once it has been unused for this long."""
WRITTEN = fence_now(None, None)
"""The KV of a save has been written, so its copy waits for nothing."""


class FarSlab(NamedTuple):
    """A slab that is read over a lane, and the form of its slots."""

    descriptor: bytes
    form: Form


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


def spans_of(
    part: Part, form: Form, tables: Sequence[BlockTable], rank: list[Layout], *, to_pool: bool
) -> list[Spans]:
    """Return one grid for each KV group, which moves a rank's heads of a whole run of chunks."""
    first = part.piece.start if part.piece else part.start - part.start % form.chunk_tokens
    spans = []
    for group, layout in _groups_in(part, form).items():
        # Slots lie anywhere, so the slab's "blocks" are named by their offsets in bytes.
        in_slot = np.arange(layout.blocks) * layout.block_stride
        offsets = np.add.outer(np.array(part.slots), in_slot).ravel()
        slab = SequenceInPool(
            replace(layout, block_stride=1), offsets, first // layout.block_tokens
        )
        ours = rank[group]
        pool = SequenceInPool(ours, tables[group].ids, tables[group].skipped)
        source, target = (slab, pool) if to_pool else (pool, slab)
        spans.append(spans_between(source, target, ours.layer_range, ours.head_range, part.tokens))
    return spans


def map_slab(slab: SharedSlab) -> NDArray[np.uint8]:
    """Map a slab. One that is filled gets its page tables now, so that no copy has to make them."""
    size = os.fstat(slab.file).st_size
    return map_file(slab.file, size, writable=True, lazily=not slab.is_filled)


def map_near(slab: SharedSlab, gpu: int | None, share: int, shares: int) -> NDArray[np.uint8]:
    """Map a slab for a rank. Pinning needs all its pages, so a GPU's rank gives it a share."""
    memory = map_slab(slab)
    if gpu is not None and not slab.is_filled:
        check_room(slab.file)
        fault_in_near(memory, gpu, share, shares)
    return memory


class SlabCopier:
    """Copies between its agent's pool and a slab that this process has mapped.

    For a pool on a GPU, making one blocks while the slab is pinned. Any event loop may then use
    it, until it or the agent closes. No copy outlives the call that began it.
    """

    def __init__(
        self, agent: KVAgent, form: Form, slab: NDArray[np.uint8], lifeline: int | None = None
    ) -> None:
        pool = agent._own_pool()
        self._layouts = pool.layouts
        self._form = form
        if pool.region.memory.gpu is not None:
            fault_in_near(slab, pool.region.memory.gpu)
        host, ours, connect = memory_of(slab), pool.region.memory, pool.endpoint._connect_within
        with contextlib.ExitStack() as resources:
            if lifeline is not None:
                resources.callback(os.close, os.dup(lifeline))
            self._upwards = resources.enter_context(connect(host, ours))
            self._downwards = resources.enter_context(connect(ours, host))
            self._resources = resources.pop_all()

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
        await read_all([(self._downwards, each) for each in spans], WRITTEN)

    def spans(self, part: Part, tables: Sequence[BlockTable], *, to_pool: bool) -> list[Spans]:
        """Return the spans of each KV group."""
        return spans_of(part, self._form, tables, self._layouts, to_pool=to_pool)

    def close(self) -> None:
        """Block until no copy can write any more. Then unpin the slab, and drop its lifeline."""
        self._resources.close()


@dataclass
class _FarLink:
    connecting: "asyncio.Task[Connection]"
    readers: int = 0
    closing: asyncio.TimerHandle | None = None


class FarReader:
    """Reads from other hosts' slabs into its agent's pool. It belongs to the agent's loop."""

    def __init__(self, agent: KVAgent) -> None:
        self._pool = agent._own_pool()
        self._loop = agent._loop
        self._links: dict[bytes, _FarLink] = {}

    async def load(
        self, slab: FarSlab, part: Part, tables: Sequence[BlockTable], after: Fence, onto: Receipt
    ) -> None:
        """Do what `SlabCopier.load` does, and add the bytes and the time to a receipt."""
        spans = spans_of(part, slab.form, tables, self._pool.layouts, to_pool=True)
        try:
            async with self._connection_to(slab.descriptor) as connection:
                await read_counted([(connection, each) for each in spans], after, onto)
        except TransferError as error:
            raise TierFailed(f"the read from another host's cache failed: {error}") from error

    @contextlib.asynccontextmanager
    async def _connection_to(self, descriptor: bytes) -> AsyncIterator[Connection]:
        link = self._links.get(descriptor)
        if link is None or (link.connecting.done() and link.connecting.exception()):
            connecting = self._loop.create_task(in_new_thread(self._connect, descriptor))
            link = self._links[descriptor] = _FarLink(connecting)
        if link.closing is not None:
            link.closing.cancel()
        link.readers += 1
        try:
            yield await asyncio.shield(link.connecting)
        finally:
            link.readers -= 1
            if not link.readers:
                link.closing = self._loop.loop.call_later(IDLE_S, self._forget, descriptor, link)

    def _connect(self, descriptor: bytes) -> Connection:
        return self._pool.endpoint.connect(descriptor, self._pool.region, timeout=CONNECT_TIMEOUT_S)

    def _forget(self, descriptor: bytes, link: _FarLink) -> None:
        async def close() -> None:
            with contextlib.suppress(TransferError):
                await in_new_thread((await link.connecting).close)

        if self._links.get(descriptor) is link:
            del self._links[descriptor]
            self._loop.spawn(close())
