"""What the clients ask. Prompts are seeded random tokens, so that their lengths are exact."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from kvfabric.bench.trace.reading import BLOCK_TOKENS, Entry

_VOCABULARY = range(10, 250)  # ordinary tokens in any model


class Turn(NamedTuple):
    tokens: list[int]
    output_tokens: int
    at: float = 0.0
    """Seconds from the start, before which it is not sent."""


@dataclass(frozen=True)
class Workload:
    sessions: list[list[Turn]]
    """A turn's prompt is the session so far, answers included, and then its own tokens."""
    warm_up: list[list[Turn]]
    """Sent first, and not measured."""
    paced: bool = False


def _text(name: object, length: int) -> list[int]:
    return random.Random(str(name)).choices(_VOCABULARY, k=length)


def chat(users: int, rounds: int, context: int, question: int, output: int) -> Workload:
    """Every user starts from the same system prompt."""
    sessions = [
        [
            Turn(_text("system", 0 if turn else context) + _text((user, turn), question), output)
            for turn in range(rounds)
        ]
        for user in range(users)
    ]
    return Workload(sessions, [])


def documents(count: int, rounds: int, context: int, question: int, output: int) -> Workload:
    """Each document is read once beforehand, and then asked about in turn."""

    def ask(document: int, turn: int) -> list[Turn]:
        return [Turn(_text(document, context) + _text((document, turn), question), output)]

    sessions = [ask(document, turn) for turn in range(rounds) for document in range(count)]
    return Workload(sessions, [ask(document, -1) for document in range(count)])


def from_trace(entries: list[Entry], block: int, slowdown: float, output: int) -> Workload:
    """Each of the trace's blocks becomes `block` tokens, and its prefixes stay shared."""

    def turn(entry: Entry) -> Turn:
        tokens = [token for name in entry.hash_ids for token in _text(name, block)]
        length = max(-(-entry.input_length * block // BLOCK_TOKENS), 1)
        outputs = min(max(entry.output_length * block // BLOCK_TOKENS, 1), output)
        return Turn(tokens[:length] or _text(0, 1), outputs, entry.timestamp / 1e3 * slowdown)

    return Workload([[turn(entry)] for entry in entries], [], paced=True)
