"""Sending an answer as JSON or as server-sent events, and dropping it when the client leaves."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from kvfabric.base.lifecycle import run_together
from kvfabric.router.errors import CLIENT_LEFT, ApiError


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    response = json_response(error.body(), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after)
    return response


class Answer(Response):
    """Headers wait for the first chunk, so an early failure still gets its own status."""

    def __init__(
        self,
        chunks: AsyncGenerator[Any, None],
        request_id: str,
        on_end: Callable[[int], None],
        *,
        stream: bool,
        says_done: bool,
    ) -> None:
        super().__init__()
        self._says_done, self._id = says_done, (b"x-request-id", request_id.encode())
        self._chunks, self._stream, self._on_end = chunks, stream, on_end
        self._outcome = CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def send_with_id(message: Message) -> None:
            await send(
                {**message, "headers": [*message["headers"], self._id]}
                if "headers" in message
                else message
            )

        try:
            async with contextlib.aclosing(self._chunks):
                await run_together(self._send(scope, receive, send_with_id), client_leaves())
        finally:
            self._on_end(self._outcome)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            first = await anext(self._chunks)
        except ApiError as error:
            self._outcome = error.status
            return await error_response(error)(scope, receive, send)
        if self._stream:
            headers = {"Cache-Control": "no-cache"}
            events = StreamingResponse(self._events(first), 200, headers, "text/event-stream")
            await events.stream_response(send)
        else:
            self._outcome = 200
            await json_response(first)(scope, receive, send)

    async def _events(self, first: Any) -> AsyncGenerator[bytes, None]:
        yield _event(first)
        try:
            async for chunk in self._chunks:
                yield _event(chunk)
            self._outcome = 200
        except ApiError as error:
            self._outcome = error.status
            yield _event(error.body())
        if self._says_done:
            yield b"data: [DONE]\n\n"


def _event(content: Any) -> bytes:
    if isinstance(content, bytes):
        return content
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
