"""The tokens of a prompt, however a request gives it."""

from collections.abc import Sequence
from typing import Any

import msgspec

from kvfabric.canonical import canonicalize
from kvfabric.control.messages import Count
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.membership import Cluster
from kvfabric.router.schema import ChatMessage, Json
from kvfabric.router.text import Tokenizer


class Prompts:
    """Reads prompts as the workers will. In front of vLLM it may have no tokenizer."""

    def __init__(self, cluster: Cluster, tokenizer: Tokenizer | None, canonical: bool) -> None:
        self._cluster = cluster
        self._tokenizer = tokenizer
        self._canonical = canonical

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. Raises ApiError if it could not be loaded."""
        if self._tokenizer is None:
            raise ApiError(503, "The router has no tokenizer, so give the prompt as tokens.")
        return self._tokenizer

    def as_served(self, fields: Json) -> Json:
        """Return a request's fields as the workers get them, which `--canonicalize` changes."""
        return canonicalize(fields) if self._canonical else fields

    async def tokens_of(self, fields: Json) -> list[int]:
        """Return the tokens that a completion or chat with these fields would have."""
        fields = self.as_served(fields)
        prompt = fields.get("tokens") or fields.get("prompt") or fields.get("messages")
        if not prompt or not isinstance(prompt, str | list):
            raise bad_request("The prompt is empty.", "prompt")
        if isinstance(prompt, list):
            if not fields.get("messages"):
                return _token_ids(prompt)
            prompt = [_for_template(message) for message in prompt]
        context = self._cluster.longest_context
        return await self.tokenizer.encode(prompt, context, fields.get("tools"))

    def text_of(self, tokens: Sequence[int]) -> str:
        """Return the tokens as text to show, or as numbers if there is no tokenizer."""
        if self._tokenizer is None:
            return " ".join(map(str, tokens))
        return self._tokenizer.decode(tokens, keep_special=True)


def _token_ids(prompt: list[Any]) -> list[int]:
    try:
        tokens: list[int] = msgspec.convert(prompt, list[Count])
    except msgspec.ValidationError:
        raise bad_request("A prompt is text, or one list of token ids.", "prompt") from None
    return tokens


def _for_template(message: Any) -> Any:
    try:
        return msgspec.convert(message, ChatMessage).for_template()
    except msgspec.ValidationError:
        return message  # it has tool calls or media, which only vLLM takes
