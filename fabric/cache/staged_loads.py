"""A rank's side of loads and saves: it copies its own heads between its pool and the slab."""

import asyncio
import contextlib
import logging
import os
import secrets
from typing import Any

from kvfabric.base.errors import HandoffError, KVFabricError, describe
from kvfabric.base.event_loop import in_new_thread
from kvfabric.cache.copier import SlabCopier
from kvfabric.cache.staging import StagingAddress, TierTicket
from kvfabric.control.channel import DealerSocket
from kvfabric.control.messages import Copied, LoadPart, Receipt, Refusal, SavePart
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.handle import TaskHandle
from kvfabric.handoff.streaming import Destination
from kvfabric.handoff.tables import Blocks, destination_in
from kvfabric.transports.local_socket import dial_local
from kvfabric.transports.shared_memory import map_file

log = logging.getLogger(__name__)

PART_TIMEOUT_S = 600.0
"""A part may have to wait behind many other loads."""
_DIAL_TIMEOUT_S = 10.0


class StagedLoads:
    """Follows the orders of its engine's one `Staging`, with its agent's pool and loop.

    Any thread may make it, and call `load`. Closing the agent ends it.
    """

    _socket: DealerSocket

    def __init__(self, agent: KVAgent, address: StagingAddress) -> None:
        self._agent = agent
        self._pool = agent._own_pool()
        self._loop = agent._loop
        self._copier: SlabCopier | None = None
        self._failure: str | None = None
        self._is_attached = asyncio.Event()
        self._orders: dict[str, asyncio.Queue[LoadPart | Refusal]] = {}
        self._loop.spawn(self._serve(address))

    async def _serve(self, address: StagingAddress) -> None:
        self._socket = DealerSocket(address.socket, secrets.token_hex(8), may_drop=False)
        with contextlib.closing(self._socket):
            self._answer(address.greeting)  # Orders queue up while the slab is being pinned.
            try:
                self._copier = await in_new_thread(self._attach, address)
            except (KVFabricError, OSError) as error:
                self._failure = f"cannot use the cache's host memory: {describe(error)}"
                log.error("%s", self._failure)
            self._is_attached.set()
            async for message in self._socket:
                if isinstance(message, SavePart):
                    self._loop.spawn(self._save(message))
                elif isinstance(message, LoadPart | Refusal):
                    name = message.name if isinstance(message, LoadPart) else message.ticket
                    if name in self._orders:
                        self._orders[name].put_nowait(message)

    def _attach(self, address: StagingAddress) -> SlabCopier:
        with contextlib.ExitStack() as resources:
            _, (file,) = dial_local(address.slab, _DIAL_TIMEOUT_S, resources)
            slab = map_file(file, os.fstat(file).st_size, writable=True, lazily=True)
        return SlabCopier(self._agent, address.form, slab)

    def _answer(self, name: str, failure: str | None = None) -> None:
        self._socket.send(Copied(name, self._pool.rank, failure))

    def _usable_copier(self) -> SlabCopier:
        if self._copier is None:
            raise HandoffError(self._failure)
        return self._copier

    async def _save(self, order: SavePart) -> None:
        try:
            await self._usable_copier().save(order.part, order.blocks)
        except Exception as error:
            self._answer(order.name, describe(error))
        else:
            self._answer(order.name)

    def load(self, ticket: TierTicket, blocks: Blocks, *, after: Any) -> TaskHandle[Receipt]:
        """Start a load. The arguments and the result are as for `KVAgent.load`."""
        destination = destination_in(self._pool, blocks, None, after)
        return TaskHandle(self._loop, self._load(ticket.name, destination))

    async def _load(self, name: str, destination: Destination) -> Receipt:
        await self._is_attached.wait()
        copier = self._usable_copier()
        orders = self._orders[name] = asyncio.Queue()
        try:
            while True:
                self._answer(name)
                async with asyncio.timeout(PART_TIMEOUT_S):
                    order = await orders.get()
                if isinstance(order, Refusal):
                    raise HandoffError(order.reason)
                if order.part is None:
                    return Receipt()
                await copier.load(order.part, destination.tables, destination.after)
        finally:
            del self._orders[name]
