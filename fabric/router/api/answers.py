"""Sending an answer as JSON or as server-sent events."""

import logging
from collections.abc import AsyncGenerator

import msgspec

from kvfabric.router.api.schema import CHAT_PATH, COMPLETION_PATH
from kvfabric.router.engines.protocol import AnswerChunk, ApiRequest
from kvfabric.router.errors import ApiError
from kvfabric.router.http.exchange import Exchange, error_response, json_response

log = logging.getLogger(__name__)

_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


async def send_answer(
    exchange: Exchange, request: ApiRequest, batches: AsyncGenerator[list[AnswerChunk], None]
) -> int:
    """Send an answer, each batch in one write. Returns the status to count it under.

    The headers wait for the first chunk, so that an early failure still gets its own status.
    """
    failure = None
    is_streamed = request.is_streamed
    try:
        async for chunks in batches:
            if not is_streamed:
                exchange.respond(json_response(chunks[0]))
                return 200
            if not exchange.has_responded:
                exchange.begin(200, _STREAM_HEADERS)
            exchange.write(b"".join(map(_event, chunks)))
            if not exchange.is_streaming:
                await exchange.until_client_reads()
    except ApiError as error:
        failure = error
    except Exception:
        log.exception("%r failed", exchange.request_id)
        failure = ApiError(500, "The router failed. Its log says why.")

    if not exchange.has_responded:
        if failure is not None and not failure.is_in_stream:
            exchange.respond(error_response(failure))
            return failure.status
        exchange.begin(200, _STREAM_HEADERS)
    exchange.end(_last_events(request, failure))
    return 200 if failure is None else failure.status


def _last_events(request: ApiRequest, failure: ApiError | None) -> bytes:
    if request.path in (COMPLETION_PATH, CHAT_PATH):
        return (_event(failure.body()) if failure else b"") + b"data: [DONE]\n\n"
    return _event({"type": "error", **failure.body()}) if failure else b""


def _event(chunk: AnswerChunk) -> bytes:
    if isinstance(chunk, bytes):
        return chunk
    # The Responses and Messages APIs name each event after its type.
    name = f"event: {chunk['type']}\n".encode() if "type" in chunk else b""
    return name + b"data: " + msgspec.json.encode(chunk) + b"\n\n"
