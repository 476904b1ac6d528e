"""Requests and answers in both directions, over anything that carries frames in order."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.service.messages import Request

log = logging.getLogger(__name__)

TICK_S = 0.5
SILENT_TICKS = 5
"""A side that has sent nothing for longer is frozen or dead. Time that we spent frozen is free."""

Result = TypeVar("Result")
Handler = Callable[[Request], Awaitable[Any]]


class Unanswered(TierFailed):
    """The other side has gone, or is silent. It may still act on the request."""


class _Call(msgspec.Struct, tag=True, array_like=True):
    number: int | None
    """None if nobody waits for the answer."""
    request: msgspec.Raw


class _Answer(msgspec.Struct, tag=True, array_like=True):
    number: int
    result: msgspec.Raw
    failure: str | None = None
    is_refusal: bool = False


class _Withdrawal(msgspec.Struct, tag=True, array_like=True):
    number: int


_encode = msgspec.msgpack.encode
_frames = msgspec.msgpack.Decoder(_Call | _Answer | _Withdrawal | None)
_requests = msgspec.msgpack.Decoder(Request)
_NOTHING = _encode(None)


class Calls:
    """One end of a conversation with `peer`. It belongs to one event loop.

    Each request is handled in a task of its own, and they begin in the order in which they were
    sent. Unless this end `is_patient`, its requests fail at once while the peer is silent.
    """

    def __init__(
        self, peer: str, send: Callable[[bytes], None], handle: Handler, *, is_patient: bool = False
    ) -> None:
        self._peer = peer
        self._send = send
        self._handle = handle
        self._is_patient = is_patient
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[_Answer]] = {}
        self._handling: dict[asyncio.Task[None], int | None] = {}
        self._by_number: dict[int | None, asyncio.Task[None]] = {}
        self._silent_ticks = 0
        self.is_closed = False

    @property
    def is_silent(self) -> bool:
        """True while the peer seems frozen or dead."""
        return self._silent_ticks > SILENT_TICKS

    def tick(self) -> None:
        """Show the peer that we live, and check that it does. Call this each `TICK_S`."""
        self._send(_NOTHING)
        self._silent_ticks += 1
        if self._silent_ticks == SILENT_TICKS + 1:
            log.warning("%s has not answered for %g s", self._peer, SILENT_TICKS * TICK_S)
            if not self._is_patient:
                self._fail_waiting()

    def _fail_waiting(self) -> None:
        for waiter in self._waiting.values():
            if not waiter.done():
                waiter.set_exception(self._unanswered())

    def _unanswered(self) -> Unanswered:
        return Unanswered(f"{self._peer} {'has gone' if self.is_closed else 'does not answer'}")

    def tell(self, request: Request) -> None:
        """Send a request whose answer nobody needs."""
        if not self.is_closed:
            self._send(_encode(_Call(None, msgspec.Raw(_encode(request)))))

    async def ask(self, request: Request, kind: type[Result] | Any = None) -> Result:
        """Return the peer's result. Its refusal is a UsageError, and its failure is TierFailed.

        Cancelling this cancels the peer's task.
        """
        if self.is_closed or (self.is_silent and not self._is_patient):
            raise self._unanswered()
        number = next(self._numbers)
        self._waiting[number] = asyncio.Future()
        self._send(_encode(_Call(number, msgspec.Raw(_encode(request)))))
        try:
            answer = await self._waiting[number]
        except BaseException:
            if not self.is_closed:
                self._send(_encode(_Withdrawal(number)))
            raise
        finally:
            del self._waiting[number]
        if answer.failure is not None:
            raise (UsageError if answer.is_refusal else TierFailed)(answer.failure)
        result: Result = msgspec.msgpack.decode(answer.result, type=kind)
        return result

    def receive(self, data: bytes) -> None:
        """Take in one of the peer's frames. It raises msgspec.DecodeError for anything else."""
        self._silent_ticks = 0
        frame = _frames.decode(data)
        if isinstance(frame, _Call):
            task = asyncio.create_task(self._answer(frame))
            self._handling[task] = frame.number
            self._by_number[frame.number] = task
            task.add_done_callback(lambda _: self._by_number.pop(self._handling.pop(task), None))
        elif isinstance(frame, _Answer):
            waiter = self._waiting.get(frame.number)
            if waiter is not None and not waiter.done():
                waiter.set_result(frame)
        elif isinstance(frame, _Withdrawal) and frame.number in self._by_number:
            self._by_number[frame.number].cancel()

    async def _answer(self, call: _Call) -> None:
        """A task that is cancelled gives no answer, since its work may not have stopped."""
        result, failure, is_refusal = _NOTHING, None, False
        try:
            result = _encode(await self._handle(_requests.decode(call.request)))
        except Exception as error:
            failure, is_refusal = describe(error), isinstance(error, UsageError)
            if not isinstance(error, KVFabricError | TimeoutError):
                log.exception("a request of %s failed", self._peer)
        if call.number is not None and not self.is_closed:
            self._send(_encode(_Answer(call.number, msgspec.Raw(result), failure, is_refusal)))

    async def close(self) -> None:
        """Fail our requests, and return once the peer's have been cancelled."""
        self.is_closed = True
        self._fail_waiting()
        await asyncio.sleep(0)  # What the peer has told us last is still done.
        for task in self._handling:
            task.cancel()
        await asyncio.gather(*self._handling, return_exceptions=True)
