"""Both ends of a peer port, for the routers that name a worker by its address and have no ticket.

Whoever can send a request can name any address. Nothing but CURVE's greeting goes there until the
other end has proved the cluster's secret, and one that does not is hung up on.
"""

import asyncio
import contextlib
import itertools
import secrets
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from kvfabric.base.errors import HandoffError
from kvfabric.base.net import listen, reachable_address
from kvfabric.cache.service.calls import SILENT_TICKS, TICK_S
from kvfabric.control.channel import DealerSocket, RouterSocket, Sender
from kvfabric.control.frames import Message
from kvfabric.control.peers import Referral, WhichOffer, WhichPrefix
from kvfabric.control.records import Ping, Ticket
from kvfabric.kv.keys import Scope, block_keys, packed_range

if TYPE_CHECKING:  # It has a `PeerPorts`.
    from kvfabric.worker.kv_worker import KVWorker

SHUNNED_TICKS = 10
"""A silent address is dead, or has not proved the secret. Requests for it fail for this long."""
IDLE_TICKS = 120
MOST_UNPROVED = 128
"""Only so many addresses that have never answered are tried or shunned at a time."""
PREFIXES_AT_ONCE = 8
"""Thousands of long prompts may be waiting, and each is copied when it is sent."""
ANSWER_TIMEOUT_S = 10.0
LOAN_S = 30.0
"""A pool holds its blocks for at most this long for a borrower, whose queue may be long."""


class PeerPort:
    """Tells other workers their tickets to this one. It belongs to the worker's loop."""

    def __init__(self, worker: "KVWorker", host: str, port: int) -> None:
        self._worker = worker
        self._socket = RouterSocket(listen(reachable_address(host), port))

    async def run(self) -> None:
        """Answer until cancelled."""
        try:
            async for sender, message in self._socket:
                match message:
                    case Ping():
                        self._socket.send(sender, message)
                    case WhichOffer(question, name):
                        self._socket.send(sender, Referral(question, self._ticket(name)))
                    case WhichPrefix():
                        self._worker.loop.spawn(self._refer_to_prefix(sender, message))
        finally:
            self._socket.close()

    def _ticket(self, name: str) -> Ticket:
        return Ticket.decode(self._worker.agent.ticket(name))

    async def _refer_to_prefix(self, sender: Sender, asked: WhichPrefix) -> None:
        """Lend from the pool, unless the tiers hold more."""
        worker, scope, tokens = self._worker, asked.scope, array("I", asked.tokens)
        size = worker.info.block_tokens
        pooled = size * await worker.held(block_keys(scope.root(), tokens, size, scope.lookahead))
        best = max(pooled, asked.have)
        stored = (await worker.cache.find(scope, tokens, best)).loading
        ticket = worker.cache.ticket() if stored and stored.stop > best else None
        if ticket is None and pooled > asked.have:
            ticket = self._ticket(secrets.token_hex(12))
            worker.loop.spawn(self._lend(ticket.id, scope, tokens))
        self._socket.send(sender, Referral(asked.question, ticket))

    async def _lend(self, name: str, scope: Scope, tokens: Sequence[int]) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._worker.lend_prefix(name, scope, tokens), LOAN_S)


class _Contact:
    """A connection to one peer port, with the questions that it has yet to answer."""

    def __init__(self, address: str) -> None:
        self.socket = DealerSocket(address, secrets.token_hex(8))
        self.socket.serve(self._on_message)
        self.waiting: dict[int, asyncio.Future[Referral | None]] = {}
        self.turns = asyncio.Semaphore(PREFIXES_AT_ONCE)
        self.is_proved = False
        self.silent_ticks = 0
        self.idle_ticks = 0

    @property
    def is_silent(self) -> bool:
        return self.silent_ticks > SILENT_TICKS

    def _on_message(self, _: Sender, message: Message) -> None:
        self.is_proved = True
        self.silent_ticks = 0
        if isinstance(message, Referral):
            self._answer(message.question, message)

    def _answer(self, question: int, referral: Referral | None) -> None:
        waiter = self.waiting.get(question)
        if waiter is not None and not waiter.done():
            waiter.set_result(referral)

    def tick(self) -> None:
        self.idle_ticks = 0 if self.waiting else self.idle_ticks + 1
        if self.waiting or self.is_silent or not self.is_proved:
            self.silent_ticks += 1
            self.socket.send(Ping())
        if self.silent_ticks == SILENT_TICKS + 1:
            self.socket.close()
            for question in self.waiting:
                self._answer(question, None)


class PeerPorts:
    """Asks other workers' peer ports. It belongs to the worker's loop, where `run` must run."""

    def __init__(self) -> None:
        self._contacts: dict[str, _Contact] = {}
        self._questions = itertools.count()
        self._has_contacts = asyncio.Event()

    async def offer(self, address: str, name: str) -> Ticket | None:
        """Return the ticket of a prefill worker's offer, or raise HandoffError."""
        return await self._ask(self._contact(address), partial(WhichOffer, name=name))

    async def prefix(
        self, address: str, scope: Scope, tokens: Sequence[int], stop: int, have: int
    ) -> Ticket | None:
        """Return a ticket to what a worker holds of the tokens up to `stop`, beyond `have`."""

        def question(number: int) -> WhichPrefix:
            return WhichPrefix(number, scope, bytes(packed_range(tokens, 0, stop)), have)

        contact = self._contact(address)
        async with contact.turns:
            return await self._ask(contact, question)

    def _contact(self, address: str) -> _Contact:
        if address not in self._contacts:
            if sum(not each.is_proved for each in self._contacts.values()) >= MOST_UNPROVED:
                raise HandoffError(f"{MOST_UNPROVED} other addresses have yet to answer")
            self._contacts[address] = _Contact(address)
            self._has_contacts.set()
        return self._contacts[address]

    async def _ask(self, contact: _Contact, question: Callable[[int], Message]) -> Ticket | None:
        referral = None
        if not contact.is_silent:
            number = next(self._questions)
            contact.waiting[number] = asyncio.Future()
            try:
                contact.socket.send(question(number))
                referral = await asyncio.wait_for(contact.waiting[number], ANSWER_TIMEOUT_S)
            except TimeoutError:
                raise HandoffError(f"it has given no ticket for {ANSWER_TIMEOUT_S:g} s") from None
            finally:
                del contact.waiting[number]
        if referral is None:
            raise HandoffError(
                "no worker with our secret answers there. Check its `host` and its `peer_port`."
            )
        return referral.ticket

    async def run(self) -> None:
        """Hang up on the addresses that are silent or no longer named, until cancelled."""
        try:
            while await self._has_contacts.wait():
                await asyncio.sleep(TICK_S)
                for address, contact in list(self._contacts.items()):
                    contact.tick()
                    is_forgiven = contact.silent_ticks > SILENT_TICKS + SHUNNED_TICKS
                    if is_forgiven or contact.idle_ticks > IDLE_TICKS:
                        self._contacts.pop(address).socket.close()
                if not self._contacts:
                    self._has_contacts.clear()
        finally:
            for contact in self._contacts.values():
                contact.socket.close()
