"""The producer's side of the handoff on the network: it serves leases to readers."""

import asyncio
import math
import secrets

from kvfabric.base.event_loop import Inbox
from kvfabric.base.net import listen_for_peers, reachable_address
from kvfabric.control.channel import RouterSocket, Sender
from kvfabric.control.context import Context
from kvfabric.control.frames import Message
from kvfabric.control.handoff import Progress, Shard
from kvfabric.control.records import Ticket
from kvfabric.handoff.leases import TICK_S, Leases

LINGER_MS = 500
"""When a socket closes, the answer to a last release has this long to leave."""


class KVProducer:
    """Answers readers over ZeroMQ, from a table of leases. It belongs to the agent's event loop.

    The engine changes the table through the `inbox`, so that is drained before each look at it.
    """

    def __init__(
        self,
        name: str,
        host: str,
        shards: list[Shard],
        lease_duration: float,
        context: Context,
        inbox: Inbox,
    ) -> None:
        self._name = name
        self._inbox = inbox
        self._unsent: dict[tuple[Sender, str], Progress] = {}
        self._socket = RouterSocket(listen_for_peers(reachable_address(host)), context)
        # A lease's first tick may come at once, so it does not count.
        self._lease_ticks = math.ceil(lease_duration / TICK_S) + 1
        self._begin_life(shards)

    def _begin_life(self, shards: list[Shard]) -> None:
        self._incarnation = secrets.token_hex(8)
        self.leases = Leases(self._incarnation, shards, self._send, self._lease_ticks)

    def renew(self, shards: list[Shard]) -> None:
        """Serve other memory. Readers keep each incarnation's shards, so this takes a new one."""
        self._inbox.drain()
        self.leases.cancel_all("its KV cache has moved")
        self._begin_life(shards)

    def ticket(self, name: str) -> Ticket:
        """Return the ticket of the offer with that name. Any thread may call this."""
        return Ticket(name, self._name, self._incarnation, self._socket.address)

    def has_issued(self, ticket: Ticket) -> bool:
        """Tell whether a ticket names one of our present leases."""
        return ticket.incarnation == self._incarnation

    async def run(self) -> None:
        """Serve until cancelled, and then end every lease."""
        try:
            self._socket.serve(self._handle)
            while True:
                await asyncio.sleep(TICK_S)
                self._inbox.drain()
                self.leases.tick()
        finally:
            self._inbox.drain()
            self.leases.cancel_all("it has shut down")
            self._socket.close(LINGER_MS)

    def _handle(self, sender: Sender, message: Message) -> None:
        self._inbox.drain()
        self.leases.handle(sender, message)

    def _send(self, to: Sender, message: Message) -> None:
        """Send a message. Of a ticket's `Progress` in one turn, the last says it all."""
        if not isinstance(message, Progress):
            self._socket.send(to, message)
            return
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send_progress)
        self._unsent[to, message.ticket] = message

    def _send_progress(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for (to, _), progress in unsent.items():
            self._socket.send(to, progress)
