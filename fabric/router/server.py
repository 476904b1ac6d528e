"""The router as a process."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from kvfabric.base.errors import UsageError
from kvfabric.base.lifecycle import run_together, stop_signal
from kvfabric.base.net import join_address
from kvfabric.router.access import Access
from kvfabric.router.app import Routes
from kvfabric.router.cluster import Cluster
from kvfabric.router.completions import Completions
from kvfabric.router.controller import Controller
from kvfabric.router.flow import Flow
from kvfabric.router.metrics import Metrics
from kvfabric.router.options import RouterOptions
from kvfabric.router.placer import Placer
from kvfabric.router.prompts import Prompts
from kvfabric.router.proxy import Proxy
from kvfabric.router.serving import Serving
from kvfabric.router.text import Tokenizer
from kvfabric.router.upstream import Upstream

log = logging.getLogger(__name__)

GRACE_S = 2
SPARE_CONNECTIONS = 4096


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again after its shutdown, and skip ours


def serve(
    model: str, options: RouterOptions, http: socket.socket, control: socket.socket, wait_for: int
) -> None:
    tokenizer = None
    try:
        tokenizer = Tokenizer(model)
    except UsageError as error:
        if options.engine != "vllm":
            raise
        log.warning("requests are placed without regard to their prefixes: %s", error)

    async def main() -> None:
        cluster = Cluster(control, model, options.scheduler())
        placer, metrics, upstream = Placer(cluster), Metrics(cluster), Upstream()
        prompts, access = (
            Prompts(cluster, tokenizer, options.canonicalize),
            Access(options.api_keys),
        )
        completions = Completions(cluster, Flow(cluster, placer), prompts)
        proxy = Proxy(cluster, placer, prompts, upstream)
        serving = Serving(
            cluster, completions, proxy, upstream, metrics, prompts, access, options.max_requests
        )
        routes = Routes(
            cluster, placer, serving, Controller(cluster, prompts), access, metrics, wait_for
        )
        async with contextlib.aclosing(upstream):
            await _serve(routes.app(), cluster, http, options.max_requests + SPARE_CONNECTIONS)

    asyncio.run(main())


async def _serve(app: FastAPI, cluster: Cluster, http: socket.socket, connections: int) -> None:
    server = _HttpServer(
        uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            limit_concurrency=connections,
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
