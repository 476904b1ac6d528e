"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from kvfabric.sizing.traces.times import Timeline

BLOCK_TOKENS = 512
"""The size of Mooncake's blocks."""
_BLOCKS_IN_A_MEAN_PROMPT = 128
_ROUNDING = 1e-6


class Arrival(msgspec.Struct, gc=False):
    """A request is what a file says of one arrival, in terms that all formats share."""

    time_ms: float
    input_length: int | None
    """A length is None if the request failed before the length was known."""
    output_length: int | None
    hashes: Sequence[int] = ()
    """Each names a longer prefix of the prompt."""
    ends: Sequence[float] = ()
    """The length of each of those prefixes, in tokens."""
    cached_tokens: int | None = None
    ttft_ms: float | None = None
    gap_ms: float | None = None


class Format(ABC):
    """A format reads the requests of one file."""

    name: str
    knows_reuse = True
    expects_milliseconds = False
    """Whether times are taken for milliseconds where that is plausible."""

    def __init__(self) -> None:
        self.remarks: Counter[str] = Counter()
        """Counts the requests that were left out or guessed at, by what the user is told."""

    @abstractmethod
    def requests(self, lines: Iterable[str], timeline: Timeline) -> Iterator[Arrival]:
        """Yield the requests that the timeline wants. Raises ValueError for a bad line."""

    @abstractmethod
    def block_tokens(self, requests: list[Arrival]) -> int:
        """Return the size of the trace's blocks, for a user who has named none."""

    def count_blocks(self, request: Arrival, input_length: int, block_tokens: int) -> int:
        """Return how many block ids a request gets."""
        return self.blocks_in(input_length, block_tokens)

    def blocks_in(self, tokens: float, block_tokens: int) -> int:
        """Return how many block ids a prefix has. As in an engine, whole blocks have one."""
        return int(tokens / block_tokens + _ROUNDING)


def coarsened(block_tokens: int, requests: list[Arrival]) -> int:
    """Double a block size for as long as that loses less than a point of the reuse.

    A replay takes time for each block, and a request loses less than one block.
    """
    lengths = [request.input_length for request in requests if request.input_length]
    mean_length = sum(lengths) / max(len(lengths), 1)
    while 2 * block_tokens * _BLOCKS_IN_A_MEAN_PROMPT <= mean_length:
        block_tokens *= 2
    return block_tokens
