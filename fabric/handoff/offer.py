"""The producer's handle on one handoff."""

import threading
from typing import Any, Self

from msgspec.structs import replace

from kvfabric.base.event_loop import EventLoop, Inbox
from kvfabric.base.sizes import KIB
from kvfabric.control.handoff import Terms
from kvfabric.control.records import Ticket
from kvfabric.handoff.announcer import Announcer
from kvfabric.handoff.handle import Handle
from kvfabric.handoff.leases import Leases
from kvfabric.handoff.leases import OfferOutcome as OfferOutcome
from kvfabric.handoff.tables import Blocks, terms_of
from kvfabric.handoff.tickets import stating
from kvfabric.kv.layout import Layout

MOST_STATED_BYTES = 16 * KIB
"""A ticket states terms of at most this size, which is about 4,000 blocks."""

_CANCELLED = "the offer was cancelled"


class KVOffer(Handle[OfferOutcome]):
    """Blocks that are on offer to one reader. `KVAgent.offer` makes it; any thread may use it.

    The blocks must not be reused until it is done. Its result says how it ended, and it never
    raises an error of its own. Leaving a `with` block cancels it, if it has not ended.
    """

    def __init__(
        self,
        loop: EventLoop,
        inbox: Inbox,
        leases: Leases,
        announcer: Announcer,
        layouts: list[Layout],
        ticket: Ticket,
        *,
        is_named: bool,
    ) -> None:
        super().__init__(loop)
        self._inbox = inbox
        self._ticket = ticket
        self._leases = leases
        self._announcer = announcer
        self._layouts = layouts
        self._issued = ticket.encode() if is_named else None
        """Until the ticket has been issued nobody can ask for the offer, so the loop may sleep."""
        self._issuing = threading.Lock()
        self._terms: Terms | None = None
        self._is_all_announced = False
        self._follows_an_event = False
        inbox.put(leases.expect, ticket.id, self._succeed)
        self._tell_readers()

    @property
    def ticket(self) -> bytes:
        """Send these bytes to the reader by any means. Loading also takes the cluster's secret.

        They never change. If they are first read after `ready()`, the reader saves a round trip.
        """
        if self._issued is None:
            with self._issuing:
                self._issued = self._issued or self._issue().encode()
        return self._issued

    def _issue(self) -> Ticket:
        """Return a ticket that states as much of the offer as is final.

        Its id has been secret until now. So whoever has it got it after the blocks were written.
        """
        terms = self._terms
        if terms is None or terms.growing or self._is_done:
            return self._ticket
        if self._is_all_announced and not self._follows_an_event:
            ticket = stating(self._ticket, terms)
            if len(ticket.terms) <= MOST_STATED_BYTES:
                self._inbox.put(self._leases.rename, ticket.id, ticket.stated_lease)
                self._ends_soon = True
                return ticket
        ticket = stating(self._ticket, replace(terms, blocks=[]))
        return ticket if len(ticket.terms) <= MOST_STATED_BYTES else self._ticket

    def _tell_readers(self) -> None:
        if self._issued is not None:
            self._inbox.wake()

    def _set_terms(self, terms: Terms) -> None:
        self._inbox.put(self._leases.offer, self._ticket.id, terms)
        self._terms = terms
        self._tell_readers()

    def update(
        self,
        blocks: Blocks,
        *,
        tokens: int | None = None,
        key: bytes = b"",
        metadata: bytes = b"",
        growing: bool = False,
    ) -> None:
        """Name the blocks of an offer that was made without any, or add to those of a growing one.

        The arguments are those of `KVAgent.offer`. Give the whole table each time, with the same
        `tokens` and `key`. Any other change cancels the offer.
        """
        self._set_terms(terms_of(self._layouts, blocks, tokens, key, metadata, growing))

    def ready(
        self, layer: int | str | None = None, *, tokens: int | None = None, after: Any = None
    ) -> None:
        """Announce that a layer holds its first `tokens`. None means all layers, or all tokens.

        This returns at once. The reader hears of it when the event `after` has completed. Without
        an event, on a GPU, that is when the work queued on this thread's current streams has.
        """
        if self._is_done:
            return
        fence = self._announcer.announce(self._ticket, layer, tokens, after)
        if self._issued is None:
            if not fence.is_passed():
                self._follows_an_event = True
            if layer is None and tokens is None:
                self._is_all_announced = True
        self._tell_readers()

    def cancel(self, reason: str = _CANCELLED, *, wait: bool = True) -> None:
        """End the offer, and return once its blocks may be reused. The reader raises `reason`.

        With `wait=False` this returns at once, and the blocks are in use until `done()`.
        """
        if self._is_done or self._loop.is_inherited:
            return
        self._inbox.put(self._leases.cancel, self._ticket.id, str(reason))
        self._inbox.wake()
        if wait:
            self._block_until_done()

    def _request_cancel(self) -> None:
        self.cancel(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
