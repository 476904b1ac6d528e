"""Checking and tokenizing requests for the built-in engine, which knows only token ids."""

import secrets
import time
from collections.abc import Hashable

import msgspec

from kvfabric.control.routing import Prompt, Sampling
from kvfabric.router.api.schema import (
    CHAT_PATH,
    COMPLETION_PATH,
    DEFAULT_COMPLETION_TOKENS,
    ENGINES_PROMPT_FIELDS,
    RETENTION_FIELDS,
    ChatBody,
    CompletionBody,
    Json,
    parse_body,
)
from kvfabric.router.engines.builtin.call import BuiltinCall
from kvfabric.router.engines.builtin.formatter import Formatter
from kvfabric.router.engines.protocol import ApiRequest, ForwardedRequest
from kvfabric.router.errors import ApiError, bad_request, context_exceeded, unknown_model
from kvfabric.router.generation import Generation
from kvfabric.router.http.exchange import Response
from kvfabric.router.sessions.retention import retention_of
from kvfabric.router.text.prompts import Prompts
from kvfabric.router.text.rendering import message_for_template
from kvfabric.router.text.stream import TextStream
from kvfabric.router.workers.cluster import Cluster

_BYTES_IN_A_LIST = 46
"""A token takes this much as a Python number, with its packed copy and its hints."""


class BuiltinClient:
    """The `EngineClient` of the built-in engine. It does all the work of an OpenAI server."""

    def __init__(self, cluster: Cluster, prompts: Prompts) -> None:
        self._cluster = cluster
        self._prompts = prompts
        self._start_time = int(time.time())

    async def prepare(self, request: ApiRequest) -> BuiltinCall:
        """Check the request against what the decoders can do, and tokenize its prompt."""
        retention = retention_of(request.fields, request.headers)
        request.fields = {
            name: value for name, value in request.fields.items() if name not in RETENTION_FIELDS
        }
        body = self._parse(request)
        decoders = [worker.info for worker in self._cluster.decoders()]
        if not decoders:
            raise ApiError(503, "No decode worker has joined the router yet.")
        context = max(info.context for info in decoders)
        tokens = await self._tokenize(body, context, (request.tenant, str(body.cache_salt)))
        max_tokens = _max_tokens(body, len(tokens), context)
        _check_tokens(tokens, decoders[0].vocabulary)

        is_chat = isinstance(body, ChatBody)
        request_id = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        prompt = Prompt(tokens, body.cache_salt, request.tenant, body.allow_lossy_cache)
        generation = Generation(request_id, prompt, max_tokens, request.arrival_time)
        generation.retention = retention
        # Every attempt uses the same seed, so a resumed answer is the one that was begun.
        seed = secrets.randbits(63) if body.seed is None else body.seed
        sampling = Sampling(max_tokens, body.temperature, body.top_p, seed, body.ignore_eos)
        # A completion continues the prompt's text, but a chat reply is a text of its own.
        text = TextStream(self._prompts.tokenizer, [] if is_chat else tokens, body.stops)
        formatter = Formatter(body, generation, self._cluster.model)
        call = BuiltinCall(generation, sampling, text, formatter)
        call.held_bytes = 2 * request.size + _BYTES_IN_A_LIST * len(tokens)
        return call

    async def tokens_of(
        self, path: str, fields: Json, sharing: Prompt, headers: dict[str, str]
    ) -> list[int]:
        """Tokenize a completion or a chat."""
        for name in ENGINES_PROMPT_FIELDS:
            if fields.get(name) is not None:
                message = f"The built-in engine takes no request with `{name}`. vLLM workers do."
                raise bad_request(message, name, "unsupported_parameter")
        return (await self._prompts.tokens_of(fields, sharing)).tolist()

    async def list_models(self, headers: dict[str, str]) -> list[Json]:
        """Describe the one model that the cluster serves."""
        contexts = [worker.info.context for worker in self._cluster.decoders()]
        card = {
            "id": self._cluster.model,
            "object": "model",
            "created": self._start_time,
            "owned_by": "kvfabric",
            "max_model_len": max(contexts, default=None),
        }
        return [card]

    async def forward(self, request: ForwardedRequest) -> Response:
        """Refuse the request: this engine serves only completions."""
        raise _not_served(request.path)

    def _parse(self, request: ApiRequest) -> CompletionBody | ChatBody:
        if request.path not in (COMPLETION_PATH, CHAT_PATH):
            raise _not_served(request.path)
        model = request.fields.get("model")
        if model not in (None, self._cluster.model):
            raise unknown_model(model, self._cluster.model)
        if request.path == CHAT_PATH:
            return parse_body(request.fields, ChatBody)
        return parse_body(request.fields, CompletionBody)

    async def _tokenize(
        self, body: CompletionBody | ChatBody, context: int, owner: Hashable
    ) -> list[int]:
        if isinstance(body, ChatBody):
            messages = [message_for_template(each) for each in msgspec.to_builtins(body.messages)]
            return await self._prompts.tokenizer.encode(messages, context, owner=owner)
        prompt = body.single_prompt()
        if not prompt:
            raise bad_request("The prompt is empty.", "prompt")
        if isinstance(prompt, str):
            return await self._prompts.tokenizer.encode(prompt, context, owner=owner)
        return prompt


def _not_served(path: str) -> ApiError:
    return ApiError(404, f"The built-in engine does not serve {path}. vLLM workers do.")


def _max_tokens(body: CompletionBody | ChatBody, prompt_tokens: int, context: int) -> int:
    """Return the limit on the answer's length, and refuse one that the context has no room for."""
    room = max(context - prompt_tokens, 1)
    if isinstance(body, ChatBody):
        max_tokens = body.max_completion_tokens or body.max_tokens or room
    else:
        max_tokens = body.max_tokens or min(DEFAULT_COMPLETION_TOKENS, room)
    if prompt_tokens + max_tokens > context:
        size = f"the request needs {prompt_tokens} for the prompt and {max_tokens} for the answer"
        raise context_exceeded(size, context)
    return max_tokens


def _check_tokens(tokens: list[int], vocabulary: int) -> None:
    if not tokens:
        raise bad_request("The prompt is empty once tokenized.", "prompt")
    if min(tokens) < 0 or max(tokens) >= vocabulary:
        raise bad_request(f"Token ids must lie from 0 to {vocabulary - 1}.", "prompt")
