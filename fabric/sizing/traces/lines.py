"""This module gives the lines of a trace's file, and says on which of them a fault lies."""

import codecs
import contextlib
import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.sizes import MIB
from kvfabric.router.telemetry.trace_format import OPENING

MAX_LINE_LENGTH = 4 * MIB
_GZIP_MAGIC = b"\x1f\x8b"
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_PADDING = " \r\n\0\ufeff"  # A power cut can leave zeros, and joined files several BOMs.


class Lines:
    """Yields the lines that are not blank, and counts all of them."""

    def __init__(self, text: IO[str]) -> None:
        self.number = 0
        """This is the number of the line that was read last."""
        self.cut_short = 0
        """This counts the lines that a router has left unfinished, which are passed over."""
        self._text = text

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(MAX_LINE_LENGTH + 1):
            self.number += 1
            if len(line) > MAX_LINE_LENGTH:
                raise ValueError(f"it is longer than {MAX_LINE_LENGTH // MIB} MiB")
            line = line.strip(_PADDING)
            if line.startswith("{"):
                line = self._without_unfinished(line)
            if line and not line.isspace():
                yield line

    def _without_unfinished(self, line: str) -> str:
        """Where files have been joined, a whole line may follow an unfinished one."""
        if not OPENING.startswith(line[: len(OPENING)]):
            return line
        if not line.endswith("}"):
            self.cut_short += 1
            return ""
        start = line.rfind(OPENING)
        if start > 0:
            self.cut_short += 1
        return line[start:]


@contextlib.contextmanager
def open_lines(path: Path) -> Iterator[Lines]:
    """Open a file, which may be gzipped, and may be UTF-8 or UTF-16.

    A ValueError within the `with` block becomes a UsageError that names the file and the line.
    """
    try:
        with path.open("rb") as file, _decoded(file) as text:
            lines = Lines(text)
            try:
                yield lines
            except UsageError:
                raise
            except (ValueError, msgspec.DecodeError, csv.Error, RecursionError) as error:
                raise UsageError(f"{path}, line {lines.number}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {describe(error)}") from None


def _decoded(file: io.BufferedReader) -> IO[str]:
    source: IO[bytes] = file
    start = file.peek(2)[:2]
    if start == _GZIP_MAGIC:
        unpacked = gzip.GzipFile(fileobj=file)
        source = unpacked  # type: ignore[assignment]
        start = unpacked.peek(2)[:2]
    return io.TextIOWrapper(source, _ENCODINGS.get(start, "utf-8"), errors="replace")
