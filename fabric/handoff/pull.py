"""Reads what a lease has announced, from whichever of the lender's ranks hold our heads."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import HandoffError, TransferError
from kvfabric.control.messages import Receipt, Shard
from kvfabric.handoff.loan import Loan
from kvfabric.kv.layout import Layout, check_compatible
from kvfabric.kv.mapping import Placed, spans_between
from kvfabric.transports import Connection, Read, Spans

READ_TIMEOUT_S = 30.0
SLOWEST_BYTES_PER_S = 10e6


class Share(NamedTuple):
    """The heads of one KV group that we read from one of the lender's ranks."""

    group: int
    rank: int
    layout: Layout
    heads: range


class Wanted(NamedTuple):
    """For one KV group: the sequence's whole block table, and the tokens to fill."""

    table: Sequence[int]
    tokens: range


def plan_shares(theirs: list[Shard], ours: list[Layout], our_rank: int) -> list[Share]:
    for shard in theirs:
        if len(shard.layouts) != len(ours):
            raise HandoffError(
                f"its number of KV groups is {len(shard.layouts)}, ours is {len(ours)}. "
                "Start both with the same model and cache settings."
            )
    shares = []
    for group, layout in enumerate(ours):
        candidates = [shard.layouts[group] for shard in theirs]
        for candidate in candidates:
            check_compatible(candidate, layout)
        head, end = layout.head_range.start, layout.head_range.stop
        while head < end:
            ranks = [rank for rank, each in enumerate(candidates) if head in each.head_range]
            if not ranks:
                raise HandoffError(f"none of its ranks holds KV head {head}")
            rank = ranks[our_rank % len(ranks)]  # our ranks spread over the replicas
            stop = min(end, candidates[rank].head_range.stop)
            shares.append(Share(group, rank, candidates[rank], range(head, stop)))
            head = stop
    return shares


class Pull:
    def __init__(
        self,
        loan: Loan,
        ours: list[Layout],
        shares: list[Share],
        connections: dict[int, Connection],
        wanted: Sequence[Wanted],
        after: object,
    ) -> None:
        self._after = after
        self._loan = loan
        self._ours = ours
        self._shares = shares
        self._connections = connections
        self._wanted = wanted
        self._targets = [
            Placed(layout, np.array(each.table, np.int64))
            for layout, each in zip(ours, wanted, strict=True)
        ]
        self._have = [
            np.full(layout.layers, each.tokens.start, np.int64)
            for layout, each in zip(ours, wanted, strict=True)
        ]

    async def run(self, receipt: Receipt) -> None:
        """Whatever is announced during one round of reads makes up the next."""
        while any((have < w.tokens.stop).any() for have, w in self._groups()):
            await self._loan.until(self._has_news)
            readable = [self._readable(group) for group in range(len(self._ours))]
            await self._read(list(self._spans_up_to(readable)), receipt)
            self._have = readable

    def _groups(self) -> Iterator[tuple[NDArray[np.int64], Wanted]]:
        return zip(self._have, self._wanted, strict=True)

    def _has_news(self) -> bool:
        return any((self._readable(group) > have).any() for group, have in enumerate(self._have))

    def _readable(self, group: int) -> NDArray[np.int64]:
        assert self._loan.offer
        ours, stop = self._ours[group], self._wanted[group].tokens.stop
        theirs = next(share.layout for share in self._shares if share.group == group)
        # Layer numbers are only announced for the first group.
        ready = self._loan.ready if group == 0 else np.full(ours.layers, self._loan.ready.min())
        offered = len(self._loan.offer.blocks[group]) * theirs.block_tokens
        ready = np.minimum(ready, min(stop, offered))
        if ours.packing:  # a packed block is moved whole, so wait until it is as full as it gets
            ready = np.where(ready == stop, stop, ready - ready % ours.block_tokens)
        return np.maximum(ready, self._have[group])

    def _spans_up_to(self, readable: list[NDArray[np.int64]]) -> Iterator[tuple[int, Spans]]:
        assert self._loan.offer
        for group, rank, layout, heads in self._shares:
            source = Placed(layout, np.array(self._loan.offer.blocks[group], np.int64))
            needed = source.table[self._wanted[group].tokens.start // layout.block_tokens :]
            if needed.size and needed.max() >= layout.blocks:
                raise HandoffError("it offered a block that its pool does not have")
            for layers, tokens in _runs(self._have[group], readable[group]):
                yield rank, spans_between(source, self._targets[group], layers, heads, tokens)

    async def _read(self, batch: list[tuple[int, Spans]], receipt: Receipt) -> None:
        size = sum(spans.nbytes for _, spans in batch)
        timeout = READ_TIMEOUT_S + size / SLOWEST_BYTES_PER_S
        if "first_read" not in self._loan.timeline_ms:
            self._loan.note("first_read")
        reads: list[Read] = []
        started = time.perf_counter()
        try:
            for rank, spans in batch:
                connection = self._connections[rank]
                reads.append(connection.read(spans, timeout=timeout, after=self._after))
            for read in reads:
                await read
        except BaseException:
            await _drain(reads)
            raise
        finally:
            receipt.retries += sum(read.retried for read in reads)
        receipt.transfer_ms += (time.perf_counter() - started) * 1e3
        receipt.bytes += size
        receipt.transport, receipt.lane = reads[-1].transport, reads[-1].lane


def _runs(have: NDArray[np.int64], ready: NDArray[np.int64]) -> Iterator[tuple[range, range]]:
    """Neighbouring layers that lack the same tokens."""
    changes = np.flatnonzero((have[1:] != have[:-1]) | (ready[1:] != ready[:-1])) + 1
    edges = [0, *changes.tolist(), len(have)]
    for first, stop in pairwise(edges):
        if ready[first] > have[first]:
            yield range(first, stop), range(have[first], ready[first])


async def _drain(reads: list[Read]) -> None:
    """The caller frees the blocks next, so not even a second cancellation may cut this short."""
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
