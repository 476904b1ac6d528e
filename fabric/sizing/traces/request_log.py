"""Reads a log of completions, chats, messages and responses, whose prompts show what they share."""

import asyncio
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from kvfabric.router.api.schema import Json
from kvfabric.sizing.traces.bodies import LoggedBody, Part, StoredItem, parts_of_items
from kvfabric.sizing.traces.envelopes import Envelope
from kvfabric.sizing.traces.formats import Arrival, Format, coarsened
from kvfabric.sizing.traces.prefixes import (
    ATTACHMENT_TOKENS,
    TOKEN_BYTES,
    PromptSpan,
    SpanCounter,
    prefixes_of,
)
from kvfabric.sizing.traces.times import Timeline

ASSUMED_OUTPUT_TOKENS = 256
_BLOCK_TOKENS = 16
_REUSE_ESTIMATED = "Prompts whose reuse is estimated from their text, for want of --tokenizer"
_LENGTH_ESTIMATED = (
    f"Prompts estimated at {TOKEN_BYTES} bytes a token, for want of a usage or --tokenizer"
)
_MEDIA_ESTIMATED = (
    f"Prompts whose media are estimated at {ATTACHMENT_TOKENS:,} tokens each, for want of a usage"
)
_UNKNOWN_RESPONSE = "Requests that continue a previous_response_id which is not in the log"
_UNKNOWN_ITEM = "Requests that refer to a stored conversation, item or prompt"
_TOO_SHORT = "and are TOO SHORT for want of a usage"


@dataclass(slots=True)
class _LoggedPrompt:
    """What is kept of a prompt until the whole log has been read."""

    arrival: Arrival
    """Its lengths are those of the usage, or None, until they are settled."""
    seed: int
    """Keeps models and salts apart, as the cache does."""
    output_limit: int | None
    input_limit: int | None
    response_id: str | None
    """This is None unless another request could continue it."""
    media: int = 0
    """A hash of all its media. The cache keeps prompts with different media apart."""
    lacks_start: bool = False
    """Whether the response that it continues, or one before that, is not in the log."""


_Continuation = tuple[_LoggedPrompt, list[PromptSpan], list[PromptSpan]]
"""A prompt, its preamble and its input, between which the earlier conversation belongs."""


