"""The HTTP client of the whole product: aiohttp, set up for servers inside a cluster.

It uses no proxy from the environment, which would be meant for the internet. It follows no redirect
and keeps no cookie, because either could carry one caller's credentials somewhere else.
"""

import contextlib
import errno
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal

from kvfabric.base.errors import KVFabricError, describe

CONNECT_TIMEOUT_S = 5.0
KEEP_ALIVE_S = 2.0
"""uvicorn drops an idle connection after 5 s, so we give ours up before that."""

Headers = Mapping[str, str]

# aiohttp raises ValueError for a URL or a header that it cannot send.
_FAILURES = (aiohttp.ClientError, TimeoutError, ValueError)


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
    """A response whose body is still arriving. Leaving its `with` block aborts the request."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers: Headers = response.headers
        self._response = response
        self._partial_event = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._response.release()

    async def read_all(self) -> Response:
        """Wait for the whole body."""
        try:
            return Response(self.status, await self._response.read())
        except _FAILURES as error:
            raise _http_error(error) from None

    async def read_events(self) -> list[bytes]:
        """Wait for one or more server-sent events. An empty list means that the body has ended."""
        events: list[bytes] = []
        while not events:
            try:
                data = await self._response.content.readany()
            except _FAILURES as error:
                raise _http_error(error) from None
            if not data:
                break
            received = (self._partial_event + data).replace(b"\r\n", b"\n")
            *events, self._partial_event = received.split(b"\n\n")
        return events

    async def json_events(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the JSON object of each server-sent event that has one."""
        while events := await self.read_events():
            for event in events:
                content = json_of_event(event)
                if content is not None:
                    yield content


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


class HttpClient:
    """A pool of connections. It belongs to the event loop on which it was made."""

    def __init__(self, headers: Headers | None = None) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=headers,
            trust_env=False,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def open(
        self,
        method: str,
        url: str,
        *,
        json: object = None,
        body: bytes | None = None,
        headers: Headers | None = None,
        timeout: float | None = None,
    ) -> StreamingResponse:
        """Send a request with either `json` or `body`, and wait for the response's status.

        `timeout` covers the whole exchange. Without it, only connecting has a deadline.
        """
        if json is not None:
            body = msgspec.json.encode(json)
            headers = {**(headers or {}), "content-type": "application/json"}
        if timeout is None:
            deadlines = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S)
        else:
            deadlines = aiohttp.ClientTimeout(total=timeout)
        try:
            response = await self._session.request(
                method, url, data=body, headers=headers, timeout=deadlines, allow_redirects=False
            )
        except _FAILURES as error:
            raise _http_error(error) from None
        return StreamingResponse(response)

    async def request(self, method: str, url: str, **options: Any) -> Response:
        """Send a request and read the whole response. The options are those of `open`."""
        with await self.open(method, url, **options) as response:
            return await response.read_all()


async def request(method: str, url: str, **options: Any) -> Response:
    """Send one request over a connection of its own. The options are those of `HttpClient.open`."""
    async with HttpClient() as client:
        return await client.request(method, url, **options)


class BlockingResponse:
    """A `StreamingResponse` for synchronous code."""

    def __init__(self, portal: BlockingPortal, response: StreamingResponse) -> None:
        self.status = response.status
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
    """Send one request from synchronous code. The options are those of `HttpClient.open`.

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


def _http_error(error: Exception) -> HttpError:
    if isinstance(error, TimeoutError):
        return HttpError("it did not answer in time")
    if isinstance(error, aiohttp.InvalidURL):
        return HttpError("that is not a valid address")
    if isinstance(error, OSError) and error.errno == errno.ECONNREFUSED:
        return HttpError("the connection was refused")
    return HttpError(describe(error))
