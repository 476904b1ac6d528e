"""Finds what a model reads in the body of a completion, a chat, a message or a response.

Sizing needs lengths and shared prefixes, and no engine's exact tokens. So all the APIs are read
alike, and no chat template is applied.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from kvfabric.kv.keys import pack_tokens
from kvfabric.router.api.schema import Json
from kvfabric.router.telemetry.trace_format import Length

_BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code begins its system prompt with this line, which varies. vLLM leaves it out."""
_MEDIA_TYPES = {
    "image", "input_image", "audio", "video", "input_file", "base64", "file",
    "computer_screenshot", "image_generation_call",
}  # fmt: skip
_MEDIA_FIELDS = {
    "image_url", "audio_url", "video_url", "input_audio", "file_data", "blob",
    "image_embeds", "audio_embeds",
}  # fmt: skip
_NOT_READ = {
    "type", "role", "status", "phase", "index", "caller", "is_error", "media_type",
    "id", "call_id", "tool_call_id", "tool_use_id",
    "cache_control", "prompt_cache_breakpoint", "signature", "encrypted_content",
    "annotations", "citations", "logprobs", "provider_specific_fields",
}  # fmt: skip
"""Any other field of a block is prompt, so that a new type of block counts too."""


class Speaker(NamedTuple):
    """Begins the turn of a role."""

    role: str


class Attachment(NamedTuple):
    """An image, a sound or a file, whose bytes say nothing of its tokens."""

    content: bytes


class StoredItem(NamedTuple):
    """Refers to something that only the server has."""

    name: bytes


Part = str | bytes | Speaker | Attachment | StoredItem
"""A prompt is a list of parts. Bytes are packed token ids."""


class LoggedBody(msgspec.Struct):
    """The fields of a request that decide its load, in any of the APIs."""

    model: str | None = None
    cache_salt: str | None = None
    tools: list[Json] | None = None
    functions: list[Json] | None = None
    documents: list[Json] | None = None
    system: str | list[Json] | None = None
    instructions: str | list[Json] | None = None
    messages: list[Json] | None = None
    input: str | list[Json] | None = None
    prompt: str | list[str | int | list[int]] | Json | None = None
    """An object names a template that the server has."""
    conversation: str | Json | None = None
    previous_response_id: str | None = None
    max_completion_tokens: Length | None = None
    max_output_tokens: Length | None = None
    max_tokens: Length | None = None
    truncate_prompt_tokens: int | None = None

    @property
    def output_limit(self) -> int | None:
        """The most tokens that the answer may have."""
        return self.max_completion_tokens or self.max_output_tokens or self.max_tokens or None

    @property
    def is_of_responses(self) -> bool:
        """Whether it is in the Responses API, where a later request may continue it."""
        continues = self.previous_response_id or self.conversation
        return bool(self.input or continues or isinstance(self.prompt, dict))

    def preamble(self) -> Iterator[Part]:
        """Yield what precedes the conversation. A later response inherits none of it."""
        for each in (*(self.tools or ()), *(self.functions or ()), *(self.documents or ())):
            yield _canonical(each).decode()
        if isinstance(self.prompt, dict):
            yield StoredItem(_canonical(self.prompt))
        if system := self.system or self.instructions:
            yield from parts_of_items([{"role": "system", "content": system}])

    def prompts(self) -> list[list[Part]]:
        """Return the rest of each prompt. Only a batch of completions has several."""
        items = self.messages or self.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if items or self.is_of_responses:
            stored = [StoredItem(_canonical([self.conversation]))] if self.conversation else []
            return [[*stored, *parts_of_items(items or [])]]
        if self.prompt is None or self.prompt == []:
            raise ValueError("its request has neither `messages`, an `input` nor a `prompt`")
        if isinstance(self.prompt, str) or any(isinstance(each, int) for each in self.prompt):
            return [[_completion(self.prompt)]]
        return [[_completion(each)] for each in self.prompt]


def _completion(prompt: Any) -> Part:
    try:
        return prompt if isinstance(prompt, str) else pack_tokens(prompt)
    except (TypeError, OverflowError):
        raise ValueError("its prompt is neither text nor a list of token ids") from None


def parts_of_items(items: list[Json]) -> Iterator[Part]:
    """Yield the parts of a chat's messages, or of a response's items."""
    speaking = None
    for item in items:
        kind = str(item.get("type") or "")
        if kind == "item_reference" or item.keys() == {"id"}:
            yield StoredItem(_canonical([item.get("id")]))
            continue
        role = str(item.get("role") or ("tool" if kind.endswith("_output") else "assistant"))
        if role != speaking:
            speaking = role
            yield Speaker(role)
        if role == "system":
            yield from map(_without_billing_header, parts_in(item.get("content")))
        elif item.get("role"):
            reasoning = item.get("reasoning") or item.get("reasoning_content")
            calls = item.get("tool_calls") or item.get("function_call")
            read = item.get("name"), reasoning, item.get("content"), calls, item.get("tools")
            yield from parts_in(list(read))
        else:
            yield from parts_in(item)


def parts_in(content: Any) -> Iterator[Part]:
    """Yield the parts of a text, a block or a list of them, however deep they lie."""
    if isinstance(content, list):
        for each in content:
            yield from parts_in(each)
    elif isinstance(content, dict):
        yield from _parts_of_block(content)
    elif content is not None:
        yield str(content)


def _parts_of_block(block: Json) -> Iterator[Part]:
    kind = str(block.get("type"))
    source = block.get("source")
    is_linked = isinstance(source, dict) and source.get("type") == "url"
    if kind in _MEDIA_TYPES or is_linked or any(block.get(name) for name in _MEDIA_FIELDS):
        yield Attachment(_canonical(block))
    elif kind == "reasoning":
        yield from parts_in(block.get("content") or block.get("summary"))
    elif kind != "redacted_thinking":
        for name in sorted(block.keys() - _NOT_READ):
            value = block[name]
            if name in ("input", "arguments", "tools") and isinstance(value, dict | list):
                yield msgspec.json.encode(value, order="sorted").decode()  # These are no blocks.
            else:
                yield from parts_in(value)


def _without_billing_header(part: Part) -> Part:
    is_header = isinstance(part, str) and part.startswith(_BILLING_HEADER)
    return str(part).partition("\n")[2] if is_header else part


def _canonical(value: Json | list[Any]) -> bytes:
    """Return JSON that depends neither on the order of keys nor on a marker for caching."""
    if isinstance(value, dict):
        value = {name: each for name, each in value.items() if name != "cache_control"}
    return msgspec.json.encode(value, order="sorted")
