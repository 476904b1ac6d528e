"""Serves a table of leases to decoders, over ZeroMQ."""

import asyncio

from kvfabric.base.net import listen, reachable_address
from kvfabric.control.channel import RouterSocket
from kvfabric.control.messages import Shard
from kvfabric.handoff.leases import LEASE_TICKS, TICK_S, Leases


class Lender:
    def __init__(
        self, host: str, incarnation: str, shards: list[Shard], lease_ticks: int = LEASE_TICKS
    ) -> None:
        self._hub = RouterSocket(listen(reachable_address(host), 0))
        self.address = self._hub.address
        self.leases = Leases(incarnation, shards, self._hub.send, lease_ticks)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                async for sender, message in self._hub:
                    self.leases.handle(sender, message)
        finally:
            self._hub.close()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self.leases.tick()
