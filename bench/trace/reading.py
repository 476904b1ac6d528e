"""This module reads traces in Mooncake's format, which has a JSON object on each line."""

import codecs
import gzip
import io
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import msgspec

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.sizes import MIB

BLOCK_TOKENS = 512
MAX_LINE_BYTES = 4 * MIB
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARK = "\ufeff"
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}

Length = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class Entry(msgspec.Struct, frozen=True):
    """An entry is one request of a trace."""

    timestamp: Annotated[float, msgspec.Meta(ge=0, lt=1e15)]
    """This is the time of arrival, in milliseconds."""
    input_length: Length
    output_length: Length
    hash_ids: list[int]
    """There is one id for each block of the input, the partial last one included."""


def read_trace(path: Path, block_tokens: int = BLOCK_TOKENS) -> list[Entry]:
    """Return a trace's requests in order of time, with the first at time 0.

    Requests that arrive at the same instant keep their order. The blocks are numbered from 0.
    """
    decoder = msgspec.json.Decoder(Entry, strict=False)
    entries = []
    number = 0
    try:
        with path.open("rb") as file:
            for number, line in enumerate(_lines(file), 1):  # noqa: B007
                if len(line) > MAX_LINE_BYTES:
                    raise msgspec.DecodeError("it is longer than 4 MiB")
                content = line.strip().lstrip(_BYTE_ORDER_MARK)
                if content:
                    entries.append(_checked(decoder.decode(content), block_tokens))
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path}, line {number}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {describe(error)}") from None
    if not entries:
        raise UsageError(f"{path} holds no request")
    entries.sort(key=lambda entry: entry.timestamp)
    start = entries[0].timestamp
    numbers: dict[int, int] = {}  # A trace's own ids may be too wide for the index.
    return [
        msgspec.structs.replace(
            each,
            timestamp=each.timestamp - start,
            hash_ids=[numbers.setdefault(block, len(numbers)) for block in each.hash_ids],
        )
        for each in entries
    ]


def _lines(file: io.BufferedReader) -> Iterator[str]:
    """Yield the lines of a file, which may be gzipped, and may be UTF-8 or UTF-16."""
    source: IO[bytes] = file
    start = file.peek(2)[:2]
    if start == _GZIP_MAGIC:
        unpacked = gzip.GzipFile(fileobj=file)
        source = unpacked  # type: ignore[assignment]
        start = unpacked.peek(2)[:2]
    with io.TextIOWrapper(source, _ENCODINGS.get(start, "utf-8"), errors="replace") as text:
        while line := text.readline(MAX_LINE_BYTES + 1):
            yield line


def _checked(entry: Entry, block_tokens: int) -> Entry:
    blocks = math.ceil(entry.input_length / block_tokens)
    if not blocks - 1 <= len(entry.hash_ids) <= blocks + 1:
        raise msgspec.DecodeError(
            f"{entry.input_length} tokens make {blocks} blocks of {block_tokens}, but it has "
            f"{len(entry.hash_ids)} hash_ids. If the blocks have another size, give --block-tokens."
        )
    return entry


def overlay(entries: list[Entry], copies: int) -> list[Entry]:
    """Multiply the traffic. Each copy has prompts of its own, and starts a little later."""
    new_ids: dict[tuple[int, int], int] = {}
    duration = entries[-1].timestamp + 1
    overlaid = []
    for copy in range(copies):
        delay = duration * copy / copies
        for entry in entries:
            timestamp = (entry.timestamp + delay) % duration
            hash_ids = [new_ids.setdefault((copy, block), len(new_ids)) for block in entry.hash_ids]
            overlaid.append(Entry(timestamp, entry.input_length, entry.output_length, hash_ids))
    return sorted(overlaid, key=lambda entry: entry.timestamp)
