"""The OpenAI routes. A request's way through the router starts at `OpenAIRoutes.generate`."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from fastapi import FastAPI, Request, Response

from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.router import flow
from kvfabric.router.clients.protocol import ApiRequest, ForwardedAnswer, ForwardedRequest
from kvfabric.router.clients.selector import ClientSelector
from kvfabric.router.dispatch import Dispatcher
from kvfabric.router.errors import CLIENT_LEFT, ApiError, unknown_model
from kvfabric.router.generation import Generation
from kvfabric.router.http.access import Access
from kvfabric.router.http.requests import MediaBodies, read_body
from kvfabric.router.http.responses import AnswerResponse, client_leaves, json_response
from kvfabric.router.metrics import Metrics
from kvfabric.router.prompts import Prompts
from kvfabric.router.schema import (
    AUDIO_PATHS,
    CHAT_PATH,
    COMPLETION_PATH,
    MESSAGES_PATH,
    RESPONSES_PATH,
    Json,
    parse_json,
)

log = logging.getLogger(__name__)

_GENERATING_PATHS = (COMPLETION_PATH, CHAT_PATH, RESPONSES_PATH, MESSAGES_PATH)
# What else vLLM offers to clients. Its administrative routes stay out of their reach, and so do
# those that would run a prompt without its `cache_salt`.
_FORWARDED_PATHS = (
    "/v1/embeddings", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank",
    "/v1/messages/count_tokens", "/tokenize", "/detokenize", *AUDIO_PATHS,
)  # fmt: skip

_Handler = Callable[[str, Request, ExitStack], Awaitable[Response]]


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
        self._bodies = MediaBodies()

    def add_to(self, app: FastAPI) -> None:
        """Register the routes."""
        for path in _GENERATING_PATHS:
            app.post(path)(self._endpoint(path, self.generate))
        for path in _FORWARDED_PATHS:
            app.post(path)(self._endpoint(path, self.forward))
        app.get("/v1/models")(self.list_models)
        app.get("/v1/models/{name:path}")(self.get_model)

    def _endpoint(self, path: str, handle: _Handler) -> Callable[[Request], Awaitable[Response]]:
        """Put the limit on requests in progress before a handler, and count its refusals.

        The handler gets the route's own path, because `request.url` is made of what the client has
        sent. It also gets a stack that holds the request's share of the limits.
        """

        async def endpoint(request: Request) -> Response:
            with ExitStack() as held:
                try:
                    self._admit(request, held)
                    return await handle(path, request, held)
                except BaseException as error:
                    status = error.status if isinstance(error, ApiError) else 500
                    self._metrics.count_status(status)
                    raise

        return endpoint

    async def generate(self, path: str, request: Request, held: ExitStack) -> Response:
        """Answer a request for text. It is placed once the response asks for its first chunk."""
        body = await self._read_body(path, request, held)
        arrival_time = time.monotonic()
        fields = self._prompts.as_served(parse_json(body))
        headers = self._access.headers_for_engine(request)
        tenant = self._access.caller(request).tenant
        api_request = ApiRequest(path, fields, headers, tenant, arrival_time)
        call = await self._clients.current().prepare(api_request)
        call.generation.client_id = request.headers.get("x-request-id")
        chunks = flow.generate(call, self._dispatcher)
        on_end = functools.partial(self._on_end, call.generation, held.pop_all())
        return AnswerResponse(api_request, call.generation.id, chunks, on_end)

    async def forward(self, path: str, request: Request, held: ExitStack) -> Response:
        """Answer a request that needs no handoff, and drop it if its client leaves."""
        forwarded = ForwardedRequest(
            path,
            await self._read_body(path, request, held),
            request.headers.get("content-type", ""),
            self._access.headers_for_engine(request),
            self._access.caller(request).tenant,
        )
        answer: asyncio.Future[ForwardedAnswer] = asyncio.Future()

        async def ask() -> None:
            answer.set_result(await self._clients.current().forward(forwarded))

        await run_until_first_ends(ask(), client_leaves(request.receive))
        if not answer.done():
            raise ApiError(CLIENT_LEFT, "The client left.")
        self._metrics.count_status(200)
        return Response(answer.result().body, headers=answer.result().headers)

    async def list_models(self, request: Request) -> Response:
        """List the models that requests can name."""
        return json_response({"object": "list", "data": await self._model_cards(request)})

    async def get_model(self, name: str, request: Request) -> Response:
        """Describe one model."""
        for card in await self._model_cards(request):
            if card["id"] == name:
                return json_response(card)
        self._clients.current()  # raises while there is no worker, as one may have that name
        raise unknown_model(name, self._model)

    async def _model_cards(self, request: Request) -> list[Json]:
        self._access.caller(request)  # raises without a valid key
        return await self._clients.likely().list_models(self._access.headers_for_engine(request))

    def _admit(self, request: Request, held: ExitStack) -> None:
        self._access.caller(request)  # raises without a valid key
        if self._in_progress >= self._max_requests:
            raise ApiError(429, f"{self._max_requests} requests are in progress. Try again soon.")
        self._in_progress += 1
        held.callback(self._release)

    async def _read_body(self, path: str, request: Request, held: ExitStack) -> bytes:
        if not self._clients.may_take_media:
            return await read_body(request)
        return await self._bodies.read(request, held, is_json=path not in AUDIO_PATHS)

    def _release(self) -> None:
        self._in_progress -= 1

    def _on_end(self, generation: Generation, held: ExitStack, status: int) -> None:
        held.close()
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
