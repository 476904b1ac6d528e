"""Between text and tokens."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvfabric.base.errors import describe
from kvfabric.base.huggingface import loading
from kvfabric.router.errors import ApiError, invalid

_CONTEXT_TOKENS = 5


def too_long(size: str, context: int) -> ApiError:
    return invalid(
        f"This model's maximum context length is {context} tokens, but {size}. "
        "Shorten the prompt or lower max_tokens.",
        "prompt",
        "context_length_exceeded",
    )


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """transformers imports it if it can, which would be most of the router's start and memory."""
    hides = not {"torch", "transformers"} & sys.modules.keys()
    if hides:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hides:
            del sys.modules["torch"]


class Tokenizer:
    def __init__(self, model: str) -> None:
        with loading(model, "tokenizer"), _without_torch():
            from transformers import AutoTokenizer

            self._tokenizer: Any = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
            if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
                raise ValueError("its tokenizer files are missing")
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._thread = ThreadPoolExecutor(1, "kvfabric-tokenize")

    async def encode(
        self, prompt: str | list[dict[str, Any]], context: int, tools: Any = None
    ) -> list[int]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._encode, prompt, context, tools)

    def _encode(self, prompt: str | list[dict[str, Any]], context: int, tools: Any) -> list[int]:
        text = prompt if isinstance(prompt, str) else self._render(prompt, tools)
        if len(text) > context * self._longest_token:
            raise too_long(f"the prompt has {len(text)} characters", context)
        # A chat template writes the special tokens itself.
        return list(self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)))

    def _render(self, messages: list[dict[str, Any]], tools: Any) -> str:
        if not self._tokenizer.chat_template:
            raise invalid("This model has no chat template. Use /v1/completions.", "messages")
        try:
            render = self._tokenizer.apply_chat_template
            return str(render(messages, tools, tokenize=False, add_generation_prompt=True))
        except Exception as error:
            cause = describe(error)
            raise invalid(f"The chat template refused the messages: {cause}", "messages") from None

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        decode = self._tokenizer.decode
        return str(
            decode(tokens, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)
        )


class TextStream:
    """Turns tokens into text, holding back half a character and what may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        # A token's text depends on its neighbours, so each is decoded behind a few earlier ones.
        self._window = list(before[-_CONTEXT_TOKENS:])
        self._shown = len(self._window)
        self._held = ""
        self.stopped = False

    def push(self, token: int, *, last: bool) -> str:
        self._window.append(token)
        old = self._tokenizer.decode(self._window[: self._shown])
        new = self._tokenizer.decode(self._window)
        if last or (len(new) > len(old) and not new.endswith("\ufffd")):
            self._held += new[len(old) :]
            del self._window[: self._shown]
            self._shown = len(self._window)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self.stopped = True
            return self._held[: min(found)]
        safe = len(self._held) - (0 if last else self._open_stop_length())
        text, self._held = self._held[:safe], self._held[safe:]
        return text

    def _open_stop_length(self) -> int:
        for start in range(len(self._held)):
            if any(stop.startswith(self._held[start:]) for stop in self._stops):
                return len(self._held) - start
        return 0
