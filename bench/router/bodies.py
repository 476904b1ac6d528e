"""The requests that the benchmark sends. No two prompts of token ids share a block."""

import asyncio
from collections.abc import Iterator
from pydoc_data.topics import topics

import msgspec
import numpy as np

from kvfabric.router.text.tokenizer import Tokenizer

SHORT_TOKENS = 128
LONG_TOKENS = 8192
CHAT_TOKENS = 32_768
_MESSAGE_WORDS = 150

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
        """Raises KVFabricError if the model has no tokenizer or no chat template."""
        self._model = model
        self._words = " ".join(topics.values()).split()
        self._history = asyncio.run(self._long_history(Tokenizer(model)))

    async def _long_history(self, tokenizer: Tokenizer) -> list[dict[str, str]]:
        history: list[dict[str, str]] = []
        tokens: list[int] = []
        while len(tokens) < CHAT_TOKENS:
            history += [self._message("user"), self._message("assistant")]
            tokens = await tokenizer.encode(history, 2 * CHAT_TOKENS)
        return history

    def _message(self, role: str) -> dict[str, str]:
        start = _random.integers(len(self._words) - _MESSAGE_WORDS)
        return {"role": role, "content": " ".join(self._words[start : start + _MESSAGE_WORDS])}

    def next_turns(self) -> Iterator[bytes]:
        """Yield requests without end. Each adds a new answer and a new question to the history."""
        while True:
            added = [self._message("assistant"), self._message("user")]
            fields = {"model": self._model, "max_tokens": 1, "messages": self._history[:-1] + added}
            yield msgspec.json.encode(fields)
