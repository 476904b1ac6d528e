"""The HTTP routes."""

import time
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvfabric.base.sizes import MIB, format_size
from kvfabric.router.cluster import Cluster
from kvfabric.router.completions import Completions
from kvfabric.router.errors import ApiError
from kvfabric.router.metrics import Metrics
from kvfabric.router.probe import probe_links
from kvfabric.router.requests import ChatBody, CompletionBody, parse_body, parse_json
from kvfabric.router.responses import CLIENT_LEFT, Answer, json_response

MAX_BODY_BYTES = 16 * MIB
MAX_REQUESTS = 4096


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The request body is over {format_size(MAX_BODY_BYTES)}.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "The client left.") from None
    return bytes(body)


class Routes:
    def __init__(
        self, cluster: Cluster, completions: Completions, metrics: Metrics, wait_for: int
    ) -> None:
        self._cluster, self._completions, self._metrics = cluster, completions, metrics
        self._wait_for = wait_for
        self._started = int(time.time())
        self._in_progress = 0

    def app(self) -> FastAPI:
        app = FastAPI(title="kvfabric", docs_url=None, redoc_url=None, openapi_url=None)
        app.post("/v1/completions")(self.complete)
        app.post("/v1/chat/completions")(self.chat)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.get("/health")(self.health)
        app.get("/status")(self.status)
        app.post("/links/probe")(self.probe)
        app.get("/metrics")(self.metrics)
        for kind in (ApiError, HTTPException, Exception):
            app.exception_handler(kind)(_on_error)
        return app

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody)

    async def _answer(
        self, request: Request, kind: type[CompletionBody] | type[ChatBody]
    ) -> Response:
        try:
            fields = parse_json(await _read_body(request))
            self._check_model(fields.get("model"))
            if self._in_progress >= MAX_REQUESTS:
                raise ApiError(429, f"{MAX_REQUESTS} requests are in progress. Try again soon.")
            body: Any = parse_body(fields, kind)
        except ApiError as error:
            self._metrics.responses.labels(error.status).inc()
            raise
        self._in_progress += 1
        return Answer(self._completions.answer(body), body.stream, self._on_answered)

    def _on_answered(self, status: int) -> None:
        self._in_progress -= 1
        self._metrics.responses.labels(status).inc()

    def _check_model(self, name: object) -> None:
        if name not in (None, self._cluster.model):
            raise ApiError(
                404,
                f"The model {str(name)[:200]!r} does not exist. "
                f"This server has {self._cluster.model!r}.",
                param="model",
                code="model_not_found",
            )

    def _model_card(self) -> dict[str, Any]:
        decoders = self._cluster.workers("decode", "both")
        return {
            "id": self._cluster.model,
            "object": "model",
            "created": self._started,
            "owned_by": "kvfabric",
            "max_model_len": max((worker.profile.context for worker in decoders), default=None),
        }

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return json_response(self._model_card())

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
                "requests": len(worker.jobs),
                "blocks": msgspec.to_builtins(worker.blocks),
            }
            for worker in self._cluster.workers()
        ]
        cluster = self._cluster
        return json_response(
            {"model": cluster.model, "router": cluster.address, "workers": workers}
        )

    async def probe(self) -> Response:
        return json_response({"links": await probe_links(self._cluster)})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The router failed. Its log has the cause.")
    return json_response(error.body(), error.status)
