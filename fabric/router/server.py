"""The router as a process: this makes its parts and joins them."""

import asyncio
import logging
import socket

from fastapi import FastAPI

from kvfabric.base.errors import UsageError
from kvfabric.base.http import HttpClient
from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.base.net import join_address
from kvfabric.router.admin.controller import Controller
from kvfabric.router.admin.probe import LinkProber
from kvfabric.router.admin.routes import AdminRoutes
from kvfabric.router.clients.selector import ClientSelector
from kvfabric.router.dispatch import Dispatcher
from kvfabric.router.http.access import Access
from kvfabric.router.http.app import create_app, serve_app
from kvfabric.router.http.openai import OpenAIRoutes
from kvfabric.router.membership import Cluster
from kvfabric.router.metrics import Metrics
from kvfabric.router.options import RouterOptions
from kvfabric.router.prompts import Prompts
from kvfabric.router.text import Tokenizer

log = logging.getLogger(__name__)

SPARE_CONNECTIONS = 4096
"""Connections beyond `max_requests` that are still accepted, so that they can be told 429."""


def serve(
    model: str, options: RouterOptions, http: socket.socket, control: socket.socket, wait_for: int
) -> None:
    """Run a router on two listening sockets until a signal stops it.

    Clients connect to `http`, and workers to `control`. `/health` waits for `wait_for` workers.
    """
    tokenizer = _load_tokenizer(model, options)

    async def main() -> None:
        cluster = Cluster(control, model, options.scheduler())
        async with HttpClient() as http_client:
            app = build_app(cluster, tokenizer, http_client, options, wait_for)
            url = f"http://{join_address(*http.getsockname()[:2])}"
            log.info("serving %s/v1; workers join at %s", url, cluster.address)
            max_connections = options.max_requests + SPARE_CONNECTIONS
            await run_until_first_ends(serve_app(app, http, max_connections), cluster.run())

    asyncio.run(main())


def build_app(
    cluster: Cluster,
    tokenizer: Tokenizer | None,
    http_client: HttpClient,
    options: RouterOptions,
    wait_for: int = 0,
) -> FastAPI:
    """Make the application with all of the router's routes."""
    access = Access(options.api_keys)
    prompts = Prompts(cluster, tokenizer, options.canonicalize)
    clients = ClientSelector(cluster, prompts, http_client, options.engine)
    dispatcher = Dispatcher(cluster)
    metrics = Metrics(cluster)
    controller = Controller(cluster, prompts, dispatcher)
    prober = LinkProber(cluster, clients, dispatcher)

    app = create_app()
    OpenAIRoutes(
        cluster.model, clients, dispatcher, prompts, access, metrics, options.max_requests
    ).add_to(app)
    AdminRoutes(cluster, dispatcher, controller, prober, access, metrics, wait_for).add_to(app)
    return app


def _load_tokenizer(model: str, options: RouterOptions) -> Tokenizer | None:
    """Load the model's tokenizer. vLLM tokenizes for itself, so its router can do without."""
    try:
        return Tokenizer(
            options.tokenizer or model,
            revision=options.revision,
            chat_template=options.template_text(),
            trust_remote_code=options.trust_remote_code,
        )
    except UsageError as error:
        if options.engine != "vllm":
            raise
        log.warning("requests are placed without regard to their prefixes: %s", error)
        return None
