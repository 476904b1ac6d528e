"""Reading a request's body, within limits of size and time."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from kvfabric.base.sizes import MIB, format_size
from kvfabric.router.errors import CLIENT_LEFT, ApiError

MAX_BODY_BYTES = 16 * MIB
BODY_TIMEOUT_S = 60


async def read_body(request: Request) -> bytes:
    """Return the whole body. Raises ApiError if it is too large or too slow to come."""
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        raise ApiError(408, f"The request body did not arrive in {BODY_TIMEOUT_S} s.") from None
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "The client left.") from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The request body is over {format_size(MAX_BODY_BYTES)}.")
