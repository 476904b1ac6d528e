"""Loads and saves for an engine whose pool lies in its ranks' processes.

The scheduler's `SlabServer` gives orders, and each rank's `SlabClient` copies its own heads. Only
the orders and their answers go over the socket. A rank on the slab's host maps it. A rank on
another host reads it over a lane, and to save, the scheduler reads that rank's pool.
"""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.event_loop import EventLoop, in_new_thread
from kvfabric.base.net import LOOPBACK, listen, listen_for_peers, network_namespace
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.copier import (
    WRITTEN,
    FarReader,
    FarSlab,
    SlabCopier,
    map_near,
    map_slab,
    spans_of,
    tables_for,
)
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.load import Loading
from kvfabric.cache.options import Lanes
from kvfabric.cache.slab import SharedSlab
from kvfabric.control.channel import DealerSocket, RouterSocket, Sender
from kvfabric.control.frames import Message
from kvfabric.control.handoff import Refusal, Shard
from kvfabric.control.ranks import Attach, Copied, LoadPart, Part, SavePart
from kvfabric.control.records import Receipt
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.handle import TaskHandle
from kvfabric.handoff.pools import CONNECT_TIMEOUT_S, read_all
from kvfabric.handoff.streaming import Destination
from kvfabric.handoff.tables import Blocks, destination_in
from kvfabric.kv.block_table import BlockIds, BlockTable
from kvfabric.transports.lanes.same_host import LocalAddress, LocalServer, dial_local

log = logging.getLogger(__name__)

ATTACH_TIMEOUT_S = 1800.0
"""Faulting in and pinning a terabyte takes some minutes."""
DIAL_TIMEOUT_S = 10.0
PART_TIMEOUT_S = 600.0
"""A part may have to wait behind many other loads."""


class RankAddress(NamedTuple):
    """Says where a rank takes its orders."""

    socket: str
    token: str
    """The rank obeys only a sender of this name."""
    place: str
    """Names its host and network namespace."""
    shard: Shard


class TierTicket(NamedTuple):
    """Names one load from the tiers."""

    name: str


class _NearSlab(msgspec.Struct, tag=True):
    """Has a rank map the slab, and fault in its share of it near its own GPU."""

    files: LocalAddress
    is_filled: bool
    share: int
    shares: int


class _Pinning(msgspec.Struct, tag=True):
    """Follows once all ranks have placed their shares, since pinning touches every page."""

    form: Form


_Step = _NearSlab | _Pinning | None
"""The steps of attaching a rank. With None it lets go of its slab."""


class _FarRanks:
    """Serves a slab to the ranks on other hosts, and reads their saves. Making one blocks."""

    def __init__(self, slab: SharedSlab, form: Form, shards: list[Shard], lanes: Lanes) -> None:
        with contextlib.ExitStack() as resources:
            if slab.lifeline is not None:
                resources.callback(os.close, os.dup(slab.lifeline))
            endpoint = resources.enter_context(lanes.endpoint())
            region = endpoint.register(map_slab(slab))
            self.slab = FarSlab(region.descriptor, form)
            self._pools = [
                (endpoint.connect(each.descriptor, region, timeout=CONNECT_TIMEOUT_S), each.layouts)
                for each in shards
            ]
            self.close = resources.pop_all().close

    async def save(self, part: Part, tables: Sequence[BlockTable]) -> None:
        reads = [
            (connection, spans)
            for connection, layouts in self._pools
            for spans in spans_of(part, self.slab.form, tables, layouts, to_pool=False)
        ]
        await read_all(reads, WRITTEN)


