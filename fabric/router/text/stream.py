"""The text of an answer whose tokens arrive one by one."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from kvfabric.router.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 5
"""A token's text can depend on those before it, so decoding starts this far back."""
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"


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
