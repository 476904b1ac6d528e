"""What the ranks of one engine tell the agent that makes offers for all of them."""

import secrets
from collections.abc import Sequence

from kvfabric.base.errors import HandoffError, UsageError
from kvfabric.control.channel import DealerSocket
from kvfabric.control.context import Context
from kvfabric.control.handoff import Shard, Written
from kvfabric.control.records import Record, Ticket
from kvfabric.handoff.pools import check_groups
from kvfabric.handoff.producer import LINGER_MS
from kvfabric.transports.checked import decode_checked


class Handshake(Record, frozen=True):
    """Describes one rank's pool. A user sees it only as the bytes of `KVAgent.handshake`."""

    rank: int
    ranks: int
    shard: Shard


def decode_handshakes(handshakes: Sequence[bytes]) -> list[Handshake]:
    """Parse the handshakes of all of an engine's ranks, and return them in the ranks' order."""
    try:
        ranks = [decode_checked(each, Handshake) for each in handshakes]
    except ValueError as error:
        raise UsageError(f"that is not an agent's handshake: {error}") from None
    ranks.sort(key=lambda each: each.rank)
    found = [(each.rank, each.ranks) for each in ranks]
    if not ranks or found != [(rank, len(ranks)) for rank in range(len(ranks))]:
        listed = ", ".join(f"rank {rank} of {count}" for rank, count in found) or "none"
        raise UsageError(f"one handshake is needed from each rank, but there are: {listed}")
    for each in ranks[1:]:
        _check_alike(each, ranks[0])
    _check_stages([each.shard for each in ranks])
    return ranks


def _check_alike(rank: Handshake, first: Handshake) -> None:
    try:
        check_groups([rank.shard], first.shard)
    except HandoffError as error:
        raise UsageError(f"rank {rank.rank} differs from rank 0: {error}") from None
    for theirs, ours in zip(rank.shard.layouts, first.shard.layouts, strict=True):
        if (theirs.blocks, theirs.block_tokens) != (ours.blocks, ours.block_tokens):
            raise UsageError(f"rank {rank.rank} has other blocks than rank 0")


def _check_stages(shards: list[Shard]) -> None:
    for layouts in zip(*(shard.layouts for shard in shards), strict=True):
        stages = dict.fromkeys(layout.layer_range for layout in layouts)
        layers = [layer for stage in stages for layer in stage]
        if layers != list(range(layouts[0].total_layers)):
            held = ", ".join(f"{stage[0]} to {stage[-1]}" for stage in stages)
            raise UsageError(
                f"the stages must hold each of {layouts[0].total_layers} layers once and in order, "
                f"but they hold {held}"
            )


class LeaderSockets:
    """Sends one rank's announcements to the agents that hold the leases. It belongs to the loop."""

    def __init__(self, rank: int, context: Context) -> None:
        self._rank = rank
        self._context = context
        self._sockets: dict[str, DealerSocket] = {}

    def send(self, ticket: Ticket, layer: int | None, tokens: int | None) -> None:
        """Tell the ticket's producer what this rank has written."""
        if ticket.address not in self._sockets:
            # An announcement is sent only once, so its reader would wait in vain for a lost one.
            self._sockets[ticket.address] = DealerSocket(
                ticket.address, secrets.token_hex(8), self._context, is_lossless=True
            )
        self._sockets[ticket.address].send(Written(ticket.id, self._rank, layer, tokens))

    def close(self) -> None:
        """Close the sockets."""
        for socket in self._sockets.values():
            socket.close(LINGER_MS)