class SlabServer:
    """Orders an engine's ranks to copy between their pools and a slab.

    It belongs to the event loop that made it, where `run` must be running. Any thread may call
    `begin` and `end`.
    """

    def __init__(self, form: Form, ranks: Sequence[RankAddress], lanes: Lanes) -> None:
        self._loop = EventLoop(asyncio.get_running_loop())
        self._form = form
        self._lanes = lanes
        self._near: list[DealerSocket] = []
        self._far: list[DealerSocket] = []
        self._far_ranks: _FarRanks | None = None
        self._slab: SharedSlab | None = None
        self._attaching = asyncio.Lock()
        self._answers: dict[str, asyncio.Queue[Copied]] = {}
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._dial(ranks)

    def _dial(self, ranks: Sequence[RankAddress]) -> None:
        for socket in (*self._near, *self._far):
            socket.close()
        here = network_namespace()
        self._near = [self._socket_to(rank) for rank in ranks if rank.place == here]
        self._far = [self._socket_to(rank) for rank in ranks if rank.place != here]
        self._far_shards = [rank.shard for rank in ranks if rank.place != here]

    def _socket_to(self, rank: RankAddress) -> DealerSocket:
        def on_answer(_: Sender, answer: Message) -> None:
            if isinstance(answer, Copied) and answer.name in self._answers:
                self._answers[answer.name].put_nowait(answer)
            elif isinstance(answer, Copied):
                socket.send(Refusal(answer.name, "the load has ended"))

        socket = DealerSocket(rank.socket, rank.token, is_lossless=True)
        socket.serve(on_answer)
        return socket

    async def run(self) -> None:
        """Serve until cancelled."""
        try:
            await asyncio.Future()
        finally:
            await self._loop.cancel_tasks()
            self._dial([])
            await self._close_far_ranks()

    @contextlib.contextmanager
    def _answers_to(self, name: str) -> Iterator[None]:
        self._answers.setdefault(name, asyncio.Queue())
        try:
            yield
        finally:
            del self._answers[name]

    async def _all_answer(self, name: str, count: int) -> None:
        answers = [await self._answers[name].get() for _ in range(count)]
        for answer in answers:
            if answer.failure is not None:
                raise TierFailed(f"rank {answer.rank} failed: {answer.failure}")

    # ---- attaching ----

    async def attach(self, slab: SharedSlab | None) -> None:
        """Have the ranks let go of their slab, and return once each has pinned this one.

        A rank that cannot use the slab logs why, and fails its loads and saves. This raises
        TimeoutError if one is dead, asleep or slow to let go, or pins for `ATTACH_TIMEOUT_S`.
        """
        async with self._attaching:
            await self._attach(slab)

    async def renew(self, ranks: Sequence[RankAddress]) -> None:
        """Attach ranks that have taken the place of the first ones. Nothing may be under way."""
        async with self._attaching:
            self._dial(ranks)
            await self._attach(self._slab)

    async def _attach(self, slab: SharedSlab | None) -> None:
        self._slab = slab
        await self._close_far_ranks()
        # Ranks that sleep never answer, and those that take their place wait for this step to end.
        await self._take_step(dict.fromkeys([*self._near, *self._far]), DIAL_TIMEOUT_S)
        if slab is None:
            return
        with contextlib.closing(LocalServer()) as server:
            files = [slab.file] if slab.lifeline is None else [slab.file, slab.lifeline]
            address = server.share(self, list(map(os.dup, files)))
            shares = {
                socket: _NearSlab(address, slab.is_filled, share, len(self._near))
                for share, socket in enumerate(self._near)
            }
            await self._take_step(shares, ATTACH_TIMEOUT_S)
        await self._take_step(dict.fromkeys(self._near, _Pinning(self._form)), ATTACH_TIMEOUT_S)
        if self._far_shards:
            arguments = slab, self._form, self._far_shards, self._lanes
            self._far_ranks = await in_new_thread(_FarRanks, *arguments)

    async def _take_step(self, steps: Mapping[DealerSocket, _Step], timeout: float) -> None:
        name = secrets.token_hex(12)
        with self._answers_to(name):
            for socket, step in steps.items():
                socket.send(Attach(name, msgspec.msgpack.encode(step)))
            await asyncio.wait_for(self._all_answer(name, len(steps)), timeout)

    async def _close_far_ranks(self) -> None:
        far_ranks, self._far_ranks = self._far_ranks, None
        if far_ranks is not None:
            await in_new_thread(far_ranks.close)

    # ---- saving ----

    async def copy_out(self, blocks: list[BlockIds], part: Part) -> None:
        """Have all ranks copy a part of a sequence to the slab. The caller holds its blocks.

        Unless it is cancelled, nothing writes to the part's slots once this has ended.
        """
        far_ranks, tables = self._far_ranks, tables_for(part, blocks, self._form)
        if self._far and far_ranks is None:
            raise TierFailed("the ranks on other hosts have not been attached")
        name = secrets.token_hex(12)
        with self._answers_to(name):
            for socket in self._near:
                socket.send(SavePart(name, part, tables))
            # This has no deadline, since a rank that woke late would write to another's slots.
            copies = [self._all_answer(name, len(self._near))]
            copies += [far_ranks.save(part, tables)] if far_ranks else []
            for error in filter(None, await asyncio.gather(*copies, return_exceptions=True)):
                raise error

    # ---- loading ----

    def begin(self, loading: Loading, start: int) -> TierTicket:
        """Get ready to load the tokens from `start` on. Each rank needs the returned ticket."""
        name = secrets.token_hex(12)
        self._answers[name] = asyncio.Queue()  # A rank may ask before the loop has begun it.
        self._loop.post(self._begin, name, loading, start)
        return TierTicket(name)

    def end(self, ticket: TierTicket) -> None:
        """Free a load's slots. A rank that has not finished it yet will fail."""
        self._loop.post(self._end, ticket.name)

    def _begin(self, name: str, loading: Loading, start: int) -> None:
        self._loads[name] = self._loop.create_task(self._load(name, loading, start))

    def _end(self, name: str) -> None:
        task = self._loads.pop(name, None)
        if task is not None and task.cancel():
            task.add_done_callback(lambda _: self._answers.pop(name, None))
            self._tell_ranks(Refusal(name, "the load was cancelled"))

    def _tell_ranks(self, message: Message) -> None:
        for socket in (*self._near, *self._far):
            socket.send(message)

    async def _load(self, name: str, loading: Loading, start: int) -> None:
        ranks = len(self._near) + len(self._far)
        ours = self._far_ranks.slab if self._far_ranks else None
        sources = dict.fromkeys(self._near, _encoded(loading.far))
        sources |= dict.fromkeys(self._far, _encoded(loading.far or ours))
        try:
            with self._answers_to(name):
                await self._all_answer(name, ranks)
                async with contextlib.aclosing(loading.parts(start)) as parts:
                    async for part in parts:
                        for socket, far in sources.items():
                            socket.send(LoadPart(name, part, far))
                        await self._all_answer(name, ranks)
            self._tell_ranks(LoadPart(name, None))
        except Exception as error:
            if not isinstance(error, KVFabricError):
                log.exception("a load from the tiers failed")
            self._tell_ranks(Refusal(name, describe(error)))


