"""The producer's handle on one handoff."""

from typing import Any, Self

from kvfabric.base.event_loop import EventLoop
from kvfabric.control.messages import Ticket
from kvfabric.handoff.announcer import Announcer
from kvfabric.handoff.handle import Handle
from kvfabric.handoff.leases import Leases
from kvfabric.handoff.leases import OfferOutcome as OfferOutcome
from kvfabric.handoff.tables import Blocks, terms_of
from kvfabric.kv.layout import Layout

_CANCELLED = "the offer was cancelled"


class KVOffer(Handle[OfferOutcome]):
    """Blocks that are on offer to one reader. `KVAgent.offer` makes it; any thread may use it.

    The blocks must not be reused until it is done. Its result says how it ended, and it never
    raises an error of its own. Leaving a `with` block cancels it, if it has not ended.
    """

    def __init__(
        self,
        loop: EventLoop,
        leases: Leases,
        announcer: Announcer,
        layouts: list[Layout],
        ticket: Ticket,
    ) -> None:
        super().__init__(loop)
        self.ticket = ticket.encode()
        """Send these bytes to the reader by any means. Whoever holds them can load the KV."""
        self._ticket = ticket
        self._leases = leases
        self._announcer = announcer
        self._layouts = layouts
        loop.post(leases.expect, ticket.id, self._future.set_result)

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
        terms = terms_of(self._layouts, blocks, tokens, key, metadata, growing)
        self._loop.post(self._leases.offer, self._ticket.id, terms)

    def ready(
        self, layer: int | str | None = None, *, tokens: int | None = None, after: Any = None
    ) -> None:
        """Announce that a layer holds its first `tokens`. None means all layers, or all tokens.

        This returns at once. The reader hears of it when the event `after` has completed. Without
        an event, on a GPU, that is when the work queued on this thread's current streams has.
        """
        if not self.done():
            self._announcer.announce(self._ticket, layer, tokens, after)

    def cancel(self, reason: str = _CANCELLED, *, wait: bool = True) -> None:
        """End the offer, and return once its blocks may be reused. The reader raises `reason`.

        With `wait=False` this returns at once, and the blocks are in use until `done()`.
        """
        if self.done() or self._loop.is_inherited:
            return
        self._loop.post(self._leases.cancel, self._ticket.id, str(reason))
        if wait:
            self._block_until_done()

    def _request_cancel(self) -> None:
        self.cancel(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
