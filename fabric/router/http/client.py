"""The client by which the router calls its engines, and `bench serve` makes its load.

A general client would cost the router more than all else that it does for a request. This one uses
no proxy from the environment, which would be meant for the internet. It follows no redirect and
keeps no cookie, because either could carry one caller's credentials somewhere else.
"""

import asyncio
import base64
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self, cast
from urllib.parse import quote, unquote_to_bytes, urlsplit

import httptools
import msgspec

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.sizes import KIB

MAX_UNREAD_BYTES = 256 * KIB
"""Beyond this, a server has to wait for whoever reads its stream."""
CONNECT_TIMEOUT_S = 5.0
KEEP_ALIVE_S = 2.0
"""vLLM's server drops an idle connection after 5 s, so we give ours up before that."""
_COPIED_BYTES = 4 * KIB

Headers = Mapping[str, str]


class HttpError(KVFabricError):
    """No whole response arrived. A response with an error status does not raise this."""


class WholeResponse(NamedTuple):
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
    """While `read_events` waits, this gets each part of the body first. True means it took it."""
    filter: Callable[[bytes], tuple[bytes, bool]] | None = None
    """Before that, this replaces each part of a good response, for as long as it returns True."""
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

    def limit(self, seconds: float | None) -> None:
        """Abort the request unless it ends within that time. None lifts the limit."""
        if self._deadline is not None:
            self._deadline.cancel()
        if seconds is not None and not self._has_ended:
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(seconds, self.abort, "it did not answer in time")

    async def wait_for_status(self) -> int:
        """Wait for the headers."""
        while not self.status:
            await self._more()
        return self.status

    async def read_all(self) -> WholeResponse:
        """Wait for the whole body."""
        parts = self._take_parts()
        while not self._has_ended or self.failure is not None:
            await self._more()
            parts += self._take_parts()
        return WholeResponse(self.status, b"".join(parts))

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
        """Yield the JSON object of each server-sent event that has one. `[DONE]` has none."""
        while events := await self.read_events():
            for line in b"\n".join(events).split(b"\n"):
                if line.startswith(b"data: {"):
                    try:
                        yield msgspec.json.decode(line.removeprefix(b"data: "))
                    except (msgspec.DecodeError, UnicodeError) as error:
                        raise HttpError(f"its answer is not JSON: {error}") from None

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


class ServerConnection(asyncio.Protocol):
    """Carries one request at a time. The methods that begin with `on_` are the parser's."""

    transport: asyncio.Transport

    def __init__(self, on_idle: "_Notice", on_lost: "_Notice") -> None:
        self._on_idle = on_idle
        self._on_lost = on_lost
        self._parser = httptools.HttpResponseParser(self)
        self._response: StreamingResponse | None = None

    def send(self, request: list[Any], response: StreamingResponse) -> None:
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
        if response.filter is not None and response.status < 400:
            part, goes_on = response.filter(part)
            if not goes_on:
                response.filter = None
            if not part:
                return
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


class _Origin(NamedTuple):
    host: str
    port: int
    has_tls: bool


