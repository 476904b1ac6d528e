"""Continuing a vLLM stream on another decoder, so that the client notices nothing."""

import msgspec

from kvfabric.router.clients.protocol import ApiRequest
from kvfabric.router.schema import COMPLETION_PATH, DEFAULT_COMPLETION_TOKENS, Json

# With any of these, the tokens so far do not say how the answer goes on.
_STATEFUL_FIELDS = (
    "tools", "functions", "response_format", "structured_outputs", "stop", "logprobs", "echo",
    "prompt_logprobs", "use_beam_search", "presence_penalty", "frequency_penalty", "min_tokens",
    "suffix", "bad_words",
)  # fmt: skip
_KEPT_FIELDS = (
    "model", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", "stop_token_ids",
    "repetition_penalty", "logit_bias", "skip_special_tokens", "cache_salt", "priority",
)  # fmt: skip
_IDENTITY_FIELDS = ("id", "object", "created")


def is_batch(fields: Json) -> bool:
    """Tell whether a completion request has several prompts."""
    prompt = fields.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def is_resumable(fields: Json) -> bool:
    """Tell whether the prompt's tokens and the answer's tokens so far are all of its state."""
    has_one_choice = fields.get("n") in (None, 1) and not is_batch(fields)
    is_stateful = any(fields.get(name) for name in _STATEFUL_FIELDS)
    # For a completion, 0 asks for the log probability of the chosen token.
    has_logprobs = fields.get("logprobs") is not None and fields["logprobs"] is not False
    # Media come in parts such as `image_url`, and token ids do not carry them.
    has_media = b'_url"' in msgspec.json.encode(fields.get("messages"))
    return has_one_choice and not (is_stateful or has_logprobs or has_media)


class Resumption:
    """Remembers the tokens that the client has, so that another decoder can go on from them.

    That decoder gets a plain completion whose prompt ends in those tokens. Its chunks are then made
    to look like those of the first request.
    """

    def __init__(self, request: ApiRequest) -> None:
        self.is_possible = True
        """Turns false once the answer has shown state that tokens do not carry."""
        self._request = request
        self._is_chat = "messages" in request.fields
        self._identity: Json | None = None
        """The fields that name the answer, as the first chunk had them."""
        self._prompt_tokens: list[int] = []
        self._sent_tokens: list[int] = []
        self._resumed_at = 0
        """How many of the sent tokens came from attempts before this one."""

    def begin_attempt(self) -> tuple[str, Json]:
        """Return the path and the body of a request for what the client still lacks."""
        fields = self._request.fields
        self._resumed_at = len(self._sent_tokens)
        if not self._sent_tokens:
            return self._request.path, fields | {"return_token_ids": True}
        body = {name: fields[name] for name in _KEPT_FIELDS if name in fields}
        body["prompt"] = self._prompt_tokens + self._sent_tokens
        body["max_tokens"] = self._tokens_left()
        body["return_token_ids"] = True
        return COMPLETION_PATH, body

    def follow(self, chunk: Json) -> None:
        """Note the tokens of vLLM's chunk, and change it into the chunk that the client expects."""
        if self._identity is None:
            self._identity = {name: chunk.get(name) for name in _IDENTITY_FIELDS}
        chunk.update(self._identity)
        if self._resumed_at:
            self._hide_resumption(chunk)
        if not chunk.get("choices"):
            return

        choice = chunk["choices"][0]
        if not self._prompt_tokens:
            holder = chunk if self._is_chat else choice
            self._prompt_tokens = holder.get("prompt_token_ids") or []
        # The finishing chunk is held back, so the client lacks its tokens if the attempt fails.
        if not choice.get("finish_reason"):
            self._sent_tokens += choice.get("token_ids") or []
        if choice.get("delta", {}).get("reasoning"):
            self.is_possible = False
        if not self._request.fields.get("return_token_ids"):
            chunk.pop("prompt_token_ids", None)
            choice.pop("prompt_token_ids", None)
            choice.pop("token_ids", None)

    def _tokens_left(self) -> int | None:
        """Return how many more tokens the client asked for, or None if it set no limit."""
        fields = self._request.fields
        default = None if self._is_chat else DEFAULT_COMPLETION_TOKENS
        limit = fields.get("max_completion_tokens") or fields.get("max_tokens", default)
        return None if limit is None else int(limit) - len(self._sent_tokens)

    def _hide_resumption(self, chunk: Json) -> None:
        for choice in chunk.get("choices") or []:
            choice.pop("prompt_token_ids", None)
            if self._is_chat:
                choice["delta"] = {"content": choice.pop("text")}
        usage = chunk.get("usage")
        if usage:
            usage["prompt_tokens"] -= self._resumed_at
            usage["completion_tokens"] += self._resumed_at
