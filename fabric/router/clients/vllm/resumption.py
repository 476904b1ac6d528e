"""Continuing a vLLM stream on another decoder, so that the client notices nothing."""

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
    "allowed_token_ids",
)  # fmt: skip
# The prompt's tokens say all that these do, or the next attempt sets them itself.
_SPENT_FIELDS = (
    "prompt", "messages", "add_generation_prompt", "continue_final_message", "add_special_tokens",
    "chat_template", "chat_template_kwargs", "truncate_prompt_tokens", "max_tokens", "n", "user",
    "max_completion_tokens", "stream", "stream_options", "return_token_ids", "request_id",
)  # fmt: skip
_KNOWN_FIELDS = {*_STATEFUL_FIELDS, *_KEPT_FIELDS, *_SPENT_FIELDS}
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
    counts = fields.get("logprobs"), fields.get("prompt_logprobs")
    has_logprobs = any(count is not None and count is not False for count in counts)
    has_unknown = any(fields[name] is not None for name in fields.keys() - _KNOWN_FIELDS)
    return has_one_choice and not (is_stateful or has_logprobs or has_unknown or _has_media(fields))


def _has_media(fields: Json) -> bool:
    """Tell whether a message has a part other than text, which token ids do not carry."""
    messages = fields.get("messages")
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("type") != "text":
                return True
    return False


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
