"""Host memory between the cache's tiers and an engine whose pool lies in its ranks' processes.

It holds all KV heads, so that entries do not depend on how the ranks split them. For a save, we
copy from the ranks' pools. For a load, each rank copies its heads from here: see `staged_loads.py`.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from kvfabric.base.errors import describe
from kvfabric.base.event_loop import EventLoop
from kvfabric.base.net import listen, reachable_address
from kvfabric.base.sizes import MIB
from kvfabric.cache.cache import Form
from kvfabric.cache.loading import Loading
from kvfabric.cache.staged_loads import StagingTicket
from kvfabric.cache.tier import Bytes
from kvfabric.control.channel import RouterSocket, Sender
from kvfabric.control.messages import NextPart, Receipt, Refusal, Staged
from kvfabric.handoff.pools import Copy, LocalPool, PeerPool
from kvfabric.handoff.ranks import decode_handshakes
from kvfabric.kv.block_table import BlockIds, BlockTable
from kvfabric.kv.layout import Layout
from kvfabric.transports import Endpoint, allocate

SLOTS = 3
SLOT_BYTES = 64 * MIB


@dataclass
class _Part:
    """As many of a load's chunks as fit in one slot."""

    loading: Loading
    staged: Staged | None = None
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)
    """This is set once the part is in its slot, or never will be."""
    copied_by: set[int] = field(default_factory=set)
    is_copied: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Load:
    parts: list[_Part]
    feeder: "asyncio.Task[None] | None" = None
    failure: str | None = None


