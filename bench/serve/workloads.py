"""The workloads. Prompts are seeded random tokens, so their lengths are exact."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from kvfabric.sizing.traces.reading import BLOCK_TOKENS, Trace, TraceEntry

_VOCABULARY = range(10, 250)  # These are ordinary tokens in any model.


class ChatTurn(NamedTuple):
    """A turn is one request within a session."""

    tokens: list[int]
    output_tokens: int
    at: float = 0.0
    """The request is sent no sooner than this many seconds after the start."""


@dataclass(frozen=True)
class ServeWorkload:
    """A workload is a set of sessions that run side by side, each one turn at a time."""

    sessions: list[list[ChatTurn]]
    """A turn's prompt is the session so far, answers included, and then its own tokens."""
    warm_up: list[list[ChatTurn]]
    """These sessions are sent first, and are not measured."""
    paced: bool = False
    """A paced workload sends each request at its own time, with no limit on concurrency."""


def random_tokens(seed: object, length: int) -> list[int]:
    """Return tokens that depend on the seed alone."""
    return random.Random(str(seed)).choices(_VOCABULARY, k=length)


def chat(users: int, rounds: int, context: int, question: int, output: int) -> ServeWorkload:
    """Build conversations in which every user starts from the same system prompt."""
    sessions = []
    for user in range(users):
        session = []
        for turn in range(rounds):
            system_prompt = random_tokens("system", context) if turn == 0 else []
            session.append(ChatTurn(system_prompt + random_tokens((user, turn), question), output))
        sessions.append(session)
    return ServeWorkload(sessions, warm_up=[])


def documents(count: int, rounds: int, context: int, question: int, output: int) -> ServeWorkload:
    """Build questions on documents. Each document is read once beforehand, to cache it."""

    def ask(document: int, turn: int) -> list[ChatTurn]:
        prompt = random_tokens(document, context) + random_tokens((document, turn), question)
        return [ChatTurn(prompt, output)]

    sessions = [ask(document, turn) for turn in range(rounds) for document in range(count)]
    warm_up = [ask(document, -1) for document in range(count)]
    return ServeWorkload(sessions, warm_up)


def from_trace(
    trace: Trace, requests: int, block: int, slowdown: float, output: int
) -> ServeWorkload:
    """Shrink a trace so that each 512 of its tokens become `block`. Prefixes stay shared."""
    scale = block / BLOCK_TOKENS

    def turn(number: int, entry: TraceEntry) -> ChatTurn:
        tokens: list[int] = []
        for count, name in enumerate(entry.hash_ids, 1):
            tokens += random_tokens(name, round(count * trace.block_tokens * scale) - len(tokens))
        length = max(math.ceil(entry.input_length * scale), 1)
        prompt = tokens[:length] + random_tokens(("own", number), length - len(tokens))
        shrunk_output = max(entry.output_length * block // BLOCK_TOKENS, 1)
        return ChatTurn(prompt, min(shrunk_output, output), at=entry.timestamp / 1e3 * slowdown)

    turns = [[turn(number, entry)] for number, entry in enumerate(trace.entries[:requests])]
    return ServeWorkload(turns, warm_up=[], paced=True)
