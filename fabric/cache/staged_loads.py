"""A rank's side of loads and saves: it copies its own heads between its pool and the slab."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import HandoffError, KVFabricError, describe
from kvfabric.base.net import LOOPBACK, listen
from kvfabric.base.sizes import MIB
from kvfabric.cache.copier import SlabCopier
from kvfabric.cache.slab import check_room
from kvfabric.cache.staging import DIAL_TIMEOUT_S, Attachment, StagingAddress, TierTicket
from kvfabric.control.channel import DealerSocket
from kvfabric.control.handoff import Refusal
from kvfabric.control.ranks import Copied, LoadPart, SavePart
from kvfabric.control.records import Receipt
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.handle import TaskHandle
from kvfabric.handoff.streaming import Destination
from kvfabric.handoff.tables import Blocks, destination_in
from kvfabric.transports.gpu.numa import fault_in_near
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.same_host import dial_local
from kvfabric.transports.lanes.sockets import Listener, receive_frame, send_frame
from kvfabric.transports.shared_memory import map_file

log = logging.getLogger(__name__)

PART_TIMEOUT_S = 600.0
"""A part may have to wait behind many other loads."""


class StagedLoads:
    """Follows the orders of its engine's one `Staging`, with its agent's pool and loop.

    `attach_ranks` brings it the slab through `door`, on a thread of its own, since an engine
    carries nothing to its ranks before its first step. Any thread may make it, and call `load`.
    Closing the agent ends it.
    """

    _socket: DealerSocket

    def __init__(self, agent: KVAgent) -> None:
        self._agent = agent
        self._pool = agent._own_pool()
        self._loop = agent._loop
        self._copier: SlabCopier | None = None
        self._failure: str | None = None
        self._is_attached = asyncio.Event()
        self._orders: dict[str, asyncio.Queue[LoadPart | Refusal]] = {}
        self._listener: Listener[None] = Listener(listen(LOOPBACK, 0), self._attach)
        token = self._listener.share(self, None)
        self.door = tcp.Address(LOOPBACK, self._listener.address[1], token)
        self._attached_to: asyncio.Queue[StagingAddress] = asyncio.Queue()
        self._loop.spawn(self._run())

    async def _run(self) -> None:
        with contextlib.closing(self._listener):
            await self._serve(await self._attached_to.get())

    def _attach(self, scheduler: socket.socket, _: None) -> None:
        """Play this rank's part in `attach_ranks`."""
        order = msgspec.msgpack.decode(receive_frame(scheduler, MIB), type=Attachment)
        slab = None
        with self._noting_failure():
            slab = self._map(order)
        send_frame(scheduler, b"")
        receive_frame(scheduler, 0)
        if slab is not None:
            with self._noting_failure():
                self._copier = SlabCopier(self._agent, order.address.form, slab)
        self._loop.post(self._attached_to.put_nowait, order.address)
        send_frame(scheduler, b"")

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (KVFabricError, OSError) as error:
            self._failure = f"cannot use the cache's host memory: {describe(error)}"
            log.error("%s", self._failure)

    def _map(self, order: Attachment) -> NDArray[np.uint8]:
        gpu = self._pool.region.memory.gpu
        with contextlib.ExitStack() as resources:
            _, (file,) = dial_local(order.address.slab, DIAL_TIMEOUT_S, resources)
            slab = map_file(file, os.fstat(file).st_size, writable=True, lazily=True)
            if gpu is not None:
                check_room(file)
                fault_in_near(slab, gpu, order.share, order.shares)
        return slab

    async def _serve(self, address: StagingAddress) -> None:
        self._socket = DealerSocket(address.socket, secrets.token_hex(8), may_drop=False)
        with contextlib.closing(self._socket):
            self._answer(address.greeting)
            self._is_attached.set()
            async for message in self._socket:
                if isinstance(message, SavePart):
                    self._loop.spawn(self._save(message))
                elif isinstance(message, LoadPart | Refusal):
                    name = message.name if isinstance(message, LoadPart) else message.ticket
                    if name in self._orders:
                        self._orders[name].put_nowait(message)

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
