"""Reading a request's body, within limits of size and time."""

import asyncio
import contextlib
import string
from collections.abc import Callable

from kvfabric.base.sizes import GIB, MIB, format_size
from kvfabric.router.api.forms import parse_form
from kvfabric.router.api.schema import AUDIO_PATHS, parse_json
from kvfabric.router.engines.protocol import ForwardedRequest
from kvfabric.router.errors import ApiError
from kvfabric.router.http.exchange import Exchange

MAX_BODY_BYTES = 16 * MIB
MAX_MEDIA_BODY_BYTES = 128 * MIB
MEDIA_BUDGET_BYTES = GIB
"""All requests in progress may together have this much beyond their `MAX_BODY_BYTES`."""
MAX_PUNCTUATION_BYTES = 4 * MIB
"""A large body is mostly base64. As text or as nested lists, it would stall the router."""
BODY_TIMEOUT_S = 60

_BASE64 = (string.ascii_letters + string.digits + "+/\\").encode()  # some encoders escape the slash


async def read_body(exchange: Exchange) -> bytes:
    """Return the whole body. Raises ApiError if it is too large or too slow to come."""
    return await _read(exchange, MAX_BODY_BYTES, lambda size: None)


def model_named_in(request: ForwardedRequest) -> object:
    """Return the `model` of a request that is passed on. Raises ApiError if it cannot be read."""
    if request.path not in AUDIO_PATHS:
        return parse_json(request.body).get("model")
    form = parse_form(request.body, request.content_type)
    names = (part.content.decode(errors="replace") for part in form if part.name == "model")
    return next(names, None)


class MediaBodies:
    """Reads bodies that inline media may make large, and bounds the memory that they all take."""

    def __init__(self) -> None:
        self._booked_bytes = 0

    async def read(self, exchange: Exchange, held: contextlib.ExitStack, *, is_json: bool) -> bytes:
        """Return the whole body, which counts towards the budget until `held` closes."""
        booked = 0

        def book(size: int) -> None:
            nonlocal booked
            more = max(size - MAX_BODY_BYTES - booked, 0)
            if more and self._booked_bytes + more > MEDIA_BUDGET_BYTES:
                raise ApiError(429, "Too many large requests are in progress. Try again soon.")
            self._booked_bytes += more
            booked += more

        def release() -> None:
            self._booked_bytes -= booked

        held.callback(release)
        body = await _read(exchange, MAX_MEDIA_BODY_BYTES, book)
        if booked and is_json and len(body.translate(None, _BASE64)) > MAX_PUNCTUATION_BYTES:
            limit = format_size(MAX_BODY_BYTES)
            raise ApiError(413, f"The request body is over {limit}, and not for its inline media.")
        return body


async def _read(exchange: Exchange, limit: int, on_growth: Callable[[int], None]) -> bytes:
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
                    _check_size(exchange.body_bytes, limit)
                    on_growth(exchange.body_bytes)
                    await exchange.until_more_body()
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive in {BODY_TIMEOUT_S} s.") from None
    _check_size(exchange.body_bytes, limit)
    on_growth(exchange.body_bytes)
    return exchange.take_body()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The request body is over {format_size(limit)}.")
