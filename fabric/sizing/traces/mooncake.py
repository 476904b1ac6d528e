"""Reads Mooncake's format, and the extension of it that a router records."""

import math
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec

from kvfabric.router.errors import CLIENT_LEFT
from kvfabric.router.telemetry.trace_format import Length, RecordedRequest
from kvfabric.sizing.traces.formats import BLOCK_TOKENS, Arrival, Format, coarsened
from kvfabric.sizing.traces.times import Timeline, epoch_unit

_ALL_SIZES = range(1, 1 << 62)
_LINES_FOR_ADVICE = 10_000


class _Line(msgspec.Struct):
    """One line of Mooncake's format."""

    timestamp: float | str
    input_length: Length
    output_length: Length
    hash_ids: list[int]


class MooncakeFormat(Format):
    """Mooncake's format has an id for each block of a prompt, the partial last one included."""

    name = "Mooncake"
    expects_milliseconds = True

    def __init__(self, block_tokens: int | None) -> None:
        super().__init__()
        self._block_tokens = block_tokens or BLOCK_TOKENS

    def requests(self, lines: Iterable[str], timeline: Timeline) -> Iterator[Arrival]:
        decoded = map(msgspec.json.Decoder(_Line, strict=False).decode, lines)
        fitting = _ALL_SIZES
        for line in decoded:
            fitting = _narrowed(fitting, line)
            if self._block_tokens not in fitting:
                for later in islice(decoded, _LINES_FOR_ADVICE):
                    fitting = _narrowed(fitting, later)
                roundest = max(fitting[:4096], key=lambda size: size & -size)
                raise ValueError(
                    f"up to here, the blocks do not have {self._block_tokens} tokens. One prompt "
                    f"has {len(line.hash_ids)} hash_ids for {line.input_length} tokens. If you do "
                    f"not know their size, give --block-tokens {roundest}, which fits."
                )
            time_ms = timeline.place(line.timestamp)
            if time_ms is not None:
                hashes = _chained(line.hash_ids)
                lengths = line.input_length, line.output_length
                yield Arrival(time_ms, *lengths, hashes, _ends(hashes, self._block_tokens))

    def block_tokens(self, requests: list[Arrival]) -> int:
        return self._block_tokens

    def count_blocks(self, request: Arrival, input_length: int, block_tokens: int) -> int:
        return len(request.hashes)


def _narrowed(sizes: range, line: _Line) -> range:
    """Keep the sizes of blocks that give the line its number of ids, to within one."""
    tokens, ids = line.input_length, len(line.hash_ids)
    stop = math.ceil(tokens / (ids - 2)) if ids > 2 else sizes.stop
    sizes = range(max(sizes.start, math.ceil(tokens / (ids + 1))), min(sizes.stop, stop))
    if not sizes:
        raise ValueError(
            f"it has {ids} hash_ids for {tokens} tokens. No one size of blocks fits it and the "
            "lines before it, so no --block-tokens can help."
        )
    return sizes


def _chained(hash_ids: list[int]) -> "array[int]":
    """Some tools give a block the same id wherever it stands, but its KV depends on its prefix."""
    hashes = array("q")
    prefix = 0
    for block in hash_ids:
        prefix = hash(f"{prefix} {block}")
        hashes.append(prefix)
    return hashes


def _ends(hashes: "array[int]", block_tokens: int) -> range:
    return range(block_tokens, len(hashes) * block_tokens + 1, block_tokens)


class RecordedFormat(Format):
    """A router's recording states its units, and also says how each request fared."""

    name = "kvfabric"

    def requests(self, lines: Iterable[str], timeline: Timeline) -> Iterator[Arrival]:
        if timeline.unit not in (None, "ms"):
            raise ValueError(f"its time_unit is ms, so leave out --time-unit {timeline.unit}")
        timeline.unit = "ms"
        for line in map(msgspec.json.Decoder(RecordedRequest, strict=False).decode, lines):
            unit = epoch_unit(line.timestamp)
            if unit not in (None, "ms"):
                raise ValueError(
                    f"its time_unit is ms, but the timestamp {line.timestamp:.15g} is a date in "
                    f"{unit}. Write it in milliseconds."
                )
            if 400 <= line.status < 500 and line.status not in (429, CLIENT_LEFT):
                self.remarks["Invalid requests, which are left out"] += 1
                continue
            time_ms = timeline.place(line.timestamp)
            if time_ms is not None:
                yield _request_of(line, time_ms)

    def block_tokens(self, requests: list[Arrival]) -> int:
        sizes = (int(request.ends[0]) for request in requests if request.ends)
        return coarsened(min(sizes, default=BLOCK_TOKENS), requests)


def _request_of(line: RecordedRequest, time_ms: float) -> Arrival:
    if line.hash_ids and line.block_tokens is None:
        raise ValueError("it has hash_ids but no block_tokens")
    try:
        hashes = array("q", line.hash_ids)
    except OverflowError:
        raise ValueError("one of its hash_ids has more than 64 bits") from None
    return Arrival(
        time_ms,
        input_length=line.input_length or None,
        output_length=line.output_length if line.status == 200 else None,
        hashes=hashes,
        ends=_ends(hashes, line.block_tokens or 1),
        cached_tokens=line.cached_tokens,
        ttft_ms=line.ttft_ms,
        gap_ms=line.gap_ms,
    )
