"""Reading a lease's KV as fast as its producer announces layers and tokens."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from kvfabric.base.errors import HandoffError
from kvfabric.control.handoff import MOST_TOKENS, Terms
from kvfabric.control.records import Receipt
from kvfabric.handoff.leases import RemoteLease
from kvfabric.handoff.pools import Copy, PeerPool
from kvfabric.kv.block_table import BlockTable
from kvfabric.kv.layout import numbered_layers
from kvfabric.transports.events import Fence


class Destination(NamedTuple):
    """Says which of our blocks a load fills, and when it may begin to."""

    tables: list[BlockTable]
    tokens: range | None
    """None stands for all the tokens that are offered."""
    after: Fence


async def read_as_announced(
    lease: RemoteLease, peer: PeerPool, destination: Destination, receipt: Receipt
) -> None:
    """Fill the destination. Whatever is announced during one round of reads makes up the next."""
    assert lease.terms is not None
    tokens = range(lease.terms.tokens) if destination.tokens is None else destination.tokens
    if tokens and tokens.stop > lease.terms.tokens:
        raise HandoffError(
            f"its offer does not cover the prompt: it has {lease.terms.tokens} tokens, "
            f"and we want {tokens.stop}"
        )
    ours = zip(peer.our_layouts, destination.tables, strict=True)
    has_state = any(table.length and not layout.has_token_axis for layout, table in ours)
    if has_state and tokens.stop != lease.terms.tokens:
        raise HandoffError(
            f"a group without a token axis holds the state after its {lease.terms.tokens} tokens, "
            f"and we want only {tokens.stop}"
        )
    total_layers = sum(layout.total_layers for layout in peer.our_layouts)
    if (len(lease.terms.blocks), len(lease.ready)) != (len(peer.our_layouts), total_layers):
        raise HandoffError("its offer does not have the groups and layers of its pool")
    groups = [
        _GroupStream(peer, group, layers, destination.tables[group], tokens)
        for group, layers in enumerate(numbered_layers(peer.our_layouts))
    ]
    while True:
        copies = [copy for group in groups for copy in group.take(lease.terms, lease.ready)]
        if copies:
            if "first_read" not in lease.timeline_ms:
                lease.note("first_read")
            await peer.copy(copies, receipt, destination.after)
        if all(group.is_complete for group in groups):
            break
        if not copies:
            await lease.next_message()
    receipt.transferred_tokens = len(tokens)


class _GroupStream:
    """Tracks how far each of our layers of one KV group has been read."""

    def __init__(
        self, peer: PeerPool, group: int, layers: slice, table: BlockTable, tokens: range
    ) -> None:
        self._group = group
        self._layers = layers
        self._table = table
        self._ours = peer.our_layouts[group]
        self._theirs = peer.their_layouts[group]
        first_kept = table.skipped * self._ours.block_tokens
        room = table.length * self._ours.block_tokens
        if not self._ours.has_token_axis:
            tokens = range(room)
        elif tokens and tokens.stop > room:
            raise HandoffError(f"it offers {tokens.stop} tokens, and our blocks hold only {room}")
        self._stop = tokens.stop
        # Blocks without a token axis must match the offer's in number, even if we gave none.
        self._awaits_block_count = not self._ours.has_token_axis
        self._taken = [max(tokens.start, first_kept)] * self._ours.layers

    @property
    def is_complete(self) -> bool:
        return not self._awaits_block_count and min(self._taken) >= self._stop

    def take(self, terms: Terms, ready: list[int]) -> Iterator[Copy]:
        """Yield what has become readable, as one copy for neighbouring layers that are alike."""
        first = 0
        for (taken, announced), alike in groupby(
            zip(self._taken, ready[self._layers], strict=True)
        ):
            stop = first + len(list(alike))
            readable = self._readable(terms, announced)
            if readable > taken:
                self._taken[first:stop] = [readable] * (stop - first)
                layers, tokens = self._ours.layer_range[first:stop], range(taken, readable)
                yield Copy(self._group, layers, tokens, terms.blocks[self._group], self._table)
            first = stop

    def _readable(self, terms: Terms, ready: int) -> int:
        offered_blocks = terms.blocks[self._group].length
        if not self._ours.has_token_axis:
            if terms.growing:
                return 0
            if offered_blocks != self._table.length:
                raise HandoffError(
                    f"it offers {offered_blocks} blocks, and we gave {self._table.length} to fill"
                )
            self._awaits_block_count = False
            return self._stop if ready >= (terms.tokens or MOST_TOKENS) else 0
        ready = min(ready, self._stop, offered_blocks * self._theirs.block_tokens)
        if ready < self._stop:
            # A packed block moves whole, so wait until it is as full as it gets.
            return ready - ready % self._ours.whole_tokens
        return ready
