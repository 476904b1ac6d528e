"""The bodies of OpenAI requests. What we cannot honour is refused, never ignored."""

import codecs
import re
from itertools import chain
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from kvfabric.router.errors import bad_request

COMPLETION_PATH = "/v1/completions"
CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"
AUDIO_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
DEFAULT_COMPLETION_TOKENS = 16
MAX_STOPS = 16
MAX_NESTING = 100
_CONTAINERS = frozenset((dict, list))

Json = dict[str, Any]

Positive = Annotated[int, Meta(ge=1, lt=1 << 31)]
StopText = Annotated[str, Meta(min_length=1, max_length=256)]

# Clients send these whether or not the user asked. With these values they change nothing.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "repetition_penalty": (1, 1.0),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "suffix": ("",),
    "store": (False,),
    "tools": ([],),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
}

RETENTION_FIELDS = frozenset((
    "session_id", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
    "cache_control", "kv_hints",
))  # fmt: skip
SERVING_FIELDS = RETENTION_FIELDS | frozenset((
    "model", "stream", "stream_options", "max_tokens", "max_completion_tokens", "min_tokens",
    "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "n", "best_of",
    "echo", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias",
    "logprobs", "top_logprobs", "prompt_logprobs", "suffix", "store", "metadata", "user",
    "tool_choice", "parallel_tool_calls", "response_format", "structured_outputs", "modalities",
    "service_tier", "priority", "ignore_eos", "bad_words", "allowed_token_ids", "return_token_ids",
    "skip_special_tokens", "include_reasoning", "spaces_between_special_tokens",
    "allow_lossy_cache", "max_output_tokens", "stop_sequences", "background", "include",
    "safety_identifier", "client_metadata",
))  # fmt: skip
"""The usual fields of the APIs' requests that, as a rule, leave a prompt's tokens as they are."""
ENGINES_PROMPT_FIELDS = (
    "input", "instructions", "system", "thinking", "reasoning", "reasoning_effort", "output_config",
    "truncation", "truncate_prompt_tokens", "truncation_side", "chat_template", "text",
)  # fmt: skip
"""These shape a prompt in ways that only vLLM knows."""


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The base of the objects in a request, which refuse a field that they do not know."""


class StreamOptions(Strict):
    """The `stream_options` of a request."""

    include_usage: bool = False


class TextPart(Strict):
    """One part of a message whose content is a list."""

    type: Literal["text"]
    text: str


class ChatMessage(Strict):
    """A message of a chat that holds nothing but text."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None


class GenerationBody(Strict, kw_only=True):
    """The fields that the built-in engine honours in both completions and chats."""

    model: str | None = None
    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    stop: StopText | Annotated[list[StopText], Meta(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    allow_lossy_cache: bool = False
    ignore_eos: bool = False
    return_token_ids: bool = False
    user: str | None = None
    """Identifies the end user to the operator. By OpenAI's definition it affects no output."""

    @property
    def stops(self) -> list[str]:
        """The stop strings, whether the request gave one or a list."""
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionBody(GenerationBody, kw_only=True):
    """A request to `/v1/completions`."""

    prompt: str | list[int | str | list[int]]

    def single_prompt(self) -> str | list[int]:
        """Return the prompt as text or token ids. A batch of more than one is refused."""
        if isinstance(self.prompt, str):
            return self.prompt
        if len(self.prompt) == 1 and not isinstance(self.prompt[0], int):
            return self.prompt[0]
        tokens = [token for token in self.prompt if isinstance(token, int)]
        if len(tokens) != len(self.prompt):
            message = "A batch of prompts is not supported. Send a request for each."
            raise bad_request(message, "prompt")
        return tokens


class ChatBody(GenerationBody, kw_only=True):
    """A request to `/v1/chat/completions`."""

    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None


BodyType = TypeVar("BodyType", bound=GenerationBody)
Converted = TypeVar("Converted")


def parse_json(data: bytes) -> Json:
    """Decode a request's body, which must be a JSON object of modest depth."""
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        rule = "It must be UTF-8, and have no NaN or Infinity."
        raise bad_request(f"The request body is not valid JSON: {error}. {rule}") from None
    if not isinstance(fields, dict):
        raise bad_request("The request body must be a JSON object.")
    could_be_too_deep = _count(b"[", data) + _count(b"{", data) > MAX_NESTING
    if could_be_too_deep and _is_too_deep(fields):
        raise bad_request(f"The request body nests deeper than {MAX_NESTING} levels.")
    return fields


def _count(bracket: bytes, data: bytes) -> int:
    """Count up to just over `MAX_NESTING`. `bytes.count` would look at each byte, and slowly."""
    count = position = 0
    while count <= MAX_NESTING and (position := data.find(bracket, position) + 1):
        count += 1
    return count


def _is_too_deep(fields: Json) -> bool:
    containers: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        values = chain.from_iterable(
            each.values() if type(each) is dict else each for each in containers
        )
        nested = [value for value in values if type(value) in _CONTAINERS]
        if not nested:
            return False
        containers = nested
    return True


def convert(fields: Json, kind: type[Converted]) -> Converted:
    """Make a record of a request's fields, or raise an ApiError that names the wrong one."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise bad_request(f"Invalid request: {str(error)[:300]}", _parameter_in(error)) from None


def parse_body(fields: Json, kind: type[BodyType]) -> BodyType:
    """Check the fields of a request to the built-in engine. A refusal names the parameter."""
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields.keys() - set(kind.__struct_fields__):
        _refuse_unless_harmless(name, fields.pop(name))
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_without_empty_fields(message) for message in fields["messages"]]
    body = convert(fields, kind)
    if body.stream_options and not body.stream:
        raise bad_request("stream_options needs stream to be true.", "stream_options")
    return body


def _refuse_unless_harmless(name: str, value: object) -> None:
    harmless = _HARMLESS.get(name, ())
    # The types are compared too, because 0 == False.
    if any(type(value) is type(each) and value == each for each in harmless):
        return
    exception = f", except as {msgspec.json.encode(harmless[0]).decode()}" if harmless else ""
    message = f"The parameter {name[:100]!r} is not supported{exception}."
    raise bad_request(message, name[:100], "unsupported_parameter")


def _without_empty_fields(message: object) -> object:
    """Drop the null `refusal` and empty `tool_calls` of a reply that a client has sent back."""
    if not isinstance(message, dict):
        return message
    return {name: value for name, value in message.items() if value not in (None, [])}


def _parameter_in(error: msgspec.ValidationError) -> str | None:
    """Find the top-level field that msgspec's message names, as a path or as a missing field."""
    match = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
    if match is None:
        return None
    return match[1] or match[2]
