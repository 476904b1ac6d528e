"""What a read copies."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvfabric.base.errors import UsageError
from kvfabric.transports import _core

MAX_SPANS = 1 << 24
_INT64 = np.dtype(np.int64)


class Spans:
    """Byte ranges to copy: `length[i]` bytes from `remote[i]` to `local[i]`.

    One length may stand for all. Empty spans are dropped, and neighbours that touch on both
    sides are merged. The object is immutable, and may be read any number of times.
    """

    __slots__ = ("_count", "_local_end", "_remote_end", "_table", "nbytes")

    def __init__(self, remote: ArrayLike, local: ArrayLike, length: ArrayLike) -> None:
        columns = _column(remote), _column(local), _column(length)
        try:
            self._table, self._count, self.nbytes, self._remote_end, self._local_end = _core.pack(
                *columns
            )
        except ValueError as error:
            raise UsageError(f"bad spans: {error}") from None

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<{self._count} spans, {self.nbytes} bytes>"

    def rows(self) -> NDArray[np.int64]:
        """The merged spans, one (remote, local, length) row each."""
        return np.frombuffer(_core.unpack(self._table), np.int64).reshape(-1, 3)


def _column(values: ArrayLike) -> NDArray[np.int64]:
    array = np.ascontiguousarray(values)
    if array.size > MAX_SPANS:
        raise UsageError(f"bad spans: a read takes at most {MAX_SPANS} spans, not {array.size}")
    if array.dtype is _INT64:
        return array
    if array.size and array.dtype.kind not in "iu":
        raise UsageError(f"bad spans: offsets and lengths are whole bytes, not {array.dtype}")
    return array.astype(np.int64)


def packed_offsets(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each span starts when they are laid end to end."""
    return np.cumsum(lengths) - lengths


def cut(rows: NDArray[np.int64], max_bytes: int, max_spans: int) -> Iterator[NDArray[np.int64]]:
    """The same bytes in order, as runs of rows no larger than the limits."""
    ends = np.cumsum(rows[:, 2])
    if 0 < len(rows) <= max_spans and ends[-1] <= max_bytes:
        yield rows
        return
    start = 0
    while len(ends) and start < ends[-1]:
        first = int(np.searchsorted(ends, start, side="right"))
        stop = min(start + max_bytes, int(ends[min(first + max_spans, len(ends)) - 1]))
        last = int(np.searchsorted(ends, stop))
        piece = rows[first : last + 1].copy()
        skipped = start - (ends[first] - rows[first, 2])
        piece[0] += (skipped, skipped, -skipped)
        piece[-1, 2] -= ends[last] - stop
        yield piece
        start = stop
