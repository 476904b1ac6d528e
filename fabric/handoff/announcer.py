"""Telling a lease what has been written, once the device has really written it."""

import logging
import operator
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from kvfabric.base.errors import TransferError, UsageError, suggestion
from kvfabric.base.event_loop import EventLoop, Inbox
from kvfabric.control.records import Ticket
from kvfabric.handoff.leases import STALLED_TICKS, TICK_S
from kvfabric.handoff.tables import token_count
from kvfabric.transports.events import EventWaiter, Fence, fence_now

log = logging.getLogger(__name__)

Deliver = Callable[[Ticket, int | None, int | None], None]
"""Takes a ticket, a layer and a count of tokens to the lease. None stands for all."""


class _Announcement(msgspec.Struct, frozen=True):
    layer: int | None
    tokens: int | None
    fence: Fence


class Announcer:
    """Delivers each ticket's announcements in order, each after its event has completed.

    Any thread may call `announce`. All else happens on the agent's event loop.
    """

    def __init__(
        self,
        loop: EventLoop,
        inbox: Inbox,
        layer_names: list[str | None],
        gpu: int | None,
        deliver: Deliver,
    ) -> None:
        self._loop = loop
        self._inbox = inbox
        self._layers = len(layer_names)
        self._numbers = {name: at for at, name in enumerate(layer_names) if name is not None}
        self._gpu = gpu
        self._deliver = deliver
        self._waiter = EventWaiter()
        self._waiting: dict[tuple[str, str], deque[_Announcement]] = {}

    def announce(
        self, ticket: Ticket, layer: int | str | None, tokens: int | None, after: Any
    ) -> Fence:
        """Check an announcement, put it in the inbox, and return what it has to wait for."""
        announcement = _Announcement(
            None if layer is None else self._number_of(layer),
            None if tokens is None else token_count(tokens),
            fence_now(after, self._gpu),
        )
        self._inbox.put(self._enqueue, ticket, announcement)
        return announcement.fence

    def _number_of(self, layer: int | str) -> int:
        if isinstance(layer, str):
            if layer not in self._numbers:
                raise UsageError(f"there is no layer {layer!r}.{suggestion(layer, self._numbers)}")
            return self._numbers[layer]
        if not hasattr(layer, "__index__") or not 0 <= operator.index(layer) < self._layers:
            raise UsageError(f"there is no layer {layer!r}: they are 0 to {self._layers - 1}")
        return operator.index(layer)

    def _enqueue(self, ticket: Ticket, announcement: _Announcement) -> None:
        lease = ticket.incarnation, ticket.id
        if lease in self._waiting:
            self._waiting[lease].append(announcement)
        elif announcement.fence.is_passed():
            self._deliver(ticket, announcement.layer, announcement.tokens)
        else:
            self._waiting[lease] = deque([announcement])
            self._loop.spawn(self._deliver_in_turn(ticket))

    async def _deliver_in_turn(self, ticket: Ticket) -> None:
        waiting = self._waiting[ticket.incarnation, ticket.id]
        try:
            while waiting:
                first = waiting.popleft()
                if not first.fence.is_passed():
                    await self._waiter.until_passed(first.fence, STALLED_TICKS * TICK_S)
                self._deliver(ticket, first.layer, first.tokens)
        except TransferError as error:
            log.error("%s: KV was not announced, because %s", ticket.id, error)
        finally:
            del self._waiting[ticket.incarnation, ticket.id]
