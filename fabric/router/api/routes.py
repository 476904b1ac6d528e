"""The OpenAI routes. A request's way through the router starts at `OpenAIRoutes.generate`."""

import contextlib
import logging
import time
from functools import cache
from typing import TYPE_CHECKING

from kvfabric.router import flow
from kvfabric.router.api.answers import send_answer
from kvfabric.router.api.bodies import (
    REQUEST_BYTES,
    model_named_in,
    read_body,
    read_body_with_media,
)
from kvfabric.router.api.models import Model, Models
from kvfabric.router.api.overload import Admission
from kvfabric.router.api.schema import (
    AUDIO_PATHS,
    CHAT_PATH,
    COMPLETION_PATH,
    MESSAGES_PATH,
    RESPONSES_PATH,
    Json,
    parse_json,
)
from kvfabric.router.budget import Booking, MemoryBudget
from kvfabric.router.engines.protocol import ApiRequest, ForwardedRequest
from kvfabric.router.errors import CLIENT_LEFT, ApiError, unknown_model
from kvfabric.router.generation import Generation
from kvfabric.router.http.access import Access
from kvfabric.router.http.app import App
from kvfabric.router.http.callers import Audience
from kvfabric.router.http.exchange import Exchange, Response, error_response, json_response
from kvfabric.router.telemetry.metrics import Metrics
from kvfabric.router.telemetry.recording import Recorder

if TYPE_CHECKING:
    from kvfabric.router.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

_GENERATING_PATHS = (COMPLETION_PATH, CHAT_PATH, RESPONSES_PATH, MESSAGES_PATH)
# What else vLLM offers to clients. Its administrative routes stay out of their reach, and so do
# those that would run a prompt without its `cache_salt`.
_FORWARDED_PATHS = (
    "/v1/embeddings", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank",
    "/v1/messages/count_tokens", "/tokenize", "/detokenize", *AUDIO_PATHS,
)  # fmt: skip


@cache
def _too_many_requests(reason: str) -> Response:
    return error_response(ApiError(429, reason))


class _Outcome:
    """Says how far one request has got, for whoever counts it at its end."""

    status = CLIENT_LEFT  # until it has an answer or has failed
    generation: Generation | None = None