@lru_cache(maxsize=4096)
def _target(method: str, url: str) -> tuple[_Origin, str]:
    """Return a URL's server, and the first lines of a request for it. Raises ValueError."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(url)
    has_tls = parts.scheme == "https"
    path = quote((parts.path or "/") + (parts.query and f"?{parts.query}"), safe="/%?=&:@+,;")
    user, _, host = parts.netloc.rpartition("@")
    head = f"{method} {path} HTTP/1.1\r\nhost: {host.encode('idna').decode()}\r\n"
    if user:
        head += f"authorization: Basic {base64.b64encode(unquote_to_bytes(user)).decode()}\r\n"
    return _Origin(parts.hostname, parts.port or (443 if has_tls else 80), has_tls), head


class HttpClient:
    """A pool of connections. It belongs to the event loop on which it was made."""

    def __init__(self, headers: Headers | None = None) -> None:
        self._headers = dict(headers or {})
        self._open: set[ServerConnection] = set()
        self._idle: defaultdict[_Origin, dict[ServerConnection, float]] = defaultdict(dict)
        """Since when each connection has been free. The latest comes last."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for connection in list(self._open):
            connection.close()
        await asyncio.sleep(0)  # The sockets close in the loop's next turn.

    def send(
        self,
        method: str,
        url: str,
        *,
        json: object = None,
        body: bytes | None = None,
        headers: Headers | None = None,
        timeout: float | None = None,
    ) -> StreamingResponse:
        """Start a request with either `json` or `body`. Reading the response raises any failure.

        `timeout` covers the whole exchange. Without it, only connecting has a deadline.
        """
        response = StreamingResponse()
        fields = {**self._headers, **headers} if headers else dict(self._headers)
        parts: list[Any] = [body] if body else []  # Since 3.12, asyncio spins on an empty buffer.
        try:
            server, head = _target(method, url)
        except ValueError:
            response.abort("that is not a valid address")
            return response
        if json is not None:
            parts = _encoded(json)
            fields.pop("Content-Type", None)
            fields.pop("content-type", None)
            head += "content-type: application/json\r\n"
        for name, value in fields.items():
            if "\r" in value or "\n" in value:
                response.abort("a header has a line break")
                return response
            head += f"{name}: {value}\r\n"
        if method != "GET":
            head += f"content-length: {sum(map(len, parts))}\r\n"
        request = [f"{head}\r\n".encode("latin-1", "replace"), *parts]
        connection = self._take_idle(server)
        if connection is None:
            self._send_on_new(server, request, response)
        else:
            connection.send(request, response)
            # The server may be closing it just now.
            response.resend = partial(self._send_on_new, server, request, response)
        if timeout is not None:
            response.limit(timeout)
        return response

    def _send_on_new(
        self, server: _Origin, request: list[Any], response: StreamingResponse
    ) -> None:
        response.connecting = asyncio.create_task(self._connect(server, request, response))

    def _take_idle(self, server: _Origin) -> ServerConnection | None:
        idle = self._idle.get(server)
        while idle:
            connection, since = idle.popitem()
            if time.monotonic() - since < KEEP_ALIVE_S and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(
        self, server: _Origin, request: list[Any], response: StreamingResponse
    ) -> None:
        new = partial(ServerConnection, partial(self._keep, server), partial(self._forget, server))
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                _, connection = await asyncio.get_running_loop().create_connection(
                    new, server.host, server.port, ssl=server.has_tls or None
                )
            if connection.transport.is_closing():
                raise ConnectionResetError("it hung up at once")
        except (OSError, ValueError) as error:
            response.connecting = None
            response.abort(_cause_of(error))
        else:
            self._open.add(connection)
            connection.send(request, response)

    def _keep(self, server: _Origin, connection: ServerConnection) -> None:
        self._idle[server][connection] = time.monotonic()

    def _forget(self, server: _Origin, connection: ServerConnection) -> None:
        self._open.discard(connection)
        self._idle[server].pop(connection, None)
        if not self._idle[server]:
            del self._idle[server]

    async def open(self, method: str, url: str, **options: Any) -> StreamingResponse:
        """Send a request, and wait for the response's status. The options are those of `send`."""
        with contextlib.ExitStack() as on_error:
            response = on_error.enter_context(self.send(method, url, **options))
            await response.wait_for_status()
            on_error.pop_all()
        return response


def _encoded(content: object) -> list[Any]:
    """Return JSON in parts. An object's large fields that are encoded already are not copied."""
    fields = content if isinstance(content, dict) else {}
    large = {}
    for name, value in fields.items():
        if type(value) is msgspec.Raw and len(value) > _COPIED_BYTES:
            large[name] = value
    if not large:
        return [msgspec.json.encode(content)]
    rest = msgspec.json.encode({name: fields[name] for name in fields if name not in large})
    parts: list[Any] = []
    for name in large:
        opening = b"," if parts else b"{"
        parts += [opening + msgspec.json.encode(name) + b":", memoryview(fields[name])]
    return [*parts, b"}" if rest == b"{}" else b"," + rest[1:]]


def _cause_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return describe(error)
