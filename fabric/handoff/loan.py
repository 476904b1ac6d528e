"""The decoder's view of one lease: it asks, follows announcements, and learns if the lease held."""

import asyncio
import time
from collections.abc import Callable

import numpy as np

from kvfabric.base.errors import HandoffError
from kvfabric.control.messages import (
    Message,
    Offer,
    Progress,
    Ready,
    Refusal,
    Release,
    Released,
    Ticket,
    Waiting,
    Want,
)
from kvfabric.handoff.leases import TICK_S

SILENT_TICKS = 5
UNKNOWN_TICKS = 20
STALLED_TICKS = 1200
QUEUED_TICKS = 10
"""Between asks while the prompt queues, which has nothing to renew. Thousands may queue."""


class Loan:
    def __init__(
        self,
        ticket: Ticket,
        reader: str,
        readers: int,
        layers: int,
        send: Callable[[Message], None],
    ) -> None:
        self.ticket = ticket
        self.offer: Offer | None = None
        self.needs_shards = True
        self.ready = np.zeros(layers, np.int64)
        """For each layer, the tokens that may be read."""
        self.timeline_ms: dict[str, float] = {}
        self._asked = time.perf_counter()
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._reader, self._readers = reader, readers
        self._send = send
        self._releasing = self._is_queued = False
        self._held: bool | None = None
        self._changed = asyncio.Event()
        self._silent = self._unknown = self._stalled = 0

    @property
    def went_silent(self) -> bool:
        return self._silent > SILENT_TICKS

    def note(self, step: str) -> None:
        self.timeline_ms[step] = round((time.perf_counter() - self._asked) * 1e3, 3)

    def ask(self) -> None:
        ticket = self.ticket
        if self._releasing:
            lease = self.offer.lease if self.offer else None
            self._send(Release(ticket.id, lease, self._reader, self._readers))
        else:
            needs_shards = self.needs_shards and self.offer is None
            self._send(
                Want(ticket.id, ticket.incarnation, self._reader, self._readers, needs_shards)
            )

    def tick(self, *, lender_is_alive: bool = False) -> None:
        rests = self._is_queued and lender_is_alive
        self._silent = 1 if rests else self._silent + 1
        self._stalled += 1
        if self.went_silent:
            self.fail(f"it has not answered for {SILENT_TICKS * TICK_S:g} s")
        elif self._stalled > STALLED_TICKS:
            self.fail(f"nothing has moved for {STALLED_TICKS * TICK_S:g} s")
        elif self.failure is None and not (rests and self._stalled % QUEUED_TICKS):
            self.ask()

    def handle(self, message: Message) -> None:
        self._silent = 0
        self._is_queued = isinstance(message, Waiting) and message.expected and not self.offer
        lease = self.offer.lease if self.offer else None
        match message:
            case Waiting(expected=False):
                self._unknown += 1
                if self._unknown > UNKNOWN_TICKS:
                    self.fail("it never got the request")
            case Offer() if lease is None:
                self.offer = message
                self.note("offered")
                self._advance(message.ready)
            case Offer() if self.offer and message.lease == lease:
                if sum(map(len, message.blocks)) > sum(map(len, self.offer.blocks)):
                    self.offer = message
                self._advance(message.ready)
            case Progress() if message.lease == lease:
                self._advance(message.ready)
            case Refusal() if not self._releasing:
                self.fail(message.reason)
            case Released() if (message.lease, message.reader) == (lease, self._reader):
                self._held = message.held
        self._changed.set()

    def _advance(self, ready: Ready) -> None:
        announced = np.full_like(self.ready, ready.tokens)
        announced[: ready.layers] = max(ready.ahead, ready.tokens)
        if (announced > self.ready).any():
            self._stalled = 0
            if ready.layers and "started" not in self.timeline_ms:
                self.note("started")  # an offer can come long before the prompt's turn
            self.note("prefilled")
            self.ready = np.maximum(self.ready, announced)

    def fail(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason
            self._changed.set()
            self.on_failure()

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits for messages to make it true. `tick` bounds the wait."""
        while True:
            if self.failure is not None:
                raise HandoffError(self.failure)
            if condition():
                return
            self._changed.clear()
            await self._changed.wait()

    def give_up(self) -> None:
        self._releasing = True
        self.ask()

    async def confirm(self) -> None:
        """Call after the last read has completed. Only if it returns may the bytes be used."""
        self.give_up()
        await self.until(lambda: self._held is not None)
        if not self._held:
            raise HandoffError("the lease lapsed during the transfer")
