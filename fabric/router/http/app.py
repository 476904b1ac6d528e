"""The HTTP application, and the server that runs it."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from kvfabric.base.lifecycle import run_until_first_ends, stop_signal
from kvfabric.router.errors import ApiError
from kvfabric.router.http.responses import error_response

GRACE_S = 2


def create_app() -> FastAPI:
    """Make an application without routes, which gives every error in OpenAI's shape."""
    app = FastAPI(title="kvfabric", docs_url=None, redoc_url=None, openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.exception_handler(kind)(_on_error)
    return app


async def serve_app(app: FastAPI, listening: socket.socket, max_connections: int) -> None:
    """Serve until SIGINT or SIGTERM, and then give the requests in progress a moment to end."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        limit_concurrency=max_connections,
        timeout_graceful_shutdown=GRACE_S,
    )
    server = _Server(config)
    # Accepted sockets inherit it. Without it, each token could wait 40 ms for an acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def stop_on_signal() -> None:
        await stop_signal()
        server.should_exit = True
        await asyncio.Future()  # returning would cancel the server's shutdown

    await run_until_first_ends(server.serve([listening]), stop_on_signal())


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signals to us."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again after its shutdown, and skip ours


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The router failed. Its log has the cause.")
    return error_response(error)
