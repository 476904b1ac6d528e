"""Sending an answer as JSON or as server-sent events, and dropping it when the client leaves."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.router.clients.protocol import AnswerChunk, ApiRequest
from kvfabric.router.errors import CLIENT_LEFT, ApiError
from kvfabric.router.schema import CHAT_PATH, COMPLETION_PATH

log = logging.getLogger(__name__)


def json_response(content: Any, status: int = 200) -> Response:
    """Make a response of anything that msgspec can encode."""
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    """Make the response for an error, with a time to wait if trying again can help."""
    response = json_response(error.body(), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after)
    return response


class AnswerResponse(Response):
    """Sends a generation's chunks, and closes their generator as soon as the client leaves.

    The headers wait for the first chunk, so that an early failure still gets its own status.
    """

    def __init__(
        self,
        request: ApiRequest,
        request_id: str,
        chunks: AsyncGenerator[AnswerChunk, None],
        on_end: Callable[[int], None],
    ) -> None:
        """`on_end` is called once, with the status that the request should be counted under."""
        super().__init__()
        self._request = request
        self._request_id = request_id
        self._chunks = chunks
        self._on_end = on_end
        self._outcome = CLIENT_LEFT  # until the answer is whole or has failed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with contextlib.aclosing(self._chunks):
                await run_until_first_ends(self._send(scope, receive, send), client_leaves(receive))
        finally:
            self._on_end(self._outcome)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._first_chunk_response()
        response.headers["x-request-id"] = self._request_id
        if isinstance(response, StreamingResponse):
            await response.stream_response(send)  # we watch for a disconnect ourselves
        else:
            await response(scope, receive, send)

    async def _first_chunk_response(self) -> Response:
        try:
            first = await anext(self._chunks)
        except Exception as error:
            failure = self._record_error(error)
            if failure.is_in_stream:
                return Response(self._last_events(failure), media_type="text/event-stream")
            return error_response(failure)
        if self._request.is_streamed:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(self._events(first), 200, headers, "text/event-stream")
        self._outcome = 200
        return json_response(first)

    async def _events(self, first: AnswerChunk) -> AsyncGenerator[bytes, None]:
        yield _event(first)
        failure = None
        try:
            async for chunk in self._chunks:
                yield _event(chunk)
            self._outcome = 200
        except Exception as error:
            failure = self._record_error(error)
        yield self._last_events(failure)

    def _last_events(self, failure: ApiError | None) -> bytes:
        if self._request.path in (COMPLETION_PATH, CHAT_PATH):
            return (_event(failure.body()) if failure else b"") + b"data: [DONE]\n\n"
        return _event({"type": "error", **failure.body()}) if failure else b""

    def _record_error(self, error: Exception) -> ApiError:
        if not isinstance(error, ApiError):
            log.error("%s failed", self._request_id, exc_info=error)
            error = ApiError(500, "The router failed. Its log says why.")
        self._outcome = error.status
        return error


async def client_leaves(receive: Receive) -> None:
    """Return once the client has hung up. Its request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(chunk: AnswerChunk) -> bytes:
    if isinstance(chunk, bytes):
        return chunk
    # The Responses and Messages APIs name each event after its type.
    name = f"event: {chunk['type']}\n".encode() if "type" in chunk else b""
    return name + b"data: " + msgspec.json.encode(chunk) + b"\n\n"
