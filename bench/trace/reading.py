"""Traces in Mooncake's format: a JSON object for each request, one to a line."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import msgspec

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.sizes import MIB

BLOCK_TOKENS = 512
MAX_LINE_BYTES = 4 * MIB
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}

Length = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class Entry(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, lt=1e15)]
    """In milliseconds."""
    input_length: Length
    output_length: Length
    hash_ids: list[int]
    """One for each block of the input, the partial last one included."""


def read_trace(path: Path, block_tokens: int = BLOCK_TOKENS) -> list[Entry]:
    """By time, which starts at 0. Requests of one instant keep their order."""
    decoder, entries, number = msgspec.json.Decoder(Entry, strict=False), [], 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(_lines(file), 1):  # noqa: B007
                if len(line) > MAX_LINE_BYTES:
                    raise msgspec.DecodeError("it is longer than 4 MiB")
                if line := line.strip().lstrip("\ufeff"):
                    entries.append(_checked(decoder.decode(line), block_tokens))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path}, line {number}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {describe(error)}") from None
    if not entries:
        raise UsageError(f"{path} holds no request")
    entries.sort(key=lambda entry: entry.timestamp)
    start = entries[0].timestamp
    return [msgspec.structs.replace(each, timestamp=each.timestamp - start) for each in entries]


def _lines(file: io.BufferedReader) -> Iterator[str]:
    source: IO[bytes] = file
    if (start := file.peek(2)[:2]) == b"\x1f\x8b":
        source = unpacked = gzip.GzipFile(fileobj=file)  # type: ignore[assignment]
        start = unpacked.peek(2)[:2]
    with io.TextIOWrapper(source, _ENCODINGS.get(start, "utf-8"), errors="replace") as text:
        while line := text.readline(MAX_LINE_BYTES + 1):
            yield line


def _checked(entry: Entry, block_tokens: int) -> Entry:
    blocks = -(-entry.input_length // block_tokens)
    if not blocks - 1 <= len(entry.hash_ids) <= blocks + 1:
        raise msgspec.DecodeError(
            f"{entry.input_length} tokens make {blocks} blocks of {block_tokens}, but it has "
            f"{len(entry.hash_ids)} hash_ids. If the blocks have another size, give --block-tokens."
        )
    return entry


def overlay(entries: list[Entry], copies: int) -> list[Entry]:
    """That many times the traffic: each copy has prompts of its own, and starts a little later."""
    numbers: dict[tuple[int, int], int] = {}
    span = entries[-1].timestamp + 1
    every = (
        Entry(
            (each.timestamp + span * copy / copies) % span,
            each.input_length,
            each.output_length,
            [numbers.setdefault((copy, block), len(numbers)) for block in each.hash_ids],
        )
        for copy in range(copies)
        for each in entries
    )
    return sorted(every, key=lambda entry: entry.timestamp)
