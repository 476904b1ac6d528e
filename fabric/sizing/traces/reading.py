"""Reads a trace of any format into the requests that a replay needs."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from kvfabric.base.errors import UsageError, check_choice
from kvfabric.sizing.traces.formats import BLOCK_TOKENS as BLOCK_TOKENS
from kvfabric.sizing.traces.formats import Arrival, Format
from kvfabric.sizing.traces.lines import open_lines
from kvfabric.sizing.traces.mooncake import MooncakeFormat, RecordedFormat
from kvfabric.sizing.traces.numbering import BlockNumbering
from kvfabric.sizing.traces.tables import Azure, BurstGPT
from kvfabric.sizing.traces.times import UNITS, Timeline

MAX_REQUESTS = 6_000_000
MAX_BLOCKS = 100_000_000
_FIRST_SWEEP = 4096
_MOONCAKE_FIELDS = {"input_length", "output_length", "hash_ids"}
_RECORDED_FIELDS = {"time_unit", "status", "hash_ids"}
_LOG_FIELDS = {"messages", "prompt", "input", "previous_response_id", "body", "request"}


class TraceEntry(msgspec.Struct, frozen=True, gc=False):
    """An entry is one request of a trace."""

    timestamp: float
    """The time of arrival, in milliseconds after the first request's."""
    input_length: int
    output_length: int
    hash_ids: list[int]
    """Each block of the input has an id, which implies the blocks before it.

    A partial last block may have none. The list is empty if the format has no hashes.
    """


class Observed(msgspec.Struct, frozen=True):
    """What the router saw of the requests that it served, while it recorded a trace."""

    ttft_mean_s: float
    ttft_p99_s: float
    gap_mean_s: float | None
    """None if no answer had a second token."""
    cached_token_fraction: float


@dataclass(frozen=True)
class Trace:
    """A trace has at least one request. They are in order of time, with the first at time 0."""

    entries: list[TraceEntry]
    block_tokens: int
    knows_reuse: bool
    format: str
    observed: Observed | None
    notes: list[str]
    """Each is a sentence on what was left out or estimated."""

    @property
    def duration_s(self) -> float:
        """The time from the first request to the last."""
        return self.entries[-1].timestamp / 1e3

    @property
    def rate(self) -> float:
        """The requests a second. If all arrive at one instant, they count as one second's."""
        return len(self.entries) / (self.duration_s or 1)


def read_trace(
    path: Path,
    block_tokens: int | None = None,
    *,
    seconds: float | None = None,
    copies: int = 1,
    time_unit: str | None = None,
    tokenizer: str | None = None,
) -> Trace:
    """Read a trace, whose first line shows its format. The arguments are named as their flags.

    Requests that arrive at the same instant keep their order. Bad input raises UsageError.
    """
    if time_unit is not None:
        check_choice("time-unit", time_unit, UNITS)
    timeline = Timeline(time_unit, seconds)
    with open_lines(path) as lines:
        rest = iter(lines)
        first_line = next(rest, None)
        if first_line is None:
            raise UsageError(f"{path} holds no request")
        reader = _format_of(first_line, block_tokens, tokenizer)
        requests = _collect(
            reader.requests(itertools.chain([first_line], rest), timeline), timeline
        )
    doubt = timeline.doubt(expects_milliseconds=reader.expects_milliseconds)
    if doubt is not None:
        raise UsageError(f"{path}: {doubt}")
    if not requests:
        raise UsageError(f"{path} holds no valid request")
    reader.remarks["Lines that were cut short, which are left out"] = lines.cut_short

    block_tokens = block_tokens or reader.block_tokens(requests)
    observed = _observed(requests) if copies == 1 else None
    try:
        entries = list(_entries(requests, reader, block_tokens, copies))
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
    notes = [f"{remark}: {count:,}." for remark, count in reader.remarks.items() if count]
    if timeline.may_be_seconds:
        notes.append("Times were taken for milliseconds. If they are seconds, give --time-unit s.")
    return Trace(
        entries=overlay(entries, copies) if copies > 1 else entries,
        block_tokens=block_tokens,
        knows_reuse=reader.knows_reuse,
        format=reader.name,
        observed=observed,
        notes=notes,
    )


