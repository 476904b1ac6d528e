"""Preparing requests for vLLM, and forwarding those that need no handoff."""

import secrets
from collections.abc import Sequence

import msgspec

from kvfabric.control.records import FallbackCause
from kvfabric.router.api.forms import encode_form, parse_form
from kvfabric.router.api.schema import (
    AUDIO_PATHS,
    CHAT_PATH,
    COMPLETION_PATH,
    RESPONSES_PATH,
    Json,
    parse_json,
)
from kvfabric.router.engines.protocol import ApiRequest, ForwardedRequest
from kvfabric.router.engines.vllm.call import VllmCall
from kvfabric.router.engines.vllm.fields import (
    coerce,
    confine,
    confine_form,
    own_response_ids,
    texts_of,
)
from kvfabric.router.engines.vllm.forwarding import Forwarder, Outgoing
from kvfabric.router.engines.vllm.messages_api import chat_of_messages
from kvfabric.router.engines.vllm.responses_api import chat_of_response
from kvfabric.router.engines.vllm.resumption import is_batch
from kvfabric.router.engines.vllm.unused_prefill import why_prefill_is_unused
from kvfabric.router.errors import ApiError
from kvfabric.router.generation import Generation, variant_of
from kvfabric.router.http.client import HttpClient
from kvfabric.router.http.exchange import Response
from kvfabric.router.text.prompts import Prompts
from kvfabric.router.text.rendering import media_in
from kvfabric.router.workers.cluster import Cluster
from kvfabric.router.workers.members import Member


class VllmClient:
    """The `EngineClient` of vLLM. It leaves checking a request to vLLM, so every option works."""

    def __init__(self, cluster: Cluster, prompts: Prompts, http: HttpClient) -> None:
        self._cluster = cluster
        self._prompts = prompts
        self._http = http
        self._forwarder = Forwarder(http)

    async def prepare(self, request: ApiRequest) -> VllmCall:
        """Scope the request to its tenant, and work out what placement needs to know."""
        fields = request.fields
        coerce(fields)
        sharing = confine(fields, request.tenant)
        if request.path == RESPONSES_PATH:
            own_response_ids(fields, sharing.folded_salt())
        prompt_fields = self._prompt_fields(request)
        prompt = msgspec.structs.replace(
            sharing,
            tokens=await self._guess_tokens(prompt_fields, request.tenant),
            adapter=self._cluster.adapter_named(fields.get("model")),
        )

        # vLLM knows the answer's limit and refuses one that is too high, so we ask for the least.
        generation = Generation(
            secrets.token_hex(12), prompt, max_tokens=1, arrival_time=request.arrival_time
        )
        generation.choices = _count_choices(fields)
        media = media_in(prompt_fields.get("messages"))
        generation.variant = variant_of(prompt, media)
        cause = why_prefill_is_unused(request, media)
        if cause is not None:
            generation.can_hand_off = False
            generation.record_fallback(
                FallbackCause.NOT_HANDED_OVER, f"recomputed, because {cause}"
            )
        return VllmCall(self._http, request, generation)

    async def list_models(self, headers: dict[str, str]) -> list[Json]:
        """Ask a decoder, which also knows the model's aliases and adapters."""
        request = Outgoing("GET", "/v1/models", headers)
        answer = await self._forwarder.send(request, self._cluster.decoders)
        return list(parse_json(answer.body)["data"])

    async def forward(self, request: ForwardedRequest) -> Response:
        """Pass the request on to one worker, with a salt that keeps tenants' prefixes apart.

        The route alone decides how the body is read, whatever content type the client names.
        """
        headers = dict(request.headers)
        if request.path in AUDIO_PATHS:
            if "x-request-id" in headers:  # When a client leaves, vLLM aborts all audio of its id.
                headers["x-request-id"] += f"-{secrets.token_hex(8)}"
            form = confine_form(parse_form(request.body, request.content_type), request.tenant)
            fields = texts_of(form)
            body, content_type = encode_form(form)
            pool = self._cluster.decoders
        else:
            fields = parse_json(request.body)
            confine(fields, request.tenant)
            body, content_type = msgspec.json.encode(fields), "application/json"
            pool = self._all_workers  # nothing is generated, so a prefill worker does as well
        headers["content-type"] = content_type
        outgoing = Outgoing("POST", request.path, headers, body, fields.get("model"))
        return await self._forwarder.send(outgoing, pool)

    def _all_workers(self) -> list[Member]:
        return [worker for worker in self._cluster.workers() if not worker.draining]

    def _prompt_fields(self, request: ApiRequest) -> Json:
        """Return the fields of a completion or a chat that has the request's prompt."""
        fields = request.fields
        # vLLM ignores the fields of other routes.
        if request.path == COMPLETION_PATH:
            return fields | {"messages": None, "tokens": None}
        if request.path == CHAT_PATH:
            return fields | {"prompt": None, "tokens": None}
        try:
            if request.path == RESPONSES_PATH:
                return chat_of_response(fields)
            return chat_of_messages(fields, takes_late_system=self._prompts.takes_late_system)
        except msgspec.ValidationError:
            return {}

    async def _guess_tokens(self, fields: Json, tenant: str | None) -> Sequence[int]:
        """Tokenize the prompt for placement alone. One that we cannot read is placed as empty.

        The tokens are not a list, which for a long chat would cost more than tokenizing its end.
        """
        longest_prompt = self._cluster.longest_context - 1
        try:
            tokens = await self._prompts.tokens_of(fields, tenant)
        except ApiError as error:
            if error.status == 429:
                raise
            return []
        return tokens if len(tokens) <= longest_prompt else tokens[:longest_prompt]


def _count_choices(fields: Json) -> int:
    prompts = len(fields["prompt"]) if is_batch(fields) else 1
    each = fields.get("n")
    return prompts * (max(each, 1) if isinstance(each, int) else 1)
