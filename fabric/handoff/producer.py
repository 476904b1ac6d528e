"""The producer's side of the handoff on the network: it serves leases to readers."""

import asyncio
import math
import secrets

from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.base.net import listen_for_peers, reachable_address
from kvfabric.control.channel import RouterSocket
from kvfabric.control.context import Context
from kvfabric.control.messages import Shard, Ticket
from kvfabric.handoff.leases import TICK_S, Leases

LINGER_MS = 500
"""When a socket closes, the answer to a last release has this long to leave."""


class KVProducer:
    """Answers readers over ZeroMQ, from a table of leases. It belongs to the agent's event loop."""

    def __init__(
        self, name: str, host: str, shards: list[Shard], lease_duration: float, context: Context
    ) -> None:
        self._name = name
        self._socket = RouterSocket(listen_for_peers(reachable_address(host)), context)
        # A lease's first tick may come at once, so it does not count.
        self._lease_ticks = math.ceil(lease_duration / TICK_S) + 1
        self._begin_life(shards)

    def _begin_life(self, shards: list[Shard]) -> None:
        self._incarnation = secrets.token_hex(8)
        self.leases = Leases(self._incarnation, shards, self._socket.send, self._lease_ticks)

    def renew(self, shards: list[Shard]) -> None:
        """Serve other memory. Readers keep each incarnation's shards, so this takes a new one."""
        self.leases.cancel_all("its KV cache has moved")
        self._begin_life(shards)

    def ticket(self, name: str) -> Ticket:
        """Return the ticket of the offer with that name. Any thread may call this."""
        return Ticket(name, self._name, self._incarnation, self._socket.address)

    async def run(self) -> None:
        """Serve until cancelled, and then end every lease."""
        try:
            await run_until_first_ends(self._answer_readers(), self._tick())
        finally:
            self.leases.cancel_all("it has shut down")
            self._socket.close(LINGER_MS)

    async def _answer_readers(self) -> None:
        async for sender, message in self._socket:
            self.leases.handle(sender, message)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self.leases.tick()
