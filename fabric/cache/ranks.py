"""Loads and saves for an engine whose pool lies in its ranks' processes.

The scheduler's `SlabServer` gives orders. Each rank's `SlabClient` maps the slab, and copies its
own heads. Only the orders and their answers go over the socket.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.event_loop import EventLoop
from kvfabric.base.net import LOOPBACK, listen, listen_for_peers
from kvfabric.base.sizes import MIB
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.load import Loading
from kvfabric.cache.slab import Slab, SlabCopier, check_room, tables_for
from kvfabric.control.channel import DealerSocket, RouterSocket, Sender
from kvfabric.control.frames import Message
from kvfabric.control.handoff import Refusal
from kvfabric.control.ranks import Copied, LoadPart, Part, SavePart
from kvfabric.control.records import Receipt
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.handle import TaskHandle
from kvfabric.handoff.streaming import Destination
from kvfabric.handoff.tables import Blocks, destination_in
from kvfabric.kv.block_table import BlockIds
from kvfabric.transports.gpu.numa import fault_in_near
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.same_host import LocalAddress, LocalServer, dial_local
from kvfabric.transports.lanes.sockets import Listener, receive_frame, send_frame
from kvfabric.transports.shared_memory import map_file

log = logging.getLogger(__name__)


ATTACH_TIMEOUT_S = 1800.0
"""Faulting in and pinning a terabyte takes some minutes."""
DIAL_TIMEOUT_S = 10.0
PART_TIMEOUT_S = 600.0
"""A part may have to wait behind many other loads."""


class SlabAddress(NamedTuple):
    """Tells a rank where to get the slab and its orders."""

    socket: str
    greeting: str
    """A rank's first message has this name. It is a secret, since a rank is shown block tables."""
    slab: LocalAddress
    form: Form


class Attachment(NamedTuple):
    """Tells a rank to map the slab, and to fault in its share of it near its own GPU."""

    address: SlabAddress
    share: int
    shares: int


def attach_ranks(address: SlabAddress, listeners: Sequence[tcp.TcpAddress]) -> None:
    """Give the slab to the ranks that listen there, and block until each has pinned it.

    A rank that cannot use the slab logs why, and fails its loads and saves. One that has died, or
    takes longer than `ATTACH_TIMEOUT_S`, makes this raise OSError.
    """
    with contextlib.ExitStack() as connections:
        ranks = [connections.enter_context(tcp.dial(at, DIAL_TIMEOUT_S)) for at in listeners]
        for share, rank in enumerate(ranks):
            rank.settimeout(ATTACH_TIMEOUT_S)
            send_frame(rank, msgspec.msgpack.encode(Attachment(address, share, len(ranks))))
        # Pinning touches every page, so no rank may pin until all have placed their shares.
        for rank in ranks:
            receive_frame(rank, 0)
        for rank in ranks:
            send_frame(rank, b"")
        for rank in ranks:
            receive_frame(rank, 0)


class TierTicket(NamedTuple):
    """Names one load from the tiers."""

    name: str


