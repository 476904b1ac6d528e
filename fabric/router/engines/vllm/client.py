"""Preparing requests for vLLM, and forwarding those that need no handoff."""

import copy
import secrets
from array import array

import msgspec

from kvfabric.control.records import FallbackCause
from kvfabric.control.routing import Prompt
from kvfabric.router.api.forms import encode_form, parse_form
from kvfabric.router.api.schema import (
    AUDIO_PATHS,
    COMPLETION_PATH,
    MESSAGES_PATH,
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
    one_token_body,
    texts_of,
)
from kvfabric.router.engines.vllm.forwarding import Forwarder, Outgoing
from kvfabric.router.engines.vllm.reading import PromptReader, Shape, expect_turn, plain_prompt
from kvfabric.router.engines.vllm.renderer import Renderer
from kvfabric.router.engines.vllm.resumption import is_batch
from kvfabric.router.engines.vllm.stored_responses import find_holder, own_response_ids
from kvfabric.router.engines.vllm.unused_prefill import why_prefill_is_unused
from kvfabric.router.errors import MEDIA_REFUSAL, bad_request
from kvfabric.router.generation import Generation, KnownBy
from kvfabric.router.http.client import HttpClient
from kvfabric.router.http.exchange import Response
from kvfabric.router.misses.ledger import Ledger
from kvfabric.router.sessions.retention import retention_of
from kvfabric.router.text.prompts import Prompts
from kvfabric.router.workers.cluster import Cluster
from kvfabric.router.workers.members import Member

_CONTROLLERS_RENDER_S = 120.0
_FIELD_BYTES = 200
_LENGTH_IS_NEEDED_BY = ("thinking", "truncation", "truncate_prompt_tokens")


class VllmClient:
    """The `EngineClient` of vLLM. It leaves checking a request to vLLM, so every option works."""

    def __init__(
        self, cluster: Cluster, prompts: Prompts, http: HttpClient, ledger: Ledger
    ) -> None:
        self._cluster = cluster
        self._prompts = prompts
        self._http = http
        self._forwarder = Forwarder(http)
        self._renderer = Renderer(cluster, http)
        self._reader = PromptReader(cluster, prompts, ledger.turns, self._renderer)
        self._ledger = ledger

    async def prepare(self, request: ApiRequest) -> VllmCall:
        """Scope the request to its tenant, and work out what placement needs to know."""
        fields = request.fields
        coerce(fields)
        found = confine(fields, request.tenant)
        adapter = self._cluster.adapter_named(fields.get("model"))
        # vLLM knows the answer's limit and refuses one that is too high, so we ask for the least.
        generation = Generation(
            secrets.token_hex(12),
            msgspec.structs.replace(found.sharing, adapter=adapter),
            max_tokens=1,
            arrival_time=request.arrival_time,
            retention=retention_of(fields, request.headers, found.markers),
            choices=_count_choices(fields),
            known_by=KnownBy.NOTHING,
        )
        if request.path == RESPONSES_PATH:
            own_response_ids(fields, generation.prompt.folded_salt())
            await self._follow_previous_response(request, generation)
        cause = why_prefill_is_unused(request, found.media)
        generation.can_hand_off = cause is None
        # Where each worker does both jobs, computing the prompt is no slower path.
        if cause is not None and self._cluster.prefillers():
            generation.record_fallback(
                FallbackCause.NOT_HANDED_OVER, f"recomputed, because {cause}"
            )
        is_completion = request.path == COMPLETION_PATH
        shape = Shape(
            is_single=not (is_completion and (is_batch(fields) or fields.get("prompt_embeds"))),
            has_media=bool(found.media),
            media_bytes=found.media_bytes,
            is_stored=generation.required_decoder is not None,
        )
        call = VllmCall(self._http, self._reader, request, generation, shape)
        await self._reader.read(request, generation, shape)
        is_shared = generation.known_by in (KnownBy.EARLIER_TURN, KnownBy.REPEAT)
        for_tokens = generation.prompt_tokens * (2 if is_shared else 6)
        for_fields = _FIELD_BYTES * (len(fields) + len(fields.get("stream_options") or ()))
        call.held_bytes = request.size + for_tokens + for_fields
        return call

    async def _follow_previous_response(self, request: ApiRequest, generation: Generation) -> None:
        previous = request.fields.get("previous_response_id")
        if not previous or not isinstance(previous, str):
            return
        holder = await find_holder(self._http, self._cluster.workers(), previous, request.headers)
        generation.required_decoder = holder.info.id
        prompt = generation.prompt
        earlier = self._ledger.request_named(previous, prompt.tenant, prompt.salt or "")
        turn = earlier and self._ledger.turns.of_request(earlier.id)
        if (
            earlier
            and earlier.model == self._cluster.model
            and turn
            and turn.prefixes.sharing == prompt
        ):
            generation.earlier_id = turn.request_id
            expect_turn(generation, turn, 0)

    async def tokens_of(
        self, path: str, fields: Json, sharing: Prompt, headers: dict[str, str]
    ) -> list[int]:
        """Have vLLM render the request as it would get it from `prepare`."""
        plain = plain_prompt(path, fields)
        if isinstance(plain, list) or (plain is not None and self._prompts.has_tokenizer):
            return (await self._prompts.tokens_of({"prompt": plain}, sharing)).tolist()
        info = self._cluster.common_info
        served = next(iter(info.aliases), info.model) if info else None
        fields = copy.deepcopy(fields)
        if not any(fields.get(name) for name in _LENGTH_IS_NEEDED_BY):
            fields = one_token_body(path, fields)
        thinking = fields.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        if path == MESSAGES_PATH:  # It refuses an answer that has no room for its thoughts.
            fields.setdefault("max_tokens", budget + 1 if isinstance(budget, int) else 1)
        fields["model"] = sharing.adapter.name if sharing.adapter else served
        if confine(fields, sharing.tenant).media:
            raise bad_request(MEDIA_REFUSAL, "messages", "unsupported_parameter")
        return array(
            "I", await self._renderer.render(path, fields, headers, _CONTROLLERS_RENDER_S)
        ).tolist()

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
        outgoing = Outgoing("POST", request.path, headers, body, str(fields.get("model")))
        del fields  # They may take many times the body's size.
        return await self._forwarder.send(outgoing, pool)

    def _all_workers(self) -> list[Member]:
        return [worker for worker in self._cluster.workers() if not worker.draining]


def _count_choices(fields: Json) -> int:
    prompts = len(fields["prompt"]) if is_batch(fields) else 1
    each = fields.get("n")
    return prompts * (max(each, 1) if isinstance(each, int) else 1)
