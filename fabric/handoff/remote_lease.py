"""A reader's view of one lease. It does no I/O: messages and ticks go in, and messages come out."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any

from kvfabric.base.errors import HandoffError
from kvfabric.control.messages import (
    MOST_TOKENS,
    Message,
    Offer,
    Progress,
    Reader,
    Refusal,
    Release,
    Released,
    Terms,
    Ticket,
    Waiting,
    Want,
)
from kvfabric.handoff.leases import TICK_S

SILENT_TICKS = 5
"""A producer that has not answered for this long is taken to be dead."""
UNKNOWN_TICKS = 20
"""A producer whose engine has not heard of the ticket by then never will."""
STALLED_TICKS = 1200
"""A lease fails if nothing is announced for this long."""
QUEUED_TICKS = 10
"""A queued prompt has nothing to renew, and thousands may queue. So it asks only this often."""

_LAPSED = "the lease lapsed during the transfer, or its offer was cancelled"
_NOT_AS_STATED = "it has no such offer as the ticket states"


class LeaseState(Enum):
    """The steps of a lease at its reader, in order. It may fail at any of them."""

    ASKING = auto()
    QUEUED = auto()
    HELD = auto()
    RELEASING = auto()
    CONFIRMED = auto()
    FAILED = auto()


class RemoteLease:
    """Asks a producer for a lease, renews it, follows its announcements, and learns if it held.

    It belongs to the agent's event loop. `tick` bounds every wait.
    """

    def __init__(
        self, ticket: Ticket, reader: Reader, send: Callable[[Message], None], *, needs_shards: bool
    ) -> None:
        self.ticket = ticket
        self.state = LeaseState.ASKING
        self.failure: str | None = None
        self.terms: Terms | None = None
        self.ready: list[int] = []
        """This holds, for each layer, the tokens that may be read."""
        self.timeline_ms: dict[str, float] = {}
        self._id: str | None = None
        self._is_assumed = False
        """This is true if only the ticket says that the lease exists."""
        self._reader = reader
        self._send = send
        self._needs_shards = needs_shards
        self._asked = time.perf_counter_ns()
        self._waiter: asyncio.Future[None] | None = None
        self._interruptible: asyncio.Task[Any] | None = None
        self._silent_ticks = 0
        self._unknown_ticks = 0
        self._stalled_ticks = 0

    @property
    def went_silent(self) -> bool:
        """This is true if the producer has stopped answering."""
        return self._silent_ticks > SILENT_TICKS

    def note(self, step: str) -> None:
        """Record on the receipt's timeline that a step has just happened."""
        self.timeline_ms[step] = (time.perf_counter_ns() - self._asked) // 1000 / 1000

    # ---- sending ----

    def ask(self) -> None:
        """Send the request that this state waits for an answer to. Sending it again is harmless."""
        ticket = self.ticket
        if self.state is LeaseState.RELEASING:
            self._send(Release(ticket.id, self._id, self._reader, complete=True))
        else:
            needs_shards = self._needs_shards and self.terms is None
            self._send(Want(ticket.id, ticket.incarnation, self._reader, needs_shards))

    def assume(self, terms: Terms, layers: int) -> None:
        """Take the ticket's word for an offer that is ready. The release shows if it was true."""
        self._is_assumed = True
        self._hold(self.ticket.stated_lease, terms, [MOST_TOKENS] * layers)

    def release(self) -> None:
        """Ask whether the lease has held. Call this only after the last read has completed."""
        if self.state is LeaseState.HELD:
            self.state = LeaseState.RELEASING
            self.ask()

    def abandon(self, failure: str | None = None) -> None:
        """Let the producer have its blocks back, without waiting for an answer."""
        lease = None if self._is_assumed else self._id
        self._send(Release(self.ticket.id, lease, self._reader, complete=False, failure=failure))

    def tick(self, *, producer_is_alive: bool = False) -> None:
        """Renew the lease, or fail it if a deadline has passed."""
        if self.state in (LeaseState.CONFIRMED, LeaseState.FAILED):
            return
        is_resting = self.state is LeaseState.QUEUED and producer_is_alive
        self._silent_ticks = 1 if is_resting else self._silent_ticks + 1
        self._stalled_ticks += 1
        if self.went_silent:
            self._fail(f"it has not answered for {SILENT_TICKS * TICK_S:g} s")
        elif self._stalled_ticks > STALLED_TICKS:
            self._fail(f"nothing has moved for {STALLED_TICKS * TICK_S:g} s")
        elif not is_resting or self._stalled_ticks % QUEUED_TICKS == 0:
            self.ask()

    # ---- receiving ----

    def handle(self, message: Message) -> None:
        """Take in a message about this ticket. It may be late, repeated, or for another reader."""
        self._silent_ticks = 0
        match self.state, message:
            case LeaseState.RELEASING, Released() as released:
                self._on_released(released)
            case LeaseState.ASKING | LeaseState.QUEUED, Waiting() as waiting:
                self._on_waiting(waiting)
            case LeaseState.ASKING | LeaseState.QUEUED, Offer() as offer:
                self._hold(offer.lease, offer.terms, offer.ready)
            case LeaseState.HELD, Offer() as offer if offer.lease == self._id:
                self._on_later_offer(offer)
            case LeaseState.HELD, Offer() | Waiting() if self._is_assumed:
                self._fail(_NOT_AS_STATED)
            case LeaseState.HELD, Progress() as progress if progress.lease == self._id:
                self._advance(progress.ready)
            case LeaseState.ASKING | LeaseState.QUEUED | LeaseState.HELD, Refusal() as refusal:
                self._fail(refusal.reason)
        self._wake()

    def _on_waiting(self, waiting: Waiting) -> None:
        if waiting.expected:
            self.state = LeaseState.QUEUED
            return
        self.state = LeaseState.ASKING
        self._unknown_ticks += 1
        if self.ticket.terms:  # It was issued after its offer, so no request is on its way.
            self._fail(_NOT_AS_STATED)
        elif self._unknown_ticks > UNKNOWN_TICKS:
            self._fail("it never got the request")

    def _hold(self, lease_id: str, terms: Terms, ready: list[int]) -> None:
        self.state = LeaseState.HELD
        self._id = lease_id
        self.terms = terms
        self.ready = ready
        self.note("offered")
        if any(ready):
            self._note_progress()

    def _on_later_offer(self, offer: Offer) -> None:
        assert self.terms is not None
        if _growth_of(offer.terms) > _growth_of(self.terms):
            self.terms = offer.terms
        self._advance(offer.ready)

    def _on_released(self, released: Released) -> None:
        if (released.lease, released.reader) != (self._id, self._reader):
            return
        if released.held:
            self.state = LeaseState.CONFIRMED
        else:
            self._fail(released.reason or (_NOT_AS_STATED if self._is_assumed else _LAPSED))

    def _advance(self, ready: list[int]) -> None:
        if len(ready) != len(self.ready):
            return
        most = [new if new > old else old for new, old in zip(ready, self.ready, strict=True)]
        if most != self.ready:
            self.ready = most
            self._note_progress()

    def _note_progress(self) -> None:
        self._stalled_ticks = 0
        # An offer can come long before the prompt's turn. Its first layer shows the real start.
        if "started" not in self.timeline_ms and len(set(self.ready)) > 1:
            self.note("started")
        self.note("prefilled")

    def _fail(self, reason: str) -> None:
        self.state = LeaseState.FAILED
        self.failure = reason
        self._wake()
        if self._interruptible is not None:
            self._interruptible.cancel()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    # ---- waiting, which only one task may do ----

    async def until(self, state: LeaseState) -> None:
        """Wait for messages to lead to that state. Raise HandoffError if the lease fails."""
        while self.state is not state:
            await self.next_message()

    async def next_message(self) -> None:
        """Wait until a message has come. Raise HandoffError if the lease fails."""
        if self.failure is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.failure is not None:
            raise HandoffError(self.failure)

    async def while_held(self, work: Awaitable[None]) -> None:
        """Interrupt the work if the lease fails, as it would otherwise sit out its deadlines."""
        task = self._interruptible = asyncio.current_task()
        try:
            await work
        except asyncio.CancelledError:
            if task is not None and self.failure is not None and task.uncancel() == 0:
                raise HandoffError(self.failure) from None
            raise
        finally:
            self._interruptible = None


def _growth_of(terms: Terms) -> tuple[bool, int]:
    """Return a value by which a lease's later terms compare greater than its earlier ones."""
    return not terms.growing, sum(table.length for table in terms.blocks)
