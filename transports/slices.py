"""These functions cut a read into slices of bounded size, and pack or encode one slice.

A slice of a grid is still a grid, so it stays small however many spans it has.
"""

from collections.abc import Iterator

from kvfabric.base.errors import ProtocolError
from kvfabric.transports import _core
from kvfabric.transports.spans import Spans

WIRE_SPANS = _core.WIRE_SPANS
"""A slice that is packed or sent has at most this many spans."""
REQUEST_BYTES = 8 * (1 + _core.WIRE_WORDS)


def cut(spans: Spans, max_bytes: int, max_spans: int = WIRE_SPANS) -> Iterator[Spans]:
    """Yield the same bytes as slices within those limits. Only the lengths decide the cuts."""
    cursor = (0, 0, 0, 0)
    while True:
        found = _core.cut(spans._table, cursor, max_bytes, max_spans)
        if found is None:
            return
        table, cursor = found
        yield Spans._of_table(table)


def gathering(piece: Spans) -> Spans:
    """Return the spans that copy a slice's remote side into a buffer, end to end."""
    return Spans._of_table(_core.packed(piece._table, False))


def scattering(piece: Spans) -> Spans:
    """Return the spans that copy a buffer that `gathering` filled to the slice's local side."""
    return Spans._of_table(_core.packed(piece._table, True))


def swapped(piece: Spans) -> Spans:
    """Return the slice with its remote and its local side exchanged."""
    return Spans._of_table(_core.swapped(piece._table))


def encode_request(piece: Spans) -> bytes:
    """Return the message that asks a server for the remote side of a slice."""
    return _core.encode(piece._table)


def decode_request(request: bytes, size: int, max_bytes: int) -> Spans:
    """Parse a request for a slice, and check that it lies within a region of `size` bytes.

    Only the remote side of the returned slice has a meaning.
    """
    try:
        piece = Spans._of_table(_core.decode(request, size))
    except ValueError as error:
        raise ProtocolError(str(error)) from None
    if piece.nbytes > max_bytes:
        raise ProtocolError(f"it asked for more than {max_bytes} bytes at once")
    return piece
