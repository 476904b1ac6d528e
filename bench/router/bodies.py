"""The requests that the benchmark sends. No two prompts of token ids share a block."""

import itertools
from collections.abc import Iterator
from pydoc_data.topics import topics

import msgspec
import numpy as np

SHORT_TOKENS = 128
LONG_TOKENS = 8192
CHAT_TOKENS = 32_768
_MESSAGE_WORDS = 150
AGENT_TOKENS = 150_000
BYTES_A_TOKEN = 4
"""The stubs make a token of each so many bytes of a chat."""
_SYSTEM_TOKENS = 10_000
_TURN_TOKENS = 2000
_RESULTS = 4096

_random = np.random.default_rng(0)


def completions(model: str, prompt_tokens: int, max_tokens: int) -> Iterator[bytes]:
    """Yield requests without end. One for more than a token is streamed."""
    tokens = _random.integers(1, 30_000, prompt_tokens - 2).tolist()
    fields = {"model": model, "max_tokens": max_tokens, "stream": max_tokens > 1}
    start = msgspec.json.encode(fields)[:-1]
    rest = msgspec.json.encode(tokens)[1:]
    while True:
        first, second = _random.integers(1, 30_000, 2)
        yield b'%s,"prompt":[%d,%d,%s}' % (start, first, second, rest)


class Chat:
    """A conversation of about `CHAT_TOKENS`, whose text is Python's own documentation."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._words = " ".join(topics.values()).split()
        self._history: list[dict[str, str]] = []
        while len(msgspec.json.encode(self._history)) < CHAT_TOKENS * BYTES_A_TOKEN:
            self._history += [self._message("user"), self._message("assistant")]

    def _message(self, role: str) -> dict[str, str]:
        start = _random.integers(len(self._words) - _MESSAGE_WORDS)
        return {"role": role, "content": " ".join(self._words[start : start + _MESSAGE_WORDS])}

    def next_turns(self) -> Iterator[bytes]:
        """Yield requests without end. Each adds a new answer and a new question to the history."""
        yield msgspec.json.encode({"model": self._model, "messages": self._history[:-1]})
        while True:
            added = [self._message("assistant"), self._message("user")]
            fields = {"model": self._model, "max_tokens": 1, "messages": self._history[:-1] + added}
            yield msgspec.json.encode(fields)


class Agents:
    """Sessions of `AGENT_TOKENS` that share a system prompt. A turn is a tool's call and result.

    Each session is kept as a list of numbers, since all their texts would take gigabytes.
    """

    def __init__(self, model: str, sessions: int) -> None:
        text = " ".join(" ".join(topics.values()).split())

        def passage(tokens: int) -> str:
            start = _random.integers(len(text) - tokens * BYTES_A_TOKEN)
            return text[start : start + tokens * BYTES_A_TOKEN]

        def turn(number: int) -> bytes:
            function = {"name": "read", "arguments": f'{{"path": "notes/{number}.txt"}}'}
            call = {"id": f"call_{number}", "type": "function", "function": function}
            result = passage(_TURN_TOKENS - 160)
            messages = [
                {"role": "assistant", "content": passage(100), "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": result},
            ]
            return msgspec.json.encode(messages)[1:-1]

        system = {"role": "system", "content": passage(_SYSTEM_TOKENS)}
        fields = {"model": model, "max_tokens": 2, "stream": True, "messages": [system]}
        self._start = msgspec.json.encode(fields)[:-2]
        self._turns = [turn(number) for number in range(_RESULTS)]
        count = (AGENT_TOKENS - _SYSTEM_TOKENS) // _TURN_TOKENS
        self._sessions = _random.integers(_RESULTS, size=(sessions, count - 2)).tolist()

    def next_turns(self) -> Iterator[bytes]:
        """Yield each session's next request in turn, without end."""
        for number, turns in itertools.cycle(enumerate(self._sessions)):
            turns.append(int(_random.integers(_RESULTS)))
            task = b'{"role":"user","content":"Do task %d."}' % number
            yield b",".join([self._start, task, *map(self._turns.__getitem__, turns)]) + b"]}"
