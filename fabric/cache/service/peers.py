"""Both ends of a loan between hosts. The borrower's ranks read the lender's slab over any lane.

The lender's engines take no part. A search and its load are those of `searches.py`, here carried
by ZeroMQ, which only the cluster's secret opens.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from kvfabric.base.errors import HandoffError, KVFabricError, ProtocolError, describe
from kvfabric.base.event_loop import EventLoop, in_new_thread
from kvfabric.base.net import listen_for_peers, reachable_address
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.cache import Cache
from kvfabric.cache.copier import FarSlab
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.load import Found, PrefillCost
from kvfabric.cache.options import Lanes
from kvfabric.cache.service.calls import TICK_S, Calls
from kvfabric.cache.service.messages import EndSearch, Find, Finding, NextPart, Request
from kvfabric.cache.service.searches import SearchClient, SearchServer
from kvfabric.cache.slab import Slab
from kvfabric.control.channel import DealerSocket, RouterSocket, Sender
from kvfabric.control.frames import Message
from kvfabric.control.handoff import Borrowing, Refusal, Want
from kvfabric.control.records import Ticket
from kvfabric.kv.keys import Scope
from kvfabric.kv.layout import check_compatible
from kvfabric.transports import Endpoint
from kvfabric.transports.registry import GPU_ONLY_LANES, routes_for

log = logging.getLogger(__name__)

IDLE_TICKS = 120
"""A borrower hangs up once it has held nothing of a lender for this long."""


def can_lend(lanes: Lanes) -> bool:
    """Tell whether those settings leave any lane for host memory."""
    routes = routes_for(lanes.transport, lanes.require_lane, lanes.encrypt)
    return any(route.lane not in GPU_ONLY_LANES for route in routes)


class Lender:
    """Lends the prefixes of the `caches` on one slab. It belongs to their event loop."""

    def __init__(self, slab: Slab, lanes: Lanes) -> None:
        self.caches: dict[str, Cache] = {}
        """They are known by their forms' `layout_id`."""
        self._slab = slab
        self._lanes = lanes._replace(require_lane=None)  # That is for each reader to demand.
        self._loop = EventLoop(asyncio.get_running_loop())
        self._incarnation = secrets.token_hex(8)
        self._socket = RouterSocket(listen_for_peers(reachable_address(lanes.host)))
        self._socket.serve(self._on_message)
        self._borrowers: dict[Sender, tuple[Calls, SearchServer]] = {}
        self._has_borrowers = asyncio.Event()
        self._registering: asyncio.Task[bytes] | None = None
        self._endpoint: Endpoint | None = None

    def ticket(self, form: Form, worker: str) -> Ticket:
        """Return the ticket by which others borrow what a worker with that form has cached."""
        address = self._socket.address
        return Ticket(form.layout_id, worker, self._incarnation, address, is_of_a_cache=True)

    async def descriptor(self) -> bytes:
        """Describe the slab to its readers. The first call registers it, and may be slow."""
        if self._registering is None:
            self._registering = self._loop.create_task(in_new_thread(self._register))
        return await asyncio.shield(self._registering)

    def _register(self) -> bytes:
        self._endpoint = self._lanes.endpoint()
        return self._endpoint.register(self._slab.memory).descriptor

    async def run(self) -> None:
        """Take back what silent borrowers hold, until cancelled."""
        try:
            while await self._has_borrowers.wait():
                await asyncio.sleep(TICK_S)
                for sender, (calls, _) in list(self._borrowers.items()):
                    calls.tick()
                    if calls.is_silent:
                        self._drop(sender)
        finally:
            self._socket.close()
            for sender in list(self._borrowers):
                self._drop(sender)
            await self._loop.cancel_tasks()
            if self._endpoint is not None:
                await in_new_thread(self._endpoint.close)

    def _drop(self, sender: Sender) -> None:
        calls, searches = self._borrowers.pop(sender)
        searches.end_all()
        self._loop.spawn(calls.close())
        if not self._borrowers:
            self._has_borrowers.clear()

    def _on_message(self, sender: Sender, message: Message) -> None:
        if isinstance(message, Want):
            self._socket.send(sender, Refusal(message.ticket, "its reader needs an upgrade"))
        if not isinstance(message, Borrowing):
            return
        if message.incarnation != self._incarnation:
            self._socket.send(sender, Refusal("", "it has restarted since the ticket was issued"))
        elif not message.frame:
            if sender in self._borrowers:
                self._drop(sender)
        else:
            with contextlib.suppress(msgspec.DecodeError):
                self._calls_with(sender).receive(message.frame)

    def _calls_with(self, sender: Sender) -> Calls:
        def send(frame: bytes) -> None:
            self._socket.send(sender, Borrowing(self._incarnation, frame))

        if sender not in self._borrowers:
            searches = SearchServer(lambda request: calls.tell(request))
            calls = Calls("a borrower", send, partial(self._handle, searches))
            self._borrowers[sender] = calls, searches
            self._has_borrowers.set()
        return self._borrowers[sender][0]

    async def _handle(self, searches: SearchServer, request: Request) -> object:
        match request:
            case Find():
                return await self._find(searches, request)
            case NextPart():
                return await searches.next_part(request)
            case EndSearch():
                searches.end(request.search)
                return None
        raise ProtocolError(f"a borrower may not ask for {type(request).__name__}")

    async def _find(self, searches: SearchServer, find: Find) -> Finding:
        cache = self.caches.get(find.layout)
        if cache is None:
            raise TierFailed("it has no entries of that layout")
        finding = await searches.find(cache, find)
        return msgspec.structs.replace(finding, slab=FarSlab(await self.descriptor(), cache.form))


