"""Both ends of a lease: the producer's table, `Leases`, and a reader's view, `RemoteLease`.

Neither does I/O: messages and ticks go in, and messages come out. Time only decides when blocks are
taken back. Whether a read was valid is decided by the answer to its release.
"""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from enum import Enum, StrEnum, auto
from typing import Any

import msgspec

from kvfabric.base.errors import HandoffError
from kvfabric.control.channel import Sender
from kvfabric.control.frames import Message
from kvfabric.control.handoff import (
    MOST_TOKENS,
    Offer,
    Progress,
    Reader,
    Refusal,
    Release,
    Released,
    Shard,
    Terms,
    Waiting,
    Want,
    Written,
)
from kvfabric.control.records import Ping, Ticket
from kvfabric.kv.layout import numbered_layers

log = logging.getLogger(__name__)

TICK_S = 0.5
MAX_TICKETS = 16_384
MAX_REASON_CHARACTERS = 1000


class OfferOutcome(StrEnum):
    """Says how an offer ended. After any of these, its blocks may be reused."""

    READ = "read"
    """Every rank of the reader has copied what it wanted."""
    ABANDONED = "abandoned"
    """The reader failed, was cancelled, or did not need the KV."""
    LAPSED = "lapsed"
    """No reader renewed the lease in time."""
    CANCELLED = "cancelled"
    """The producer cancelled the offer, or closed its agent."""


OnEnd = Callable[[OfferOutcome], None]


class _Lease(msgspec.Struct, eq=False):
    """The state of one ticket, from the first time that anybody names it until it ends."""

    ticket: str
    id: str
    ticks_left: int
    ready: list[int]
    """This holds, for each layer, the tokens that every rank has written. Messages share it."""
    written: list[list[int]] | None = None
    """The tokens that each of our ranks has announced for itself, in each layer."""
    terms: Terms | None = None
    on_end: list[OnEnd] = []
    """This is empty until the engine has heard of the ticket. A reader may ask before that."""
    readers: dict[Reader, tuple[Sender, bool]] = {}
    """Maps each reader to its socket, and to whether it needs our shards."""
    released: dict[Reader, bool] = {}
    """Maps each reader that is done to whether it had read all that it wanted."""


class _EndedLease(msgspec.Struct, frozen=True):
    id: str
    released: tuple[Reader, ...]
    outcome: OfferOutcome
    reason: str


