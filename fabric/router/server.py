"""The router as a process."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

import uvicorn

from kvfabric.base.lifecycle import run_together, stop_signal
from kvfabric.base.net import join_address
from kvfabric.router.app import Routes
from kvfabric.router.cluster import Cluster
from kvfabric.router.completions import Completions
from kvfabric.router.flow import Flow
from kvfabric.router.metrics import Metrics
from kvfabric.router.text import Tokenizer
from kvfabric.scheduler.placement import LeastLoaded

log = logging.getLogger(__name__)

GRACE_S = 2


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again after its shutdown, and skip ours


def serve(model: str, http: socket.socket, control: socket.socket, wait_for: int) -> None:
    asyncio.run(_serve(model, Tokenizer(model), http, control, wait_for))


async def _serve(
    model: str, tokenizer: Tokenizer, http: socket.socket, control: socket.socket, wait_for: int
) -> None:
    cluster, metrics = Cluster(control, model), Metrics()
    completions = Completions(cluster, Flow(cluster, LeastLoaded()), tokenizer, metrics)
    app = Routes(cluster, completions, metrics, wait_for).app()
    server = _HttpServer(
        uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_graceful_shutdown=GRACE_S,
        )
    )
    # Accepted sockets inherit it. Without it, each token could wait 40 ms for an acknowledgement.
    http.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def stop_gracefully() -> None:
        await stop_signal()
        server.should_exit = True
        await asyncio.Future()

    url = f"http://{join_address(*http.getsockname()[:2])}"
    log.info("serving %s/v1; workers join at %s", url, cluster.address)
    await run_together(server.serve([http]), cluster.run(), stop_gracefully())
