"""The routes that show and control the cluster."""

import os
from operator import itemgetter
from typing import Annotated

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from kvfabric.base.secret import LAUNCH_SECRET
from kvfabric.base.version import version
from kvfabric.control.routing import Drain
from kvfabric.router.admin import dashboard
from kvfabric.router.admin.cache_routes import CacheRoutes
from kvfabric.router.admin.probe import probe_links
from kvfabric.router.admin.worker_caches import WorkerCaches
from kvfabric.router.api.bodies import read_body
from kvfabric.router.api.models import Models
from kvfabric.router.api.schema import Json, Strict, convert, parse_json
from kvfabric.router.errors import ApiError
from kvfabric.router.http.access import Access
from kvfabric.router.http.app import App
from kvfabric.router.http.callers import Audience
from kvfabric.router.http.exchange import Exchange, Response, json_response
from kvfabric.router.misses.ledger import SHOWN_DECISIONS, Ledger
from kvfabric.router.telemetry.metrics import Metrics
from kvfabric.router.telemetry.scraping import Scraper
from kvfabric.router.workers.cluster import Cluster
from kvfabric.router.workers.members import Member
from kvfabric.router.workers.membership import Membership
from kvfabric.router.workers.other_routers import OtherRouters

MAX_POOL = 256


class PoolSizes(Strict, omit_defaults=True):
    """A request to `/pools`. A pool that it leaves out keeps its size."""

    prefill: Annotated[int, msgspec.Meta(ge=0, le=MAX_POOL)] | None = None
    decode: Annotated[int, msgspec.Meta(ge=1, le=MAX_POOL)] | None = None


class DrainOrder(Strict):
    """A request to `/drain`."""

    worker: Annotated[str, msgspec.Meta(max_length=256)]


