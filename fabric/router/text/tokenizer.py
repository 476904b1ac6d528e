"""A model's tokenizer and chat template."""

import contextlib
import inspect
import sys
from array import array
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, cast

import msgspec
import tokenizers
from jinja2 import Template
from jinja2.runtime import LoopContext
from tokenizers.decoders import Decoder

from kvfabric.base.errors import describe
from kvfabric.base.huggingface import loading
from kvfabric.router.errors import bad_request, context_exceeded
from kvfabric.router.text.rendering import Rendering
from kvfabric.router.text.segments import (
    SEGMENT_CHARACTERS,
    SegmentEncoder,
    threads,
)

_MESSAGES_RENDERED_ON_LOOP = 512
_OTHER_BYTES_RENDERED_ON_LOOP = 16_384
_PLAIN = Rendering()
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


@lru_cache(maxsize=64)
def _compiled(source: str) -> Template:
    """Compile a chat template as transformers does, whose sandbox is slow to allow `loop.first`."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template: Any = _compile_jinja_template(source)
    is_safe = template.environment.is_safe_attribute
    template.environment.is_safe_attribute = lambda holder, name, value: (
        (type(holder) is LoopContext and not name.startswith("_")) or is_safe(holder, name, value)
    )
    return cast(Template, template)


class Tokenizer:
    """The model's tokenizer and chat template. It hands long work to other threads."""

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
        # A first call also sets the backend up, so that threads need not change it later.
        self._before, self._after = self._added_tokens()
        self._segments = self._segment_encoder()

    def _added_tokens(self) -> "tuple[array[int], array[int]]":
        """Return the special tokens that the tokenizer puts before a text, and those after it."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        tokens, is_added = array("I", encoded["input_ids"]), encoded["special_tokens_mask"]
        start = is_added.index(0) if 0 in is_added else len(tokens)
        return tokens[:start], tokens[start + is_added.count(0) :]

    def _segment_encoder(self) -> SegmentEncoder | None:
        """Make one, unless the tokenizer has code of its own between a text and its tokens."""
        from transformers import PreTrainedTokenizerFast

        kind = type(self._tokenizer)
        for name in ("encode", "_encode_plus"):
            if getattr(kind, name) is not getattr(PreTrainedTokenizerFast, name):
                return None
        return SegmentEncoder(self._tokenizer.backend_tokenizer)

    async def encode(
        self,
        prompt: str | list[dict[str, Any]],
        context: int,
        rendering: Rendering = _PLAIN,
        owner: Hashable = None,
    ) -> list[int]:
        """Return the tokens from `encode_packed` as a list."""
        return (await self.encode_packed(prompt, context, rendering, owner)).tolist()

    async def encode_packed(
        self,
        prompt: str | list[dict[str, Any]],
        context: int,
        rendering: Rendering = _PLAIN,
        owner: Hashable = None,
    ) -> "array[int]":
        """Tokenize a text or a chat. One that is far longer than `context` is refused early.

        What the same `owner` has lately sent is not tokenized again.
        """
        text = prompt if isinstance(prompt, str) else await self._chat_text(prompt, rendering)
        if len(text) > context * self._longest_token:
            raise context_exceeded(f"the prompt has {len(text)} characters", context)
        tokens = await self._encode(text, owner, context)

        add_special_tokens = rendering.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)
        if add_special_tokens and (self._before or self._after):
            return self._before + tokens + self._after
        return tokens

    async def _chat_text(self, messages: list[dict[str, Any]], rendering: Rendering) -> str:
        """Render a chat. Plain text costs a template little, but tools can take seconds."""
        is_plain = all(len(each) == 2 and isinstance(each["content"], str) for each in messages)
        try:
            size = len(msgspec.json.encode((rendering, None if is_plain else messages)))
        except UnicodeError:
            raise bad_request("The messages have half of a surrogate pair.", "messages") from None
        if len(messages) <= _MESSAGES_RENDERED_ON_LOOP and size <= _OTHER_BYTES_RENDERED_ON_LOOP:
            return self._render(messages, rendering)
        return await threads.run(partial(self._render, messages, rendering), size)

    async def _encode(self, text: str, owner: Hashable, context: int) -> "array[int]":
        def whole() -> "array[int]":
            return array("I", self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

        tokens = await self._segments.encode(text, owner, context) if self._segments else None
        if tokens is not None:
            return tokens
        return whole() if len(text) <= SEGMENT_CHARACTERS else await threads.run(whole, len(text))

    def _render(self, messages: list[dict[str, Any]], rendering: Rendering) -> str:
        if not self._tokenizer.chat_template:
            raise bad_request("This model has no chat template. Use /v1/completions.", "messages")
        given = rendering.chat_template_kwargs
        # A client may set a template's variables, but not such arguments as the template itself.
        variables = {name: given[name] for name in given.keys() - self._not_variables}
        variables |= {
            "tools": rendering.tools or None,
            "documents": rendering.documents or given.get("documents"),
            "add_generation_prompt": rendering.add_generation_prompt,
        }
        try:
            if rendering.continue_final_message:
                text = self._tokenizer.apply_chat_template(
                    messages, continue_final_message=True, tokenize=False, **variables
                )
            else:  # That method would first copy all messages twice, which takes longer than this.
                source = self._tokenizer.get_chat_template(tools=variables["tools"])
                variables = self._tokenizer.special_tokens_map | variables | {"messages": messages}
                text = _compiled(source).render(variables)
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