class SlabServer:
    """Orders an engine's ranks to copy between their pools and the slab.

    It belongs to the event loop that made it, where `run` must be running. Any thread may call
    `begin` and `end`.
    """

    def __init__(self, slab: Slab, form: Form, ranks: int) -> None:
        self._loop = EventLoop(asyncio.get_running_loop())
        self._form = form
        self._rank_count = ranks
        self._socket = RouterSocket(listen_for_peers(LOOPBACK))
        self._files = LocalServer()
        shared = self._files.share(self, [os.dup(slab.file)])
        self.address = SlabAddress(self._socket.address, secrets.token_hex(16), shared, form)
        self._ranks: dict[int, Sender] = {}
        self._are_attached = asyncio.Event()
        self._answers: dict[str, asyncio.Queue[Copied]] = {}
        self._loads: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        """Take in the ranks' answers until cancelled."""
        with contextlib.closing(self._files), contextlib.closing(self._socket):
            try:
                async for sender, message in self._socket:
                    if isinstance(message, Copied):
                        self._on_answer(sender, message)
            finally:
                await self._loop.cancel_tasks()

    def _on_answer(self, sender: Sender, answer: Copied) -> None:
        if answer.name == self.address.greeting:
            self._ranks[answer.rank] = sender
            if len(self._ranks) == self._rank_count:
                self._are_attached.set()
        elif answer.name in self._answers:
            self._answers[answer.name].put_nowait(answer)
        else:
            self._socket.send(sender, Refusal(answer.name, "the load has ended"))

    def forget_ranks(self) -> None:
        """Wait for each rank to greet us again. Nothing may be under way."""
        self._ranks.clear()
        self._are_attached.clear()

    def _tell_ranks(self, message: Message) -> None:
        for sender in self._ranks.values():
            self._socket.send(sender, message)

    @contextlib.contextmanager
    def _answers_to(self, name: str) -> Iterator[None]:
        self._answers.setdefault(name, asyncio.Queue())
        try:
            yield
        finally:
            del self._answers[name]

    async def _all_answer(self, name: str) -> None:
        answers = [await self._answers[name].get() for _ in range(self._rank_count)]
        for answer in answers:
            if answer.failure is not None:
                raise TierFailed(f"rank {answer.rank} failed: {answer.failure}")

    async def copy_out(self, blocks: list[BlockIds], part: Part) -> None:
        """Have all ranks copy a part of a sequence to the slab. The caller holds its blocks."""
        await self._are_attached.wait()
        name = secrets.token_hex(12)
        with self._answers_to(name):
            self._tell_ranks(SavePart(name, part, tables_for(part, blocks, self._form)))
            # This has no deadline, since a rank that woke late would write to another's slots.
            await self._all_answer(name)

    def begin(self, loading: Loading, start: int) -> TierTicket:
        """Get ready to load the tokens from `start` on. Each rank needs the returned ticket."""
        name = secrets.token_hex(12)
        self._loop.post(self._begin, name, loading, start)
        return TierTicket(name)

    def end(self, ticket: TierTicket) -> None:
        """Free a load's slots. A rank that has not finished it yet will fail."""
        self._loop.post(self._end, ticket.name)

    def _begin(self, name: str, loading: Loading, start: int) -> None:
        self._answers[name] = asyncio.Queue()
        self._loads[name] = self._loop.create_task(self._load(name, loading, start))

    def _end(self, name: str) -> None:
        task = self._loads.pop(name, None)
        if task is not None and task.cancel():
            task.add_done_callback(lambda _: self._answers.pop(name, None))
            self._tell_ranks(Refusal(name, "the load was cancelled"))

    async def _load(self, name: str, loading: Loading, start: int) -> None:
        try:
            with self._answers_to(name):
                await self._all_answer(name)
                async with contextlib.aclosing(loading.parts(start)) as parts:
                    async for part in parts:
                        self._tell_ranks(LoadPart(name, part))
                        await self._all_answer(name)
            self._tell_ranks(LoadPart(name, None))
        except Exception as error:
            if not isinstance(error, KVFabricError):
                log.exception("a load from the tiers failed")
            self._tell_ranks(Refusal(name, describe(error)))


class SlabClient:
    """Follows the orders of its engine's one `SlabServer`, with its agent's pool and loop.

    `attach_ranks` brings it the slab at `address`, on a thread of its own, since an engine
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
        self.address = tcp.TcpAddress(LOOPBACK, self._listener.address[1], token)
        self._attached_to: asyncio.Queue[SlabAddress] = asyncio.Queue()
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

    async def _serve(self, address: SlabAddress) -> None:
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
            raise TierFailed(self._failure)
        return self._copier

    async def _save(self, order: SavePart) -> None:
        try:
            await self._usable_copier().save(order.part, order.blocks)
        except Exception as error:
            self._answer(order.name, describe(error))
        else:
            self._answer(order.name)

    def load(self, ticket: TierTicket, blocks: Blocks, *, after: Any) -> TaskHandle[Receipt]:
        """Start a load, as `KVAgent.load` does. One that fails ends in TierFailed."""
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
                    raise TierFailed(order.reason)
                if order.part is None:
                    return Receipt()
                await copier.load(order.part, destination.tables, destination.after)
        except TimeoutError:
            raise TierFailed("the tiers did not deliver in time") from None
        finally:
            del self._orders[name]