class RequestLog(Format):
    """Each line of a log has a request's body and its time, and may have its response.

    A line can tell of an earlier or a later one, so arrivals are complete only after the last.
    """

    def __init__(self, tokenizer: str | None) -> None:
        super().__init__()
        self._runner = asyncio.Runner()
        self._tokenizer = tokenizer
        self._prompts: list[_LoggedPrompt] = []
        self._conversations: dict[str, tuple[_LoggedPrompt, list[PromptSpan]]] = {}
        """Maps the id of a response to its request, and to what a later one inherits."""
        self._kept_spans: dict[int, PromptSpan] = {}
        self._waiting: defaultdict[str, list[_Continuation]] = defaultdict(list)
        """Maps the id of a response that has not been read yet to those that continue it."""
        self._repeated_answers: dict[int, float] = {}

    def requests(self, lines: Iterable[str], timeline: Timeline) -> Iterator[Arrival]:
        vendors = set()
        with self._runner:
            counter = SpanCounter(self._tokenizer, self._runner)
            for line in map(Envelope, map(msgspec.json.Decoder(Json).decode, lines)):
                if not line.generates:
                    self.remarks["Requests to other routes, which are left out"] += 1
                elif (time_ms := timeline.place(line.time)) is not None:
                    vendors.add(line.vendor)
                    yield from self._read(line, time_ms, counter)
        self.name = " and ".join(sorted(vendors, reverse=True))
        self._continue_unknown_responses()
        self._settle_answers()
        self._settle_prompts()

    def block_tokens(self, requests: list[Arrival]) -> int:
        return coarsened(_BLOCK_TOKENS, requests)

    def blocks_in(self, tokens: float, block_tokens: int) -> int:
        """Round to the nearest block, so that one coarser than an engine's adds no misses."""
        return super().blocks_in(tokens + max(block_tokens - _BLOCK_TOKENS, 0) / 2, block_tokens)

    # ---- each line ----

    def _read(self, line: Envelope, time_ms: float, counter: SpanCounter) -> Iterator[Arrival]:
        """Yield a request for each of a body's prompts. Those of a batch share out its usage."""
        body = msgspec.convert(line.body, LoggedBody, strict=False)
        usage = line.usage
        preamble_parts, input_parts = list(body.preamble()), body.prompts()
        preamble = counter.spans(preamble_parts)
        inputs = [counter.spans(parts) for parts in input_parts]
        weights = [max(_tokens_in(spans), 1) for spans in inputs]
        all_weights = sum(weights)
        output_length = usage.output_length
        if output_length is None:
            answer = [span for span in counter.spans(parts_of_items(line.answer)) if not span.role]
            output_length = math.ceil(_tokens_in(answer)) or None
            self.remarks["Answers counted from their text, for want of a usage"] += bool(answer)
        for parts, spans, weight in zip(input_parts, inputs, weights, strict=True):
            arrival = Arrival(time_ms, None, None)
            if usage.input_length:
                arrival.input_length = max(round(usage.input_length * weight / all_weights), 1)
            if output_length is not None:
                arrival.output_length = math.ceil(output_length / len(inputs))
            prompt = _LoggedPrompt(
                arrival,
                seed=_hash_of((body.model, body.cache_salt)),
                output_limit=body.output_limit,
                input_limit=max(body.truncate_prompt_tokens or 0, 0) or None,
                response_id=line.response_id if body.is_of_responses else None,
            )
            self._prompts.append(prompt)
            self._remark_on(preamble_parts + parts, bool(usage.input_length), counter.estimates)
            previous = body.previous_response_id
            if not previous:
                self._hash(prompt, preamble, spans, learns_answers=True)
            else:
                self._waiting[previous].append((prompt, self._kept(preamble), self._kept(spans)))
            self._continue(previous or prompt.response_id)
            yield arrival

    def _remark_on(self, parts: list[Part], has_usage: bool, estimates: bool) -> None:
        if estimates and any(isinstance(part, str) for part in parts):
            self.remarks[_REUSE_ESTIMATED if has_usage else _LENGTH_ESTIMATED] += 1
        if any(isinstance(part, StoredItem) for part in parts):
            effect = "whose reuse is unknown" if has_usage else _TOO_SHORT
            self.remarks[f"{_UNKNOWN_ITEM}, {effect}"] += 1

    def _hash(
        self,
        prompt: _LoggedPrompt,
        preamble: list[PromptSpan],
        conversation: list[PromptSpan],
        *,
        learns_answers: bool = False,
    ) -> None:
        """Give a prompt its hashes, and keep its conversation for those that continue it."""
        arrival = prompt.arrival
        spans = preamble + conversation
        arrival.hashes, arrival.ends, answers = prefixes_of(spans, prompt.seed)
        if learns_answers:
            self._repeated_answers |= answers
        if media := [span.digest for span in spans if span.is_attachment]:
            prompt.media = _hash_of(media)
            self.remarks[_MEDIA_ESTIMATED] += arrival.input_length is None
        if prompt.response_id:
            tokens = arrival.output_length or min(
                prompt.output_limit or math.inf, ASSUMED_OUTPUT_TOKENS
            )
            answer = PromptSpan.opaque(f"the answer of {prompt.response_id}", tokens)
            self._conversations[prompt.response_id] = prompt, [*self._kept(conversation), answer]

    def _kept(self, spans: list[PromptSpan]) -> list[PromptSpan]:
        """Return the spans without their text, and each only once in memory."""
        for span in spans:
            if span.digest not in self._kept_spans:
                self._kept_spans[span.digest] = replace(span, content=b"")
        return [self._kept_spans[span.digest] for span in spans]

    # ---- chains of responses ----

    def _continue(self, response_id: str | None) -> None:
        """If that response is known, hash all that wait for it, directly or through others."""
        ready = [response_id]
        while ready:
            response_id = ready.pop()
            if response_id is None or response_id not in self._conversations:
                continue
            earlier, conversation = self._conversations[response_id]
            for prompt, preamble, spans in self._waiting.pop(response_id, ()):
                prompt.lacks_start = earlier.lacks_start
                self._hash(prompt, preamble, conversation + spans)
                ready.append(prompt.response_id)

    def _continue_unknown_responses(self) -> None:
        """Begin each chain whose start is not in the log. Only a usage tells how much it lacks."""
        logged = {prompt.response_id for prompt in self._prompts}
        # Ids that are in the log and are still waited for in the end form a circle.
        for response_id in sorted(self._waiting, key=logged.__contains__):
            for prompt, preamble, spans in self._waiting.pop(response_id, ()):
                lacking = (prompt.arrival.input_length or 0) - _tokens_in(preamble + spans)
                start = PromptSpan.opaque(f"all of {response_id}", max(lacking, 0))
                prompt.lacks_start = prompt.arrival.input_length is None
                self._hash(prompt, preamble, [start, *spans])
                self._continue(prompt.response_id)
                if not prompt.lacks_start:
                    self.remarks[f"{_UNKNOWN_RESPONSE}, whose earlier turns count as new"] += 1
        for prompt in self._prompts:
            if prompt.lacks_start and prompt.arrival.input_length is None:
                self.remarks[f"{_UNKNOWN_RESPONSE}, {_TOO_SHORT}"] += 1

    # ---- after the last line ----

    def _settle_answers(self) -> None:
        """Give each answer a length. An agent's limit is often a hundred times what it uses."""
        arrivals = [prompt.arrival for prompt in self._prompts]
        for arrival in arrivals:
            if arrival.output_length is None and arrival.hashes:
                repeated = self._repeated_answers.get(arrival.hashes[-1])
                if repeated:
                    arrival.output_length = math.ceil(repeated)
                    self.remarks["Answers counted from the next turn, for want of a usage"] += 1
        known = [each.output_length for each in arrivals if each.output_length]
        mean = round(fmean(known)) if known else None
        for prompt in self._prompts:
            if prompt.arrival.output_length is not None:
                continue
            if mean and mean < (prompt.output_limit or math.inf):
                length, guess = mean, "the mean of the others"
            elif prompt.output_limit:
                length, guess = prompt.output_limit, "their max_tokens"
            else:
                length, guess = ASSUMED_OUTPUT_TOKENS, f"{ASSUMED_OUTPUT_TOKENS} tokens"
            prompt.arrival.output_length = length
            self.remarks[f"Answers estimated at {guess}, for want of a usage"] += 1

    def _settle_prompts(self) -> None:
        """Scale each prompt's counted tokens to its usage, and to that of the turn before it.

        A turn adds a fiftieth to its prompt, so one scale for both would misjudge what is new.
        """
        reported = {
            (prompt.arrival.hashes[-1], prompt.media): prompt.arrival.input_length
            for prompt in self._prompts
            if prompt.arrival.hashes and prompt.arrival.input_length
        }
        for prompt in self._prompts:
            arrival = prompt.arrival
            counted = arrival.ends[-1] if arrival.ends else 0
            old_counted, old_length = 0.0, 0
            for prefix, end in zip(arrival.hashes[-2::-1], arrival.ends[-2::-1], strict=True):
                length = reported.get((prefix, prompt.media))
                if length and length < (arrival.input_length or math.inf):
                    old_counted, old_length = end, length
                    break
            if arrival.input_length is None:
                arrival.input_length = max(round(old_length + counted - old_counted), 1)
            scale = [0, old_counted, counted], [0, old_length, arrival.input_length]
            arrival.ends = array("d", np.interp(arrival.ends, *scale).tobytes())
            if prompt.media:
                arrival.hashes = array("Q", (each ^ prompt.media for each in arrival.hashes))
            if prompt.input_limit and arrival.input_length >= prompt.input_limit:
                arrival.input_length = prompt.input_limit
                arrival.hashes = ()  # It has lost its start.


def _tokens_in(spans: list[PromptSpan]) -> float:
    return sum(span.tokens for span in spans)


def _hash_of(value: object) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(value))
