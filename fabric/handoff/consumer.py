"""The consumer's side of the handoff: its session with each producer, and the flow of one load."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec

from kvfabric.base.errors import HandoffError, KVFabricError
from kvfabric.base.event_loop import in_new_thread, until_done
from kvfabric.control.channel import DealerSocket, Sender
from kvfabric.control.context import Context
from kvfabric.control.frames import Message
from kvfabric.control.handoff import (
    Offer,
    Progress,
    Reader,
    Refusal,
    Released,
    Shard,
    Terms,
    Waiting,
)
from kvfabric.control.records import FallbackCause, Ping, Receipt, Ticket
from kvfabric.handoff.leases import TICK_S, LeaseState, RemoteLease
from kvfabric.handoff.pools import LocalPool, PeerPool, check_groups
from kvfabric.handoff.producer import LINGER_MS
from kvfabric.handoff.streaming import Destination, read_as_announced
from kvfabric.handoff.tickets import stated_terms

IDLE_TICKS = 1200
PING_TICKS = 6
RENEWALS_A_TURN = 128

_ABOUT_A_LEASE = Waiting, Offer, Progress, Refusal, Released


class PeerSession:
    """Carries a consumer's leases from one life of one producer. It belongs to the agent's loop."""

    def __init__(self, address: str, context: Context) -> None:
        self.shards: list[Shard] | None = None
        """The producer's ranks are known once an offer has named them."""
        self.is_compatible = False
        """Set once those ranks have been found to fit our pool."""
        self.peer: PeerPool | None = None
        """Set once `connect` has succeeded."""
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

    async def tick(self) -> None:
        """Renew the leases, and check that the producer lives. Other tasks run meanwhile."""
        is_alive = self._silent_ticks == 0
        self._idle_ticks += 1
        self._silent_ticks += 1
        if self._leases or self._silent_ticks % PING_TICKS == 0:
            self._socket.send(Ping())
        for number, ticket in enumerate(list(self._leases), 1):
            for lease in self._leases.get(ticket, ()):
                lease.tick(producer_is_alive=is_alive)
            if number % RENEWALS_A_TURN == 0:
                await asyncio.sleep(0)

    @property
    def is_spent(self) -> bool:
        """True if it should close. A link unmaps a closed pool sooner, by itself."""
        is_dead = self._silent_ticks > 3 * PING_TICKS
        return not self._leases and (is_dead or self._idle_ticks > IDLE_TICKS)

    async def close(self) -> None:
        """Close the socket and the connections."""
        self._socket.close(LINGER_MS)
        if self._connecting is not None:
            with contextlib.suppress(KVFabricError):
                peer = await self._connecting
                await in_new_thread(peer.close)


class Offered(NamedTuple):
    """Tells a reader what a ticket offers, before it has to set any blocks aside."""

    tokens: int
    metadata: bytes


class LoadRequest(msgspec.Struct, frozen=True):
    """Holds what one load and its caller exchange, from whichever thread the caller is on."""

    ticket: Ticket
    key: bytes
    on_offer: Callable[[Terms], None]
    destination: "Destination | Future[Destination]"
    receipt: Receipt


