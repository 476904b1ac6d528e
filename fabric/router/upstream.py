"""HTTP to the engines that answer it themselves."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any

import aiohttp
import msgspec

from kvfabric.base.errors import describe
from kvfabric.router.errors import ApiError

CONNECT_TIMEOUT_S = 5.0
_PASSED_ON = ("authorization", "content-type", "x-request-id", "traceparent", "tracestate")

Json = dict[str, Any]


class EngineFailed(Exception):
    """Another worker may well succeed."""


class EngineRefused(ApiError):
    """The engine's own answer to a bad request, which the client gets as it is."""

    def __init__(self, status: int, content: bytes) -> None:
        super().__init__(status, content[:1000].decode(errors="replace"))
        self._content = content

    def body(self) -> Json:
        try:
            return msgspec.json.decode(self._content, type=Json)
        except msgspec.DecodeError:
            return super().body()


def headers_for(theirs: Mapping[str, str]) -> dict[str, str]:
    return {name: theirs[name] for name in _PASSED_ON if name in theirs}


class Upstream:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            # uvicorn drops an idle connection after 5 s, so we give ours up before that.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            # The rest is bounded by the worker's heartbeat.
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def ask(
        self, method: str, url: str, headers: dict[str, str], body: bytes, *, stream: bool
    ) -> AsyncGenerator[bytes, None]:
        """The whole answer, or each server-sent event. Closing it aborts the engine's request."""
        try:
            async with self._session.request(
                method, url, data=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status >= 500:
                    content = (await response.read())[:300].decode(errors="replace")
                    raise EngineFailed(f"it answered {response.status}: {content}")
                if response.status >= 400:
                    raise EngineRefused(response.status, await response.read())
                if not stream:
                    yield await response.read()
                    return
                rest = b""
                async for data in response.content.iter_any():
                    *events, rest = (rest + data).split(b"\n\n")
                    for event in events:
                        yield event
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineFailed(describe(error)) from None