class Staging:
    """Moves chunks between the tiers and the ranks, through a few slots of host memory.

    It belongs to the event loop that made it, where `run` must be running. Any thread may call
    `begin` and `end`. `transport` holds the arguments of its `Endpoint`.
    """

    def __init__(
        self, engine: str, handshakes: Sequence[bytes], chunk_tokens: int, transport: dict[str, Any]
    ) -> None:
        self._loop = EventLoop(asyncio.get_running_loop())
        self._shards = [rank.shard for rank in decode_handshakes(handshakes)]
        self.form = _form_of(engine, self._shards[0].layouts, chunk_tokens)
        self._chunk_tokens = chunk_tokens
        self._slot_chunks = max(SLOT_BYTES // self.form.chunk_bytes, 1)
        self._slot_tokens = self._slot_chunks * chunk_tokens
        self._memory = allocate(SLOTS * self._slot_chunks * self.form.chunk_bytes)
        layouts = _lay_out(self._shards[0].layouts, SLOTS * self._slot_tokens)
        self._pool = LocalPool(Endpoint(**transport), self._memory, layouts, rank=0)
        self._ranks: PeerPool | None = None
        self._connecting = asyncio.Lock()
        self._socket = RouterSocket(listen(reachable_address(transport["host"]), 0))
        self._loads: dict[str, _Load] = {}
        self._free_slots: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(SLOTS):
            self._free_slots.put_nowait(slot)

    async def run(self) -> None:
        """Answer the ranks until cancelled, and then close the endpoint."""
        with self._pool.endpoint, contextlib.closing(self._socket):
            try:
                async for sender, message in self._socket:
                    if isinstance(message, NextPart):
                        self._loop.spawn(self._answer(sender, message))
            finally:
                await self._loop.cancel_tasks()

    # ---- slots ----

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[int]:
        slot = await self._free_slots.get()
        try:
            yield slot
        finally:
            self._free_slots.put_nowait(slot)

    def _tables(self, slot: int, tokens: range) -> list[BlockTable]:
        """Return the block tables of a sequence whose `tokens` lie at the start of a slot."""
        tables = []
        for layout in self._pool.layouts:
            first = slot * self._slot_tokens // layout.block_tokens
            ids = np.arange(first, first + len(tokens) // layout.block_tokens, dtype="<u4")
            tables.append(BlockTable(tokens.start // layout.block_tokens, ids.tobytes()))
        return tables

    def _layers(self, slot: int, chunk: int) -> list[memoryview]:
        """Return each layer's bytes of one chunk in a slot."""
        first_token = slot * self._slot_tokens + chunk * self._chunk_tokens
        layers = []
        for layout in self._pool.layouts:
            token_bytes = layout.token_bytes // layout.layers
            for offset in layout.layer_offsets:
                start = offset + first_token * token_bytes
                layers.append(self._memory[start : start + self._chunk_tokens * token_bytes].data)
        return layers

    # ---- saving ----

    async def read_chunk(self, blocks: list[BlockIds], index: int) -> list[Bytes]:
        """Copy one chunk of a sequence from all the ranks. The caller must hold its blocks."""
        async with self._connecting:
            self._ranks = self._ranks or await self._pool.connect(self._shards)
        tokens = range(index * self._chunk_tokens, (index + 1) * self._chunk_tokens)
        async with self._slot() as slot:
            copies = []
            for group, ours in enumerate(self._tables(slot, tokens)):
                layout = self._shards[0].layouts[group]
                ids = BlockTable.of(blocks[group][ours.skipped : ours.length], layout.blocks)
                theirs = replace(ids, skipped=ours.skipped + ids.skipped)
                copies.append(Copy(group, range(layout.layers), tokens, theirs, ours))
            await self._ranks.copy(copies, Receipt(), None)
            return await asyncio.to_thread(lambda: list(map(bytes, self._layers(slot, 0))))

    # ---- loading ----

    def begin(self, loading: Loading, first_token: int) -> StagingTicket:
        """Start staging the chunks from `first_token` on. Each rank needs the returned ticket."""
        first = (first_token - loading.start) // self._chunk_tokens
        parts = []
        for at in range(first, len(loading.hits), self._slot_chunks):
            hits = loading.hits[at : at + self._slot_chunks]
            parts.append(_Part(Loading(hits, loading.start + at * self._chunk_tokens)))
        name = secrets.token_hex(12)
        self._loop.post(self._start_feeding, name, _Load(parts))
        return StagingTicket(name, self._socket.address, self._pool.shard)

    def end(self, ticket: StagingTicket) -> None:
        """Free a load's slots. A rank that has not finished it yet will fail."""
        self._loop.post(self._stop_feeding, ticket.load)

    def _start_feeding(self, name: str, load: _Load) -> None:
        self._loads[name] = load
        load.feeder = self._loop.create_task(self._feed(name, load))

    def _stop_feeding(self, name: str) -> None:
        load = self._loads.pop(name, None)
        if load is not None and load.feeder is not None:
            _fail(load, "the load was cancelled")
            load.feeder.cancel()

    async def _feed(self, name: str, load: _Load) -> None:
        """Stage the parts in turn. Each is filled while the ranks copy the one before it."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, part in enumerate(load.parts):
                    tasks.create_task(self._stage(name, load, part))
                    if index > 0:
                        await load.parts[index - 1].is_copied.wait()
        except ExceptionGroup:
            pass  # The ranks are told the cause, and report it.

    async def _stage(self, name: str, load: _Load, part: _Part) -> None:
        async with self._slot() as slot:
            filling = asyncio.ensure_future(asyncio.to_thread(self._fill, slot, part.loading))
            try:
                await asyncio.shield(filling)
                tokens = range(part.loading.start, part.loading.stop)
                part.staged = Staged(name, tokens.start, tokens.stop, self._tables(slot, tokens))
                part.is_settled.set()
                await part.is_copied.wait()
            except BaseException as error:
                _fail(load, describe(error))  # No copy from the slot is confirmed after this.
                await asyncio.wait([filling])  # Its thread writes to the slot until then.
                raise

    def _fill(self, slot: int, loading: Loading) -> None:
        chunks = [self._layers(slot, chunk) for chunk in range(len(loading.hits))]
        for layer in range(loading.layers):
            for targets, content in zip(chunks, loading.take(layer), strict=True):
                np.copyto(np.asarray(targets[layer]), np.frombuffer(content, np.uint8))

    async def _answer(self, sender: Sender, request: NextPart) -> None:
        """Give a rank its next part. Any answer but a refusal also confirms its earlier copies."""
        load = self._loads.get(request.load) or _Load([], failure="the load has ended")
        if 0 < request.index <= len(load.parts):
            earlier = load.parts[request.index - 1]
            earlier.copied_by.add(request.rank)
            if len(earlier.copied_by) == len(self._shards):
                earlier.is_copied.set()
        staged: Staged | None = Staged(request.load, 0, 0, [])
        if request.index < len(load.parts):
            await load.parts[request.index].is_settled.wait()
            staged = load.parts[request.index].staged
        if load.failure is None and staged is not None:
            self._socket.send(sender, staged)
        else:
            self._socket.send(sender, Refusal(request.load, str(load.failure)))


def _fail(load: _Load, reason: str) -> None:
    load.failure = load.failure or reason
    for part in load.parts:
        part.is_settled.set()


def _form_of(engine: str, layouts: list[Layout], chunk_tokens: int) -> Form:
    """Name the arrangement of a chunk's bytes. Stored keys depend on this text, word for word."""
    shapes = [
        f"{each.layers} layers of {chunk_tokens} tokens in blocks of "
        f"{each.parts * each.total_heads} x {each.block_tokens} x {each.row_bytes} bytes of "
        f"{each.dtype} ({each.backend}; {each.packing})"
        for each in layouts
    ]
    dtypes = {each.dtype for each in layouts}
    token_bytes = sum(each.token_bytes // each.heads * each.total_heads for each in layouts)
    dtype = dtypes.pop() if len(dtypes) == 1 else "mixed"
    return Form(f"{engine}: {', '.join(shapes)}", dtype, chunk_tokens, chunk_tokens * token_bytes)


def _lay_out(of_a_rank: list[Layout], tokens: int) -> list[Layout]:
    """Return gapless layouts with all heads, in the order layer, block, part, head, token."""
    layouts = []
    start = 0
    for theirs in of_a_rank:
        blocks = tokens // theirs.block_tokens
        head_stride = theirs.block_tokens * theirs.row_bytes
        part_stride = theirs.total_heads * head_stride
        layer_bytes = blocks * theirs.parts * part_stride
        stop = start + theirs.layers * layer_bytes
        ours = replace(
            theirs,
            heads=theirs.total_heads,
            first_head=0,
            blocks=blocks,
            layer_offsets=tuple(range(start, stop, layer_bytes)),
            block_stride=theirs.parts * part_stride,
            part_stride=part_stride,
            head_stride=head_stride,
            token_stride=theirs.row_bytes,
        )
        layouts.append(ours)
        start = stop
    return layouts
