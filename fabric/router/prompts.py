"""The tokens of a prompt, however a request gives it."""

from collections.abc import Sequence
from typing import Any

import msgspec

from kvfabric.canonical import canonicalize
from kvfabric.control.messages import Count
from kvfabric.router.cluster import Cluster
from kvfabric.router.errors import ApiError, invalid
from kvfabric.router.requests import ChatMessage
from kvfabric.router.text import Tokenizer


class Prompts:
    def __init__(self, cluster: Cluster, tokenizer: Tokenizer | None, canonical: bool) -> None:
        self._cluster, self._loaded, self._canonical = cluster, tokenizer, canonical

    @property
    def tokenizer(self) -> Tokenizer:
        if self._loaded is None:
            raise ApiError(503, "The router has no tokenizer, so give the prompt as tokens.")
        return self._loaded

    def as_served(self, fields: dict[str, Any]) -> dict[str, Any]:
        return canonicalize(fields) if self._canonical else fields

    async def tokens_of(self, fields: dict[str, Any]) -> list[int]:
        """As a completion request with these fields would have them."""
        fields = self.as_served(fields)
        prompt = next((fields[n] for n in ("tokens", "prompt", "messages") if fields.get(n)), None)
        context = max((worker.info.context for worker in self._cluster.workers()), default=1)
        if not prompt or not isinstance(prompt, str | list):
            raise invalid("The prompt is empty.", "prompt")
        if isinstance(prompt, list) and not fields.get("messages"):
            try:
                tokens: list[int] = msgspec.convert(prompt, list[Count])
            except msgspec.ValidationError:
                raise invalid("A prompt is text, or one list of token ids.", "prompt") from None
            return tokens
        if isinstance(prompt, list):
            prompt = [_for_template(message) for message in prompt]
        return await self.tokenizer.encode(prompt, context, fields.get("tools"))

    def text_of(self, tokens: Sequence[int]) -> str:
        if self._loaded is None:
            return " ".join(map(str, tokens))
        return self._loaded.decode(tokens, keep_special=True)


def _for_template(message: Any) -> Any:
    try:
        return msgspec.convert(message, ChatMessage).for_template()
    except msgspec.ValidationError:
        return message  # with tool calls or media, which only vLLM takes
