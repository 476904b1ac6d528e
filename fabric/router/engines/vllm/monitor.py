"""Following what a vLLM worker says over ZeroMQ while its answer comes over HTTP."""

import asyncio

from kvfabric.control.records import FallbackCause, Receipt
from kvfabric.control.routing import Failed, FirstToken, Loaded
from kvfabric.router.engines.protocol import Attempt
from kvfabric.router.errors import EngineFailed
from kvfabric.router.http.client import StreamingResponse
from kvfabric.router.workers.members import JobEvent, JobHandle

RECEIPT_WAIT_S = 1.0


class JobMonitor:
    """Follows the events of a worker's job, for as long as the job lasts.

    A frozen worker leaves its HTTP connection open. Only its job's failure shows that it is gone.
    """

    def __init__(self, job: JobHandle) -> None:
        job.on_event = self._on_event
        self._failure: str | None = None
        self._watched: StreamingResponse | None = None

    def watch(self, response: StreamingResponse) -> StreamingResponse:
        """Return the response, whose reads raise HttpError once the job has failed."""
        self._watched = response
        if self._failure is not None:
            response.abort(self._failure)
        return response

    def failure(self, error: Exception) -> EngineFailed:
        """Return what to raise for an HTTP call that has failed or has been interrupted."""
        return EngineFailed(self._failure or str(error))

    def _on_progress(self, event: Loaded | FirstToken) -> None:
        """A request that is only passed on has no use for these."""

    def _on_event(self, event: JobEvent) -> None:
        if self._failure is not None:
            return
        if isinstance(event, Loaded | FirstToken):
            self._on_progress(event)
            return
        self._failure = event.reason if isinstance(event, Failed) else "it is not a vLLM worker"
        if self._watched is not None:
            self._watched.abort(self._failure)


class DecoderMonitor(JobMonitor):
    """Also passes a decoder's receipt and first token to the attempt."""

    def __init__(
        self, job: JobHandle, attempt: Attempt, stand_in: Receipt | None, *, is_single: bool
    ) -> None:
        """`stand_in` is the receipt of a request for which the decoder will send none."""
        super().__init__(job)
        self._is_single = is_single
        """Of a batch of prompts, the decoder tells only one."""
        self._attempt = attempt
        self._stand_in = stand_in
        self.has_receipt = False
        self._receipt_arrival: asyncio.Future[None] | None = None

    async def wait_for_receipt(self) -> None:
        """Give the receipt time to arrive. It was sent before the answer, but by another way."""
        if not self.has_receipt and self._stand_in is None:
            loop = asyncio.get_running_loop()
            self._receipt_arrival = loop.create_future()
            timer = loop.call_later(RECEIPT_WAIT_S, self._stop_waiting)
            try:
                await self._receipt_arrival
            finally:
                timer.cancel()
        if not self.has_receipt:
            text = "the decoder sent no receipt"
            empty = Receipt(fallbacks=[text], fallback_causes=[FallbackCause.NO_RECEIPT])
            self._on_receipt(self._stand_in or empty)

    def _on_progress(self, event: Loaded | FirstToken) -> None:
        if isinstance(event, Loaded):
            if event.seen is not None and self._is_single:
                self._attempt.on_seen(event.seen)
            self._on_receipt(event.receipt)
        else:
            self._attempt.on_token()

    def _on_receipt(self, receipt: Receipt) -> None:
        self._attempt.on_receipt(receipt)
        self.has_receipt = True
        self._stop_waiting()

    def _stop_waiting(self) -> None:
        if self._receipt_arrival is not None and not self._receipt_arrival.done():
            self._receipt_arrival.set_result(None)
