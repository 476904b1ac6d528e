"""The reader's handle on one handoff."""

from concurrent.futures import Future
from typing import Any

from kvfabric.base.errors import UsageError
from kvfabric.base.event_loop import EventLoop
from kvfabric.control.handoff import Terms
from kvfabric.control.records import Receipt, Ticket
from kvfabric.handoff.consumer import KVConsumer, LoadRequest, Offered
from kvfabric.handoff.handle import TaskHandle, pending_future
from kvfabric.handoff.streaming import Destination
from kvfabric.handoff.tables import Blocks, destination_in


class KVLoad(TaskHandle[Receipt]):
    """One load of an offer's KV into our blocks. `KVAgent.load` makes it; any thread may use it.

    Its result is a receipt. If it raises a KVFabricError instead, the blocks may hold anything.
    """

    def __init__(
        self,
        loop: EventLoop,
        consumer: KVConsumer,
        ticket: Ticket,
        key: bytes,
        destination: Destination | None,
    ) -> None:
        self.receipt = Receipt(prefill=ticket.producer, decode=consumer.name)
        """Counts what has been read so far, also for a load that fails."""
        self._pool = consumer.pool
        self._destination: Destination | Future[Destination] = destination or pending_future()
        self._ends_soon = bool(ticket.terms) and destination is not None
        self._terms: Terms | None = None
        self._offered: Future[Offered] | None = None
        request = LoadRequest(ticket, key, self._on_offer, self._destination, self.receipt)
        super().__init__(loop, consumer.load(request))

    @property
    def offered(self) -> "Future[Offered]":
        """Gets the offer's `tokens` and `metadata` as soon as they are known."""
        with self._lock:
            if self._offered is None:
                self._offered = pending_future()
                if self._terms is not None:
                    self._offered.set_result(Offered(self._terms.tokens, self._terms.metadata))
                elif self._is_done:
                    self._offered.set_exception(self._error)
                else:
                    self._callbacks.insert(0, KVLoad._fail_offered)
            return self._offered

    def _on_offer(self, terms: Terms) -> None:
        with self._lock:
            self._terms, offered = terms, self._offered
        if offered is not None:
            offered.set_result(Offered(terms.tokens, terms.metadata))

    def _fail_offered(self) -> None:
        if not self.offered.done():
            self.offered.set_exception(self._error)

    def into(self, blocks: Blocks, *, tokens: range | None = None, after: Any = None) -> None:
        """Give a load that was started without blocks its blocks. See `KVAgent.load`."""
        if not isinstance(self._destination, Future) or self._destination.done():
            raise UsageError("this load has its blocks already")
        self._destination.set_result(destination_in(self._pool, blocks, tokens, after))
