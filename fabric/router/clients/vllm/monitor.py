"""Following what a vLLM worker says over ZeroMQ while its answer comes over HTTP."""

import asyncio
from collections.abc import Awaitable
from typing import Self, TypeVar

from kvfabric.base.http import HttpError
from kvfabric.control.messages import Failed, FirstToken, Loaded, Receipt
from kvfabric.router.attempt import Attempt
from kvfabric.router.errors import EngineFailed
from kvfabric.router.membership import JobHandle

RECEIPT_WAIT_S = 1.0

Result = TypeVar("Result")


class JobMonitor:
    """Follows the events of a worker's job, for as long as its `with` block lasts.

    A frozen worker leaves its HTTP connection open. Only its job's failure shows that it is gone,
    so every wait for its HTTP server goes through `guard`.
    """

    def __init__(self, job: JobHandle) -> None:
        self._job = job
        self._failure: str | None = None
        self._guarded_wait: asyncio.Timeout | None = None

    def __enter__(self) -> Self:
        self._follower = asyncio.create_task(self._follow())
        return self

    def __exit__(self, *_: object) -> None:
        self._follower.cancel()

    async def guard(self, http_call: Awaitable[Result]) -> Result:
        """Wait for the call. Raises EngineFailed as soon as the call or the worker's job fails."""
        self._guarded_wait = asyncio.timeout(None if self._failure is None else 0)
        try:
            async with self._guarded_wait:
                return await http_call
        except TimeoutError:
            raise EngineFailed(self._failure) from None
        except HttpError as error:
            raise EngineFailed(str(error)) from None
        finally:
            self._guarded_wait = None

    def _on_progress(self, event: Loaded | FirstToken) -> None:
        """A request that is only passed on has no use for these."""

    async def _follow(self) -> None:
        while self._failure is None:
            event = await self._job.events.get()
            if isinstance(event, Loaded | FirstToken):
                self._on_progress(event)
            elif isinstance(event, Failed):
                self._failure = event.reason
            else:
                self._failure = "it is not a vLLM worker"
        if self._guarded_wait is not None:
            self._guarded_wait.reschedule(0)  # a deadline in the past interrupts it now


class DecoderMonitor(JobMonitor):
    """Also passes a decoder's receipt and first token to the attempt."""

    def __init__(self, job: JobHandle, attempt: Attempt, stand_in: Receipt | None = None) -> None:
        """`stand_in` is the receipt of a request for which the decoder will send none."""
        super().__init__(job)
        self._attempt = attempt
        self._stand_in = stand_in
        self._has_receipt = asyncio.Event()

    async def wait_for_receipt(self) -> None:
        """Give the receipt time to arrive. It was sent before the answer, but by another way."""
        if self._has_receipt.is_set():
            return
        if self._stand_in is not None:
            self._on_receipt(self._stand_in)
            return
        try:
            await asyncio.wait_for(self._has_receipt.wait(), RECEIPT_WAIT_S)
        except TimeoutError:
            self._on_receipt(Receipt(fallbacks=["the decoder sent no receipt"]))

    def _on_progress(self, event: Loaded | FirstToken) -> None:
        if isinstance(event, Loaded):
            self._on_receipt(event.receipt)
        else:
            self._attempt.on_token()

    def _on_receipt(self, receipt: Receipt) -> None:
        self._attempt.on_receipt(receipt)
        self._has_receipt.set()
