"""The tokens of a prompt, however a request gives it."""

from array import array
from collections.abc import Sequence
from typing import Any

from kvfabric.canonical import canonicalize
from kvfabric.kv.keys import pack_tokens, shared_length
from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError, bad_request
from kvfabric.router.text.rendering import message_for_template, rendering_of
from kvfabric.router.text.tokenizer import Tokenizer
from kvfabric.router.workers.cluster import Cluster

_UNLIKE_QUESTIONS = ("Why?", "1")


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

    @property
    def takes_late_system(self) -> bool:
        """Whether the chat template takes a system message that is not the first."""
        return self._tokenizer is not None and self._tokenizer.takes_late_system

    async def tokens_of(self, fields: Json, tenant: str | None = None) -> "array[int]":
        """Return the tokens of a completion or chat that the workers get with these fields."""
        prompt = fields.get("tokens") or _only_one(fields.get("prompt")) or fields.get("messages")
        if not prompt or not isinstance(prompt, str | list):
            raise bad_request("The prompt is empty.", "prompt")
        context = self._cluster.longest_context
        rendering = rendering_of(fields)
        if isinstance(prompt, list):
            if not fields.get("messages"):
                return rendering.truncate(_token_ids(prompt), context)
            prompt = [message_for_template(message) for message in prompt]
        owner = tenant, hash(str(fields.get("cache_salt")))  # A salt may be very long.
        return await self.tokenizer.encode_packed(prompt, context, rendering, owner)

    async def prefix_of(self, fields: Json, tenant: str | None = None) -> list[int]:
        """Return the tokens that a request to the controller names, which may be `as_system`."""
        if not fields.get("as_system"):
            return (await self.tokens_of(self.as_served(fields), tenant)).tolist()
        if not fields.get("prompt"):
            raise bad_request("The prompt is empty.", "prompt")
        # A template may end a lone system message with the generation prompt, or write it only as
        # part of a user's turn. So the prefix is what two whole chats have in common.
        system = {"role": "system", "content": fields["prompt"]}
        chats = []
        for question in _UNLIKE_QUESTIONS:
            messages = [system, {"role": "user", "content": question}]
            chat = self.as_served(fields | {"prompt": None, "messages": messages})
            chats.append(await self.tokens_of(chat, tenant))
        one, other = chats
        return one[: shared_length(one, other)].tolist()

    def text_of(self, tokens: Sequence[int]) -> str:
        """Return the tokens as text to show, or as numbers if there is no tokenizer."""
        if self._tokenizer is None:
            return " ".join(map(str, tokens))
        return self._tokenizer.decode(tokens, keep_special=True)


def _only_one(prompt: Any) -> Any:
    """Return the prompt itself, if a client has sent it as a batch of one."""
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        return prompt[0]
    return prompt


def _token_ids(prompt: list[Any]) -> "array[int]":
    try:
        return array("I", pack_tokens(prompt))
    except (TypeError, OverflowError):
        raise bad_request("A prompt is text, or one list of token ids.", "prompt") from None