class AdminRoutes:
    """Adds to the application, and answers, every route that is not part of the OpenAI API."""

    def __init__(
        self,
        app: App,
        membership: Membership,
        models: Models,
        ledger: Ledger,
        cache_routes: CacheRoutes,
        others: OtherRouters,
        access: Access,
        metrics: Metrics,
        scraper: Scraper,
        wait_for: int,
    ) -> None:
        self._app = app
        self._membership = membership
        self._models = models
        self._others = others
        self._access = access
        self._scraper = scraper
        self._wait_for = wait_for
        self._cache_routes = cache_routes
        self._wanted_pools: dict[str, int] = {}
        others.topics["decisions"] = ledger.decisions
        others.topics["traffic"] = lambda: [dashboard.own_traffic(metrics)]

        app.route("GET", "/live", Audience.ANYONE, self.live)
        app.route("GET", "/health", Audience.ANYONE, self.health)
        app.route("GET", "/", Audience.ANYONE, dashboard.page)
        app.route("GET", "/dashboard*", Audience.ANYONE, dashboard.page)
        app.route("GET", "/metrics", Audience.SCRAPERS, self.metrics)
        app.route("POST", "/cache/*", Audience.TENANTS, cache_routes.answer)
        app.route("GET", "/status", Audience.ADMINS, self.status)
        app.route("GET", "/overview", Audience.ADMINS, self.overview)
        app.route("GET", "/decisions", Audience.ADMINS, self.decisions)
        app.route("POST", "/links/probe", Audience.ADMINS, self.probe)
        app.route("POST", "/pools", Audience.ADMINS, self.scale)
        app.route("POST", "/drain", Audience.ADMINS, self.drain)

    async def live(self, exchange: Exchange) -> Response:
        """Answer 200 whenever the router runs, with or without workers."""
        return json_response({"status": "ok"})

    async def health(self, exchange: Exchange) -> Response:
        """Answer 200 once the expected workers have joined, and from then on while one decodes."""
        if self._app.is_draining:
            raise ApiError(503, "The router is draining.")
        joined = len(self._membership.workers())
        if joined < self._wait_for:
            raise ApiError(503, f"{joined} of {self._wait_for} workers have joined.")
        self._wait_for = 0  # from now on, a lost prefiller only makes things slower
        serving = [cluster for cluster in self._membership.clusters if cluster.decoders()]
        if not serving:
            raise ApiError(503, "No decode worker has joined the router.")
        if all(cluster.prefillers_stand_in for cluster in serving):
            raise ApiError(503, "No decode worker is well. The prefill workers answer meanwhile.")
        return json_response({"status": "ok"})

    async def status(self, exchange: Exchange) -> Response:
        """List the workers, with their blocks and tiers."""
        return json_response(self._status())

    async def overview(self, exchange: Exchange) -> Response:
        """Give the dashboard everything that it shows, with the traffic of all routers."""
        pins = await self._cache_routes.pins()
        by_router = await self._others.ask_all("traffic")
        traffic = dashboard.all_traffic(by_router, self._membership.workers())
        return json_response(self._status() | traffic | {"pins": pins})

    async def decisions(self, exchange: Exchange) -> Response:
        """List the latest placements of all routers, with the terms of their estimates."""
        decisions = await self._others.ask_all("decisions")
        decisions.sort(key=itemgetter("time"))
        return json_response({"decisions": decisions[-SHOWN_DECISIONS:]})

    async def metrics(self, exchange: Exchange) -> Response:
        """Give the metrics as Prometheus text."""
        return Response(await self._scraper.scrape(), {"content-type": CONTENT_TYPE_LATEST})

    async def probe(self, exchange: Exchange) -> Response:
        """Try every link from a prefiller to a decoder."""
        links = await probe_links(self._models, self._access.headers_for_engine(exchange))
        return json_response({"links": links})

    async def scale(self, exchange: Exchange) -> Response:
        """Note the wanted pool sizes. The launcher reads them from `/status`, and does the work."""
        if LAUNCH_SECRET not in os.environ:
            raise ApiError(409, "No launcher started this router. Start and stop workers yourself.")
        sizes = convert(parse_json(await read_body(exchange)), PoolSizes)
        self._wanted_pools |= msgspec.to_builtins(sizes)
        return json_response(self._wanted_pools)

    async def drain(self, exchange: Exchange) -> Response:
        """Tell a worker to finish its requests and leave. It tells its other routers itself."""
        order = convert(parse_json(await read_body(exchange)), DrainOrder)
        worker = WorkerCaches(self._membership.workers).worker_named(order.worker)
        worker.send(Drain())
        # Otherwise the launcher would replace it, to keep the size that was last asked for.
        self._wanted_pools.pop("prefill" if worker.info.role == "prefill" else "decode", None)
        return json_response({"worker": worker.info.id, "incarnation": worker.info.incarnation})

    def _status(self) -> Json:
        clusters = self._membership.clusters
        return {
            "model": clusters[0].model,
            "models": [cluster.model for cluster in clusters],
            "version": version(),
            "router": self._membership.address,
            "workers": [_status_of(worker, each) for each in clusters for worker in each.workers()],
            "wanted": self._wanted_pools,
        }


def _status_of(worker: Member, cluster: Cluster) -> Json:
    info, report = worker.info, worker.report
    return {
        "id": info.id,
        "role": info.role,
        "pid": info.pid,
        "incarnation": info.incarnation,
        "model": cluster.model,
        "weights": info.scope.revision,
        "version": info.version,
        "address": info.handoff_address,
        "url": info.url,
        "draining": worker.draining,
        "requests": len(worker.jobs) + report.other_jobs,
        "prefill_rate": round(report.load.prefill_rate, 1),
        "tier_rates": report.load.tier_rates,
        "token_bytes": info.token_bytes,
        "context": info.context,
        "block_tokens": info.block_tokens,
        "chunk_tokens": info.chunk_tokens,
        "blocks": report.blocks,
        "tiers": report.tiers,
    }
