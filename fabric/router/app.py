"""The HTTP application, and the routes that show the cluster."""

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kvfabric.router.cluster import Cluster
from kvfabric.router.errors import ApiError
from kvfabric.router.metrics import Metrics
from kvfabric.router.placer import Placer
from kvfabric.router.probe import probe_links
from kvfabric.router.responses import error_response, json_response
from kvfabric.router.serving import Serving
from kvfabric.router.upstream import headers_for


class Routes:
    def __init__(
        self, cluster: Cluster, placer: Placer, serving: Serving, metrics: Metrics, wait_for: int
    ) -> None:
        self._cluster, self._placer, self._serving = cluster, placer, serving
        self._metrics, self._wait_for = metrics, wait_for

    def app(self) -> FastAPI:
        app = FastAPI(title="kvfabric", docs_url=None, redoc_url=None, openapi_url=None)
        self._serving.add_routes(app)
        app.get("/health")(self.health)
        app.get("/status")(self.status)
        app.get("/decisions")(self.decisions)
        app.post("/links/probe")(self.probe)
        app.get("/metrics")(self.metrics)
        for kind in (ApiError, HTTPException, Exception):
            app.exception_handler(kind)(_on_error)
        return app

    async def health(self) -> Response:
        if (joined := len(self._cluster.workers())) < self._wait_for:
            raise ApiError(503, f"{joined} of {self._wait_for} workers have joined.")
        self._wait_for = 0  # from now on, a lost prefiller only makes things slower
        if not self._cluster.workers("decode", "both"):
            raise ApiError(503, "No decode worker has joined the router.")
        return json_response({"status": "ok"})

    async def status(self) -> Response:
        workers = [
            {
                "id": worker.profile.id,
                "role": worker.profile.role,
                "pid": worker.profile.pid,
                "url": worker.profile.url,
                "requests": len(worker.jobs),
                "blocks": msgspec.to_builtins(worker.blocks),
                "prefill_rate": round(worker.load.prefill_rate, 1),
                "token_bytes": worker.profile.token_bytes,
                "draining": worker.draining,
            }
            for worker in self._cluster.workers()
        ]
        cluster = self._cluster
        return json_response(
            {"model": cluster.model, "router": cluster.address, "workers": workers}
        )

    async def decisions(self) -> Response:
        return json_response({"decisions": list(self._placer.recent)})

    async def probe(self, request: Request) -> Response:
        links = await probe_links(self._cluster, self._serving, headers_for(request.headers))
        return json_response({"links": links})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The router failed. Its log has the cause.")
    return error_response(error)
