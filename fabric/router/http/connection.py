"""One client's connection. httptools parses its requests, which are answered in turn."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import cast
from urllib.parse import unquote

import httptools

from kvfabric.base.sizes import KIB
from kvfabric.router.errors import ApiError
from kvfabric.router.http.app import App
from kvfabric.router.http.exchange import Exchange, error_response

MAX_HEAD_BYTES = 64 * KIB
_FIRST_LOOK_S = 0.002
_LONGEST_PAUSE_S = 0.25
_TOO_LONG = ApiError(431, "The request's headers are too long.")


class ClientConnection(asyncio.Protocol):
    """Gives each request to the application. The methods that begin with `on_` are the parser's.

    It is in `connections` for as long as it is open.
    """

    transport: asyncio.Transport

    def __init__(
        self, app: App, connections: set["ClientConnection"], may_keep: Callable[[], bool]
    ) -> None:
        self._idle_since = time.monotonic()
        self.exchanges: deque[Exchange] = deque()
        """The first is being answered. A client may send more before it has that answer."""
        self._app = app
        self._connections = connections
        self._may_keep = may_keep
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: dict[str, str] = {}
        self._head_bytes = 0
        self._is_behind = False
        self._has_sent_all = False
        self._is_in_request = False
        self._unsent_bytes = 0
        self._arriving: Exchange | None = None
        """The request whose body the parser is in."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        del self._parser  # It refers to us.
        if self.exchanges:
            self.exchanges[0].on_client_left()

    def eof_received(self) -> bool:
        """A client that has left looks like one that has only ended its side, until we write."""
        if self._is_in_request or not self.exchanges:
            return False
        if not self._has_sent_all:
            self._has_sent_all = True
            self.exchanges[0].write_one_byte_early()
            self._close_if_reset(_FIRST_LOOK_S)
        return True

    def _close_if_reset(self, pause: float) -> None:
        """The event loop no longer reads, and so would see a reset only at the next write."""
        if self.transport.is_closing():
            return
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        else:
            longer = min(2 * pause, _LONGEST_PAUSE_S)
            asyncio.get_running_loop().call_later(pause, self._close_if_reset, longer)

    def pause_writing(self) -> None:
        self._is_behind = True
        if self.exchanges:
            self.exchanges[0].on_pace(keeps_up=False)
        else:
            self.transport.pause_reading()

    def resume_writing(self) -> None:
        self._is_behind = False
        if self.exchanges and self.exchanges[0].task is not None:
            self.exchanges[0].on_pace(keeps_up=True)
        elif not self.transport.is_closing():
            self._go_on()

    @property
    def is_between_requests(self) -> bool:
        """True while neither side owes the other anything."""
        return not (self._is_in_request or self.exchanges or self.transport.get_write_buffer_size())

    def idle_for(self, now: float) -> float:
        """Say how long we have waited for the client to send a request, or to read an answer."""
        unsent = self.transport.get_write_buffer_size()
        if unsent != self._unsent_bytes or (self.exchanges and not unsent):
            self._idle_since = now
        self._unsent_bytes = unsent
        return now - self._idle_since

    # ---- parsing ----

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(ApiError(400, "That is not a valid HTTP request."))
        except httptools.HttpParserUpgrade as upgrade:
            self._parse_without_upgrade(rest=data[upgrade.args[0] :])
        else:
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse(_TOO_LONG)

    def on_message_begin(self) -> None:
        self._is_in_request = True
        self._idle_since = time.monotonic()

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # Otherwise it follows a body.
            self._headers.setdefault(name.decode().lower(), value.rstrip().decode("latin-1"))

    def on_headers_complete(self) -> None:
        may_be_too_long, self._head_bytes = self._head_bytes > MAX_HEAD_BYTES, 0
        parser = self._parser
        if parser.should_upgrade():
            return
        if may_be_too_long and len(self._url) + len(str(self._headers)) > MAX_HEAD_BYTES:
            self._refuse(_TOO_LONG)
        url = httptools.parse_url(self._url)
        path = unquote((url.path or b"/").decode("ascii"))
        is_modern = parser.get_http_version() == "1.1"
        may_keep = self._may_keep if is_modern and parser.should_keep_alive() else None
        method = parser.get_method().decode()
        self._arriving = Exchange(method, path, self._headers, self.transport, may_keep)
        self._arriving.is_http_1_1 = is_modern
        if url.query:
            self._arriving.query = url.query.decode("latin-1")
        self._url, self._headers = b"", {}
        early = None if self.exchanges else self._app.early_answer(self._arriving)
        if early is not None:
            self._arriving.respond(early)
            self._on_answered(self._arriving)
            return
        self.exchanges.append(self._arriving)
        if len(self.exchanges) == 1:
            self._start(self._arriving)
        else:
            self.transport.pause_reading()

    def on_body(self, part: bytes) -> None:
        assert self._arriving is not None
        self._head_bytes = 0
        self._arriving.on_body(part)

    def on_message_complete(self) -> None:
        self._is_in_request = False
        self._head_bytes = 0
        if self._arriving is not None:
            self._arriving.on_body_end()
            if self._arriving.has_ended:
                self._on_answered(self._arriving)
            self._arriving = None

    def _parse_without_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, and httptools then skips their bodies."""
        method, headers = self._parser.get_method(), self._headers
        if headers.pop("upgrade", None) is None:
            self._refuse(ApiError(400, "The router is no proxy."))
            return
        lines = [b"%s %s HTTP/%s" % (method, self._url, self._parser.get_http_version().encode())]
        lines += [f"{name}: {value}".encode("latin-1") for name, value in headers.items()]
        self._url, self._headers = b"", {}
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: ApiError) -> None:
        if not self.exchanges or not self.exchanges[0].has_responded:
            Exchange("", "", {}, self.transport, None).respond(error_response(error))
        self.transport.close()

    # ---- answering ----

    def _start(self, exchange: Exchange) -> None:
        exchange.task = asyncio.create_task(self._answer(exchange))

    async def _answer(self, exchange: Exchange) -> None:
        try:
            await self._app.answer(exchange)
        finally:
            exchange.task = None
            self.exchanges.popleft()
            self._on_answered(exchange)
        if self.transport.is_closing():
            self.exchanges.clear()
        else:
            self._go_on()

    def _on_answered(self, exchange: Exchange) -> None:
        """Hang up if that is due, but let a body arrive first, or the client sees a reset."""
        self._idle_since = time.monotonic()
        if not exchange.has_ended or not (exchange.keeps_connection or exchange.is_body_coming):
            self.transport.close()

    def _go_on(self) -> None:
        """Turn to the next request, unless the client has yet to read the last answer."""
        if self._is_behind:
            self.transport.pause_reading()
            return
        if self.exchanges:
            self._start(self.exchanges[0])
        elif self._has_sent_all:
            self.transport.close()
        if len(self.exchanges) <= 1 and not self._has_sent_all:
            self.transport.resume_reading()
