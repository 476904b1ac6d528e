"""Reading a request's body, within limits of size and time."""

import asyncio
import string

from kvfabric.base.sizes import KIB, MIB, format_size
from kvfabric.router.api.forms import parse_form
from kvfabric.router.api.schema import AUDIO_PATHS, parse_json
from kvfabric.router.budget import Booking
from kvfabric.router.engines.protocol import ForwardedRequest
from kvfabric.router.errors import ApiError
from kvfabric.router.http.exchange import Exchange

MAX_BODY_BYTES = 16 * MIB
MAX_MEDIA_BODY_BYTES = 128 * MIB
MAX_PUNCTUATION_BYTES = 4 * MIB
"""A large body is mostly base64. As text or as nested lists, it would stall the router."""
BODY_TIMEOUT_S = 60
COPIES = 3
"""While a request is read, its body is there as bytes, as objects, and encoded anew."""
REQUEST_BYTES = 32 * KIB
"""Each request takes about this much besides, for its task, its connections and its jobs."""

_BASE64 = (string.ascii_letters + string.digits + "+/\\").encode()  # some encoders escape the slash


async def read_body(exchange: Exchange, booking: Booking | None = None) -> bytes:
    """Return the whole body. Raises ApiError if it is too large, too slow, or finds no room."""
    return await _read(exchange, MAX_BODY_BYTES, booking)


async def read_body_with_media(exchange: Exchange, booking: Booking, *, is_json: bool) -> bytes:
    """Do what `read_body` does, for a body that inline media may make larger."""
    body = await _read(exchange, MAX_MEDIA_BODY_BYTES, booking)
    is_large = is_json and len(body) > MAX_BODY_BYTES
    if is_large and len(body.translate(None, _BASE64)) > MAX_PUNCTUATION_BYTES:
        limit = format_size(MAX_BODY_BYTES)
        raise ApiError(413, f"The request body is over {limit}, and not for its inline media.")
    return body


def model_named_in(request: ForwardedRequest) -> object:
    """Return the `model` of a request that is passed on. Raises ApiError if it cannot be read."""
    if request.path not in AUDIO_PATHS:
        return parse_json(request.body).get("model")
    form = parse_form(request.body, request.content_type)
    names = (part.content.decode(errors="replace") for part in form if part.name == "model")
    return next(names, None)


async def _read(exchange: Exchange, limit: int, booking: Booking | None) -> bytes:
    def check_size() -> None:
        _check_size(exchange.body_bytes, limit)
        if booking is not None:
            booking.resize(REQUEST_BYTES + COPIES * exchange.body_bytes)

    coding = exchange.headers.get("content-encoding", "").lower()
    if coding not in ("", "identity"):
        message = (
            f"The router takes no body with the Content-Encoding {coding!r:.50}. Send it as is."
        )
        raise ApiError(415, message, headers={"accept-encoding": "identity"})
    _check_size(int(exchange.headers.get("content-length", 0)), limit)
    try:
        if not exchange.has_whole_body:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                while not exchange.has_whole_body:
                    check_size()
                    await exchange.until_more_body()
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive in {BODY_TIMEOUT_S} s.") from None
    check_size()
    return exchange.take_body()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The request body is over {format_size(limit)}.")
