"""Tokenizing a long text in segments: side by side, and only the segments that are new.

A text is cut after a word, at places that depend only on what comes before them. So the next turn
of a conversation has the same segments as the last one, up to its end.

Each segment is tokenized after the last characters of the segment before it. Its seam holds if
those characters then keep their own tokens, and end in the token that the one before it ends in.
Pre-tokenizers split at such a place anyway, and a BPE encoding is the right one if each pair of
neighbours in it is. So if all seams hold, the segments have the tokens of the whole text.
"""

import asyncio
import math
import os
import re
from array import array
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import tokenizers

from kvfabric.router.errors import ApiError, context_exceeded

SEGMENT_CHARACTERS = 1024
ON_LOOP_CHARACTERS = 4096
"""This much takes about a millisecond. It is tokenized at once, and so waits for nobody."""
CACHED_CHARACTERS = 32_000_000
MAX_WAITING_CHARACTERS = 64_000_000
THREADS = min(len(os.sched_getaffinity(0)), 8)
_BATCH_CHARACTERS = 16 * SEGMENT_CHARACTERS
_LONGEST_SEGMENT = 64 * SEGMENT_CHARACTERS
_SEARCHED_CHARACTERS = 256
_SAMPLING_STEP = 16
_DOUBTFUL_TOKENS = 4096
_END_OF_WORD = re.compile(r"[^\W\d_][ \n\N{IDEOGRAPHIC COMMA}\N{IDEOGRAPHIC FULL STOP}\uff0c]")

Result = TypeVar("Result")


class _TextSegment(NamedTuple):
    """Its text begins with `overlap` characters of the segment before it."""

    text: str
    overlap: int
    key: Hashable | None = None
    """It is kept under this, unless the text or the search for a cut has ended it."""


class _Encoded(NamedTuple):
    segment: _TextSegment
    before: int | None
    """The tokens before it must end in this one. It is None if the seam cannot hold."""
    tokens: "array[int]"