class OpenAIRoutes:
    """Admits, answers and counts the requests of clients, whatever the workers' engine."""

    def __init__(
        self,
        models: Models,
        access: Access,
        admission: Admission,
        budget: MemoryBudget,
        metrics: Metrics,
        tracer: "Tracer | None",
        recorder: Recorder | None,
    ) -> None:
        self._models = models
        self._access = access
        self._admission = admission
        self._metrics = metrics
        self._tracer = tracer
        self._recorder = recorder
        self._budget = budget

    def add_to(self, app: App) -> None:
        """Register the routes."""
        for path in (*_GENERATING_PATHS, *_FORWARDED_PATHS):
            app.route("POST", path, Audience.CLIENTS, self._admit_and_count)
        app.early_answer = self._refuse_if_overloaded
        app.on_refusal = self._count_refusal
        app.route("GET", "/v1/models", Audience.CLIENTS, self.list_models)
        app.route("GET", "/v1/models/*", Audience.CLIENTS, self.get_model)

    def _count_refusal(self, exchange: Exchange, status: int) -> None:
        """A caller who was not admitted is not the cluster's traffic, and so is not recorded."""
        if exchange.path in _GENERATING_PATHS or exchange.path in _FORWARDED_PATHS:
            self._metrics.count(status, None)

    def _refuse_if_overloaded(self, exchange: Exchange) -> Response | None:
        refusal = self._admission.refusal() if exchange.path in _GENERATING_PATHS else None
        if refusal is None:
            return None
        self._metrics.count(429, None)
        self._record(exchange, 429, None)
        return _too_many_requests(refusal)

    async def _admit_and_count(self, exchange: Exchange) -> None:
        outcome = _Outcome()
        span = None
        try:
            with self._admission, Booking(self._budget) as booking:
                headers = self._access.headers_for_engine(exchange)
                span = self._tracer and self._tracer.begin(headers)
                answer = self.generate if exchange.path in _GENERATING_PATHS else self.forward
                await answer(exchange, booking, headers, outcome)
        except Exception as error:
            outcome.status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            self._count(exchange, outcome)
            if self._tracer and span:
                self._tracer.end(span, outcome.status, outcome.generation)

    async def generate(
        self, exchange: Exchange, booking: Booking, headers: dict[str, str], outcome: _Outcome
    ) -> None:
        """Answer a request for text."""
        model, request = await self._read_request(exchange, booking, headers)
        call = await model.clients.current().prepare(request)
        booking.resize(REQUEST_BYTES + call.held_bytes)
        outcome.generation = call.generation
        call.generation.client_id = exchange.client_id
        exchange.request_id = exchange.client_id or call.generation.id
        async with contextlib.aclosing(flow.generate(call, model.dispatcher)) as batches:
            outcome.status = await send_answer(exchange, request, batches)

    async def _read_request(
        self, exchange: Exchange, booking: Booking, headers: dict[str, str]
    ) -> tuple[Model, ApiRequest]:
        """Read and parse a request. Its body's bytes are not kept."""
        body = await self._read_body(exchange, booking)
        arrival_time = time.monotonic()
        fields = parse_json(body)
        model = self._models.for_request(fields.get("model"))
        fields, tenant = model.prompts.as_served(fields), exchange.caller.tenant
        size = len(body)
        return model, ApiRequest(
            exchange.path, fields, headers, tenant, arrival_time, exchange, size
        )

    async def forward(
        self, exchange: Exchange, booking: Booking, headers: dict[str, str], outcome: _Outcome
    ) -> None:
        """Answer a request that needs no handoff."""
        body = await self._read_body(exchange, booking)
        content_type = exchange.headers.get("content-type", "")
        request = ForwardedRequest(
            exchange.path, body, content_type, headers, exchange.caller.tenant
        )
        name = model_named_in(request) if len(self._models) > 1 else None
        exchange.respond(await self._models.for_request(name).clients.current().forward(request))
        outcome.status = 200

    async def list_models(self, exchange: Exchange) -> Response:
        """List the models that requests can name."""
        return json_response({"object": "list", "data": await self._model_cards(exchange)})

    async def get_model(self, exchange: Exchange) -> Response:
        """Describe one model."""
        name = exchange.path.removeprefix("/v1/models/")
        for card in await self._model_cards(exchange):
            if card["id"] == name:
                return json_response(card)
        model = self._models.for_request(name)
        model.clients.current()  # raises while there is no worker, as one may have that name
        raise unknown_model(name, *(each.cluster.model for each in self._models))

    async def _model_cards(self, exchange: Exchange) -> list[Json]:
        """A model that has no worker to ask is left out, unless that is true of all."""
        headers = self._access.headers_for_engine(exchange)
        cards: list[Json] = []
        errors = []
        for model in self._models:
            try:
                cards += await model.clients.likely().list_models(headers)
            except ApiError as error:
                errors.append(error)
        if len(errors) == len(self._models):
            raise errors[0]
        return cards

    async def _read_body(self, exchange: Exchange, booking: Booking) -> bytes:
        if any(model.clients.may_take_media for model in self._models):
            is_json = exchange.path not in AUDIO_PATHS
            body = await read_body_with_media(exchange, booking, is_json=is_json)
        else:
            body = await read_body(exchange, booking)
        exchange.cancel_if_client_leaves()
        return body

    def _record(self, exchange: Exchange, status: int, generation: Generation | None) -> None:
        if self._recorder is not None and exchange.path in _GENERATING_PATHS:
            self._recorder.record(status, generation)

    def _count(self, exchange: Exchange, outcome: _Outcome) -> None:
        generation = outcome.generation
        self._metrics.count(outcome.status, generation)
        self._record(exchange, outcome.status, generation)
        if generation is None or not log.isEnabledFor(logging.INFO):
            return
        receipt = generation.decoder_receipt
        workers = [name for name in (receipt.prefill, receipt.decode) if name]
        log.info(
            "%s: %d from %s, %d of %d tokens cached%s",
            generation.id,
            outcome.status,
            " > ".join(workers) or "no worker",
            generation.cached_tokens,
            generation.prompt_tokens,
            f", for the client's id {exchange.client_id!r}" if exchange.client_id else "",
        )
