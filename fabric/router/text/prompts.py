"""The router's own tokens of a prompt: a completion's, or a chat's for the built-in engine."""

from array import array
from collections.abc import Sequence
from typing import Any

from kvfabric.canonical import canonicalize
from kvfabric.control.routing import Prompt
from kvfabric.kv.keys import pack_tokens
from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.text.rendering import message_for_template, rendering_of
from kvfabric.router.text.tokenizer import Tokenizer
from kvfabric.router.workers.cluster import Cluster


class Prompts:
    """Tokenizes prompts for one model. In front of vLLM it may have no tokenizer."""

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

    @property
    def has_tokenizer(self) -> bool:
        """Whether the model's tokenizer could be loaded."""
        return self._tokenizer is not None

    async def tokens_of(self, fields: Json, sharing: Prompt) -> "array[int]":
        """Return the tokens of a request's `prompt` or `messages`."""
        prompt = only_one(fields.get("prompt")) or fields.get("messages")
        if not prompt or not isinstance(prompt, str | list):
            raise bad_request("The prompt is empty.", "prompt")
        if isinstance(prompt, list):
            if not fields.get("messages"):
                return _token_ids(prompt)
            prompt = [message_for_template(message) for message in prompt]
        owner = sharing.tenant, hash(sharing.salt)  # A salt may be very long.
        context = self._cluster.longest_context
        return await self.tokenizer.encode_packed(prompt, context, rendering_of(fields), owner)

    def text_of(self, tokens: Sequence[int]) -> str:
        """Return the tokens as text to show, or as numbers if there is no tokenizer."""
        if self._tokenizer is None:
            return " ".join(map(str, tokens))
        return self._tokenizer.decode(tokens, keep_special=True)


def only_one(prompt: Any) -> Any:
    """Return the prompt itself, if a client has sent it as a batch of one."""
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        return prompt[0]
    return prompt


def _token_ids(prompt: list[Any]) -> "array[int]":
    try:
        return array("I", pack_tokens(prompt))
    except (TypeError, OverflowError):
        raise bad_request("A prompt is text, or one list of token ids.", "prompt") from None