class TokenizerThreads:
    """Runs all tokenizers' long work. It belongs to the event loop."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(THREADS, "kvfabric-tokenize")
        self.waiting_characters = 0

    async def run(self, work: Callable[[], Result], characters: int) -> Result:
        """Await work on so much text, or raise ApiError if too much is waiting.

        If the wait is cancelled before the work's turn, the work is dropped.
        """
        if self.waiting_characters > MAX_WAITING_CHARACTERS:
            raise ApiError(429, "Too much text is waiting to be tokenized. Try again soon.")
        self.waiting_characters += characters
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, work)
        finally:
            self.waiting_characters -= characters


threads = TokenizerThreads()


class SegmentEncoder:
    """Tokenizes without special tokens, and keeps recent segments. It belongs to the event loop."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        longest_added = max((len(token.content) for token in added.values()), default=0)
        self._overlap = min(max(longest_added, 32), SEGMENT_CHARACTERS)
        self._cache: OrderedDict[Hashable, _Encoded] = OrderedDict()
        self._cached_characters = 0

    async def encode(self, text: str, owner: Hashable, context: int) -> "array[int] | None":
        """Return the text's tokens, or None if it must be tokenized whole.

        It raises ApiError as soon as they are known to be far more than `context`. Segments are
        kept apart by `owner`, so that the time which it takes tells nothing of others' texts.
        """
        tokens = array("I")
        seams_hold = True
        for segments, new, ends_mid_word in self._rounds(text, owner):
            encoded = iter(await self._encode_new(new, len(text)))
            seams_hold &= not ends_mid_word
            for cached in segments:
                segment, before, own = cached or next(encoded)
                if segment.overlap and not (tokens and tokens[-1] == before):
                    seams_hold = False
                tokens += own
            # The count is off by a few for each seam that does not hold.
            if len(tokens) > context + _DOUBTFUL_TOKENS:
                raise context_exceeded("the prompt alone has more", context)
        return tokens if seams_hold else None

    def _rounds(
        self, text: str, owner: Hashable
    ) -> Iterator[tuple[list[_Encoded | None], list[_TextSegment], bool]]:
        """Go through the text, with as many new segments at a time as the threads can take.

        Each round lists its segments with None for a new one, then the new ones, and then whether
        any ends within a word.
        """
        start = 0
        while start < len(text):
            segments: list[_Encoded | None] = []
            new, new_characters, any_ends_mid_word = [], 0, False
            while start < len(text) and new_characters < THREADS * _BATCH_CHARACTERS:
                overlap = self._overlap if start else 0
                # Hashing all of a long chat would take longer than comparing it.
                key = owner, overlap, text[start : start + SEGMENT_CHARACTERS : _SAMPLING_STEP]
                cached = self._cache.get(key)
                if cached is not None and _is_next(cached.segment, text, start):
                    self._cache.move_to_end(key)
                    segments.append(cached)
                    start += len(cached.segment.text) - overlap
                    continue
                stop, ends_mid_word = _next_cut(text, start)
                is_kept = stop < len(text) and not ends_mid_word
                segments.append(None)
                new.append(
                    _TextSegment(text[start - overlap : stop], overlap, key if is_kept else None)
                )
                new_characters += stop - start
                any_ends_mid_word |= ends_mid_word
                start = stop
            yield segments, new, any_ends_mid_word

    async def _encode_new(self, segments: list[_TextSegment], text_length: int) -> list[_Encoded]:
        if sum(len(segment.text) for segment in segments) <= ON_LOOP_CHARACTERS:
            encoded = self._encode(segments)
        else:
            size = math.ceil(len(segments) / THREADS)
            batches = [segments[first : first + size] for first in range(0, len(segments), size)]
            share = text_length // len(batches)
            work = (threads.run(partial(self._encode, batch), share) for batch in batches)
            encoded = [each for batch in await asyncio.gather(*work) for each in batch]
        for each in encoded:
            self._remember(each)
        return encoded

    def _encode(self, segments: list[_TextSegment]) -> list[_Encoded]:
        """Any thread may call this. The library releases the GIL while it works on a batch."""
        texts = [each for text, overlap, _ in segments for each in (text[:overlap], text)]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        encoded = []
        for segment, alone, joined in zip(segments, encodings[::2], encodings[1::2], strict=True):
            overlap, tokens = alone.ids, joined.ids
            before = overlap[-1] if overlap and tokens[: len(overlap)] == overlap else None
            encoded.append(_Encoded(segment, before, array("I", tokens[len(overlap) :])))
        return encoded

    def _remember(self, encoded: _Encoded) -> None:
        key = encoded.segment.key
        if key is None:
            return
        if key in self._cache:  # Another text has the same sample.
            self._cached_characters -= len(self._cache.pop(key).segment.text)
        self._cache[key] = encoded
        self._cached_characters += len(encoded.segment.text)
        while self._cached_characters > CACHED_CHARACTERS:
            _, oldest = self._cache.popitem(last=False)
            self._cached_characters -= len(oldest.segment.text)


def _is_next(segment: _TextSegment, text: str, start: int) -> bool:
    """Tell whether the text goes on with that segment, and a word ends with it."""
    first = start - segment.overlap
    is_same = text.startswith(segment.text, first)
    return is_same and _END_OF_WORD.match(text, first + len(segment.text) - 1) is not None


def _next_cut(text: str, start: int) -> tuple[int, bool]:
    """Return where a segment ends, and whether it had to end in the middle of a word."""
    for position in range(start + SEGMENT_CHARACTERS, start + _LONGEST_SEGMENT, SEGMENT_CHARACTERS):
        if position >= len(text):
            return len(text), False
        end_of_word = _END_OF_WORD.search(text, position, position + _SEARCHED_CHARACTERS)
        if end_of_word is not None:
            return end_of_word.start() + 1, False
    stop = min(start + _LONGEST_SEGMENT, len(text))
    return stop, stop < len(text)
