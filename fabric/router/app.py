"""The HTTP application, and the routes that show and control the cluster."""

import os
from importlib import resources
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kvfabric.router.access import LAUNCHER_KEY, Access
from kvfabric.router.cluster import Cluster
from kvfabric.router.controller import Controller
from kvfabric.router.errors import ApiError, invalid
from kvfabric.router.metrics import Metrics
from kvfabric.router.placer import Placer
from kvfabric.router.probe import probe_links
from kvfabric.router.requests import parse_json, read_body
from kvfabric.router.responses import error_response, json_response
from kvfabric.router.serving import Serving

MAX_POOL = 256
_PAGES = {"": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


class Pools(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    prefill: Annotated[int, msgspec.Meta(ge=0, le=MAX_POOL)] | None = None
    decode: Annotated[int, msgspec.Meta(ge=1, le=MAX_POOL)] | None = None


class Routes:
    def __init__(
        self,
        cluster: Cluster,
        placer: Placer,
        serving: Serving,
        controller: Controller,
        access: Access,
        metrics: Metrics,
        wait_for: int,
    ) -> None:
        self._cluster, self._placer, self._serving = cluster, placer, serving
        self._controller, self._access, self._metrics = controller, access, metrics
        self._wait_for = wait_for
        self._wanted_pools: dict[str, int] = {}

    def app(self) -> FastAPI:
        app = FastAPI(title="kvfabric", docs_url=None, redoc_url=None, openapi_url=None)
        self._serving.add_routes(app)
        app.get("/health")(self.health)
        app.get("/")(self.page)
        app.get("/dashboard{suffix:path}")(self.page)
        app.post("/cache/{action}")(self.cache)
        for_admins = [Depends(self._check_admin)]
        app.get("/status", dependencies=for_admins)(self.status)
        app.get("/overview", dependencies=for_admins)(self.overview)
        app.get("/decisions", dependencies=for_admins)(self.decisions)
        app.get("/metrics", dependencies=for_admins)(self.metrics)
        app.post("/links/probe", dependencies=for_admins)(self.probe)
        app.post("/pools", dependencies=for_admins)(self.scale)
        for kind in (ApiError, HTTPException, Exception):
            app.exception_handler(kind)(_on_error)
        return app

    async def _check_admin(self, request: Request) -> None:
        self._access.admin(request)

    async def health(self) -> Response:
        if (joined := len(self._cluster.workers())) < self._wait_for:
            raise ApiError(503, f"{joined} of {self._wait_for} workers have joined.")
        self._wait_for = 0  # from now on, a lost prefiller only makes things slower
        if not self._cluster.workers("decode", "both"):
            raise ApiError(503, "No decode worker has joined the router.")
        return json_response({"status": "ok"})

    async def page(self, request: Request) -> Response:
        """The dashboard's files hold no data, and so need no key."""
        if (suffix := request.path_params.get("suffix", "")) not in _PAGES:
            raise HTTPException(404)
        content = (
            resources.files(__package__).joinpath(f"dashboard{suffix or '.html'}").read_bytes()
        )
        return Response(content, 200, _PAGE_HEADERS, _PAGES[suffix])

    async def cache(self, action: str, request: Request) -> Response:
        caller = self._access.caller(request)
        fields = parse_json(await read_body(request) or b"{}")
        return json_response(await self._controller.handle(action, fields, caller))

    def _status(self) -> dict[str, Any]:
        workers = [
            {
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
            for worker in self._cluster.workers()
        ]
        cluster, wanted = self._cluster, self._wanted_pools
        return {
            "model": cluster.model,
            "router": cluster.address,
            "workers": workers,
            "wanted": wanted,
        }

    async def status(self) -> Response:
        return json_response(self._status())

    async def overview(self) -> Response:
        members = {worker.info.id for worker in self._cluster.workers()}
        names = "prefill", "decode", "transport", "lane"
        links = [
            dict(zip(names, link, strict=True)) | {"bytes": size, "seconds": seconds}
            for link, (size, seconds) in sorted(self._metrics.links.items())
            if members.issuperset(link[:2])
        ]
        more = {
            "links": links,
            "pins": await self._controller.pins(),
            "requests": [*self._metrics.recent],
        }
        return json_response(self._status() | more)

    async def decisions(self) -> Response:
        return json_response({"decisions": list(self._placer.recent)})

    async def probe(self, request: Request) -> Response:
        headers = self._access.headers_for_engine(request)
        return json_response({"links": await probe_links(self._cluster, self._serving, headers)})

    async def scale(self, request: Request) -> Response:
        """The launcher reads it from /status, and does the work."""
        if LAUNCHER_KEY not in os.environ:
            raise ApiError(409, "No launcher started this router. Start and stop workers yourself.")
        try:
            pools = msgspec.convert(parse_json(await read_body(request)), Pools)
        except msgspec.ValidationError as error:
            raise invalid(f"Invalid request: {error}") from None
        self._wanted_pools |= msgspec.to_builtins(pools)
        return json_response(self._wanted_pools)

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The router failed. Its log has the cause.")
    return error_response(error)
