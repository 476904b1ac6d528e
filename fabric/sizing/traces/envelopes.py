"""Finds the request, the time and the response in a line that a proxy or a client has logged."""

import contextlib
import re
from typing import Any

import msgspec

from kvfabric.router.api.schema import Json
from kvfabric.router.telemetry.trace_format import Length

_TIME_FIELDS = ("timestamp", "time", "start_time", "created", "created_at")
_GENERATING_ROUTE = re.compile(r"/(completions|messages|responses)/?($|[?\s])")
_EVENT = re.compile(r"^data:(.*)", re.MULTILINE)


class LoggedUsage(msgspec.Struct):
    """The counts that the server has reported, by the names of any of the APIs."""

    prompt_tokens: Length | None = None
    completion_tokens: Length | None = None
    input_tokens: Length | None = None
    output_tokens: Length | None = None
    cache_read_input_tokens: Length | None = None
    cache_creation_input_tokens: Length | None = None

    @property
    def input_length(self) -> int | None:
        """The whole prompt. Anthropic's `input_tokens` are only those past the cached ones."""
        thirds = self.input_tokens, self.cache_read_input_tokens, self.cache_creation_input_tokens
        return self.prompt_tokens or sum(each or 0 for each in thirds) or None

    @property
    def output_length(self) -> int | None:
        """The whole answer, with its reasoning."""
        return self.output_tokens if self.completion_tokens is None else self.completion_tokens


class Envelope:
    """One line of a log. It may be the bare body. A property raises ValueError if it is bad."""

    def __init__(self, line: Json) -> None:
        self._request = _layers(line, "request", "body")
        self._response = _layers(line, "response", "body")
        self.body = self._request[-1]

    @property
    def generates(self) -> bool:
        """Whether it asks for an answer, and not for embeddings or a count of tokens, say."""
        url = _find(self._request, "url")
        if isinstance(url, str):
            return _GENERATING_ROUTE.search(url) is not None
        return "encoding_format" not in self.body

    @property
    def vendor(self) -> str:
        """Whose API it is in. A body of Messages may look like a chat, and is then called one."""
        has_its_usage = "messages" in self.body and self.usage.input_tokens is not None
        has_its_route = "/messages" in str(_find(self._request, "url"))
        return "Anthropic" if "system" in self.body or has_its_usage or has_its_route else "OpenAI"

    @property
    def time(self) -> float | str:
        """The time of arrival, as it was written."""
        time = _find(self._request + self._response, *_TIME_FIELDS)
        if isinstance(time, bool) or not isinstance(time, int | float | str):
            raise ValueError(
                f"it has no time of arrival. Give one in any of: {', '.join(_TIME_FIELDS)}."
            )
        return time

    @property
    def usage(self) -> LoggedUsage:
        """The usage, which is empty if none was logged."""
        try:
            return msgspec.convert(_find(self._response, "usage") or {}, LoggedUsage, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"its usage is not valid: {error}") from None

    @property
    def response_id(self) -> str | None:
        """The innermost id, because the line may have one of its own."""
        found = _find(self._response[::-1], "response_id", "id")
        return found if isinstance(found, str) else None

    @property
    def answer(self) -> list[Json]:
        """The messages or items of the answer, if they were logged."""
        response = self._response[-1]
        items = response.get("output")
        if response.get("content"):
            items = [{"role": "assistant", "content": response["content"]}]
        elif isinstance(choices := response.get("choices"), list):
            items = [
                each.get("message") or {"text": each.get("text")} for each in _objects(choices)
            ]
        return _objects(items) if isinstance(items, list) else []


def _layers(line: Json, *names: str) -> list[Json]:
    """Return the line, and the objects that lie one within the other under any of these names."""
    layers = [line]
    for name in names:
        inner = layers[-1].get(name)
        if isinstance(inner, str):  # A proxy may log a body as text.
            inner = msgspec.json.decode(inner) if inner.startswith("{") else _events_in(inner)
        if isinstance(inner, list) and inner:
            inner = _response_of(_objects(inner))
        if isinstance(inner, dict):
            layers.append(inner)
    return layers


def _events_in(stream: str) -> list[Any]:
    events = []
    for data in _EVENT.findall(stream):
        with contextlib.suppress(msgspec.DecodeError):  # It is [DONE], or the client has left.
            events.append(msgspec.json.decode(data))
    return events


def _response_of(events: list[Json]) -> Json:
    """Return what a stream's events say of the response. Anthropic's usage comes in two of them."""
    response: Json = {}
    usage: Json = {}
    for event in events:
        news = event.get("response") or event.get("message") or event
        if isinstance(news, dict):
            response |= {name: news[name] for name in ("id", "output", *_TIME_FIELDS) & news.keys()}
            for counts in _objects([news.get("usage")]):
                usage |= {name: count for name, count in counts.items() if count}
    return response | {"usage": usage}


def _objects(values: list[Any]) -> list[Json]:
    return [value for value in values if isinstance(value, dict)]


def _find(layers: list[Json], *names: str) -> Any:
    """Return the first value that has one of the names, or None."""
    values = (layer.get(name) for layer in layers for name in names)
    return next((value for value in values if value is not None), None)