class Leases:
    """Holds one producer's leases, by ticket. It belongs to the agent's event loop.

    A lease's blocks must not change until its `on_end` has been called.
    """

    def __init__(
        self,
        incarnation: str,
        shards: list[Shard],
        send: Callable[[Sender, Message], None],
        lease_ticks: int,
    ) -> None:
        self._incarnation = incarnation
        self._shards = shards
        self._layers = sum(layout.total_layers for layout in shards[0].layouts)
        # Nobody waits for a rank to write the layers of another pipeline stage.
        self._unwritten = [[MOST_TOKENS] * self._layers for _ in shards]
        for unwritten, shard in zip(self._unwritten, shards, strict=True):
            for layers in numbered_layers(shard.layouts):
                unwritten[layers] = [0] * len(unwritten[layers])
        self._lease_ids = (f"{incarnation}-{number}" for number in itertools.count())
        self._send = send
        self._lease_ticks = lease_ticks
        self._live: dict[str, _Lease] = {}
        self._ended: OrderedDict[str, _EndedLease] = OrderedDict()

    def __len__(self) -> int:
        return len(self._live)

    # ---- for the engine ----

    def expect(self, ticket: str, on_end: OnEnd) -> None:
        """Begin the ticket's lease, or join it. If it has ended, `on_end` is called at once."""
        lease = self._find_or_begin(ticket)
        if lease is not None:
            lease.on_end.append(on_end)
        elif ticket in self._ended:
            on_end(self._ended[ticket].outcome)
        else:
            log.warning("%s: not offered, as %d leases are open already", ticket, MAX_TICKETS)
            reason = "it had too many leases open"
            self._remember(ticket, _EndedLease("", (), OfferOutcome.CANCELLED, reason))
            on_end(OfferOutcome.CANCELLED)

    def offer(self, ticket: str, terms: Terms) -> None:
        """Name the lease's blocks, or add more of them, and tell its readers."""
        lease = self._live.get(ticket)
        if lease is None or not lease.on_end:  # The engine has been told that its lease has ended.
            return
        if lease.terms is not None and not _extends(terms, lease.terms):
            # A reader may have read the blocks that were named before.
            log.warning("%s: cancelled, as an update did more than add blocks", ticket)
            self.cancel(ticket, "its offer was changed while it could be read")
            return
        lease.terms = terms
        lease.ticks_left = self._lease_ticks
        for sender, needs_shards in lease.readers.values():
            self._send(sender, self._state_of(lease, needs_shards))

    def rename(self, ticket: str, lease_id: str) -> None:
        """Give a lease the id that its ticket implies. Do this before any reader has the ticket."""
        if ticket in self._live:
            self._live[ticket].id = lease_id

    def announce(
        self, ticket: str, rank: int | None, layer: int | None, tokens: int | None
    ) -> None:
        """Record that KV has been written. None stands for all ranks, layers or tokens."""
        lease = self._find_or_begin(ticket)
        if lease is None:
            return
        lease.ticks_left = self._lease_ticks
        layers = slice(None) if layer is None else slice(layer, layer + 1)
        tokens = MOST_TOKENS if tokens is None else tokens
        before = lease.ready[layers]
        if rank is None:
            after = _at_least(tokens, before)
        elif rank < len(self._shards):
            written = lease.written = lease.written or [row.copy() for row in self._unwritten]
            written[rank][layers] = _at_least(tokens, written[rank][layers])
            by_every_rank = map(min, zip(*[row[layers] for row in written], strict=True))
            after = list(map(max, before, by_every_rank))
        else:
            return
        if after != before:
            lease.ready = lease.ready.copy()
            lease.ready[layers] = after
            self._tell_readers(lease, Progress(ticket, lease.id, lease.ready))

    def cancel(self, ticket: str, reason: str) -> None:
        """End a lease. No read of it is confirmed from now on, and its readers get the reason."""
        if ticket in self._live:
            self._end(self._live[ticket], OfferOutcome.CANCELLED, reason)

    def cancel_all(self, reason: str) -> None:
        """End every lease."""
        for ticket in list(self._live):
            self.cancel(ticket, reason)

    def tick(self) -> None:
        """Let leases lapse. They count ticks, so time that we spent frozen harms no reader."""
        for lease in list(self._live.values()):
            is_queued = lease.on_end and lease.terms is None
            if is_queued:  # It holds no blocks yet.
                continue
            lease.ticks_left -= 1
            if lease.ticks_left <= 0 and lease.ticket in self._live:
                if lease.terms is not None:
                    log.warning("%s: the lease lapsed, as no reader renewed it", lease.ticket)
                self._end(lease, OfferOutcome.LAPSED, "the lease lapsed")

    # ---- for peers ----

    def handle(self, sender: Sender, message: Message) -> None:
        """Answer a message from a reader, or take note of one from a rank of ours."""
        match message:
            case Want():
                self._send(sender, self._answer_want(sender, message))
            case Release():
                self._release(sender, message)
            case Ping():
                self._send(sender, message)
            case Written(ticket, rank, layer, tokens):
                self.announce(ticket, rank, layer, tokens)

    def _answer_want(self, sender: Sender, want: Want) -> Message:
        if want.incarnation != self._incarnation:
            return Refusal(want.ticket, "it has restarted since the ticket was issued")
        lease = self._find_or_begin(want.ticket)
        if lease is None:
            past = self._ended.get(want.ticket)
            return Refusal(want.ticket, past.reason if past else "it has too many leases open")
        if want.reader not in lease.released:
            lease.readers[want.reader] = sender, want.needs_shards
            lease.ticks_left = self._lease_ticks
        return self._state_of(lease, want.needs_shards)

    def _release(self, sender: Sender, release: Release) -> None:
        ticket, reader = release.ticket, release.reader
        lease = self._find_or_begin(ticket)
        if lease is None:
            # A repeated release gets the same answer, since its reads ended before the first.
            past = self._ended.get(ticket)
            held = past is not None and past.id == release.lease and reader in past.released
            reason = past.reason if past and not held else None
            self._send(sender, Released(ticket, release.lease, reader, held, reason))
            return
        # The answer goes first, because the engine may exit as soon as the lease has ended.
        self._send(sender, Released(ticket, release.lease, reader, release.lease == lease.id))
        if release.lease not in (None, lease.id):
            return
        lease.released[reader] = release.complete or lease.released.get(reader, False)
        lease.readers.pop(reader, None)
        if len({each.rank for each in lease.released}) >= reader.ranks:
            was_read = all(lease.released.values())
            outcome = OfferOutcome.READ if was_read else OfferOutcome.ABANDONED
            reason = release.failure or "every reader has released the lease"
            self._end(lease, outcome, reason[:MAX_REASON_CHARACTERS])

    # ---- for both ----

    def _find_or_begin(self, ticket: str) -> _Lease | None:
        is_new = ticket not in self._live and ticket not in self._ended
        if is_new and len(self._live) < MAX_TICKETS:
            lease_id = next(self._lease_ids)
            self._live[ticket] = _Lease(ticket, lease_id, self._lease_ticks, [0] * self._layers)
        return self._live.get(ticket)

    def _state_of(self, lease: _Lease, needs_shards: bool) -> Offer | Waiting:
        if lease.terms is None:
            return Waiting(lease.ticket, expected=bool(lease.on_end))
        shards = self._shards if needs_shards else None
        return Offer(lease.ticket, lease.id, lease.terms, lease.ready, shards)

    def _tell_readers(self, lease: _Lease, message: Message) -> None:
        for sender, _ in lease.readers.values():
            self._send(sender, message)

    def _end(self, lease: _Lease, outcome: OfferOutcome, reason: str) -> None:
        del self._live[lease.ticket]
        self._remember(lease.ticket, _EndedLease(lease.id, tuple(lease.released), outcome, reason))
        self._tell_readers(lease, Refusal(lease.ticket, reason))
        for on_end in lease.on_end:
            on_end(outcome)

    def _remember(self, ticket: str, ended: _EndedLease) -> None:
        self._ended[ticket] = ended
        if len(self._ended) > MAX_TICKETS:
            self._ended.popitem(last=False)


def _at_least(tokens: int, counts: list[int]) -> list[int]:
    if max(counts, default=0) <= tokens:
        return [tokens] * len(counts)
    return [count if count > tokens else tokens for count in counts]


def _extends(terms: Terms, earlier: Terms) -> bool:
    """Tell whether new terms differ from earlier ones only by blocks that were added."""
    if not earlier.growing:
        return terms == earlier
    if (terms.key, terms.tokens) != (earlier.key, earlier.tokens):
        return False
    return all(new.extends(old) for new, old in zip(terms.blocks, earlier.blocks, strict=True))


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
        """True if only the ticket says that the lease exists."""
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
        """True if the producer has stopped answering."""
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
        """Renew the lease, or fail it if a deadline has passed.

        A producer that has said anything since the last tick is alive. Our own answer may be
        queued behind thousands of others.
        """
        if self.state in (LeaseState.CONFIRMED, LeaseState.FAILED):
            return
        is_resting = self.state is LeaseState.QUEUED and producer_is_alive
        self._silent_ticks = 1 if producer_is_alive else self._silent_ticks + 1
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
