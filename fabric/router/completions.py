"""From an OpenAI request to a generation, and from its tokens to OpenAI responses."""

import contextlib
import secrets
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from kvfabric.control.messages import Prompt, Sampling
from kvfabric.router.cluster import Cluster
from kvfabric.router.errors import ApiError, invalid
from kvfabric.router.flow import Flow
from kvfabric.router.generation import Generation
from kvfabric.router.prompts import Prompts
from kvfabric.router.requests import ChatBody, CompletionBody
from kvfabric.router.text import TextStream, too_long

DEFAULT_COMPLETION_TOKENS = 16

Json = dict[str, Any]


class Completions:
    def __init__(self, cluster: Cluster, flow: Flow, prompts: Prompts) -> None:
        self._cluster, self._flow, self._prompts = cluster, flow, prompts

    async def answer(
        self, body: CompletionBody | ChatBody, generation: Generation
    ) -> AsyncGenerator[Json, None]:
        """The chunks of a stream, or else the one whole response."""
        shape = _Shape(body, generation, self._cluster.model)
        before = generation.prompt.tokens if isinstance(body, CompletionBody) else []
        stream = TextStream(self._prompts.tokenizer, before, body.stops)
        pieces = []
        async with contextlib.aclosing(self._flow.generate(generation)) as tokens:
            async for token in tokens:
                pieces.append(stream.push(token, last=generation.finish is not None))
                if stream.stopped:
                    generation.finish = "stop"
                if generation.finish:
                    break
                if body.stream:
                    yield shape.response(pieces[-1], [token])
        if not body.stream:
            yield shape.response("".join(pieces), generation.tokens) | shape.totals()
        elif body.stream_options and body.stream_options.include_usage:
            yield shape.response(pieces[-1], generation.tokens[-1:])
            yield shape.head() | {"choices": []} | shape.totals()
        else:
            yield shape.response(pieces[-1], generation.tokens[-1:]) | shape.totals()

    async def prepare(self, body: CompletionBody | ChatBody, tenant: str | None) -> Generation:
        decoders = [worker.info for worker in self._cluster.workers("decode", "both")]
        if not decoders:
            raise ApiError(503, "No decode worker has joined the router yet.")
        context = max(info.context for info in decoders)
        if isinstance(body, ChatBody):
            messages = [message.for_template() for message in body.messages]
            tokens = await self._prompts.tokenizer.encode(messages, context)
            max_tokens = body.max_completion_tokens or body.max_tokens
        else:
            if not (prompt := body.single_prompt()):
                raise invalid("The prompt is empty.", "prompt")
            if isinstance(prompt, str):
                prompt = await self._prompts.tokenizer.encode(prompt, context)
            tokens = prompt
            max_tokens = body.max_tokens or min(DEFAULT_COMPLETION_TOKENS, context - len(tokens))
        max_tokens = max(max_tokens or context - len(tokens), 1)
        if len(tokens) + max_tokens > context:
            size = f"the request needs {len(tokens)} for the prompt and {max_tokens} for the answer"
            raise too_long(size, context)
        if not tokens:
            raise invalid("The prompt is empty once tokenized.", "prompt")
        if min(tokens) < 0 or max(tokens) >= decoders[0].vocabulary:
            raise invalid(f"Token ids must lie from 0 to {decoders[0].vocabulary - 1}.", "prompt")
        seed = secrets.randbits(63) if body.seed is None else body.seed
        return Generation(
            f"{'chatcmpl' if isinstance(body, ChatBody) else 'cmpl'}-{secrets.token_hex(12)}",
            Prompt(tokens, body.cache_salt, tenant, body.allow_lossy_cache),
            Sampling(max_tokens, body.temperature, body.top_p, seed, body.ignore_eos),
        )


class _Shape:
    def __init__(self, body: CompletionBody | ChatBody, generation: Generation, model: str) -> None:
        self._body, self._generation, self._model = body, generation, model
        self._is_chat = isinstance(body, ChatBody)
        self._created = int(time.time())
        self._is_first = True

    def head(self) -> Json:
        chat_kind = "chat.completion.chunk" if self._body.stream else "chat.completion"
        return {
            "id": self._generation.id,
            "object": chat_kind if self._is_chat else "text_completion",
            "created": self._created,
            "model": self._model,
        }

    def response(self, text: str, tokens: list[int]) -> Json:
        choice: Json = {"index": 0, "logprobs": None, "finish_reason": self._generation.finish}
        response = self.head() | {"choices": [choice]}
        if self._is_chat:
            role = {"role": "assistant"} if self._is_first else {}
            choice["delta" if self._body.stream else "message"] = role | {"content": text}
        else:
            choice["text"] = text
        if self._body.return_token_ids:
            choice["token_ids"] = tokens
            if self._is_first:  # where vLLM puts them
                holder = response if self._is_chat else choice
                holder["prompt_token_ids"] = self._generation.prompt.tokens
        self._is_first = False
        return response

    def totals(self) -> Json:
        generation = self._generation
        prompt, completion = len(generation.prompt.tokens), len(generation.tokens)
        return {
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
            },
            "kvfabric": msgspec.to_builtins(generation.receipt()),
        }
