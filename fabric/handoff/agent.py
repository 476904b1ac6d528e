"""The public entry to the handoff. The manual's page is docs/agent.md."""

import asyncio
import atexit
import contextlib
import math
import numbers
import os
import socket
import threading
from collections.abc import Sequence
from typing import Any, Self

from kvfabric.base.errors import UsageError
from kvfabric.base.event_loop import EventLoop, Inbox, in_new_thread
from kvfabric.base.net import LOOPBACK, reachable_address
from kvfabric.base.secret import check_may_listen
from kvfabric.control.context import Context
from kvfabric.control.handoff import Shard
from kvfabric.control.records import Ticket
from kvfabric.handoff.announcer import Announcer
from kvfabric.handoff.consumer import KVConsumer
from kvfabric.handoff.groups import KVGroup, describe_pool
from kvfabric.handoff.load import KVLoad
from kvfabric.handoff.offer import KVOffer
from kvfabric.handoff.pools import LocalPool
from kvfabric.handoff.producer import KVProducer
from kvfabric.handoff.ranks import Handshake, LeaderSockets, decode_handshakes
from kvfabric.handoff.tables import Blocks, check_bytes, destination_in, terms_of
from kvfabric.transports import Endpoint
from kvfabric.transports.checked import encode_checked
from kvfabric.transports.shared_memory import use_huge_pages

LEASE_DURATION_S = 30.0


