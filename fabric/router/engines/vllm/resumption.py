"""Continuing a vLLM stream on another decoder, so that the client notices nothing.

The next decoder gets the client's request as it was, so no field of it can be lost. Its stream
begins with what the client already has. That part is checked and dropped, and the rest is sent on.

The decoder is also told the tokens so far, and its patch `continuation` goes on from them.
Where that would not be exact, it generates them again, which only a deterministic request survives.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import zstandard

from kvfabric.router.api.schema import COMPLETION_PATH, Json
from kvfabric.router.engines.protocol import ApiRequest
from kvfabric.router.engines.vllm import _events
from kvfabric.router.engines.vllm.upstream import parse_answer
from kvfabric.router.errors import AnswerDiverged

_IDENTITY_FIELDS = ("id", "created")
_PROMPT_FIELDS = ("prompt_token_ids", "prompt_text")
_SENT_FIELDS = ("index", "text", "delta", "token_ids", "logprobs", "finish_reason")

_Part = str | tuple[int, str]
"""Names one text of a choice: its content, its reasoning, or a tool call's name or arguments."""


_EVENTS_A_BATCH = 256
_compressor = zstandard.ZstdCompressor(level=1)


class Transcript:
    """Holds server-sent events, at a few bytes each. It belongs to the event loop.

    Nearly every stream ends without a failure, and so nothing is parsed until one needs it.
    """

    def __init__(self) -> None:
        self._batches: list[bytes] = []
        self._latest: list[bytes] = []

    def add(self, event: bytes) -> None:
        """Keep an event, which ends in its only blank line."""
        self._latest.append(event)
        if len(self._latest) == _EVENTS_A_BATCH:
            self._batches.append(_compressor.compress(b"".join(self._latest)))
            self._latest = []

    def __iter__(self) -> Iterator[bytes]:
        for batch in self._batches:
            yield from zstandard.decompress(batch).split(b"\n\n")[:-1]
        yield from self._latest


class EchoFilter:
    """Drops the prompt's ids from the start of a stream, as they arrive and without parsing them.

    vLLM sends them whenever it is asked for the answer's ids. A long prompt's are a megabyte.
    """

    _OPENING = b'"prompt_token_ids":['

    def __init__(self) -> None:
        self._is_inside = False

    def __call__(self, part: bytes) -> tuple[bytes, bool]:
        """Return what is kept of the next part, and whether the one after it is wanted too."""
        head, start = b"", 0
        if not self._is_inside:
            found = part.find(self._OPENING)
            if found < 0:
                return part, False
            start = found + len(self._OPENING)
            head = part[:start]
        end = part.find(b"]", start)
        self._is_inside = end < 0
        return (head, True) if self._is_inside else (head + part[end:], False)


def is_batch(fields: Json) -> bool:
    """Tell whether a completion request has several prompts."""
    prompt = fields.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


@dataclass
class _Sent:
    """What the client has of one choice."""

    tokens: list[int] = field(default_factory=list)
    texts: dict[_Part, list[str]] = field(default_factory=lambda: defaultdict(list))
    logprobs: int = 0
    calls: set[int] = field(default_factory=set)
    """The indexes of the tool calls whose ids it has."""
    is_finished: bool = False

    def add(self, choice: Json) -> None:
        """Count in the choice of one more chunk."""
        self.tokens += choice.get("token_ids") or ()
        for part, holder, name in _texts_of(choice):
            self.texts[part].append(holder[name])
        self.logprobs += _logprob_count(choice)
        for call in choice.get("delta", {}).get("tool_calls") or ():
            self.calls.add(call["index"])
        self.is_finished = bool(choice.get("finish_reason"))


class _Repeat:
    """Takes what the client has of one choice off the start of a new attempt's stream."""

    def __init__(self, sent: _Sent) -> None:
        self._tokens = _Expected(list(sent.tokens))
        self._texts = {part: _Expected("".join(deltas)) for part, deltas in sent.texts.items()}
        self._logprobs = sent.logprobs
        self._calls = set(sent.calls)
        self._is_finished = sent.is_finished

    def trim(self, choice: Json) -> bool:
        """Cut the repeated part from a chunk's choice, and tell whether anything is left of it."""
        has_text = False
        for part, holder, name in _texts_of(choice):
            if part in self._texts:
                holder[name] = self._texts[part].rest_of(holder[name])
            has_text = has_text or bool(holder[name])
        if choice.get("token_ids"):
            choice["token_ids"] = self._tokens.rest_of(choice["token_ids"])
        self._trim_logprobs(choice)
        self._trim_delta(choice.get("delta", {}))

        is_last = bool(choice.get("finish_reason"))
        lacks_text = any(text.is_pending for text in self._texts.values())
        if ((has_text or is_last) and lacks_text) or (is_last and self._tokens.is_pending):
            raise AnswerDiverged
        is_new = bool(has_text or choice.get("token_ids") or _logprob_count(choice))
        if self._is_finished:
            if is_new:
                raise AnswerDiverged
            return False
        return is_new or is_last or bool(choice.get("delta", {}).get("tool_calls"))

    def _trim_logprobs(self, choice: Json) -> None:
        count = min(self._logprobs, _logprob_count(choice))
        if count:
            self._logprobs -= count
            for column in choice["logprobs"].values():
                if isinstance(column, list):
                    del column[:count]

    def _trim_delta(self, delta: Json) -> None:
        """Drop the role, and the ids that this decoder has made up for calls the client knows."""
        delta.pop("role", None)
        calls = []
        for call in delta.pop("tool_calls", None) or ():
            if call["index"] not in self._calls:
                calls.append(call)
                continue
            function = {name: text for name, text in (call.get("function") or {}).items() if text}
            if function:
                calls.append({"index": call["index"], "function": function})
        if calls:
            delta["tool_calls"] = calls


