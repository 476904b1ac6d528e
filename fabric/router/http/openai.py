"""The OpenAI routes. A request's way through the router starts at `OpenAIRoutes.generate`."""

import functools
import logging
import time

from fastapi import FastAPI, Request, Response

from kvfabric.router import flow
from kvfabric.router.clients.protocol import ApiRequest
from kvfabric.router.clients.selector import ClientSelector
from kvfabric.router.dispatch import Dispatcher
from kvfabric.router.errors import ApiError, unknown_model
from kvfabric.router.generation import Generation
from kvfabric.router.http.access import Access
from kvfabric.router.http.requests import read_body
from kvfabric.router.http.responses import AnswerResponse, json_response
from kvfabric.router.metrics import Metrics
from kvfabric.router.prompts import Prompts
from kvfabric.router.schema import CHAT_PATH, COMPLETION_PATH, Json, parse_json

log = logging.getLogger(__name__)

_GENERATING_PATHS = (COMPLETION_PATH, CHAT_PATH, "/v1/responses", "/v1/messages")
# What else vLLM offers to clients. Its administrative routes stay out of their reach.
_FORWARDED_PATHS = (
    "/v1/embeddings", "/v1/score", "/v1/rerank", "/v1/messages/count_tokens",
    "/v1/audio/transcriptions", "/v1/audio/translations", "/tokenize", "/detokenize",
)  # fmt: skip


class OpenAIRoutes:
    """Admits, answers and counts the requests of clients, whatever the workers' engine."""

    def __init__(
        self,
        model: str,
        clients: ClientSelector,
        dispatcher: Dispatcher,
        prompts: Prompts,
        access: Access,
        metrics: Metrics,
        max_requests: int,
    ) -> None:
        self._model = model
        self._clients = clients
        self._dispatcher = dispatcher
        self._prompts = prompts
        self._access = access
        self._metrics = metrics
        self._max_requests = max_requests
        self._in_progress = 0

    def add_to(self, app: FastAPI) -> None:
        """Register the routes."""
        for path in _GENERATING_PATHS:
            app.post(path)(self.generate)
        for path in _FORWARDED_PATHS:
            app.post(path)(self.forward)
        app.get("/v1/models")(self.list_models)
        app.get("/v1/models/{name:path}")(self.get_model)

    async def generate(self, request: Request) -> Response:
        """Answer a request for text. It is placed once the response asks for its first chunk."""
        self._in_progress += 1
        try:
            api_request = await self._admit(request)
            call = await self._clients.current().prepare(api_request)
        except BaseException as error:
            self._in_progress -= 1
            self._metrics.count_refusal(error.status if isinstance(error, ApiError) else 500)
            raise
        call.generation.client_id = request.headers.get("x-request-id")
        chunks = flow.generate(call, self._dispatcher)
        on_end = functools.partial(self._on_end, call.generation)
        return AnswerResponse(api_request, call.generation.id, chunks, on_end)

    async def forward(self, request: Request) -> Response:
        """Answer a request that needs no handoff, such as one for embeddings."""
        tenant = self._access.caller(request).tenant
        headers = self._access.headers_for_engine(request)
        body = await read_body(request)
        content = await self._clients.current().forward(request.url.path, body, headers, tenant)
        is_json = content.startswith(b"{")  # a transcription may be plain text
        return Response(content, media_type="application/json" if is_json else None)

    async def list_models(self, request: Request) -> Response:
        """List the models that requests can name."""
        return json_response({"object": "list", "data": await self._model_cards(request)})

    async def get_model(self, name: str, request: Request) -> Response:
        """Describe one model."""
        for card in await self._model_cards(request):
            if card["id"] == name:
                return json_response(card)
        raise unknown_model(name, self._model)

    async def _model_cards(self, request: Request) -> list[Json]:
        self._access.caller(request)  # raises without a valid key
        return await self._clients.current().list_models(self._access.headers_for_engine(request))

    async def _admit(self, request: Request) -> ApiRequest:
        tenant = self._access.caller(request).tenant
        if self._in_progress > self._max_requests:
            raise ApiError(429, f"{self._max_requests} requests are in progress. Try again soon.")
        body = await read_body(request)
        arrival_time = time.monotonic()
        fields = self._prompts.as_served(parse_json(body))
        headers = self._access.headers_for_engine(request)
        return ApiRequest(request.url.path, fields, headers, tenant, arrival_time)

    def _on_end(self, generation: Generation, status: int) -> None:
        self._in_progress -= 1
        self._metrics.count(status, generation)
        receipt = generation.decoder_receipt
        workers = [name for name in (receipt.prefill, receipt.decode) if name]
        log.info(
            "%s: %d from %s, %d of %d tokens cached",
            generation.id,
            status,
            " > ".join(workers) or "no worker",
            generation.cached_tokens,
            len(generation.prompt.tokens),
        )
