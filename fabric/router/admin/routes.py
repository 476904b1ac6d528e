"""The routes that show and control the cluster."""

import os
from typing import Annotated

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvfabric.router.admin import dashboard
from kvfabric.router.admin.controller import Controller
from kvfabric.router.admin.probe import LinkProber
from kvfabric.router.dispatch import Dispatcher
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.http.access import LAUNCHER_KEY, Access
from kvfabric.router.http.requests import read_body
from kvfabric.router.http.responses import json_response
from kvfabric.router.membership import Cluster, Member
from kvfabric.router.metrics import Metrics
from kvfabric.router.schema import Json, parse_json

MAX_POOL = 256


class PoolSizes(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A request to `/pools`. A pool that it leaves out keeps its size."""

    prefill: Annotated[int, msgspec.Meta(ge=0, le=MAX_POOL)] | None = None
    decode: Annotated[int, msgspec.Meta(ge=1, le=MAX_POOL)] | None = None


class AdminRoutes:
    """Answers every route that is not part of the OpenAI API."""

    def __init__(
        self,
        cluster: Cluster,
        dispatcher: Dispatcher,
        controller: Controller,
        prober: LinkProber,
        access: Access,
        metrics: Metrics,
        wait_for: int,
    ) -> None:
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._controller = controller
        self._prober = prober
        self._access = access
        self._metrics = metrics
        self._wait_for = wait_for
        self._wanted_pools: dict[str, int] = {}

    def add_to(self, app: FastAPI) -> None:
        """Register the routes."""
        app.get("/health")(self.health)
        app.get("/")(dashboard.page)
        app.get("/dashboard{suffix:path}")(dashboard.page)
        app.post("/cache/{action}")(self.cache)
        for_admins = [Depends(self._require_admin)]
        app.get("/status", dependencies=for_admins)(self.status)
        app.get("/overview", dependencies=for_admins)(self.overview)
        app.get("/decisions", dependencies=for_admins)(self.decisions)
        app.get("/metrics", dependencies=for_admins)(self.metrics)
        app.post("/links/probe", dependencies=for_admins)(self.probe)
        app.post("/pools", dependencies=for_admins)(self.scale)

    async def health(self) -> Response:
        """Answer 200 once the expected workers have joined, and from then on while one decodes."""
        joined = len(self._cluster.workers())
        if joined < self._wait_for:
            raise ApiError(503, f"{joined} of {self._wait_for} workers have joined.")
        self._wait_for = 0  # from now on, a lost prefiller only makes things slower
        if not self._cluster.decoders():
            raise ApiError(503, "No decode worker has joined the router.")
        if self._cluster.prefillers_stand_in:
            raise ApiError(503, "No decode worker is well. The prefill workers answer meanwhile.")
        return json_response({"status": "ok"})

    async def cache(self, action: str, request: Request) -> Response:
        """Run one of the controller's actions. A tenant's key reaches only that tenant's cache."""
        caller = self._access.caller(request)
        fields = parse_json(await read_body(request) or b"{}")
        return json_response(await self._controller.handle(action, fields, caller))

    async def status(self) -> Response:
        """List the workers, with their blocks and tiers."""
        return json_response(self._status())

    async def overview(self) -> Response:
        """Give the dashboard everything that it shows."""
        pins = await self._controller.pins()
        traffic = dashboard.traffic(self._cluster, self._metrics)
        return json_response(self._status() | traffic | {"pins": pins})

    async def decisions(self) -> Response:
        """List the latest placements, with the terms of their estimates."""
        return json_response({"decisions": list(self._dispatcher.recent_decisions)})

    async def metrics(self) -> Response:
        """Give the metrics as Prometheus text."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def probe(self, request: Request) -> Response:
        """Try every link from a prefiller to a decoder."""
        links = await self._prober.probe_all(self._access.headers_for_engine(request))
        return json_response({"links": links})

    async def scale(self, request: Request) -> Response:
        """Note the wanted pool sizes. The launcher reads them from `/status`, and does the work."""
        if LAUNCHER_KEY not in os.environ:
            raise ApiError(409, "No launcher started this router. Start and stop workers yourself.")
        fields = parse_json(await read_body(request))
        try:
            sizes = msgspec.convert(fields, PoolSizes)
        except msgspec.ValidationError as error:
            raise bad_request(f"Invalid request: {error}") from None
        self._wanted_pools |= msgspec.to_builtins(sizes)
        return json_response(self._wanted_pools)

    async def _require_admin(self, request: Request) -> None:
        """This is a coroutine because FastAPI would run a plain function on another thread."""
        self._access.require_admin(request)

    def _status(self) -> Json:
        return {
            "model": self._cluster.model,
            "router": self._cluster.address,
            "workers": [_worker_status(worker) for worker in self._cluster.workers()],
            "wanted": self._wanted_pools,
        }


def _worker_status(worker: Member) -> Json:
    return {
        "id": worker.info.id,
        "role": worker.info.role,
        "pid": worker.info.pid,
        "address": worker.info.handoff_address,
        "url": worker.info.url,
        "draining": worker.draining,
        "requests": len(worker.jobs),
        "prefill_rate": round(worker.load.prefill_rate, 1),
        "token_bytes": worker.info.token_bytes,
        "blocks": worker.blocks,
        "tiers": worker.tiers,
    }