class _Loan:
    """A borrower's conversation with one life of one lender."""

    def __init__(self, ticket: Ticket, on_refusal: Callable[[], None]) -> None:
        self._incarnation = ticket.incarnation
        self._on_refusal = on_refusal
        self._socket = DealerSocket(ticket.address, secrets.token_hex(8))
        self._socket.serve(self._on_message)
        self.calls = Calls("its cache", self._send, lambda news: self.searches.handle(news))
        self.searches: SearchClient = SearchClient(self.calls)
        self.idle_ticks = 0

    def _send(self, frame: bytes) -> None:
        self._socket.send(Borrowing(self._incarnation, frame))

    def _on_message(self, _: Sender, message: Message) -> None:
        if isinstance(message, Refusal):
            self._on_refusal()
        elif isinstance(message, Borrowing):
            with contextlib.suppress(msgspec.DecodeError):
                self.calls.receive(message.frame)

    async def close(self) -> None:
        self._send(b"")
        self._socket.close(linger_ms=200)
        self.searches.mark_all_stale()
        await self.calls.close()


class Borrower:
    """Searches other hosts' caches for a worker. It belongs to its loop, where `run` must run."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._loop = EventLoop(asyncio.get_running_loop())
        self._loans: dict[tuple[str, str], _Loan] = {}
        self._has_loans = asyncio.Event()

    async def find(
        self, ticket: Ticket, scope: Scope, tokens: Sequence[int], have: int, prefill: PrefillCost
    ) -> Found:
        """Do what `Finder.find` does, in the cache that the ticket names."""
        lender = ticket.address, ticket.incarnation
        try:
            if lender not in self._loans:
                self._loans[lender] = _Loan(ticket, partial(self._end, lender))
                self._has_loans.set()
            loan = self._loans[lender]
            loan.idle_ticks = 0
            found = await loan.searches.find(ticket.id, scope, tokens, have, prefill)
            if found.loading is not None and found.loading.far is not None:
                self._check_fit(found.loading.far.form)
        except KVFabricError as error:
            return Found(faults=[describe(error)])
        return found

    def _check_fit(self, theirs: Form) -> None:
        """Chunks fit wherever a handoff would. A checkpoint fits only its own form."""
        ours = self._form
        if theirs.layout == ours.layout:
            return
        if theirs.checkpointed or ours.checkpointed or len(theirs.groups) != len(ours.groups):
            raise HandoffError("its KV groups are not ours. Start both with the same settings.")
        for pair in zip(theirs.groups, ours.groups, strict=True):
            check_compatible(*pair)

    async def run(self) -> None:
        """Renew the loans, and end those that are idle, until cancelled."""
        try:
            while await self._has_loans.wait():
                await asyncio.sleep(TICK_S)
                for lender, loan in list(self._loans.items()):
                    loan.calls.tick()
                    loan.idle_ticks = 0 if loan.searches.is_in_use else loan.idle_ticks + 1
                    if loan.idle_ticks > IDLE_TICKS:
                        self._end(lender)
        finally:
            await asyncio.gather(*(loan.close() for loan in self._loans.values()))

    def _end(self, lender: tuple[str, str]) -> None:
        if lender in self._loans:
            self._loop.spawn(self._loans.pop(lender).close())
        if not self._loans:
            self._has_loans.clear()
