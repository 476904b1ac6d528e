"""Copying blocks into our pool from whichever of a peer's ranks hold our layers and KV heads."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvfabric.base.errors import HandoffError, TransferError
from kvfabric.base.event_loop import in_new_thread
from kvfabric.control.handoff import Shard
from kvfabric.control.records import Receipt
from kvfabric.kv.block_table import BlockTable
from kvfabric.kv.layout import Layout, check_compatible, is_split_anew
from kvfabric.kv.mapping import SequenceInPool, spans_between
from kvfabric.transports import Connection, Endpoint, Read, Spans
from kvfabric.transports.events import Fence

CONNECT_TIMEOUT_S = 10.0
READ_TIMEOUT_S = 30.0
SLOWEST_BYTES_PER_S = 10e6


class Copy(msgspec.Struct, frozen=True):
    """Some tokens of some layers of one KV group, with their block table on each side."""

    group: int
    layers: range
    tokens: range
    theirs: BlockTable
    ours: BlockTable


class _Share(NamedTuple):
    """The layers and heads of one KV group that we read from one of the peer's ranks."""

    rank: int
    theirs: Layout
    ours: Layout
    layers: range
    heads: range


class LocalPool:
    """One rank's KV memory, registered with an endpoint. Any thread may use it."""

    def __init__(
        self,
        endpoint: Endpoint,
        memory: Any,
        layouts: list[Layout],
        rank: int,
        layer_names: Sequence[str | None] = (),
    ) -> None:
        self.endpoint = endpoint
        self.region = endpoint.register(memory)
        self.layouts = layouts
        self.rank = rank
        self.shard = Shard(layouts, self.region.descriptor, list(layer_names))

    async def connect(self, shards: list[Shard]) -> "PeerPool":
        """Connect to the ranks of a peer whose KV has been found to fit this pool."""
        return await in_new_thread(PeerPool, self, shards)


class PeerPool:
    """Connections from our pool to the ranks of a peer's pool. Making one blocks."""

    def __init__(self, pool: LocalPool, shards: list[Shard]) -> None:
        self.our_layouts = pool.layouts
        self.their_layouts = shards[0].layouts
        self._shares = [
            _plan_shares([shard.layouts[group] for shard in shards], layout, pool.rank)
            for group, layout in enumerate(pool.layouts)
        ]
        self._is_ourselves = any(shard == pool.shard for shard in shards)
        self._connections: dict[int, Connection] = {}
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for rank in {share.rank for shares in self._shares for share in shares}:
                self._connections[rank] = pool.endpoint.connect(
                    shards[rank].descriptor, pool.region, timeout=CONNECT_TIMEOUT_S
                )
            on_failure.pop_all()

    @property
    def fallbacks(self) -> list[str]:
        """Each faster lane that should have worked, and why it did not."""
        every = (text for each in self._connections.values() for text in each.fallbacks)
        return list(dict.fromkeys(every))

    async def copy(self, copies: Sequence[Copy], receipt: Receipt, after: Fence | None) -> None:
        """Make the copies, and count them on the receipt. No read ever outlives this call."""
        batch: list[tuple[Connection, Spans]] = []
        for copy in copies:
            batch += self._spans_for(copy)
        await read_counted(batch, after, receipt)

    def _spans_for(self, copy: Copy) -> Iterator[tuple[Connection, Spans]]:
        their_ids, our_ids = copy.theirs.ids, copy.ours.ids
        if self._is_ourselves and np.intersect1d(their_ids, our_ids).size:
            raise HandoffError("the load would overwrite blocks that it reads")
        for rank, layout, ours, layers, heads in self._shares[copy.group]:
            layers = _overlap(layers, copy.layers)
            if not layers:
                continue
            if copy.tokens.start < copy.theirs.skipped * layout.block_tokens:
                raise HandoffError(f"it no longer keeps the block of token {copy.tokens.start}")
            if their_ids[their_ids.argmax()] >= layout.blocks:
                raise HandoffError("it offered a block that its pool does not have")
            source = SequenceInPool(layout, their_ids, copy.theirs.skipped)
            target = SequenceInPool(ours, our_ids, copy.ours.skipped)
            spans = spans_between(source, target, layers, heads, copy.tokens)
            yield self._connections[rank], spans

    def close(self) -> None:
        """Close the connections. This blocks until none of their reads can write."""
        for connection in self._connections.values():
            connection.close()


