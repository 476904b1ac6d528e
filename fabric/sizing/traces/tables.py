"""Reads Azure's and BurstGPT's CSV files, which have lengths but no hashes."""

import csv
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Self

from kvfabric.sizing.traces.formats import BLOCK_TOKENS, Arrival, Format
from kvfabric.sizing.traces.times import Timeline

_MAX_DIGITS = 9
_DELIMITERS = ",;\t"
_FLOAT = re.compile(r"\d+\.0|\d(\.\d+)?[eE]\+?\d+")
"""pandas and NumPy may write a whole number so. `1.000` is left out, since it may mean 1,000."""


class Table(Format):
    """A table has a header, and then a row for each request. Its other columns are ignored."""

    knows_reuse = False
    columns: tuple[str, str, str]
    """The columns of the time, the input's length and the output's length."""

    def __init__(self, delimiter: str) -> None:
        super().__init__()
        self._delimiter = delimiter

    @classmethod
    def for_header(cls, line: str) -> Self | None:
        """Return a reader, if the line names all of this format's columns."""
        for delimiter in _DELIMITERS:
            header = next(csv.reader([line], delimiter=delimiter))
            if set(_names(cls.columns)) <= set(_names(header)):
                return cls(delimiter)
        return None

    def requests(self, lines: Iterable[str], timeline: Timeline) -> Iterator[Arrival]:
        rows = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        header = next(rows)
        names = _names(header)
        for column, name in zip(self.columns, _names(self.columns), strict=True):
            if names.count(name) != 1:
                raise ValueError(f"it has {names.count(name)} columns named {column}")
        pick = itemgetter(*map(names.index, _names(self.columns)))
        _, input_column, output_column = self.columns
        for row in rows:
            if row == header or not any(row):  # Joined files repeat the header.
                continue
            if len(row) != len(header):
                raise ValueError(f"it has {len(row)} fields, but the header has {len(header)}")
            time, inputs, outputs = pick(row)
            time_ms = timeline.place(time.strip())
            if time_ms is not None:
                yield Arrival(time_ms, _count(inputs, input_column), _count(outputs, output_column))

    def block_tokens(self, requests: list[Arrival]) -> int:
        return BLOCK_TOKENS

    def count_blocks(self, request: Arrival, input_length: int, block_tokens: int) -> int:
        return 0


class Azure(Table):
    """Azure's traces of 2023, 2024 and 2025 have dates, which each of them spells its own way."""

    name = "Azure"
    columns = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


class BurstGPT(Table):
    """BurstGPT's times are seconds, and a request that has failed has no response tokens."""

    name = "BurstGPT"
    columns = ("Timestamp", "Request tokens", "Response tokens")

    def requests(self, lines: Iterable[str], timeline: Timeline) -> Iterator[Arrival]:
        timeline.unit = timeline.unit or "s"
        for request in super().requests(lines, timeline):
            if request.output_length == 0:
                request.output_length = None
                request.input_length = request.input_length or None
            yield request


def _names(header: Iterable[str]) -> list[str]:
    """Return the names of columns without their case, spaces and punctuation."""
    return ["".join(filter(str.isalnum, name)).lower() for name in header]


def _count(text: str, column: str) -> int:
    digits = text.strip()
    if not digits.isdecimal() and _FLOAT.fullmatch(digits) and float(digits).is_integer():
        digits = f"{float(digits):.0f}"
    if not digits.isdecimal() or len(digits) > _MAX_DIGITS:
        raise ValueError(f"{column} is {text[:40]!r}. Write it with 1 to {_MAX_DIGITS} digits.")
    return int(digits)
