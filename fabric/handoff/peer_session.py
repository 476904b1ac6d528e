"""All that a consumer has open to one producer: a socket, leases, and connections to its pool."""

import asyncio
import contextlib
import secrets

from kvfabric.base.errors import KVFabricError
from kvfabric.base.event_loop import in_new_thread
from kvfabric.control.channel import DealerSocket, Sender
from kvfabric.control.context import Context
from kvfabric.control.messages import (
    Message,
    Offer,
    Ping,
    Progress,
    Reader,
    Refusal,
    Released,
    Shard,
    Ticket,
    Waiting,
)
from kvfabric.handoff.pools import LocalPool, PeerPool
from kvfabric.handoff.producer import LINGER_MS
from kvfabric.handoff.remote_lease import RemoteLease

IDLE_TICKS = 1200
PING_TICKS = 6

_ABOUT_A_LEASE = Waiting, Offer, Progress, Refusal, Released


class PeerSession:
    """Carries a consumer's leases from one life of one producer. It belongs to the agent's loop."""

    def __init__(self, address: str, context: Context) -> None:
        self.shards: list[Shard] | None = None
        """The producer's ranks are known once an offer has named them."""
        self.is_compatible = False
        """This is set once those ranks have been found to fit our pool."""
        self.peer: PeerPool | None = None
        """This is set once `connect` has succeeded."""
        self._socket = DealerSocket(address, secrets.token_hex(8), context)
        self._leases: dict[str, list[RemoteLease]] = {}
        self._connecting: asyncio.Task[PeerPool] | None = None
        self._idle_ticks = 0
        self._silent_ticks = 0
        self._socket.serve(self._handle)

    def _handle(self, _: Sender, message: Message) -> None:
        self._silent_ticks = 0
        if isinstance(message, Offer) and self.shards is None:
            self.shards = message.shards or None
        if isinstance(message, _ABOUT_A_LEASE):
            for lease in self._leases.get(message.ticket, ()):
                lease.handle(message)

    def begin_lease(self, ticket: Ticket, reader: Reader) -> RemoteLease:
        """Follow a ticket's lease, and keep renewing it until `end_lease`."""
        lease = RemoteLease(ticket, reader, self._socket.send, needs_shards=self.shards is None)
        self._leases.setdefault(ticket.id, []).append(lease)
        return lease

    def end_lease(self, lease: RemoteLease) -> None:
        """Stop following a lease."""
        leases = self._leases[lease.ticket.id]
        leases.remove(lease)
        if not leases:
            del self._leases[lease.ticket.id]
        self._idle_ticks = IDLE_TICKS if lease.went_silent else 0

    async def connect(self, pool: LocalPool) -> PeerPool:
        """Return the connections to the producer's ranks. They are made once, for all leases."""
        assert self.shards is not None
        task = self._connecting
        if task is None or (task.done() and task.exception()):
            task = self._connecting = asyncio.create_task(pool.connect(self.shards))
        self.peer = await asyncio.shield(task)
        return self.peer

    def tick(self) -> None:
        """Renew the leases, and check that the producer lives."""
        for leases in self._leases.values():
            for lease in leases:
                lease.tick(producer_is_alive=self._silent_ticks == 0)
        self._idle_ticks += 1
        self._silent_ticks += 1
        if self._leases or self._silent_ticks % PING_TICKS == 0:
            self._socket.send(Ping())

    @property
    def is_spent(self) -> bool:
        """This is true if it should close. A link unmaps a closed pool sooner, by itself."""
        is_dead = self._silent_ticks > 3 * PING_TICKS
        return not self._leases and (is_dead or self._idle_ticks > IDLE_TICKS)

    async def close(self) -> None:
        """Close the socket and the connections."""
        self._socket.close(LINGER_MS)
        if self._connecting is not None:
            with contextlib.suppress(KVFabricError):
                peer = await self._connecting
                await in_new_thread(peer.close)
