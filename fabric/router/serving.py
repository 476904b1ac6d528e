"""The OpenAI routes, for either kind of engine."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response

from kvfabric.control.messages import Prompt
from kvfabric.router.access import Access
from kvfabric.router.cluster import Cluster
from kvfabric.router.completions import Completions
from kvfabric.router.errors import ApiError
from kvfabric.router.generation import Generation
from kvfabric.router.metrics import Metrics
from kvfabric.router.prompts import Prompts
from kvfabric.router.proxy import COMPLETIONS, Proxy, refuse_transfer_params
from kvfabric.router.requests import ChatBody, CompletionBody, parse_body, parse_json, read_body
from kvfabric.router.responses import Answer, json_response
from kvfabric.router.upstream import EngineFailed, Json, Upstream

log = logging.getLogger(__name__)

PASSED_TIMEOUT_S = 600
_GENERATING = (*COMPLETIONS, "/v1/responses", "/v1/messages")
# What else vLLM offers to clients. Its administrative routes stay out of their reach.
_PASSED = (
    "/v1/embeddings", "/v1/score", "/v1/rerank", "/v1/messages/count_tokens",
    "/v1/audio/transcriptions", "/v1/audio/translations", "/tokenize", "/detokenize",
)  # fmt: skip
_CACHED = _PASSED[:3]


class Serving:
    def __init__(
        self,
        cluster: Cluster,
        completions: Completions,
        proxy: Proxy,
        upstream: Upstream,
        metrics: Metrics,
        prompts: Prompts,
        access: Access,
        max_requests: int,
    ) -> None:
        self._cluster, self._completions, self._proxy = cluster, completions, proxy
        self._upstream, self._metrics = upstream, metrics
        self._prompts, self._access, self._max_requests = prompts, access, max_requests
        self._started = int(time.time())
        self._in_progress = 0

    def add_routes(self, app: FastAPI) -> None:
        for path in _GENERATING:
            app.post(path)(self.generate)
        for path in _PASSED:
            app.post(path)(self.pass_on)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)

    @property
    def _is_vllm(self) -> bool:
        return bool((info := self._cluster.any_info) and info.url)

    async def generate(self, request: Request) -> Response:
        self._in_progress += 1
        try:
            tenant, path = self._access.caller(request).tenant, request.url.path
            if self._in_progress > self._max_requests:
                raise ApiError(
                    429, f"{self._max_requests} requests are in progress. Try again soon."
                )
            fields = self._prompts.as_served(parse_json(await read_body(request)))
            headers = self._access.headers_for_engine(request)
            generation, chunks = await self.start(path, fields, headers, tenant)
        except BaseException as error:
            self._in_progress -= 1
            self._metrics.responses.labels(getattr(error, "status", 500)).inc()
            raise

        def on_end(status: int) -> None:
            self._in_progress -= 1
            self._metrics.count(status, generation)
            receipt, counts = (
                generation.decoder_receipt,
                (generation.cached_tokens, len(generation.prompt.tokens)),
            )
            workers = " > ".join(filter(None, (receipt.prefill, receipt.decode))) or "no worker"
            log.info(
                "%s: %d from %s, %d of %d tokens cached", generation.id, status, workers, *counts
            )

        stream, says_done = fields.get("stream") is True, path in COMPLETIONS
        return Answer(chunks, generation.id, on_end, stream=stream, says_done=says_done)

    async def start(
        self, path: str, fields: Json, headers: dict[str, str], tenant: str | None
    ) -> tuple[Generation, AsyncGenerator[Any, None]]:
        """Nothing is placed until the first chunk is asked for."""
        if self._is_vllm:
            generation = await self._proxy.prepare(fields, tenant)
            return generation, self._proxy.answer(path, fields, headers, generation)
        if path not in COMPLETIONS:
            raise self._only_vllm(path)
        self._check_model(fields.get("model"))
        body: Any = parse_body(fields, CompletionBody if path == COMPLETIONS[0] else ChatBody)
        generation = await self._completions.prepare(body, tenant)
        return generation, self._completions.answer(body, generation)

    def _only_vllm(self, path: str) -> ApiError:
        if not self._cluster.any_info:
            return ApiError(503, "No decode worker has joined the router yet.")
        return ApiError(404, f"The built-in engine does not serve {path}. vLLM workers do.")

    async def pass_on(self, request: Request) -> Response:
        tenant = self._access.caller(request).tenant
        if not self._is_vllm:
            raise self._only_vllm(request.url.path)
        body = await read_body(request)
        if "multipart" not in request.headers.get("content-type", ""):
            refuse_transfer_params(fields := parse_json(body))
            if tenant and request.url.path in _CACHED:
                salt = Prompt([], str(fields.get("cache_salt")), tenant).folded_salt()
                body = msgspec.json.encode(fields | {"cache_salt": salt})
        content = await self._ask_a_decoder(request, request.url.path, body)
        return Response(content, media_type="application/json" if content[:1] == b"{" else None)

    async def _ask_a_decoder(self, request: Request, path: str, body: bytes) -> bytes:
        headers, causes = self._access.headers_for_engine(request), ""
        for worker in sorted(self._cluster.workers("decode", "both"), key=lambda w: len(w.jobs)):
            url = f"{worker.info.url}{path}"
            answers = self._upstream.ask(request.method, url, headers, body, stream=False)
            try:
                async with contextlib.aclosing(answers), asyncio.timeout(PASSED_TIMEOUT_S):
                    return await anext(answers)
            except (EngineFailed, TimeoutError) as error:
                causes += f" {worker.info.id} failed: {str(error) or 'it did not answer'}."
        raise ApiError(503, f"No decode worker can take the request.{causes}")

    def _check_model(self, name: object) -> None:
        if name not in (None, self._cluster.model):
            raise self._no_model(name)

    def _no_model(self, name: object) -> ApiError:
        return ApiError(
            404,
            f"The model {str(name)[:200]!r} does not exist. "
            f"This server has {self._cluster.model!r}.",
            param="model",
            code="model_not_found",
        )

    async def _cards(self, request: Request) -> list[Json]:
        self._access.caller(request)
        if self._is_vllm:
            return list(parse_json(await self._ask_a_decoder(request, "/v1/models", b""))["data"])
        decoders = self._cluster.workers("decode", "both")
        card = {
            "id": self._cluster.model,
            "object": "model",
            "created": self._started,
            "owned_by": "kvfabric",
            "max_model_len": max((worker.info.context for worker in decoders), default=None),
        }
        return [card]

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": await self._cards(request)})

    async def model(self, name: str, request: Request) -> Response:
        for card in await self._cards(request):
            if card["id"] == name:
                return json_response(card)
        raise self._no_model(name)