class KVAgent:
    """Hands blocks of an engine's paged KV cache to other engines, and loads blocks from them.

    `kv_caches`, the axes and `total_heads` are those of a `KVGroup`. For a model with several KV
    groups, pass a list of `KVGroup` in their place. `rank` and `ranks` give this process's place
    among its engine's ranks. With pipeline parallelism they form `stages`, and are numbered stage
    by stage.

    `host` is the address at which peers reach this process. `transport`, `require_lane`, `encrypt`
    and `verify` are those of an `Endpoint`. `name` appears in receipts and errors. An offer lapses
    once no reader has asked for it, and nothing has been announced, for `lease_duration` seconds.

    Any thread may use an agent. It does its work on a thread of its own, or on the running asyncio
    `loop` that it is given.
    """

    def __init__(
        self,
        kv_caches: Any,
        *,
        block_axis: int | None = None,
        token_axis: int | None = None,
        head_axis: int | None = None,
        total_heads: int | None = None,
        rank: int = 0,
        ranks: int = 1,
        stages: int = 1,
        name: str | None = None,
        host: str = LOOPBACK,
        transport: str = "auto",
        require_lane: str | None = None,
        encrypt: bool = False,
        verify: bool = False,
        lease_duration: float = LEASE_DURATION_S,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        _check_settings(host, lease_duration, loop, encrypt)
        groups = _groups_of(kv_caches, block_axis, token_axis, head_axis, total_heads)
        memory, layouts, layer_names = describe_pool(groups, rank, ranks, stages)
        use_huge_pages(memory)
        with contextlib.ExitStack() as on_failure:
            endpoint = Endpoint(
                transport, host=host, require_lane=require_lane, encrypt=encrypt, verify=verify
            )
            on_failure.enter_context(endpoint)
            pool = LocalPool(endpoint, memory, layouts, rank, layer_names)
            self._start([pool.shard], pool, ranks, name, host, lease_duration, loop)
            on_failure.pop_all()

    @classmethod
    def for_ranks(
        cls,
        handshakes: Sequence[bytes],
        *,
        name: str | None = None,
        host: str = LOOPBACK,
        lease_duration: float = LEASE_DURATION_S,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Self:
        """Return the agent that makes offers for all the ranks of one engine.

        It takes the `handshake` of each rank's agent, and has no memory of its own. It belongs
        with the engine's scheduler. Readers copy straight from the ranks.
        """
        _check_settings(host, lease_duration, loop, encrypt=False)
        shards = [rank.shard for rank in decode_handshakes(handshakes)]
        agent = cls.__new__(cls)
        agent._start(shards, None, 1, name, host, lease_duration, loop)
        return agent

    def _start(
        self,
        shards: list[Shard],
        pool: LocalPool | None,
        ranks: int,
        name: str | None,
        host: str,
        lease_duration: float,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        name = name or f"{socket.gethostname()}-{os.getpid()}"
        self._pool = pool
        self._ranks = ranks
        self._layouts = shards[0].layouts
        self._lock = threading.RLock()
        self._closing = threading.Lock()
        self._is_closed = False
        self._context = Context()
        self._loop = EventLoop(loop)
        self._inbox = inbox = Inbox(self._loop)
        self._producer: KVProducer | None = None
        if ranks == 1:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self._loop.stop)
                self._producer = KVProducer(
                    name, host, shards, lease_duration, self._context, inbox
                )
                on_failure.pop_all()
        self._consumer = KVConsumer(name, shards[0], pool, ranks, self._context)
        self._leaders = LeaderSockets(pool.rank if pool else 0, self._context)
        gpu = pool.region.memory.gpu if pool else None
        self._announcer = Announcer(self._loop, inbox, shards[0].layer_names, gpu, self._deliver)
        self._loop.spawn(self._consumer.run())
        if self._producer is not None:
            self._loop.spawn(self._producer.run())
        # A producer that exits right after its offer has ended must still confirm the last read.
        atexit.register(self.close)

    # ---- offering ----

    def offer(
        self,
        blocks: Blocks | None = None,
        *,
        tokens: int | None = None,
        key: bytes = b"",
        metadata: bytes = b"",
        growing: bool = False,
        name: str | None = None,
    ) -> KVOffer:
        """Offer one sequence's blocks to one reader, who reads nothing until `ready` announces it.

        `blocks` are block ids in the sequence's order, or a list of such for each KV group. Leading
        Nones stand for blocks that are no longer kept. They hold the sequence's first `tokens`, and
        are full by default. The reader must give the same `key`, and it is shown `metadata`.

        An offer without blocks waits, without lapsing, until `update` names them. With `growing`,
        `update` may add more. An offer's `name` makes its ticket known beforehand: see `ticket`.
        """
        producer = self._own_producer()
        if blocks is not None:  # A refusal must not leave an offer open, or use up its name.
            terms = terms_of(self._layouts, blocks, tokens, key, metadata, growing)
        elif tokens is not None or key or metadata or growing:
            raise UsageError(
                "an offer without blocks takes only a name. Give the rest to update()."
            )
        ticket = producer.ticket(os.urandom(12).hex() if name is None else str(name))
        with self._lock_of_this_process():
            self._check_open()
            offer = KVOffer(
                self._loop,
                self._inbox,
                producer.leases,
                self._announcer,
                self._layouts,
                ticket,
                is_named=name is not None,
            )
            if blocks is not None:
                offer._set_terms(terms)
        return offer

    def ticket(self, name: str) -> bytes:
        """Return the ticket of the offer with that name, so that a reader can ask before it exists.

        A name serves one handoff. While that lasts, offering the name again gives the same offer.
        """
        return self._own_producer().ticket(str(name)).encode()

    def _renew(self, handshakes: Sequence[bytes]) -> None:
        """Serve ranks that have taken the place of the first ones. Call this on the loop."""
        self._own_producer().renew([rank.shard for rank in decode_handshakes(handshakes)])

    def _own_producer(self) -> KVProducer:
        if self._producer is None:
            raise UsageError(
                f"this agent holds one of {self._ranks} ranks' KV. "
                "Make offers with KVAgent.for_ranks(), given every rank's `handshake`."
            )
        return self._producer

    # ---- as one of several ranks ----

    @property
    def handshake(self) -> bytes:
        """These bytes describe this rank's KV cache to `KVAgent.for_ranks`."""
        pool = self._own_pool()
        handshake = Handshake(pool.rank, self._ranks, pool.shard)
        return encode_checked(handshake)

    def ready(
        self,
        ticket: bytes,
        layer: int | str | None = None,
        *,
        tokens: int | None = None,
        after: Any = None,
    ) -> None:
        """Announce, as `KVOffer.ready` does, what this rank has written for its engine's offer.

        The reader hears of it once every rank has announced it.
        """
        self._own_pool()
        with self._lock_of_this_process():
            self._check_open()
            self._announcer.announce(Ticket.decode(ticket), layer, tokens, after)
            self._inbox.wake()

    def _own_pool(self) -> LocalPool:
        if self._pool is None:
            raise UsageError("this agent has no memory of its own. Use each rank's agent.")
        return self._pool

    def _deliver(self, ticket: Ticket, layer: int | None, tokens: int | None) -> None:
        producer = self._producer
        if producer is not None and producer.has_issued(ticket):
            producer.leases.announce(ticket.id, None, layer, tokens)
        else:
            self._leaders.send(ticket, layer, tokens)

    # ---- loading ----

    def load(
        self,
        ticket: bytes,
        blocks: Blocks | None = None,
        *,
        tokens: range | None = None,
        key: bytes = b"",
        after: Any = None,
    ) -> KVLoad:
        """Start copying an offer's KV into our `blocks`, as fast as it is announced.

        `blocks` are as in `offer`, and begin at the sequence's first token. `tokens` are the
        positions to fill, and all that are offered by default. Nothing is written until the event
        `after` has completed. Without an event, on a GPU, the load waits for the work that is
        queued on this thread's current streams.

        A load without blocks keeps the lease alive until `into` gives it some.
        """
        parsed = Ticket.decode(ticket)
        check_bytes(key=key)
        destination = None
        if blocks is not None:
            destination = destination_in(self._pool, blocks, tokens, after)
        elif tokens is not None or after is not None:
            raise UsageError("a load without blocks takes only a key. Give the rest to into().")
        with self._lock_of_this_process():
            self._check_open()
            return KVLoad(self._loop, self._consumer, parsed, key, destination)

    # ---- closing ----

    def _lock_of_this_process(self) -> "threading.RLock":
        """Return the lock that keeps the agent from closing until some work has been posted."""
        if self._loop.is_inherited:
            raise UsageError("a forked child cannot use its parent's agent. Make one of its own.")
        return self._lock

    def _check_open(self) -> None:
        if self._is_closed or self._loop.loop.is_closed():
            raise UsageError("the agent is closed, or its event loop is")

    def close(self) -> None:
        """Cancel every offer and load, and stop serving. Afterwards the memory may be freed."""
        if self._loop.is_inherited:
            return
        if self._loop.is_current:
            raise UsageError("close() would block the agent's own event loop: await aclose()")
        with self._closing:  # A second caller must not free the memory while the first is at work.
            with self._lock:
                was_closed, self._is_closed = self._is_closed, True
            if not was_closed:
                self._shut_down()

    def _shut_down(self) -> None:
        atexit.unregister(self.close)
        was_alive = self._loop.is_alive
        if was_alive:
            self._loop.run(self._stop_tasks())
            self._loop.stop()
        if self._pool is not None:
            self._pool.endpoint.close()
        if was_alive:
            self._context.term()

    async def _stop_tasks(self) -> None:
        self._inbox.drain()
        await self._loop.cancel_tasks()
        self._leaders.close()

    async def aclose(self) -> None:
        """Close the agent without blocking the caller's event loop."""
        await in_new_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _check_settings(host: str, lease_duration: float, loop: object, encrypt: bool) -> None:
    check_may_listen(reachable_address(host), insists=encrypt)
    if not isinstance(lease_duration, numbers.Real) or not 0 < lease_duration < math.inf:
        raise UsageError(f"`lease_duration` must be a positive time, not {lease_duration!r}")
    is_open_loop = isinstance(loop, asyncio.AbstractEventLoop) and not loop.is_closed()
    if loop is not None and not is_open_loop:
        raise UsageError(f"`loop` must be an asyncio event loop that is not closed, not {loop!r}")


def _groups_of(
    kv_caches: Any,
    block_axis: int | None,
    token_axis: int | None,
    head_axis: int | None,
    total_heads: int | None,
) -> list[KVGroup]:
    given = list(kv_caches) if isinstance(kv_caches, list | tuple) else [kv_caches]
    if given and all(isinstance(each, KVGroup) for each in given):
        if (block_axis, token_axis, head_axis, total_heads) != (None, None, None, None):
            raise UsageError("give the axes and `total_heads` to each KVGroup, not to the agent")
        return given
    if block_axis is None:
        raise UsageError("say which axis of a layer's array counts its blocks, as in block_axis=1")
    group = KVGroup(
        kv_caches,
        block_axis=block_axis,
        token_axis=token_axis,
        head_axis=head_axis,
        total_heads=total_heads,
    )
    return [group]
