"""The model's tokenizer, and the text of an answer whose tokens arrive one by one."""

import asyncio
import contextlib
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers.decoders import Decoder, DecodeStream

from kvfabric.base.errors import describe
from kvfabric.base.huggingface import loading
from kvfabric.router.errors import bad_request, context_exceeded
from kvfabric.router.rendering import Rendering, without_developer_role

_CONTEXT_TOKENS = 5
"""A token's text can depend on those before it, so decoding starts this far back."""
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_PLAIN = Rendering()
_DEVELOPER = re.compile("[\"']developer[\"']")
_TRUST_ADVICE = "If you trust that code, start the router with --trust-remote-code."


@contextlib.contextmanager
def _without_torch() -> Iterator[None]:
    """Hide torch from transformers. It would be most of the router's start-up time and memory."""
    hides = not {"torch", "transformers"} & sys.modules.keys()
    if hides:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hides:
            del sys.modules["torch"]


class Tokenizer:
    """The model's tokenizer and chat template. It encodes on a thread of its own."""

    def __init__(
        self,
        model: str,
        *,
        revision: str | None = None,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`chat_template` is the text of one that takes the place of the model's own."""
        # A model's own code may need torch.
        imports = contextlib.nullcontext() if trust_remote_code else _without_torch()
        with loading(model, "tokenizer", if_remote_code=_TRUST_ADVICE), imports:
            from transformers import AutoTokenizer

            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                model, revision=revision, trust_remote_code=trust_remote_code
            )
            if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
                raise ValueError("its tokenizer files are missing")
        if chat_template is not None:
            self._tokenizer.chat_template = chat_template
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._not_variables = {
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
            "self",
        }
        self._thread = ThreadPoolExecutor(1, "kvfabric-tokenize")

    async def encode(
        self, prompt: str | list[dict[str, Any]], context: int, rendering: Rendering = _PLAIN
    ) -> list[int]:
        """Tokenize a text or a chat. One that is far longer than `context` is refused unread."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._encode, prompt, context, rendering)

    def _encode(
        self, prompt: str | list[dict[str, Any]], context: int, rendering: Rendering
    ) -> list[int]:
        text = prompt if isinstance(prompt, str) else self._render(prompt, rendering)
        kept = rendering.kept_tokens(context)
        longest_text = context * self._longest_token
        if len(text) > longest_text:
            if kept is None:
                raise context_exceeded(f"the prompt has {len(text)} characters", context)
            keeps_start = rendering.truncation_side == "right"
            text = text[:longest_text] if keeps_start else text[-longest_text:]
        add_special_tokens = rendering.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)
        tokens = list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))
        if kept is None or kept >= len(tokens):
            return tokens
        if rendering.truncation_side is not None or not add_special_tokens:
            return rendering.truncate(tokens, context)
        # The tokenizer's own truncation is a setting that other threads would see.
        is_added = self._tokenizer(text, return_special_tokens_mask=True)["special_tokens_mask"]
        start = is_added.index(0) if 0 in is_added else 0
        return tokens[:start] + tokens[start + len(tokens) - kept :]

    @cached_property
    def takes_late_system(self) -> bool:
        """Whether vLLM finds the chat template to take a system message that is not the first.

        It tries without the functions that transformers adds, so a template that uses one fails.
        """
        chat = [{"role": role, "content": "t"} for role in ("system", "user", "system", "user")]
        jinja = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
        try:
            template = jinja.from_string(self._tokenizer.get_chat_template())
            template.render(messages=chat, add_generation_prompt=False)
        except Exception:  # a template can raise anything
            return False
        return True

    def _render(self, messages: list[dict[str, Any]], rendering: Rendering) -> str:
        if not self._tokenizer.chat_template:
            raise bad_request("This model has no chat template. Use /v1/completions.", "messages")
        if not _DEVELOPER.search(str(self._tokenizer.chat_template)):
            messages = without_developer_role(messages)
        given = rendering.template_variables()
        # A client may set a template's variables, but not such arguments as the template itself.
        variables = {name: given[name] for name in given.keys() - self._not_variables}
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=rendering.template_tools(),
                documents=rendering.documents or given.get("documents"),
                add_generation_prompt=rendering.add_generation_prompt,
                continue_final_message=rendering.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template can raise anything
            message = f"The chat template refused the messages: {describe(error)}"
            raise bad_request(message, "messages") from None
        return str(text)

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        """Return the text of the tokens."""
        text = self._tokenizer.decode(
            tokens, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
        )
        return str(text)

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        """The same tokenizer as an object of the `tokenizers` library, which DecodeStream needs."""
        backend: tokenizers.Tokenizer | None = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            # A few models have a tokenizer in Python. Here each token's name is its id.
            names = {str(token): token for token in range(len(self._tokenizer))}
            backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(names))
            backend.decoder = Decoder.custom(_PythonDecoder(self))
        return backend


class _PythonDecoder:
    """Lets the `tokenizers` library decode with a tokenizer that is not its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def decode_chain(self, names: list[str]) -> list[str]:
        return [self._tokenizer.decode([int(name) for name in names])]


class TextStream:
    """Turns an answer's tokens into text, and ends the text before its first stop string."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        """`before` are the tokens whose text the answer continues."""
        self.stopped = False
        """Whether a stop string has come."""
        self._backend = tokenizer.backend
        self._stops = stops
        self._stream = self._stream_after(before)
        self._undecoded: list[int] = []
        """The tokens that have given no text yet, such as the first bytes of a character."""
        self._held_text = ""
        """The end of the text so far, if it may become a stop string."""

    def push(self, token: int, *, last: bool) -> str:
        """Add a token, and return the text that can be sent now. The last one flushes the rest."""
        text = self._held_text + self._decode(token, last)
        if not self._stops:
            return text
        stop_positions = [text.index(stop) for stop in self._stops if stop in text]
        if stop_positions:
            self.stopped = True
            return text[: min(stop_positions)]
        end = len(text) if last else self._start_of_possible_stop(text)
        self._held_text = text[end:]
        return text[:end]

    def _decode(self, token: int, last: bool) -> str:
        self._undecoded.append(token)
        try:
            text: str | None = self._stream.step(self._backend, token)
        except Exception:
            # The library has no error type for this: with byte fallback, a stray byte spoils the
            # characters before it, which the stream has already given out.
            text = self._backend.decode(self._undecoded)
            self._stream = self._stream_after(self._undecoded)
        if text is None:
            if not last:
                return ""
            text = self._backend.decode(self._undecoded)
        self._undecoded.clear()
        return text

    def _stream_after(self, tokens: Sequence[int]) -> DecodeStream:
        # After half a character, DecodeStream would give out the context's text as if it were new.
        context = list(tokens[-_CONTEXT_TOKENS:])
        while context and _BROKEN_CHARACTER in self._backend.decode(context):
            del context[0]
        return DecodeStream(context, skip_special_tokens=True)

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
