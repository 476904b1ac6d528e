"""Host memory between vLLM's ranks and the cache's tiers. It holds all heads, so that entries do
not depend on how the ranks split them, and both directions are ordinary handoffs."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator

import numpy as np
from msgspec.structs import replace

from kvfabric.base.lifecycle import run_together
from kvfabric.base.sizes import MIB
from kvfabric.cache.cache import Form
from kvfabric.cache.loading import Loading
from kvfabric.cache.tier import Bytes
from kvfabric.control.messages import HOLE, Offer, Ready, Receipt, Shard, Ticket
from kvfabric.engines.vllm.engine import Engine
from kvfabric.handoff.borrower import Borrower
from kvfabric.handoff.lender import Lender
from kvfabric.handoff.pull import Wanted
from kvfabric.kv.layout import Layout
from kvfabric.transports import allocate

SLOTS = 3
SLOT_BYTES = 64 * MIB
NO_KEY = b""
"""In place of a prompt's key: both ends of these handoffs are one engine."""


class Scratch:
    """Make and use it on the loop."""

    def __init__(self, engine: Engine, chunk_tokens: int) -> None:
        theirs, settings = [layout for _, layout in engine.strands], engine.settings
        token_bytes = sum(each.layers * each.total_heads * each.row_bytes for each in theirs)
        self.slot_chunks = max(SLOT_BYTES // (token_bytes * chunk_tokens), 1)
        self._chunk_tokens, self._slot_tokens = chunk_tokens, self.slot_chunks * chunk_tokens
        self._memory = allocate(SLOTS * self._slot_tokens * token_bytes)
        self._layouts = self._lay_out(theirs)
        shapes = (
            f"{each.layers} layers of {chunk_tokens} tokens in blocks of {each.total_heads} x "
            f"{each.block_tokens} x {each.row_bytes} bytes of {each.dtype} "
            f"({each.backend}; {each.packing})"
            for each in theirs
        )
        dtype = theirs[0].dtype if len({each.dtype for each in theirs}) == 1 else "mixed"
        self.form = Form(
            f"vllm: {', '.join(shapes)}", dtype, chunk_tokens, chunk_tokens * token_bytes
        )
        self._endpoint = settings.endpoint(strict=False)
        region = self._endpoint.register(self._memory)
        self._incarnation = secrets.token_hex(8)
        shards = [Shard(self._layouts, region.descriptor)]
        self._lender = Lender(settings.host, self._incarnation, shards)
        self._borrower = Borrower("the cache", self._endpoint, region, self._layouts)
        self._free: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(SLOTS):
            self._free.put_nowait(slot)

    def _lay_out(self, theirs: list[Layout]) -> list[Layout]:
        layouts, start = [], 0
        for each in theirs:
            blocks = SLOTS * self._slot_tokens // each.block_tokens
            head_stride = each.block_tokens * each.row_bytes
            layer_bytes = blocks * each.total_heads * head_stride
            layouts.append(
                replace(
                    each,
                    heads=each.total_heads,
                    first_head=0,
                    blocks=blocks,
                    layer_offsets=tuple(start + at * layer_bytes for at in range(each.layers)),
                    block_stride=each.total_heads * head_stride,
                    head_stride=head_stride,
                    token_stride=each.row_bytes,
                )
            )
            start += each.layers * layer_bytes
        return layouts

    async def run(self) -> None:
        with self._endpoint:
            await run_together(self._lender.run(), self._borrower.run())

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[int]:
        slot = await self._free.get()
        try:
            yield slot
        finally:
            self._free.put_nowait(slot)

    def _tables(self, slot: int, tokens: range) -> list[list[int]]:
        return [
            [HOLE] * (tokens.start // size)
            + [slot * self._slot_tokens // size + at for at in range(len(tokens) // size)]
            for size in (each.block_tokens for each in self._layouts)
        ]

    def _layers(self, slot: int, chunk: int) -> list[memoryview]:
        first = slot * self._slot_tokens + chunk * self._chunk_tokens
        return [
            self._memory[offset + first * size :][: self._chunk_tokens * size].data
            for each in self._layouts
            for size in [each.heads * each.row_bytes]
            for offset in each.layer_offsets
        ]

    async def read_chunk(self, ticket: Ticket, index: int) -> list[Bytes]:
        """From the ranks. Whoever made the lease ends it."""
        tokens = range(index * self._chunk_tokens, (index + 1) * self._chunk_tokens)

        async def reserve(offer: Offer) -> list[Wanted]:
            return [Wanted(table, tokens) for table in self._tables(slot, tokens)]

        async with self._slot() as slot:
            await self._borrower.receive(
                ticket, NO_KEY, reserve, Receipt(), reader=str(index), readers=HOLE
            )
            return await asyncio.to_thread(
                lambda: [bytes(layer) for layer in self._layers(slot, 0)]
            )

    def new_ticket(self) -> Ticket:
        return Ticket(secrets.token_hex(8), "the cache", self._incarnation, self._lender.address)

    async def lend(self, parts: list[tuple[Ticket, Loading]]) -> None:
        """To the ranks, which take the parts in turn. Each fills while the one before is read."""
        events = [asyncio.Event() for _ in parts]
        leases = [
            self._lender.leases.expect(t.id, e.set) for (t, _), e in zip(parts, events, strict=True)
        ]

        async def lend_part(at: int) -> None:
            loading = parts[at][1]
            async with self._slot() as slot:
                filling = asyncio.ensure_future(asyncio.to_thread(self._fill, slot, loading))
                try:
                    await asyncio.shield(filling)
                    tables = self._tables(slot, range(loading.start, loading.stop))
                    leases[at].announce(Ready(loading.stop))
                    leases[at].offer(NO_KEY, loading.stop, tables)
                    await events[at].wait()
                finally:
                    leases[at].revoke("the cache's load failed or was cancelled")
                    await asyncio.wait([filling])  # its thread writes to the slot until then

        try:
            async with asyncio.TaskGroup() as tasks:
                for at in range(len(parts)):
                    tasks.create_task(lend_part(at))
                    if at:
                        await events[at - 1].wait()
        finally:
            for lease in leases:
                lease.revoke("the cache's load failed or was cancelled")

    def _fill(self, slot: int, loading: Loading) -> None:
        chunks = [self._layers(slot, at) for at in range(len(loading.hits))]
        for layer in range(loading.layers):
            for targets, content in zip(chunks, loading.take(layer), strict=True):
                np.copyto(np.asarray(targets[layer]), np.frombuffer(content, np.uint8))
