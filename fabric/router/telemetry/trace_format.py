"""The line that a router records for each request, and that `bench trace` reads."""

from typing import Annotated, Literal

import msgspec

MAX_HASHES = 256
"""A longer prompt has larger blocks. None of those is more than 1/128 of its prompt."""
OPENING = '{"format":"kvfabric",'
"""Every line is written with this start."""

Length = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
Milliseconds = Annotated[float, msgspec.Meta(ge=0, lt=1e15)]


class RecordedRequest(
    msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="format", tag="kvfabric"
):
    """A recorded request has Mooncake's four fields, their units, and what the router observed."""

    timestamp: Milliseconds
    """The time of arrival, since the epoch."""
    time_unit: Literal["ms"]
    status: int
    input_length: Length
    """This is 0 if the request ended before its prompt was read."""
    output_length: Length
    """This is 0 if the answer was not completed."""
    cached_tokens: Length | None = None
    ttft_ms: Milliseconds | None = None
    gap_ms: Milliseconds | None = None
    """The mean time between two tokens of the answer."""
    block_tokens: Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)] | None = None
    hash_ids: list[int]
    """Each names the prompt up to the end of a whole block, whatever the size of the blocks."""


def stride_for(blocks: int) -> int:
    """Return how many of a prompt's blocks make one hashed block, which is a power of two."""
    stride = 1
    while blocks // stride > MAX_HASHES:
        stride *= 2
    return stride
