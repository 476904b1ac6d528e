"""Reads a log of OpenAI requests, whose prompts show which prefixes they share."""

import asyncio
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import xxhash

from kvfabric.kv.keys import Key, Scope, block_hints, pack_tokens
from kvfabric.router.api.schema import Json
from kvfabric.router.errors import ApiError
from kvfabric.router.telemetry.trace_format import Length, stride_for
from kvfabric.router.text.rendering import media_in, message_for_template, rendering_of
from kvfabric.router.text.tokenizer import Tokenizer
from kvfabric.sizing.traces.formats import Arrival, Format, coarsened
from kvfabric.sizing.traces.times import Timeline

ASSUMED_OUTPUT_TOKENS = 256
_TIME_FIELDS = ("timestamp", "time", "start_time", "created", "created_at")
_BLOCK_TOKENS = 16
_TOKEN_BYTES = 4
"""A packed token has this size, and so, roughly, has the text of a token of English."""
_ANY_CONTEXT = 1 << 30
_REUSE_ESTIMATED = "Prompts whose reuse is estimated from their text, for want of --tokenizer"
_LENGTH_ESTIMATED = (
    f"Prompts estimated at {_TOKEN_BYTES} bytes a token, for want of a usage or --tokenizer"
)

Prompt = str | list[int] | list[Json]


class _LoggedBody(msgspec.Struct):
    """The fields of a completion or a chat that decide its load."""

    model: str | None = None
    cache_salt: str | None = None
    messages: list[Json] | None = None
    prompt: str | list[str | int | list[int]] | None = None
    max_completion_tokens: Length | None = None
    max_tokens: Length | None = None


class _Usage(msgspec.Struct):
    """The counts that the server has reported."""

    prompt_tokens: Length | None = None
    completion_tokens: Length | None = None


class OpenAILog(Format):
    """Each line of a log has a request's body and its time, and may have its response."""

    name = "OpenAI"

    def __init__(self, tokenizer: str | None) -> None:
        super().__init__()
        self._tokenizer = Tokenizer(tokenizer) if tokenizer else None
        self._runner = asyncio.Runner()  # The router's tokenizer needs an event loop.

    def requests(self, lines: Iterable[str], timeline: Timeline) -> Iterator[Arrival]:
        with self._runner:
            for line in map(msgspec.json.Decoder(Json).decode, lines):
                request = _layers(line, "request", "body")
                response = _layers(line, "response", "body")
                url = _find(request, "url")
                if isinstance(url, str) and "/completions" not in url:
                    self.remarks["Requests to other routes, which are left out"] += 1
                    continue
                time_ms = timeline.place(_time_of(request + response))
                if time_ms is None:
                    continue
                usage = msgspec.convert(_find(response, "usage") or {}, _Usage, strict=False)
                try:
                    yield from self._requests_of(request[-1], usage, time_ms)
                except ApiError as error:
                    raise ValueError(str(error)) from None

    def block_tokens(self, requests: list[Arrival]) -> int:
        return coarsened(_BLOCK_TOKENS, requests)

    def _requests_of(self, fields: Json, usage: _Usage, time_ms: float) -> Iterator[Arrival]:
        """Yield a request for each of a body's prompts. Those of a batch share out its usage."""
        body = msgspec.convert(fields, _LoggedBody, strict=False)
        prompts = _prompts_of(body)
        contents = [self._content_of(prompt, fields) for prompt in prompts]
        all_bytes = max(sum(map(len, contents)), 1)
        tokens_a_byte = usage.prompt_tokens / all_bytes if usage.prompt_tokens else 1 / _TOKEN_BYTES
        root = _root_of(body)
        for prompt, content in zip(prompts, contents, strict=True):
            if self._tokenizer is None and not _is_tokens(prompt):
                self.remarks[_REUSE_ESTIMATED if usage.prompt_tokens else _LENGTH_ESTIMATED] += 1
            hints = block_hints(root, content, _BLOCK_TOKENS)
            stride = stride_for(len(hints))
            yield Arrival(
                time_ms,
                input_length=max(round(len(content) * tokens_a_byte), 1),
                output_length=self._output_length(body, usage, len(prompts)),
                hashes=hints[stride - 1 :: stride],
                hash_tokens=stride * _BLOCK_TOKENS * _TOKEN_BYTES * tokens_a_byte,
            )

    def _content_of(self, prompt: Prompt, fields: Json) -> bytes:
        """Return a prompt's packed tokens, or else its text in the order that a model reads it."""
        if _is_tokens(prompt):
            try:
                return pack_tokens(prompt)  # type: ignore[arg-type]
            except (TypeError, OverflowError):
                raise ValueError("its prompt is neither text nor a list of token ids") from None
        rendering = rendering_of(fields)
        readable = prompt if isinstance(prompt, str) else list(map(message_for_template, prompt))
        if self._tokenizer is not None:
            encoding = self._tokenizer.encode_packed(readable, _ANY_CONTEXT, rendering)
            return self._runner.run(encoding).tobytes()
        if isinstance(readable, str):
            return readable.encode()
        parts = [rendering.tools, rendering.documents]
        parts += [value for message in readable for value in message.values()]
        return b"\n".join(_text_of(part) for part in parts if part)

    def _output_length(self, body: _LoggedBody, usage: _Usage, prompts: int) -> int:
        if usage.completion_tokens is not None:
            return math.ceil(usage.completion_tokens / prompts)
        limit = body.max_completion_tokens or body.max_tokens
        guess = "their max_tokens" if limit else f"{ASSUMED_OUTPUT_TOKENS} tokens"
        self.remarks[f"Answers estimated at {guess}, for want of a usage"] += 1
        return limit or ASSUMED_OUTPUT_TOKENS


def _layers(line: Json, *names: str) -> list[Json]:
    """Return the line, and the objects that lie one within the other under any of these names."""
    layers = [line]
    for name in names:
        inner = layers[-1].get(name)
        if isinstance(inner, str) and inner.startswith("{"):  # A proxy may log a body as text.
            inner = msgspec.json.decode(inner)
        if isinstance(inner, dict):
            layers.append(inner)
    return layers


def _find(layers: list[Json], *names: str) -> Any:
    """Return the outermost value that has one of the names, or None."""
    values = (layer.get(name) for layer in layers for name in names)
    return next((value for value in values if value is not None), None)


def _time_of(layers: list[Json]) -> float | str:
    time = _find(layers, *_TIME_FIELDS)
    if isinstance(time, bool) or not isinstance(time, int | float | str):
        raise ValueError(
            f"it has no time of arrival. Give one in any of: {', '.join(_TIME_FIELDS)}."
        )
    return time


def _prompts_of(body: _LoggedBody) -> list[Any]:
    if body.messages:
        return [body.messages]
    if body.prompt is None or body.prompt == []:
        raise ValueError("its request has neither `messages` nor a `prompt`")
    if isinstance(body.prompt, str) or any(isinstance(each, int) for each in body.prompt):
        return [body.prompt]
    return body.prompt


def _is_tokens(prompt: Prompt) -> bool:
    return isinstance(prompt, list) and not (prompt and isinstance(prompt[0], dict))


def _text_of(part: object) -> bytes:
    return part.encode() if isinstance(part, str) else msgspec.json.encode(part, order="sorted")


def _root_of(body: _LoggedBody) -> Key:
    """Keep apart what the cache does: models, salts, and prompts with different media."""
    media = tuple(xxhash.xxh3_64_hexdigest(_text_of(part)) for part in media_in(body.messages))
    scope = Scope(model=body.model or "", revision="", dtype="", salt=body.cache_salt, media=media)
    return scope.root()