def _format_of(first_line: str, block_tokens: int | None, tokenizer: str | None) -> Format:
    if not first_line.lstrip().startswith("{"):
        for table in (Azure, BurstGPT):
            reader = table.for_header(first_line)
            if reader is not None:
                return reader
        raise ValueError(
            f"{first_line[:60]!r} is neither a JSON object nor a known header. A trace has one "
            "object on each line, or its first line is a header with these columns: "
            f"{','.join(Azure.columns)} or {','.join(BurstGPT.columns)}."
        )
    fields = msgspec.json.decode(first_line)
    if fields.get("format") == "kvfabric" or fields.keys() >= _RECORDED_FIELDS:
        return RecordedFormat()
    if fields.keys() & _LOG_FIELDS and not fields.keys() >= _MOONCAKE_FIELDS:
        from kvfabric.sizing.traces.request_log import RequestLog  # It imports the tokenizers.

        return RequestLog(tokenizer)
    return MooncakeFormat(block_tokens)


def _collect(requests: Iterable[Arrival], timeline: Timeline) -> list[Arrival]:
    """Keep the requests that the timeline wants in the end, in order of time."""
    kept: list[Arrival] = []
    next_sweep = _FIRST_SWEEP
    for request in requests:
        kept.append(request)
        if len(kept) > next_sweep:  # In an unsorted file, the end moves back.
            kept = [each for each in kept if each.time_ms <= timeline.end]
            if len(kept) > MAX_REQUESTS:
                raise ValueError(_too_many(MAX_REQUESTS, "requests"))
            next_sweep = min(2 * len(kept) + _FIRST_SWEEP, max(MAX_REQUESTS, len(kept) * 9 // 8))
    kept = [each for each in kept if each.time_ms <= timeline.end]
    kept.sort(key=attrgetter("time_ms"))
    return kept


def _too_many(limit: int, things: str) -> str:
    return f"a replay takes up to {limit:,} {things}. Take fewer with --seconds or --copies."


def _entries(
    requests: list[Arrival], reader: Format, block_tokens: int, copies: int
) -> Iterator[TraceEntry]:
    """Turn requests into entries. Their list is emptied meanwhile, to free their memory."""
    if len(requests) * copies > MAX_REQUESTS:
        raise ValueError(_too_many(MAX_REQUESTS, "requests"))
    start = requests[0].time_ms
    mean_input = _mean_length(request.input_length for request in requests)
    mean_output = _mean_length(request.output_length for request in requests)
    numbering = BlockNumbering(reader, block_tokens)
    no_ids: list[int] = []
    all_blocks = 0
    requests.reverse()
    while requests:
        request = requests.pop()
        if request.input_length is None or request.output_length is None:
            reader.remarks["Refused or failed requests, whose unknown lengths are the mean"] += 1
        input_length = mean_input if request.input_length is None else request.input_length
        output_length = mean_output if request.output_length is None else request.output_length
        blocks = reader.count_blocks(request, input_length, block_tokens)
        all_blocks += blocks * copies
        if all_blocks > MAX_BLOCKS:
            raise ValueError(_too_many(MAX_BLOCKS, "blocks"))
        ids = numbering.number(request, blocks) if blocks else no_ids
        yield TraceEntry(request.time_ms - start, input_length, output_length, ids)


def _mean_length(lengths: Iterable[int | None]) -> int:
    known = [length for length in lengths if length is not None]
    return round(sum(known) / len(known)) if known else 1


def _observed(requests: list[Arrival]) -> Observed | None:
    ttfts = [request.ttft_ms / 1e3 for request in requests if request.ttft_ms is not None]
    if not ttfts:
        return None
    gaps = [request.gap_ms / 1e3 for request in requests if request.gap_ms is not None]
    served = [request for request in requests if request.cached_tokens is not None]
    cached_tokens = sum(request.cached_tokens or 0 for request in served)
    input_tokens = sum(request.input_length or 0 for request in served)
    return Observed(
        ttft_mean_s=float(np.mean(ttfts)),
        ttft_p99_s=float(np.percentile(ttfts, 99)),
        gap_mean_s=float(np.mean(gaps)) if gaps else None,
        cached_token_fraction=cached_tokens / max(input_tokens, cached_tokens, 1),
    )


def overlay(entries: list[TraceEntry], copies: int) -> list[TraceEntry]:
    """Multiply the traffic. Each copy has prompts of its own, and starts a little later."""
    new_ids: dict[tuple[int, int], int] = {}
    duration = entries[-1].timestamp + 1
    overlaid = []
    for copy in range(copies):
        delay = duration * copy / copies
        for entry in entries:
            timestamp = (entry.timestamp + delay) % duration
            hash_ids = [new_ids.setdefault((copy, block), len(new_ids)) for block in entry.hash_ids]
            overlaid.append(
                TraceEntry(timestamp, entry.input_length, entry.output_length, hash_ids)
            )
    return sorted(overlaid, key=lambda entry: entry.timestamp)
