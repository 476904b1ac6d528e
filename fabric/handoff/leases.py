"""The prefiller's side of the handoff, without I/O: messages and ticks in, messages out.

Time only decides when blocks are taken back. Whether a read was valid is decided by the answer to
its release.
"""

import logging
import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from kvfabric.control.channel import Sender
from kvfabric.control.messages import (
    Message,
    Offer,
    Origin,
    Ping,
    Progress,
    Ready,
    Refusal,
    Release,
    Released,
    Shard,
    Waiting,
    Want,
    Written,
)

log = logging.getLogger(__name__)

TICK_S = 0.5
LEASE_TICKS = 20
MAX_TICKETS = 16_384


@dataclass
class _Terms:
    prompt_key: bytes
    tokens: int
    origin: Origin
    blocks: list[list[int]]


class _Ended(NamedTuple):
    id: str
    released: tuple[str, ...]
    reason: str


@dataclass(eq=False)
class Lease:
    """One ticket's blocks, on loan. They must not change until `on_end` has been called."""

    ticket: str
    _table: "Leases"
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    ended: bool = False
    _on_end: Callable[[], None] | None = None
    _terms: _Terms | None = None
    _ready: Ready = field(default_factory=Ready)
    _written: dict[int, Ready] = field(default_factory=dict)
    _ticks_left: int = 0
    _readers: dict[str, tuple[Sender, bool]] = field(default_factory=dict)
    _released: set[str] = field(default_factory=set)

    def offer(
        self, prompt_key: bytes, tokens: int, blocks: list[list[int]], origin: Origin | None = None
    ) -> None:
        """Names the blocks. An engine that allocates as it goes offers again with longer tables."""
        self._terms = _Terms(prompt_key, tokens, origin or Origin(), blocks)
        self._ticks_left = self._table.lease_ticks
        for sender, needs_shards in self._readers.values():
            self._table.send(sender, self._state(needs_shards))

    def announce(self, ready: Ready) -> None:
        """Call only once the step that wrote this KV has completed."""
        self._ready = ready
        self._tell_readers(Progress(self.ticket, self.id, ready))

    def _note_written(self, rank: int, ready: Ready) -> None:
        self._written[rank] = ready
        if len(self._written) == len(self._table.shards):
            slowest = min(self._written.values(), key=_progress)
            if _progress(slowest) > _progress(self._ready):
                self.announce(slowest)

    def __enter__(self) -> Self:
        """For the job that lends. The lease must not outlive it."""
        return self

    def __exit__(self, *_: object) -> None:
        self.revoke("its job was cancelled or failed")

    def revoke(self, reason: str) -> None:
        if self.ended:
            return
        self.ended = True
        self._table._retire(self, reason)
        self._tell_readers(Refusal(self.ticket, reason))
        self._readers.clear()
        if self._on_end:
            self._on_end()

    def _tell_readers(self, message: Message) -> None:
        for sender, _ in self._readers.values():
            self._table.send(sender, message)

    def _state(self, needs_shards: bool) -> Offer | Waiting:
        if (terms := self._terms) is None:
            return Waiting(self.ticket, expected=self._on_end is not None)
        return Offer(
            self.ticket,
            self.id,
            terms.prompt_key,
            terms.tokens,
            terms.origin,
            terms.blocks,
            self._ready,
            self._table.shards if needs_shards else None,
        )


def _progress(ready: Ready) -> tuple[int, int]:
    return ready.tokens, ready.layers


class Leases:
    def __init__(
        self,
        incarnation: str,
        shards: list[Shard],
        send: Callable[[Sender, Message], None],
        lease_ticks: int = LEASE_TICKS,
    ) -> None:
        self.incarnation = incarnation
        self.shards = shards
        self.send = send
        self.lease_ticks = lease_ticks
        self._live: dict[str, Lease] = {}
        self._ended: OrderedDict[str, _Ended] = OrderedDict()

    def __len__(self) -> int:
        return len(self._live)

    def expect(self, ticket: str, on_end: Callable[[], None]) -> Lease:
        """The ticket's lease. If its readers have come and gone, it has ended already."""
        lease = self._find(ticket)
        if lease is None or lease._on_end:
            on_end()
            return Lease(ticket, self, ended=True)
        lease._on_end = on_end
        return lease

    def _find(self, ticket: str) -> Lease | None:
        # A reader may ask before the engine has heard of the ticket.
        if ticket not in self._live and ticket not in self._ended and len(self) < MAX_TICKETS:
            self._live[ticket] = Lease(ticket, self, _ticks_left=self.lease_ticks)
        return self._live.get(ticket)

    def _retire(self, lease: Lease, reason: str) -> None:
        del self._live[lease.ticket]
        lease._terms = None
        self._ended[lease.ticket] = _Ended(lease.id, (*lease._released,), reason)
        if len(self._ended) > MAX_TICKETS:
            self._ended.popitem(last=False)

    def handle(self, sender: Sender, message: Message) -> None:
        if isinstance(message, Want):
            self.send(sender, self._answer_want(sender, message))
        elif isinstance(message, Release):
            held = self._release(message)
            self.send(sender, Released(message.ticket, message.lease, message.reader, held))
        elif isinstance(message, Ping):
            self.send(sender, message)
        elif isinstance(message, Written) and (lease := self._live.get(message.ticket)):
            lease._note_written(message.rank, message.ready)

    def _answer_want(self, sender: Sender, want: Want) -> Message:
        if want.incarnation != self.incarnation:
            return Refusal(want.ticket, "it has restarted since the ticket was issued")
        if (lease := self._find(want.ticket)) is None:
            past = self._ended.get(want.ticket)
            return Refusal(want.ticket, past.reason if past else "it has too many leases open")
        if want.reader not in lease._released:
            lease._readers[want.reader] = sender, want.needs_shards
            lease._ticks_left = self.lease_ticks
        return lease._state(want.needs_shards)

    def _release(self, release: Release) -> bool:
        if (lease := self._find(release.ticket)) is None:
            # A repeated release gets the same answer: its reads ended before the first.
            past = self._ended.get(release.ticket)
            return past is not None and past.id == release.lease and release.reader in past.released
        if release.lease not in (None, lease.id):
            return False
        lease._released.add(release.reader)
        lease._readers.pop(release.reader, None)
        if len(lease._released) >= release.readers:
            lease.revoke("every reader has released the lease")
        return release.lease == lease.id

    def tick(self) -> None:
        """Ticks, not a clock: time that this process spent frozen counts against nobody."""
        for lease in list(self._live.values()):
            if lease._on_end and not lease._terms:
                continue  # it is queued in the engine, and holds no blocks
            lease._ticks_left -= 1
            if lease._ticks_left <= 0:
                if lease._terms:
                    log.warning("%s: the lease lapsed, as no reader renewed it", lease.ticket)
                lease.revoke("the lease lapsed")