def _encoded(slab: FarSlab | None) -> bytes:
    return b"" if slab is None else msgspec.msgpack.encode(slab)


class SlabClient:
    """Follows the orders of its engine's one `SlabServer`, with its agent's pool and loop.

    If the engine may span hosts, `host` is where its scheduler reaches this rank. Any thread may
    make it, and call `load`. Closing the agent ends it.
    """

    def __init__(self, agent: KVAgent, host: str | None = None) -> None:
        self._agent = agent
        self._pool = agent._own_pool()
        self._loop = agent._loop
        self._mapped: tuple[NDArray[np.uint8], int | None] | None = None
        """The slab and its lifeline, between the two steps of attaching."""
        self._copier: SlabCopier | None = None
        self._failure = "the cache's host memory is not attached"
        self._far_reader = FarReader(agent)
        self._stepping = asyncio.Lock()
        self._files = contextlib.ExitStack()
        self._orders: dict[str, asyncio.Queue[LoadPart | Refusal]] = {}
        listening = listen_for_peers(host) if host else listen(LOOPBACK, 0)
        self._socket = RouterSocket(listening, is_lossless=True)
        token = secrets.token_hex(16)
        self._scheduler = Sender(token.encode())
        self.address = RankAddress(
            self._socket.address, token, network_namespace(), self._pool.shard
        )
        self._loop.spawn(self._run())

    async def _run(self) -> None:
        try:
            async for sender, message in self._socket:
                if secrets.compare_digest(sender, self._scheduler):
                    self._obey(message)
        finally:
            self._socket.close()
            self._let_go()

    def _obey(self, message: Message) -> None:
        if isinstance(message, SavePart):
            # The copier is taken now, since a later one may be of another slab than these slots.
            self._loop.spawn(self._save(message, self._copier))
        elif isinstance(message, Attach):
            self._loop.spawn(self._take_step(message))
        elif isinstance(message, LoadPart | Refusal):
            name = message.name if isinstance(message, LoadPart) else message.ticket
            if name in self._orders:
                self._orders[name].put_nowait(message)

    def _answer(self, name: str, failure: str | None = None) -> None:
        self._socket.send(self._scheduler, Copied(name, self._pool.rank, failure))

    # ---- attaching ----

    async def _take_step(self, order: Attach) -> None:
        step = msgspec.msgpack.decode(order.step, type=_Step)
        async with self._stepping:
            try:
                if isinstance(step, _NearSlab):
                    await in_new_thread(self._map, step)
                elif isinstance(step, _Pinning):
                    await in_new_thread(self._pin, step.form)
                else:
                    await in_new_thread(self._let_go)
            except (KVFabricError, OSError) as error:
                self._failure = f"cannot use the cache's host memory: {describe(error)}"
                log.error("%s", self._failure)
        self._answer(order.name)

    def _map(self, step: _NearSlab) -> None:
        _, (file, *lifeline) = dial_local(step.files, DIAL_TIMEOUT_S, self._files)
        slab = SharedSlab(file, next(iter(lifeline), None), step.is_filled)
        gpu = self._pool.region.memory.gpu
        self._mapped = map_near(slab, gpu, step.share, step.shares), slab.lifeline

    def _pin(self, form: Form) -> None:
        mapped, self._mapped = self._mapped, None
        with self._files:
            if mapped is not None:
                self._copier = SlabCopier(self._agent, form, *mapped)

    def _let_go(self) -> None:
        copier, self._copier, self._mapped = self._copier, None, None
        self._files.close()
        if copier is not None:
            copier.close()

    # ---- copying ----

    async def _save(self, order: SavePart, copier: SlabCopier | None) -> None:
        try:
            if copier is None:
                raise TierFailed(self._failure)
            await copier.save(order.part, order.blocks)
        except Exception as error:
            self._answer(order.name, describe(error))
        else:
            self._answer(order.name)

    def load(self, ticket: TierTicket, blocks: Blocks, *, after: Any) -> TaskHandle[Receipt]:
        """Start a load, as `KVAgent.load` does. One that fails ends in TierFailed."""
        destination = destination_in(self._pool, blocks, None, after)
        return TaskHandle(self._loop, self._load(ticket.name, destination))

    async def _load(self, name: str, destination: Destination) -> Receipt:
        orders = self._orders[name] = asyncio.Queue()
        tables, after, receipt = destination.tables, destination.after, Receipt()
        try:
            while True:
                self._answer(name)
                async with asyncio.timeout(PART_TIMEOUT_S):
                    order = await orders.get()
                if isinstance(order, Refusal):
                    raise TierFailed(order.reason)
                if order.part is None:
                    return receipt
                if order.far:
                    slab = msgspec.msgpack.decode(order.far, type=FarSlab)
                    await self._far_reader.load(slab, order.part, tables, after, receipt)
                elif self._copier is not None:
                    await self._copier.load(order.part, tables, after)
                else:
                    raise TierFailed(self._failure)
        except TimeoutError:
            raise TierFailed("the tiers did not deliver in time") from None
        finally:
            del self._orders[name]