class KVConsumer:
    """Loads offers into one rank's pool. It belongs to the agent's loop, where `run` must run.

    Without a pool it can only hold leases, on behalf of ranks that do the reading.
    """

    def __init__(
        self, name: str, shard: Shard, pool: LocalPool | None, ranks: int, context: Context
    ) -> None:
        self.name = name
        self.pool = pool
        self._shard = shard
        self._layers = sum(layout.total_layers for layout in shard.layouts)
        self._ranks = ranks
        self._context = context
        self._reader_ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())
        self._sessions: dict[tuple[str, str], PeerSession] = {}
        self._loads: set[asyncio.Task[Any] | None] = set()

    async def run(self) -> None:
        """Renew leases and close spent sessions, until cancelled."""
        closing: set[asyncio.Task[None]] = set()
        try:
            while True:
                await asyncio.sleep(TICK_S)
                for key, session in list(self._sessions.items()):
                    await session.tick()
                    if session.is_spent:
                        task = asyncio.create_task(self._sessions.pop(key).close())
                        closing.add(task)
                        task.add_done_callback(closing.discard)
        finally:
            # The loads end first, since each has a last message for its producer.
            await asyncio.gather(*filter(None, self._loads), return_exceptions=True)
            still_open = [session.close() for session in self._sessions.values()]
            await asyncio.gather(*still_open, *closing, return_exceptions=True)

    async def load(self, request: LoadRequest) -> Receipt:
        """Wait for the offer and for the destination, copy the KV, and have the lease confirmed.

        The KV is right only if this returns. However it ends, nothing writes afterwards.
        """
        ticket = request.ticket
        reader = Reader(next(self._reader_ids), self.pool.rank if self.pool else 0, self._ranks)
        task = asyncio.current_task()
        self._loads.add(task)
        try:
            session = self._session_for(ticket)
            lease = session.begin_lease(ticket, reader)
            try:
                await self._read_under(lease, session, request)
            except BaseException as error:
                lease.abandon(str(error) if isinstance(error, KVFabricError) else None)
                raise
            finally:
                session.end_lease(lease)
        except KVFabricError as error:
            request.receipt.transferred_tokens = 0
            message = f"{self.name} cannot read from {ticket.producer}: {error}"
            raise HandoffError(message) from error
        finally:
            self._loads.discard(task)
        lease.note("loaded")
        request.receipt.timeline_ms = lease.timeline_ms
        return request.receipt

    def _session_for(self, ticket: Ticket) -> PeerSession:
        key = ticket.address, ticket.incarnation
        if key not in self._sessions:
            self._sessions[key] = PeerSession(ticket.address, self._context)
        return self._sessions[key]

    async def _read_under(
        self, lease: RemoteLease, session: PeerSession, request: LoadRequest
    ) -> None:
        stated = self._terms_to_trust(session, request)
        if stated is None:
            lease.ask()
            await lease.until(LeaseState.HELD)
        else:
            lease.assume(stated, self._layers)
        await lease.while_held(self._fill(session, lease, request))
        lease.release()
        await lease.until(LeaseState.CONFIRMED)

    def _terms_to_trust(self, session: PeerSession, request: LoadRequest) -> Terms | None:
        """Return the ticket's terms if we can read by them at once, and have them confirmed after.

        A load that must wait for its blocks asks instead, since that renews the lease.
        """
        if not (session.is_compatible and isinstance(request.destination, Destination)):
            return None
        terms = stated_terms(request.ticket, request.key)
        return terms if terms and terms.blocks and not terms.growing else None

    async def _fill(self, session: PeerSession, lease: RemoteLease, request: LoadRequest) -> None:
        """Check the offer, show it to the caller, and read it into the caller's blocks."""
        while session.shards is None:
            await lease.next_message()
        assert lease.terms is not None
        self._check_offer(session, lease.terms, request.key)
        peer = session.peer or (await session.connect(self.pool) if self.pool else None)
        request.on_offer(lease.terms)
        destination = request.destination
        if isinstance(destination, Future):
            await until_done(destination)
            destination = destination.result()
        assert peer is not None  # An agent without a pool refuses a destination.
        await read_as_announced(lease, peer, destination, request.receipt)
        for text in peer.fallbacks:
            request.receipt.add_fallback(FallbackCause.SLOWER_LANE, text)

    def _check_offer(self, session: PeerSession, terms: Terms, key: bytes) -> None:
        # Another dtype changes the key too, but the layouts can name the cause. So they go first.
        if not session.is_compatible:
            assert session.shards is not None
            check_groups(session.shards, self._shard)
            session.is_compatible = True
        if terms.key != key:
            raise HandoffError(
                "it offered KV for another prompt, model or revision: its key is not ours. "
                "Start both with the same weights."
            )
