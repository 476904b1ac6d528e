"""The lines of a trace's file, with errors that say on which of them a fault lies."""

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

MAX_LINE_LENGTH = 64 * MIB
"""A logged request may carry its images. Anthropic's API takes 32 MB."""
_GZIP_MAGIC = b"\x1f\x8b"


class Lines:
    """Yields the lines that are not blank, and counts all of them."""

    def __init__(self, text: IO[str]) -> None:
        self.number = 0
        """The number of the line that was read last."""
        self.cut_short = 0
        """The number of lines that a router has left unfinished, which are passed over."""
        self._text = text
        self._line = ""

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(MAX_LINE_LENGTH + 1):
            self.number += 1
            if len(line) > MAX_LINE_LENGTH:
                raise ValueError(f"it is longer than {MAX_LINE_LENGTH // MIB} MiB")
            line = line.strip(" \n")
            if line.startswith("{"):
                line = self._without_unfinished(line)
            if line and not line.isspace():
                self._line = line
                yield line

    def explain(self, error: Exception) -> str:
        """Put a fault of the last line into words. What breaks JSON is often invisible."""
        if type(error) is msgspec.DecodeError:
            return f"{error}. The line begins with {self._line[:24]!r}."
        return str(error)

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
    """Open a file, which may be gzipped and must be UTF-8.

    A ValueError within the `with` block becomes a UsageError that names the file and the line.
    """
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            lines = Lines(io.TextIOWrapper(source, "utf-8-sig"))
            try:
                yield lines
            except UsageError:
                raise
            except UnicodeDecodeError as error:  # Text is decoded ahead, so the line is unknown.
                cause = f"it is not UTF-8 ({error.reason}). Save it as UTF-8"
                raise UsageError(f"cannot read {path}: {cause}.") from None
            except (ValueError, msgspec.DecodeError, csv.Error, RecursionError) as error:
                raise UsageError(f"{path}, line {lines.number}: {lines.explain(error)}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {describe(error)}") from None
