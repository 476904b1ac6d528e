"""The HTTP client of the whole product, for servers inside a cluster.

A general client would cost the router more than all else that it does for a request. This one uses
no proxy from the environment, which would be meant for the internet. It follows no redirect and
keeps no cookie, because either could carry one caller's credentials somewhere else.
"""

import asyncio
import base64
import contextlib
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote_to_bytes, urlsplit

import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal

from kvfabric.base.errors import describe
from kvfabric.base.http_connection import (
    HttpError,
    Response,
    ServerConnection,
    StreamingResponse,
    json_of_event,
)

__all__ = ["BlockingResponse", "HttpClient", "HttpError", "Response", "StreamingResponse"]

CONNECT_TIMEOUT_S = 5.0
KEEP_ALIVE_S = 2.0
"""vLLM's server drops an idle connection after 5 s, so we give ours up before that."""

Headers = Mapping[str, str]

_LINE_BREAK = re.compile("[\r\n]")


class _Server(NamedTuple):
    host: str
    port: int
    has_tls: bool


@lru_cache(maxsize=4096)
def _target(method: str, url: str) -> tuple[_Server, str]:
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
    return _Server(parts.hostname, parts.port or (443 if has_tls else 80), has_tls), head


class HttpClient:
    """A pool of connections. It belongs to the event loop on which it was made."""

    def __init__(self, headers: Headers | None = None) -> None:
        self._headers = dict(headers or {})
        self._open: set[ServerConnection] = set()
        self._idle: defaultdict[_Server, dict[ServerConnection, float]] = defaultdict(dict)
        """This says since when each connection has been free. The latest comes last."""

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
        fields = {**self._headers, **(headers or {})}
        if json is not None:
            body = msgspec.json.encode(json)
            fields.pop("Content-Type", None)
            fields["content-type"] = "application/json"
        if method != "GET":
            fields["content-length"] = str(len(body or b""))
        try:
            server, head = _target(method, url)
        except ValueError:
            response.abort("that is not a valid address")
            return response
        if _LINE_BREAK.search("".join(fields.values())):
            response.abort("a header has a line break")
            return response
        head += "".join([f"{name}: {value}\r\n" for name, value in fields.items()])
        first = f"{head}\r\n".encode("latin-1", "replace")
        connection = self._take_idle(server)
        if connection is None:
            self._send_on_new(server, first, body, response)
        else:
            connection.send([first, body] if body else [first], response)
            # The server may be closing it just now. `json` is kept, and not a second copy of it.
            content = body if json is None else json
            response.resend = partial(self._send_on_new, server, first, content, response)
        if timeout is not None:
            response.limit(timeout)
        return response

    def _send_on_new(
        self, server: _Server, head: bytes, content: object, response: StreamingResponse
    ) -> None:
        body = content if isinstance(content, bytes | None) else msgspec.json.encode(content)
        request = [head, body] if body else [head]  # Since 3.12, asyncio spins on an empty piece.
        response.connecting = asyncio.create_task(self._connect(server, request, response))

    def _take_idle(self, server: _Server) -> ServerConnection | None:
        idle = self._idle.get(server)
        while idle:
            connection, since = idle.popitem()
            if time.monotonic() - since < KEEP_ALIVE_S and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(
        self, server: _Server, request: list[bytes], response: StreamingResponse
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

    def _keep(self, server: _Server, connection: ServerConnection) -> None:
        self._idle[server][connection] = time.monotonic()

    def _forget(self, server: _Server, connection: ServerConnection) -> None:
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

    async def request(self, method: str, url: str, **options: Any) -> Response:
        """Send a request and read the whole response. The options are those of `send`."""
        with self.send(method, url, **options) as response:
            return await response.read_all()


async def request(method: str, url: str, **options: Any) -> Response:
    """Send one request over a connection of its own. The options are those of `HttpClient.send`."""
    async with HttpClient() as client:
        return await client.request(method, url, **options)


class BlockingResponse:
    """A `StreamingResponse` for synchronous code."""

    def __init__(self, portal: BlockingPortal, response: StreamingResponse) -> None:
        self.status = response.status
        self.headers = response.headers
        self._portal = portal
        self._response = response

    def read_all(self) -> Response:
        """Wait for the whole body."""
        return self._portal.call(self._response.read_all)

    def json_events(self) -> Iterator[dict[str, Any]]:
        """Yield the JSON object of each server-sent event that has one."""
        while events := self._portal.call(self._response.read_events):
            for event in events:
                content = json_of_event(event)
                if content is not None:
                    yield content


@contextlib.contextmanager
def open_blocking(method: str, url: str, **options: Any) -> Iterator[BlockingResponse]:
    """Send one request from synchronous code. The options are those of `HttpClient.send`.

    The request runs on a thread of its own, so the calling thread may have a running event loop.
    """

    @contextlib.asynccontextmanager
    async def exchange() -> AsyncIterator[StreamingResponse]:
        async with HttpClient() as client:
            with await client.open(method, url, **options) as response:
                yield response

    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(exchange()) as response,
    ):
        yield BlockingResponse(portal, response)


def _cause_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return describe(error)
