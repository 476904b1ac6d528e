"""The keys of the long prompts that were cut last, so that a later turn hashes only what it adds.

A request's search and its saves share them too. They are reused as far as every token is equal.
"""

import threading
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from kvfabric.base.sizes import MIB
from kvfabric.kv.keys import Key

PROBE_CHUNKS = 32
"""A prompt is found by the last of its chunks whose number is a multiple of this."""
MOST_BYTES = 64 * MIB
_KEY_BYTES = 160
"""A chunk's two keys take this much memory as Python's objects."""


class Hashed(NamedTuple):
    """A prompt's packed tokens, with the hints and the keys of its chunks. It never changes."""

    packed: bytes
    hints: list[Key]
    keys: list[Key]

    @property
    def size(self) -> int:
        """The bytes of memory that it takes."""
        return len(self.packed) + _KEY_BYTES * len(self.keys)


class Cut(NamedTuple):
    """All but the tokens that decides a prompt's keys."""

    root: Key
    layout: str
    chunk_tokens: int
    lookahead: int


class RecentPrompts:
    """Remembers the last turn of each session, within `MOST_BYTES`. Any thread may use it."""

    def __init__(self) -> None:
        self._prompts: OrderedDict[tuple[Cut, int, bytes], Hashed] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def take(self, cut: Cut, packed: bytes) -> tuple[list[Key], list[Key]]:
        """Return the known hints and keys of a prompt's leading chunks, and forget their source."""
        for count in reversed(_probes(cut, packed)):
            with self._lock:
                earlier = self._prompts.pop(_probe(cut, packed, count), None)
                if earlier is None:
                    continue
                self._size -= earlier.size
            shared = _shared_tokens(packed, earlier.packed)
            chunks = max(shared - cut.lookahead, 0) // cut.chunk_tokens
            return earlier.hints[:chunks], earlier.keys[:chunks]
        return [], []

    def add(self, cut: Cut, prompt: Hashed) -> None:
        """Remember a prompt, if it is long enough to be found again."""
        for count in _probes(cut, prompt.packed)[-1:]:
            probe = _probe(cut, prompt.packed, count)
            with self._lock:
                if probe not in self._prompts:
                    self._prompts[probe] = prompt
                    self._size += prompt.size
                while self._size > MOST_BYTES:
                    self._size -= self._prompts.popitem(last=False)[1].size


def _probes(cut: Cut, packed: bytes) -> range:
    return range(PROBE_CHUNKS, len(packed) // (4 * cut.chunk_tokens) + 1, PROBE_CHUNKS)


def _probe(cut: Cut, packed: bytes, count: int) -> tuple[Cut, int, bytes]:
    size = 4 * cut.chunk_tokens
    return cut, count, packed[(count - 1) * size : count * size]


def _shared_tokens(one: bytes, other: bytes) -> int:
    shorter, longer = sorted((one, other), key=len)
    count = len(shorter) // 4
    if longer.startswith(shorter):
        return count
    return int(np.argmax(np.frombuffer(shorter, "<u4") != np.frombuffer(longer, "<u4", count)))


RECENT = RecentPrompts()
