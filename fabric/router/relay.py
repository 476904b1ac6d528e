"""Shaping vLLM's completions for a client: the receipt, and a stream that changes decoders."""

from collections.abc import Iterator

import msgspec

from kvfabric.router.generation import Generation
from kvfabric.router.upstream import EngineFailed, Json

# With any of these, the tokens so far do not say how the answer goes on.
_STATEFUL = (
    "tools", "functions", "response_format", "structured_outputs", "stop", "logprobs", "echo",
    "prompt_logprobs", "use_beam_search", "presence_penalty", "frequency_penalty", "min_tokens",
    "suffix", "bad_words",
)  # fmt: skip
_KEPT_ON_RESUMING = (
    "model", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", "stop_token_ids",
    "repetition_penalty", "logit_bias", "skip_special_tokens", "cache_salt", "priority",
)  # fmt: skip


def is_batch(fields: Json) -> bool:
    prompt = fields.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def add_totals(answer: Json, generation: Generation) -> Json:
    if isinstance(usage := answer.get("usage"), dict) and "prompt_tokens" in usage:
        # vLLM would count what was handed over as cached.
        usage["prompt_tokens_details"] = {
            **(usage.get("prompt_tokens_details") or {}),
            "cached_tokens": generation.cached_tokens,
        }
    return answer | {"kvfabric": msgspec.to_builtins(generation.receipt())}


class Relay:
    """One client's stream of completion chunks, over one or more attempts."""

    def __init__(self, path: str, fields: Json, generation: Generation) -> None:
        self._path, self._fields, self._generation = path, fields, generation
        options = fields.get("stream_options")
        self._options = options if isinstance(options, dict) else {}
        self._is_chat = "messages" in fields
        self.can_resume = (
            fields.get("n") in (None, 1)
            and not is_batch(fields)
            and not any(fields.get(name) for name in _STATEFUL)
            and fields.get("logprobs") in (None, False)
            and not (self._is_chat and b'_url"' in msgspec.json.encode(fields["messages"]))
        )
        self._head: Json = {}
        self._prompt: list[int] = []
        self._resumed_at = 0
        self._ending: Json | None = None
        self._usage: Json | None = None

    def next_request(self) -> tuple[str, Json]:
        ours = {"stream": True, "stream_options": self._options | {"include_usage": True}}
        tokens, fields = self._generation.tokens, self._fields
        self._resumed_at, self._ending = len(tokens), None
        if not tokens:
            return self._path, fields | ours | (
                {"return_token_ids": True} if self.can_resume else {}
            )
        limit = fields.get("max_completion_tokens") or fields.get("max_tokens")
        limit = limit or (None if self._is_chat or "max_tokens" in fields else 16)
        return "/v1/completions", {
            **{name: fields[name] for name in _KEPT_ON_RESUMING if name in fields},
            **ours,
            "prompt": self._prompt + tokens,
            "max_tokens": limit and limit - len(tokens),
            "return_token_ids": True,
        }

    def push(self, chunk: Json) -> Iterator[Json]:
        """Chunks for the client. The one that ends a choice waits, as it may be the last."""
        if "error" in chunk:
            raise EngineFailed(str(chunk["error"])[:300])
        if self._head and chunk.get("id") != self._head["id"]:
            if self._resumed_at:
                self._disguise(chunk)
            chunk |= self._head
        self._head = self._head or {name: chunk.get(name) for name in ("id", "object", "created")}
        if not chunk.get("choices"):
            self._usage = chunk
            return
        if self._ending:
            yield self._ending
        is_ending = any(choice.get("finish_reason") for choice in chunk["choices"])
        if self.can_resume:
            self._follow(chunk, is_ending)
        self._ending = chunk if is_ending else None
        if not is_ending:
            yield chunk

    def _follow(self, chunk: Json, is_ending: bool) -> None:
        choice = chunk["choices"][0]
        self._prompt = (
            self._prompt or chunk.get("prompt_token_ids") or choice.get("prompt_token_ids") or []
        )
        if not is_ending:
            self._generation.tokens += choice.get("token_ids") or []
        if choice.get("delta", {}).get("reasoning"):
            self.can_resume = False
        if not self._fields.get("return_token_ids"):
            for holder in (chunk, choice):
                holder.pop("prompt_token_ids", None)
                holder.pop("token_ids", None)

    def _disguise(self, chunk: Json) -> None:
        """Makes a chunk of the resumed completion look like one of the original request."""
        for choice in chunk.get("choices") or []:
            choice.pop("prompt_token_ids", None)
            if self._is_chat:
                choice["delta"] = {"content": choice.pop("text")}
        if usage := chunk.get("usage"):
            usage["prompt_tokens"] -= self._resumed_at
            usage["completion_tokens"] += self._resumed_at

    def end(self) -> Iterator[Json]:
        if self._ending is None or self._usage is None:
            raise EngineFailed("its stream ended early")
        if self._options.get("include_usage"):
            yield self._ending
            yield add_totals(self._usage, self._generation)
        else:
            yield add_totals(self._ending | {"usage": self._usage["usage"]}, self._generation)
