"""One HTTP request and its response, as the routes see them."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec

from kvfabric.base.sizes import KIB
from kvfabric.router.errors import CLIENT_LEFT, ApiError
from kvfabric.router.http.callers import STRANGER

MAX_UNWANTED_BYTES = 256 * KIB
"""Beyond this, a client has to wait until a handler asks for its body."""

_JSON = {"content-type": "application/json"}
_USABLE_ID = re.compile(r"[!-~][ -~]{0,255}")
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Response(NamedTuple):
    """A response whose whole body is known."""

    body: bytes
    headers: Mapping[str, str]
    status: int = 200


def json_response(content: Any) -> Response:
    """Make a response of anything that msgspec can encode."""
    return Response(msgspec.json.encode(content), _JSON)


def error_response(error: ApiError) -> Response:
    """Make the response for an error."""
    return Response(msgspec.json.encode(error.body()), _JSON | error.headers, error.status)


class Exchange:
    """Collects one request's body, and writes its response. Its connection calls the `on_` methods.

    A write never waits. A handler that streams must look at `is_streaming` between writes.
    """

    task: asyncio.Task[None] | None = None
    """Runs the handler."""
    caller = STRANGER
    """The application sets this before the handler runs."""
    query = ""
    body_bytes = 0
    has_whole_body = False
    has_responded = False
    has_ended = False
    is_streaming = False
    """True after `begin`, while the client keeps up with what is written."""
    _is_body_wanted = False
    _is_cancellable = False
    _has_begun_head = False
    _waiter: asyncio.Future[None] | None = None

    def __init__(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        transport: asyncio.Transport,
        may_keep: Callable[[], bool] | None,
    ) -> None:
        """`may_keep` says whether the connection stays open. With None, the client closes it."""
        self.method = method
        self.path = path
        self.headers = headers
        given = headers.get("x-request-id")
        self.client_id = given if given and _USABLE_ID.fullmatch(given) else None
        self.request_id = self.client_id
        """The response has this as its `x-request-id`."""
        self.keeps_connection = False
        self.is_http_1_1 = True
        """A client of HTTP/1.0 knows no chunks. For it, a stream ends with the connection."""
        self._transport = transport
        self._may_keep = may_keep
        self._body: list[bytes] = []

    # ---- the request ----

    @property
    def addresses(self) -> list[str]:
        """The IP addresses of the connection's two ends. One is empty if it is no longer known."""
        ends = map(self._transport.get_extra_info, ("peername", "sockname"))
        return [end[0] if end else "" for end in ends]

    def on_body(self, part: bytes) -> None:
        """Keep a part of the body, unless the request has been refused without it."""
        if self.has_responded:
            return
        self._body.append(part)
        self.body_bytes += len(part)
        if self.body_bytes > MAX_UNWANTED_BYTES and not self._is_body_wanted:
            self._transport.pause_reading()
        self._wake()

    def on_body_end(self) -> None:
        """Note that the request has come whole."""
        self.has_whole_body = True
        self._wake()

    async def until_more_body(self) -> None:
        """Wait for the next part of the body. Raises ApiError if the client has left."""
        self._check_client()
        if not self._is_body_wanted:
            self._is_body_wanted = True
            self._transport.resume_reading()
            if self._expects_100_continue():
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        await self._until_woken()

    def take_body(self) -> bytes:
        """Return the body, and forget it."""
        if self.body_bytes > MAX_UNWANTED_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()  # Otherwise we would not see the client leave.
        parts, self._body = self._body, []
        return b"".join(parts)

    @property
    def is_body_coming(self) -> bool:
        """True if the client is still sending the body, and does not wait for a 100."""
        return not self.has_whole_body and (
            self._is_body_wanted or not self._expects_100_continue()
        )

    def _expects_100_continue(self) -> bool:
        return self.is_http_1_1 and self.headers.get("expect", "").lower() == "100-continue"

    # ---- the client's coming and going ----

    def cancel_if_client_leaves(self) -> None:
        """Have the handler cancelled once the client hangs up. Raises ApiError if it has."""
        self._check_client()
        self._is_cancellable = True

    def on_client_left(self) -> None:
        """End the handler's wait, or the handler."""
        self.is_streaming = False
        if self._is_cancellable and self.task is not None and not self.has_ended:
            self.task.cancel()
        self._wake()

    def write_one_byte_early(self) -> None:
        """Send a byte that is right whatever follows. A client that has left then resets."""
        if not self.has_responded:
            self._send(b"H")
            self._has_begun_head = True
        elif self.is_http_1_1 and not self.has_ended:
            self._send(b"0")  # A chunk's size may have leading zeros.

    def on_pace(self, *, keeps_up: bool) -> None:
        """Note that the client has fallen behind, or has caught up."""
        self.is_streaming = keeps_up and self.has_responded
        self._wake()

    async def until_client_reads(self) -> None:
        """Wait until more may be written. Raises ApiError if the client has left."""
        while not self.is_streaming:
            self._check_client()
            await self._until_woken()

    def _check_client(self) -> None:
        if self._transport.is_closing():
            raise ApiError(CLIENT_LEFT, "The client left.")

    def _until_woken(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    # ---- the response ----

    def respond(self, response: Response) -> None:
        """Send a whole response."""
        framing = f"content-length: {len(response.body)}\r\n"
        head = self._head(response.status, response.headers, framing)
        self._send(head if self.method == "HEAD" else head + response.body)
        self.has_ended = True

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        """Send the start of a stream, whose body then goes through `write` and `end`."""
        self.is_streaming = True
        framing = "transfer-encoding: chunked\r\n" if self.is_http_1_1 else ""
        self._send(self._head(status, headers, framing))

    def write(self, data: bytes) -> None:
        """Send a part of a stream."""
        if data and not self._transport.is_closing():
            framed = b"%x\r\n%s\r\n" % (len(data), data) if self.is_http_1_1 else data
            self._transport.write(framed)

    def end(self, data: bytes) -> None:
        """Send the last part of a stream."""
        self.write(data)
        if self.is_http_1_1:
            self._send(b"0\r\n\r\n")
        self.has_ended = True

    def _head(self, status: int, headers: Mapping[str, str], framing: str) -> bytes:
        self.has_responded = True
        self._body = []
        # A client that has waited in vain for a 100 may or may not send its body.
        is_in_step = (self.has_whole_body or self.is_body_coming) and status != 408
        self.keeps_connection = is_in_step and self._may_keep is not None and self._may_keep()
        lines = [_first_lines(status, int(time.time())), framing]
        lines += [f"{name}: {value}\r\n" for name, value in headers.items()]
        if self.request_id is not None:
            lines.append(f"x-request-id: {self.request_id}\r\n")
        lines.append("\r\n" if self.keeps_connection else "connection: close\r\n\r\n")
        return "".join(lines).encode("latin-1")[self._has_begun_head :]

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


@lru_cache(maxsize=16)
def _first_lines(status: int, now: int) -> str:
    date = formatdate(now, usegmt=True)
    return f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\ndate: {date}\r\n"