def check_groups(shards: list[Shard], our_shard: Shard) -> None:
    """Raise a HandoffError that names the cause, unless a peer's KV fits our pool."""
    ours = our_shard.layouts
    our_numbers = {name: at for at, name in enumerate(our_shard.layer_names) if name is not None}
    for shard in shards:
        if len(shard.layouts) != len(ours):
            raise HandoffError(
                f"its number of KV groups is {len(shard.layouts)}, ours is {len(ours)}. "
                "Start both with the same model and cache settings."
            )
        for theirs, layout in zip(shard.layouts, ours, strict=True):
            check_compatible(theirs, layout)
        # Two engines may name their layers differently. But one name must mean one layer.
        for number, name in enumerate(shard.layer_names):
            if name is not None and our_numbers.get(name, number) != number:
                raise HandoffError(
                    f"its layer {name!r} is number {number}, ours is number {our_numbers[name]}. "
                    "Give both their layers in the same order."
                )


def _plan_shares(theirs: list[Layout], ours: Layout, our_rank: int) -> list[_Share]:
    """Choose, for each of our layers and heads, one of the peer's ranks to read it from."""
    if is_split_anew(theirs[0], ours):
        by_component = zip(ours.components, *(each.components for each in theirs), strict=True)
        return [share for own, *its in by_component for share in _plan_shares(its, own, our_rank)]
    shares = []
    layer = ours.first_layer
    while layer < ours.layer_range.stop:
        stage = next((each.layer_range for each in theirs if layer in each.layer_range), None)
        if stage is None:
            raise HandoffError(f"none of its ranks holds layer {layer}")
        layers = _overlap(stage, range(layer, ours.layer_range.stop))
        ranks = [rank for rank, layout in enumerate(theirs) if layout.layer_range == stage]
        head = ours.first_head
        while head < ours.head_range.stop:
            holders = [rank for rank in ranks if head in theirs[rank].head_range]
            if not holders:
                raise HandoffError(f"none of its ranks holds KV head {head}")
            rank = holders[our_rank % len(holders)]  # Our ranks spread over the replicas.
            heads = _overlap(theirs[rank].head_range, range(head, ours.head_range.stop))
            shares.append(_Share(rank, theirs[rank], ours, layers, heads))
            head = heads.stop
        layer = layers.stop
    return shares


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


async def read_counted(
    batch: list[tuple[Connection, Spans]], after: Fence | None, receipt: Receipt
) -> None:
    """Do what `read_all` does, and count the reads on the receipt."""
    reads: list[Read] = []
    started = time.perf_counter()
    try:
        receipt.bytes += await read_all(batch, after, reads.append)
    finally:
        for read in reads:
            receipt.retries += read.retried
    receipt.transfer_ms += (time.perf_counter() - started) * 1e3
    receipt.transport = reads[-1].transport
    receipt.lane = reads[-1].lane


async def read_all(
    batch: list[tuple[Connection, Spans]],
    after: Fence | None,
    on_start: Callable[[Read], None] = lambda read: None,
) -> int:
    """Make the reads side by side, and count their bytes. However this ends, none outlives it."""
    size = sum([spans.nbytes for _, spans in batch])
    timeout = READ_TIMEOUT_S + size / SLOWEST_BYTES_PER_S
    reads: list[Read] = []
    try:
        for connection, spans in batch:
            reads.append(connection.read(spans, timeout=timeout, after=after))
            on_start(reads[-1])
        for read in reads:
            await read
    except BaseException:
        await _drain(reads)
        raise
    return size


async def _drain(reads: list[Read]) -> None:
    """End the reads. The blocks are freed next, so not even a cancellation may cut this short."""
    for read in reads:
        read.cancel()
    interruption: asyncio.CancelledError | None = None
    for read in reads:
        try:
            await read
        except TransferError:
            pass
        except asyncio.CancelledError as error:
            interruption = error
    if interruption:
        raise interruption
