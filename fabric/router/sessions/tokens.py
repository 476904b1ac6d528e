"""A prompt's tokens in pages, which the turns of a session share."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, overload

import msgspec
import numpy as np
import xxhash
import zstandard

from kvfabric.control.routing import PAGE_TOKENS

_PAGE_BYTES = 4 * PAGE_TOKENS
_compressor = zstandard.ZstdCompressor(level=1)
_decompressor = zstandard.ZstdDecompressor()


class TokenPage(msgspec.Struct, frozen=True, gc=False):
    """Holds `PAGE_TOKENS` packed tokens, or fewer at a prompt's end."""

    digest: int
    data: bytes
    is_compressed: bool = False

    def compressed(self) -> "TokenPage":
        """Return the same tokens in about half the room."""
        if self.is_compressed:
            return self
        # The library's own result keeps the room that it had set aside.
        return TokenPage(self.digest, bytes(memoryview(_compressor.compress(self.data))), True)

    def packed(self) -> bytes:
        """Return its tokens as `pack_tokens` would."""
        return _decompressor.decompress(self.data) if self.is_compressed else self.data


def _pages_of(packed: bytes) -> list[TokenPage]:
    pages = []
    for start in range(0, len(packed), _PAGE_BYTES):
        part = packed[start : start + _PAGE_BYTES]
        pages.append(TokenPage(xxhash.xxh3_64_intdigest(part), part))
    return pages


class PagedTokens(Sequence[int]):
    """An immutable sequence of tokens. A slice of it reads only the pages that it touches."""

    __slots__ = ("_length", "pages")

    def __init__(self, pages: Iterable[TokenPage] = (), length: int = 0) -> None:
        self.pages = tuple(pages)
        self._length = length

    @classmethod
    def of(cls, packed: bytes) -> Self:
        """Cut packed tokens into pages."""
        return cls(_pages_of(packed), len(packed) // 4)

    def with_rest(self, pages: int, packed: bytes) -> Self:
        """Return the tokens of so many of these pages, and then the packed ones."""
        kept = min(pages * PAGE_TOKENS, self._length)
        return type(self)((*self.pages[:pages], *_pages_of(packed)), kept + len(packed) // 4)

    def packed(self, start: int = 0, stop: int | None = None) -> bytes:
        """Return those tokens as `pack_tokens` would."""
        if len(self.pages) == 1:
            return self.pages[0].packed()[4 * start : None if stop is None else 4 * stop]
        stop = self._length if stop is None else stop
        first, skipped = divmod(start, PAGE_TOKENS)
        whole = b"".join([page.packed() for page in self.pages[first : -(-stop // PAGE_TOKENS)]])
        return whole[4 * skipped : 4 * (skipped + max(stop - start, 0))]

    def shared_with(self, other: "PagedTokens") -> int:
        """Count the leading tokens that both have."""
        for number, (ours, theirs) in enumerate(zip(self.pages, other.pages, strict=False)):
            if ours.digest != theirs.digest:
                one, another = (np.frombuffer(page.packed(), "<u4") for page in (ours, theirs))
                common = min(len(one), len(another))
                (differing,) = (one[:common] != another[:common]).nonzero()
                return number * PAGE_TOKENS + int(differing[0] if len(differing) else common)
        return min(len(self), len(other))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    @overload
    def __getitem__(self, at: int) -> int: ...
    @overload
    def __getitem__(self, at: slice) -> list[int]: ...
    def __getitem__(self, at: int | slice) -> int | list[int]:
        wanted = range(self._length)[at]
        if isinstance(wanted, int):
            return self[wanted : wanted + 1][0]
        return array("I", self.packed(wanted.start, wanted.stop)).tolist()[:: wanted.step]
