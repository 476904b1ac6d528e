"""The reader's handle on one handoff."""

from concurrent.futures import Future
from typing import Any

from kvfabric.base.errors import UsageError
from kvfabric.base.event_loop import EventLoop
from kvfabric.control.messages import Receipt, Ticket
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
        self.offered: Future[Offered] = pending_future()
        """This gets the offer's `tokens` and `metadata` as soon as they are known."""
        self.receipt = Receipt(prefill=ticket.producer, decode=consumer.name)
        """This counts what has been read so far, also for a load that fails."""
        self._pool = consumer.pool
        self._request = LoadRequest(ticket, key, self.offered, pending_future(), self.receipt)
        if destination is not None:
            self._request.destination.set_result(destination)
        super().__init__(loop, consumer.load(self._request))
        self._future.add_done_callback(self._fail_offered)

    def _fail_offered(self, ended: "Future[Receipt]") -> None:
        if not self.offered.done():
            self.offered.set_exception(ended.exception())

    def into(self, blocks: Blocks, *, tokens: range | None = None, after: Any = None) -> None:
        """Give a load that was started without blocks its blocks. See `KVAgent.load`."""
        if self._request.destination.done():
            raise UsageError("this load has its blocks already")
        self._request.destination.set_result(destination_in(self._pool, blocks, tokens, after))
