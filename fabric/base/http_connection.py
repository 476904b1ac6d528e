"""One connection of the HTTP client, and the response that arrives on it. httptools parses."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple, Self, cast

import httptools
import msgspec

from kvfabric.base.errors import KVFabricError
from kvfabric.base.sizes import KIB

MAX_UNREAD_BYTES = 256 * KIB
"""Beyond this, a server has to wait for whoever reads its stream."""


class HttpError(KVFabricError):
    """No whole response arrived. A response with an error status does not raise this."""


class Response(NamedTuple):
    """A response whose body has been read to its end."""

    status: int
    body: bytes

    def excerpt(self) -> str:
        """Return the start of the body as text, to quote in an error message."""
        return self.body[:300].decode(errors="replace")


class StreamingResponse:
    """A response that is still arriving. Leaving its `with` block aborts the request.

    It belongs to the event loop, and one task at a time may wait for it.
    """

    status = 0
    """This is 0 until the headers have come."""
    failure: str | None = None
    shortcut: Callable[[bytes], bool] | None = None
    """While `read_events` waits, this gets each piece of the body first. True means it took it."""
    on_end: Callable[[], None] | None = None
    """This is called once the response is whole or has failed."""

    connecting: asyncio.Task[None] | None = None
    resend: Callable[[], None] | None = None
    """This is called in place of failing, if the server hangs up without a byte of an answer."""
    _transport: asyncio.Transport | None = None
    _waiter: asyncio.Future[None] | None = None
    _deadline: asyncio.TimerHandle | None = None
    _has_ended = False
    _unread_bytes = 0
    _partial_event = b""

    def __init__(self) -> None:
        self._headers: list[tuple[bytes, bytes]] = []
        self._parts: list[bytes] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    @property
    def headers(self) -> dict[str, str]:
        """Their names are in lower case."""
        return {name.decode().lower(): value.decode("latin-1") for name, value in self._headers}

    def abort(self, reason: str = "the request was given up") -> None:
        """Hang up, unless the response has ended. Reads then raise HttpError with that reason."""
        if self._has_ended:
            return
        self.failure = reason
        if self._transport is not None:
            self._transport.abort()
        elif self.connecting is not None:
            self.connecting.cancel()
        self._end()

    def limit(self, seconds: float) -> None:
        """Abort the request unless it ends within that time."""
        if not self._has_ended:
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(seconds, self.abort, "it did not answer in time")

    async def wait_for_status(self) -> int:
        """Wait for the headers."""
        while not self.status:
            await self._more()
        return self.status

    async def read_all(self) -> Response:
        """Wait for the whole body."""
        parts = self._take_parts()
        while not self._has_ended or self.failure is not None:
            await self._more()
            parts += self._take_parts()
        return Response(self.status, b"".join(parts))

    async def read_events(self) -> list[bytes]:
        """Wait for one or more server-sent events. An empty list means that the body has ended."""
        events: list[bytes] = []
        while not events:
            if self._parts:
                received = b"".join([self._partial_event, *self._take_parts()])
                *events, self._partial_event = received.replace(b"\r\n", b"\n").split(b"\n\n")
            elif self._has_ended and self.failure is None:
                break
            else:
                await self._more()
        return events

    async def json_events(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the JSON object of each server-sent event that has one."""
        while events := await self.read_events():
            for event in events:
                content = json_of_event(event)
                if content is not None:
                    yield content

    def _take_parts(self) -> list[bytes]:
        if self._unread_bytes > MAX_UNREAD_BYTES and self._transport is not None:
            self._transport.resume_reading()
        parts, self._parts, self._unread_bytes = self._parts, [], 0
        return parts

    def _more(self) -> asyncio.Future[None]:
        if self.failure is not None:
            raise HttpError(self.failure)
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _end(self) -> None:
        self._has_ended = True
        self._transport = self.connecting = self.shortcut = self.resend = None
        if self._deadline is not None:
            self._deadline.cancel()
        self._wake()
        on_end, self.on_end = self.on_end, None
        if on_end is not None:
            on_end()


def json_of_event(event: bytes) -> dict[str, Any] | None:
    """Decode the JSON object in a server-sent event. A comment and `[DONE]` have none."""
    for line in event.split(b"\n"):
        if line.startswith(b"data: {"):
            try:
                content: dict[str, Any] = msgspec.json.decode(line.removeprefix(b"data: "))
            except (msgspec.DecodeError, UnicodeError) as error:
                raise HttpError(f"its answer is not JSON: {error}") from None
            return content
    return None


class ServerConnection(asyncio.Protocol):
    """Carries one request at a time. The methods that begin with `on_` are the parser's."""

    transport: asyncio.Transport

    def __init__(self, on_idle: "_Notice", on_lost: "_Notice") -> None:
        self._on_idle = on_idle
        self._on_lost = on_lost
        self._parser = httptools.HttpResponseParser(self)
        self._response: StreamingResponse | None = None

    def send(self, request: list[bytes], response: StreamingResponse) -> None:
        """Write a request, whose answer then goes to `response`."""
        self._response = response
        response._transport = self.transport
        self.transport.writelines(request)

    def close(self) -> None:
        """Hang up, and give up the request that is on its way."""
        if self._response is not None:
            self._response.abort()
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._response is not None:
            self._response.resend = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if self._response is not None:
                self._response.abort(f"its answer is not HTTP: {error}")
            self.transport.abort()

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._response is not None
        self._response._headers.append((name, value))

    def on_headers_complete(self) -> None:
        assert self._response is not None
        status = self._parser.get_status_code()
        if status >= 200:  # Any other only announces the answer.
            self._response.status = status
            self._response._wake()

    def on_body(self, part: bytes) -> None:
        response = self._response
        assert response is not None
        is_next = response._waiter is not None and not response._partial_event
        if is_next and response.shortcut is not None and response.shortcut(part):
            return
        response._parts.append(part)
        response._unread_bytes += len(part)
        if response._unread_bytes > MAX_UNREAD_BYTES:
            self.transport.pause_reading()
        response._wake()

    def on_message_complete(self) -> None:
        response = self._response
        assert response is not None
        if not response.status or response._has_ended:
            return
        self._response = None
        response._end()
        # A server may answer before it has read all of the request.
        if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self._on_idle(self)
        else:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._on_lost(self)
        response, self._response = self._response, None
        del self._parser  # It refers to us.
        if response is None or response._has_ended:
            return
        has_length = {"content-length", "transfer-encoding"} & response.headers.keys()
        if response.resend is not None:
            resend, response.resend, response._transport = response.resend, None, None
            resend()
        elif response.status and not has_length and error is None:
            response._end()
        elif response.status:
            response.abort("its answer was not completed")
        else:
            response.abort("it hung up without an answer")


_Notice = Callable[[ServerConnection], None]