class _Expected:
    """A text or a list of tokens that must come again, delta by delta."""

    def __init__(self, whole: str | list[int]) -> None:
        self._whole = whole
        self._position = 0

    @property
    def is_pending(self) -> bool:
        """Whether some of it has yet to come."""
        return self._position < len(self._whole)

    def rest_of(self, delta: Any) -> Any:
        """Return what is new in the next delta. Raises AnswerDiverged if the old part differs."""
        expected = self._whole[self._position : self._position + len(delta)]
        if delta[: len(expected)] != expected:
            raise AnswerDiverged
        self._position += len(expected)
        return delta[len(expected) :]


class Resumption:
    """Remembers what the client has of a completion or chat, over all the request's attempts."""

    def __init__(self, request: ApiRequest) -> None:
        self._fields = fields = request.fields
        # Asked for the token ids, vLLM would leave the prompt's text out of an echo.
        is_echo = request.path == COMPLETION_PATH and fields.get("echo")
        self.hides_token_ids = not fields.get("return_token_ids") and not is_echo
        has_one_prompt = not is_batch(fields) and not fields.get("prompt_embeds")
        # Only the engine that has sampled a token knows the version of its weights.
        is_one_answer = fields.get("n") in (None, 1) and not fields.get("return_weight_versions")
        self._may_go_on = has_one_prompt and is_one_answer
        self._identity: Json = {}
        """The fields that name the answer, as the client's first chunk had them."""
        self._transcript = Transcript()
        self._sent: dict[int, _Sent] = {}
        """What the client had when the attempt began."""
        self._is_plain = False
        """True after the first chunk, unless the attempt repeats an earlier one."""
        self._repeats: dict[int, _Repeat] = {}

    @property
    def answered_tokens(self) -> list[int]:
        """The tokens that a decoder may go on from, without generating them again."""
        if not self._sent or not self._may_go_on:
            return []
        return list(next(iter(self._sent.values())).tokens)

    def begin_attempt(self) -> Json:
        """Return the body of the next attempt's request."""
        self._is_plain = False
        self._sent = defaultdict(_Sent)
        for event in self._transcript:
            for choice in parse_answer(event.removeprefix(b"data: "))["choices"]:
                self._sent[choice.get("index", 0)].add(choice)
        self._repeats = {index: _Repeat(sent) for index, sent in self._sent.items()}
        return self._fields | {"return_token_ids": True} if self.hides_token_ids else self._fields

    def trim(self, chunk: Json) -> bool:
        """Cut what the client has from a decoder's chunk, and tell whether anything is left."""
        if not self._repeats:
            return True
        chunk.update(self._identity)
        if not chunk.get("choices"):
            return True
        (choice,) = chunk["choices"]
        repeat = self._repeats.get(choice.get("index", 0))
        if repeat is None:
            return True
        for name in _PROMPT_FIELDS:
            chunk.pop(name, None)
            choice.pop(name, None)
        return repeat.trim(choice)

    def pass_on(self, event: bytes) -> bytes | None:
        """Note that the client gets a whole event, and return it as the client gets it.

        This returns None for one that must be parsed, and then given to `trim` and `record`.
        """
        for_client = _events.plain(event, self.hides_token_ids) if self._is_plain else None
        if for_client is not None:
            self._transcript.add(event)
        return for_client

    def record(self, chunk: Json) -> bool:
        """Note that the client gets the chunk, and tell whether it has anything for the client."""
        if not self._identity:
            self._identity = {name: chunk[name] for name in _IDENTITY_FIELDS if name in chunk}
        self._is_plain = not self._repeats
        choices = [
            {name: choice[name] for name in _SENT_FIELDS if name in choice}
            for choice in chunk["choices"]
        ]
        self._transcript.add(msgspec.json.encode({"choices": choices}) + b"\n\n")
        return not self.hides_token_ids or _hide_token_ids(chunk)


def _hide_token_ids(chunk: Json) -> bool:
    """Remove the ids that only the router asked for, and tell whether the chunk is still of use."""
    chunk.pop("prompt_token_ids", None)
    is_of_use = False
    for choice in chunk["choices"]:
        choice.pop("prompt_token_ids", None)
        choice.pop("token_ids", None)
        # For a token that a parser holds back, vLLM sends a chunk only to carry its id.
        is_empty = choice.get("delta") == {} and not choice.get("logprobs")
        is_of_use = is_of_use or not is_empty or bool(choice.get("finish_reason"))
    return is_of_use


def _texts_of(choice: Json) -> Iterator[tuple[_Part, Json, str]]:
    """Yield the part that each text of a chunk's choice adds to, its object, and its key there."""
    if choice.get("text"):
        yield "text", choice, "text"
    delta = choice.get("delta", {})
    for name, value in delta.items():
        if value and isinstance(value, str) and name != "role":
            yield name, delta, name
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        for name, value in function.items():
            if value:
                yield (call["index"], name), function, name


def _logprob_count(choice: Json) -> int:
    """Count the tokens whose log probabilities a chunk's choice has, in either API's form."""
    logprobs = choice.get("logprobs")
    if not logprobs:
        return 0
    return len(logprobs.get("content") or logprobs.get("tokens") or ())
