"""An HTTP client that costs far less than a router, so that a small machine can overload one."""

import asyncio
import time
from typing import NamedTuple, cast

import httptools

from kvfabric.base.net import LOOPBACK

_HEAD = (
    b"POST %s HTTP/1.1\r\nhost: router\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\n\r\n"
)
CUT_OFF = 0
"""The status of an answer that has broken off, or has ended in an error event."""


class TimedStatus(NamedTuple):
    """Says how a request has ended, and after how many seconds."""

    status: int
    seconds: float


class _LoadConnection(asyncio.Protocol):
    """Sends one request at a time."""

    def __init__(self) -> None:
        self.is_usable = True
        self._parser = httptools.HttpResponseParser(self)
        self._status: asyncio.Future[int] = asyncio.Future()
        self._latest = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, path: bytes, body: bytes) -> "asyncio.Future[int]":
        self._status = asyncio.Future()
        self.transport.writelines([_HEAD % (path, len(body)), body])
        return self._status

    def data_received(self, data: bytes) -> None:
        self._latest = data
        self._parser.feed_data(data)

    def on_headers_complete(self) -> None:
        self.is_usable = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        has_failed = b'data: {"error"' in self._latest
        self._end(CUT_OFF if has_failed else self._parser.get_status_code())

    def connection_lost(self, error: Exception | None) -> None:
        self.is_usable = False
        self._end(CUT_OFF)

    def _end(self, status: int) -> None:
        if not self._status.done():
            self._status.set_result(status)


class LoadClient:
    """Keeps its connections to one port open. It belongs to an event loop."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[_LoadConnection] = []

    async def post(self, body: bytes, path: bytes = b"/v1/completions") -> TimedStatus:
        """Send a request, and wait for the end of its answer."""
        started = time.perf_counter()
        connection = await self._connection()
        try:
            status = await connection.send(path, body)
        except asyncio.CancelledError:
            connection.transport.close()
            raise
        self._idle.append(connection)
        return TimedStatus(status, time.perf_counter() - started)

    async def _connection(self) -> _LoadConnection:
        while self._idle:
            connection = self._idle.pop()
            if connection.is_usable:
                return connection
            connection.transport.close()
        loop = asyncio.get_running_loop()
        _, connection = await loop.create_connection(_LoadConnection, LOOPBACK, self._port)
        return connection

    def close(self) -> None:
        """Close the connections that no request is using."""
        while self._idle:
            self._idle.pop().transport.close()
