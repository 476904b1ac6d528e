"""A middleware that has a vLLM server answer only the cluster's routers.

Users write `--middleware kvfabric.engines.vllm.guard.Guard`, so neither name may move. vLLM's own
API key would leave `/invocations`, `/pause`, `/update_weights` and the like open.
"""

import hmac
import json
from collections.abc import Awaitable, Callable
from typing import Any

from kvfabric.base.errors import UsageError
from kvfabric.base.secret import engine_path

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]

_FOR_PROBES = ("/health", "/metrics")
_REFUSAL = "This server answers only its kvfabric routers. An admin finds its URL in their /status."


class Guard:
    """Serves vLLM's routes below a secret path, which its worker tells the routers as its URL."""

    def __init__(self, app: Callable[[Message, Any, Send], Awaitable[None]]) -> None:
        path = engine_path()
        if path is None:
            raise UsageError("kvfabric's Guard needs KVFABRIC_SECRET or KVFABRIC_SECRET_FILE")
        self._app = app
        self._prefix = f"{path}/".encode()

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        """Handle one ASGI connection."""
        if scope["type"] == "lifespan" or self._admit(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            body = json.dumps({"error": {"message": _REFUSAL, "code": 403}}).encode()
            await send({"type": "http.response.start", "status": 403, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    def _admit(self, scope: Message) -> bool:
        """The path is cut in place, which also keeps it out of uvicorn's access log."""
        size = len(self._prefix)
        if not hmac.compare_digest(scope["raw_path"][:size], self._prefix):
            return scope["path"] in _FOR_PROBES and scope.get("method") in ("GET", "HEAD")
        scope["path"], scope["raw_path"] = scope["path"][size - 1 :], scope["raw_path"][size - 1 :]
        return True
