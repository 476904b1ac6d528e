"""Counts the tokens of a logged prompt, and hashes its prefixes."""

import asyncio
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import xxhash

from kvfabric.router.telemetry.trace_format import stride_for
from kvfabric.router.text.tokenizer import Tokenizer
from kvfabric.sizing.traces.bodies import Attachment, Part, Speaker, StoredItem

TOKEN_BYTES = 4
"""A packed token has this size, and so, roughly, has the text of a token of English."""
ATTACHMENT_TOKENS = 1000
_SPEAKER_TOKENS = 4
"""A chat template writes about this many around a turn."""
_SPAN_CHARACTERS = 16_384
"""A longer text is cut, so that one which grows from turn to turn is counted only where it does."""
_FINEST_BYTES = 16 * TOKEN_BYTES
_ANY_CONTEXT = 1 << 30


class PromptSpan(msgspec.Struct, frozen=True, gc=False):
    """A counted stretch of a prompt."""

    digest: int
    tokens: float
    content: bytes = b""
    """Without this, two prompts share either all of the span or none of it."""
    role: str | None = None
    """The role whose turn it begins."""
    is_attachment: bool = False

    @classmethod
    def opaque(cls, name: str, tokens: float) -> "PromptSpan":
        """Return a span of which only the length is known."""
        return cls(xxhash.xxh3_64_intdigest(name.encode()), tokens)


class SpanCounter:
    """Turns parts into spans, and tokenizes no text twice. It belongs to one thread."""

    def __init__(self, tokenizer: str | None, runner: asyncio.Runner) -> None:
        self._tokenizer = Tokenizer(tokenizer) if tokenizer else None
        self._runner = runner  # The router's tokenizer needs an event loop.
        self._counts: dict[int, int] = {}
        self._special_tokens = self._encoded_length("")

    @property
    def estimates(self) -> bool:
        """Whether it has only a text's bytes to go by."""
        return self._tokenizer is None

    def spans(self, parts: Iterable[Part]) -> list[PromptSpan]:
        """Return the spans of the parts, in order."""
        return [span for part in parts for span in self._spans_of(part)]

    def _spans_of(self, part: Part) -> Iterator[PromptSpan]:
        digest_of = xxhash.xxh3_64_intdigest
        if isinstance(part, str):
            for start in range(0, len(part), _SPAN_CHARACTERS):
                yield self._span_of_text(part[start : start + _SPAN_CHARACTERS])
        elif isinstance(part, Speaker):
            yield PromptSpan(digest_of(part.role.encode()), _SPEAKER_TOKENS, role=part.role)
        elif isinstance(part, Attachment):
            yield PromptSpan(digest_of(part.content), ATTACHMENT_TOKENS, is_attachment=True)
        elif isinstance(part, StoredItem):
            yield PromptSpan(digest_of(part.name), 0)
        else:
            yield PromptSpan(digest_of(part), len(part) / TOKEN_BYTES, part)

    def _span_of_text(self, text: str) -> PromptSpan:
        content = text.encode()
        digest = xxhash.xxh3_64_intdigest(content)
        if self.estimates:
            return PromptSpan(digest, len(content) / TOKEN_BYTES, content)
        if digest not in self._counts:
            self._counts[digest] = self._encoded_length(text) - self._special_tokens
        return PromptSpan(digest, self._counts[digest], content)

    def _encoded_length(self, text: str) -> int:
        if self._tokenizer is None:
            return 0
        return len(self._runner.run(self._tokenizer.encode_packed(text, _ANY_CONTEXT)))


class Prefixes(NamedTuple):
    """Some prefixes of a prompt, from the shortest to the whole prompt."""

    hashes: "array[int]"
    ends: "array[float]"
    """The length of each, in the tokens of the spans."""
    answers: dict[int, float]
    """Maps the hash of a prefix to the length of the assistant's turn that follows it."""


def prefixes_of(spans: list[PromptSpan], seed: int) -> Prefixes:
    """Hash the prompt up to the end of each span, and up to some hundred places within them.

    A conversation's next turn thus has the hash of the whole turn before it.
    """
    step = _FINEST_BYTES * stride_for(sum(len(span.content) for span in spans) // _FINEST_BYTES)
    hashes, ends = array("Q"), array("d")
    answers: dict[int, float] = {}
    prefix = seed
    tokens = 0.0
    answered = None
    for span in spans:
        if span.role is not None:
            answered = prefix if span.role == "assistant" else None
        elif answered is not None:
            answers[answered] = answers.get(answered, 0.0) + span.tokens
        if len(span.content) >= step:
            hasher = xxhash.xxh3_64(seed=prefix)
            for end in range(step, len(span.content) + 1, step):
                hasher.update(span.content[end - step : end])
                hashes.append(hasher.intdigest())
                ends.append(tokens + span.tokens * end / len(span.content))
        prefix = xxhash.xxh3_64_intdigest(span.digest.to_bytes(8), seed=prefix)
        tokens += span.tokens
        hashes.append(prefix)
        ends.append(tokens)
    return Prefixes(hashes, ends, answers)
