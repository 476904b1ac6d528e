"""The router as a process: this makes its parts and joins them."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import uvloop

from kvfabric.base.errors import UsageError
from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.base.net import join_address
from kvfabric.router.admin.cache_routes import CacheRoutes
from kvfabric.router.admin.pins import find_stand_ins
from kvfabric.router.admin.routes import AdminRoutes
from kvfabric.router.admin.worker_caches import WorkerCaches
from kvfabric.router.api.models import Model, Models
from kvfabric.router.api.overload import Admission
from kvfabric.router.api.responses import ResponseRoutes
from kvfabric.router.api.routes import OpenAIRoutes
from kvfabric.router.budget import MemoryBudget
from kvfabric.router.engines.selector import ClientSelector
from kvfabric.router.http.access import Access
from kvfabric.router.http.app import App
from kvfabric.router.http.client import HttpClient
from kvfabric.router.http.server import Server, serve_until_signal
from kvfabric.router.misses.ledger import Ledger
from kvfabric.router.misses.shared_history import SharedHistory
from kvfabric.router.options import RouterOptions, Siblings
from kvfabric.router.placement import Dispatcher
from kvfabric.router.telemetry.forecasting import Forecaster
from kvfabric.router.telemetry.metrics import Metrics
from kvfabric.router.telemetry.recording import Recorder
from kvfabric.router.telemetry.scraping import Scraper
from kvfabric.router.text.prompts import Prompts
from kvfabric.router.text.tokenizer import Tokenizer
from kvfabric.router.workers.membership import Membership
from kvfabric.router.workers.other_routers import OtherRouters

if TYPE_CHECKING:
    from kvfabric.router.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

SPARE_CONNECTIONS = 4096
"""Connections beyond `max_requests` that are still kept open after an answer."""
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_WORKERS_RETURN_S = 1.0
"""Running workers join a new process within this time. Its siblings take the clients till then."""


def serve(
    models: Sequence[str],
    options: RouterOptions,
    http: socket.socket,
    control: socket.socket,
    wait_for: int,
    siblings: Siblings | None = None,
) -> None:
    """Run a router on two listening sockets until a signal stops it.

    Clients connect to `http`, and workers to `control`. `/health` waits for `wait_for` workers.
    """
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # We have threads of our own for that.
    tokenizers = {
        model: _load_tokenizer(model, options if model == models[0] else options.for_other_models())
        for model in models
    }
    if options.rates is not None and len(models) > 1:
        raise UsageError("--rates describes the workers of one model, so give only one --model")
    tracer = _tracer_for(options.otlp_traces_endpoint)
    recorder = Recorder(options.record_trace) if options.record_trace else None
    control_address = join_address(*control.getsockname()[:2])

    async def serve_clients(app: App, admission: Admission) -> None:
        url = f"http://{join_address(*http.getsockname()[:2])}"
        log.info("serving %s/v1; workers join at %s", url, control_address)
        await asyncio.sleep(_WORKERS_RETURN_S if siblings else 0)
        max_connections = options.max_requests + SPARE_CONNECTIONS
        await serve_until_signal(Server(app, http, max_connections), lambda: admission.last_arrival)

    async def main() -> None:
        ports = siblings.control_ports if siblings else ()
        membership = Membership(control, models, options.scheduler, ports)
        admission = Admission(options.max_requests)
        async with HttpClient() as client:
            app = build_app(
                membership,
                tokenizers,
                client,
                options,
                admission,
                wait_for,
                siblings,
                tracer,
                recorder,
            )
            # A full collection would otherwise walk all that the imports have made.
            gc.freeze()
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            await run_until_first_ends(
                serve_clients(app, admission),
                membership.run(),
                admission.run(),
                find_stand_ins(WorkerCaches(membership.workers)),
            )

    try:
        uvloop.run(main())
    finally:
        if tracer is not None:
            tracer.close()
        if recorder is not None:
            recorder.writer.close()


def build_app(
    membership: Membership,
    tokenizers: Mapping[str, Tokenizer | None],
    http_client: HttpClient,
    options: RouterOptions,
    admission: Admission,
    wait_for: int = 0,
    siblings: Siblings | None = None,
    tracer: "Tracer | None" = None,
    recorder: Recorder | None = None,
) -> App:
    """Make the application with all of the router's routes."""
    budget = MemoryBudget(options.max_memory)
    ledger = Ledger(budget)
    models = Models()
    for cluster in membership.clusters:
        prompts = Prompts(cluster, tokenizers[cluster.model], options.canonicalize)
        clients = ClientSelector(cluster, prompts, http_client, ledger, options.engine)
        models.append(Model(cluster, prompts, clients, Dispatcher(cluster, ledger)))
    access = Access(options.api_keys)
    others = OtherRouters(membership)
    forecaster = Forecaster(membership, others)
    metrics = Metrics(admission, budget, forecaster, recorder.writer if recorder else None)
    scraper = Scraper(membership, metrics, others, siblings)

    app = App(access.admit)
    OpenAIRoutes(models, access, admission, budget, metrics, tracer, recorder).add_to(app)
    history = SharedHistory(models, ledger, others)
    ResponseRoutes(membership, http_client, access, history).add_to(app)
    caches = CacheRoutes(membership, models, history, access, budget)
    AdminRoutes(app, membership, models, ledger, caches, others, access, metrics, scraper, wait_for)
    return app


def _tracer_for(endpoint: str | None) -> "Tracer | None":
    if endpoint is None:
        return None
    from kvfabric.router.telemetry.tracing import Tracer

    return Tracer(endpoint)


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
        log.warning("the workers will tokenize completions, and explanations show ids: %s", error)
        return None
