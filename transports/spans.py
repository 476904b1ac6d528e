"""What a read copies: byte ranges, as a flat list or as a grid, and their slices of bounded size.

A slice of a grid is still a grid, so it stays small however many spans it has.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvfabric.base.errors import ProtocolError, UsageError
from kvfabric.transports import _core
from kvfabric.transports.memory import Memory, Place, memory_map

MAX_SPANS = 1 << 24
"""A flat list of spans, and each axis of a grid, has at most this many entries."""
WIRE_SPANS = _core.WIRE_SPANS
"""A slice that is packed or sent has at most this many spans."""
REQUEST_BYTES = 8 * (1 + _core.WIRE_WORDS)
_INT64 = np.dtype(np.int64)

Axis = tuple[ArrayLike, ArrayLike]
"""An axis of a grid is a pair of arrays: the remote offsets and the local offsets."""


class Spans:
    """A `Spans` lists the byte ranges to copy: `length[i]` bytes from `remote[i]` to `local[i]`.

    One length may stand for all. Empty spans are dropped, and neighbours that touch on both sides
    are merged. The object is immutable, so any thread may use it for any number of reads.
    """

    __slots__ = ("_count", "_local_end", "_remote_end", "_table", "nbytes")

    def __init__(self, remote: ArrayLike, local: ArrayLike, length: ArrayLike) -> None:
        columns = _column(remote), _column(local), _column(length)
        try:
            measured = _core.table_of_spans(*columns)
        except ValueError as error:
            raise UsageError(f"bad spans: {error}") from None
        self._table, self._count, self.nbytes, self._remote_end, self._local_end = measured

    @classmethod
    def grid(cls, *axes: Axis, length: int) -> Self:
        """Describe one span of `length` bytes for each combination of one entry of each axis.

        An axis is a pair of remote and local offsets, and a span's offset is the sum of its
        entries. For paged KV the axes are the layers, the blocks and the parts of a block.
        A grid costs as much as its axes are long, however many spans they make.
        """
        return cls._of_grids([(axes, length)])

    @classmethod
    def _of_grids(cls, grids: Iterable[tuple[Sequence[Axis], int]]) -> Self:
        """Join several grids, each given as its axes and its length, into one read."""
        converted = [([_axis(axis) for axis in axes], _length(length)) for axes, length in grids]
        try:
            return cls._of_table(_core.table_of_grids(converted))
        except (ValueError, OverflowError) as error:
            raise UsageError(f"bad spans: {error}") from None

    @classmethod
    def _of_table(cls, measured: "_core.Measured") -> Self:
        spans = cls.__new__(cls)
        spans._table, spans._count, spans.nbytes, spans._remote_end, spans._local_end = measured
        return spans

    def folded(self) -> Self:
        """Return a flat list's spans as a grid, if a pattern repeats or most have one stride."""
        measured = _core.folded(self._table)
        return self._of_table(measured) if measured else self

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<{self._count} spans, {self.nbytes} bytes>"

    def rows(self) -> NDArray[np.int64]:
        """List the merged spans, with one (remote, local, length) row each.

        Flat spans keep their order. The spans of a grid come in the order that is cheapest to copy.
        """
        self._check_listable()
        return np.frombuffer(_core.rows(self._table), np.int64).reshape(-1, 3)

    def addresses(self, source: Iterable[Place], into: Memory) -> NDArray[np.int64]:
        """List the spans as `rows` does, but by their addresses in `source` and in `into`.

        `source` has the peer's `Memory.places`. A span is split where either side's buffer ends.
        """
        self._check_listable()
        try:
            found = _core.addresses(self._table, memory_map(source), into._map)
        except ValueError as error:
            raise UsageError(f"bad spans: {error}") from None
        return np.frombuffer(found, np.int64).reshape(-1, 3)

    def _check_listable(self) -> None:
        if self._count > MAX_SPANS:
            raise UsageError(f"at most {MAX_SPANS} spans can be listed, not {self._count}")

    def copy(self, source: Memory, into: Memory, *, streaming: bool = False) -> None:
        """Copy within this process's host memory, without the GIL.

        With `streaming`, the stores bypass the CPU's caches, which suits bytes that rest in a pool.
        """
        if source.gpu is not None or into.gpu is not None or not into.writable:
            raise UsageError("Spans.copy takes host memory, and a destination that is writable")
        try:
            _core.copy(self._table, source._map, into._map, streaming)
        except ValueError as error:
            raise UsageError(f"bad spans: {error}") from None

    def slices(self, max_bytes: int, max_spans: int = WIRE_SPANS) -> Iterator[Self]:
        """Yield the same bytes as slices within those limits. Only the lengths decide the cuts."""
        cursor = (0, 0, 0, 0)
        while found := _core.cut(self._table, cursor, max_bytes, max_spans):
            table, cursor = found
            yield self._of_table(table)

    # ---- for one slice ----

    def gathering(self) -> Self:
        """Return the spans that copy the remote side into a buffer, end to end."""
        return self._of_table(_core.packed(self._table, False))

    def scattering(self) -> Self:
        """Return the spans that copy a buffer that `gathering` filled to the local side."""
        return self._of_table(_core.packed(self._table, True))

    def _swapped(self) -> Self:
        """Return the slice with its remote and its local side exchanged."""
        return self._of_table(_core.swapped(self._table))

    def request(self) -> bytes:
        """Return the message that asks a server for the remote side."""
        return _core.encode(self._table)

    @classmethod
    def from_request(cls, request: bytes, size: int, max_bytes: int) -> Self:
        """Parse a reader's request, and check that it lies within a region of `size` bytes.

        Only the remote side of the returned slice has a meaning.
        """
        try:
            spans = cls._of_table(_core.decode(request, size))
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        if spans.nbytes > max_bytes:
            raise ProtocolError(f"it asked for more than {max_bytes} bytes at once")
        return spans


def _axis(axis: Axis) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    try:
        remote, local = axis
    except (TypeError, ValueError):
        raise UsageError("bad spans: an axis is a pair of remote and local offsets") from None
    return _column(remote), _column(local)


def _length(length: int) -> int:
    try:
        return operator.index(length)
    except TypeError:
        kind = type(length).__name__
        raise UsageError(f"bad spans: a grid's length is one whole number, not a {kind}") from None


def _column(values: ArrayLike) -> NDArray[np.int64]:
    try:
        array = np.ascontiguousarray(values)
    except ValueError as error:
        raise UsageError(f"bad spans: {error}") from None
    if array.size > MAX_SPANS:
        raise UsageError(f"bad spans: a list takes at most {MAX_SPANS} spans, not {array.size}")
    if array.dtype is _INT64:
        return array
    if array.size and array.dtype.kind not in "iu":
        raise UsageError(f"bad spans: offsets and lengths are whole bytes, not {array.dtype}")
    return array.astype(np.int64)
