"""Cutting a read into slices, and what code in Python does with one. A slice stays a grid."""

import socket
from collections.abc import Iterator

from kvfabric.base.errors import ProtocolError
from kvfabric.transports import _core
from kvfabric.transports.frames import receive_frame, send_frame
from kvfabric.transports.spans import Spans

WIRE_SPANS = _core.WIRE_SPANS
"""The most spans in a slice that is packed or sent."""
_REQUEST_BYTES = 8 * (1 + _core.WIRE_WORDS)


def cut(spans: Spans, max_bytes: int, max_spans: int = WIRE_SPANS) -> Iterator[Spans]:
    """Yields the same bytes as slices within those limits. Only the lengths decide the cuts."""
    cursor = (0, 0, 0, 0)
    while True:
        found = _core.cut(spans._table, cursor, max_bytes, max_spans)
        if found is None:
            return
        table, cursor = found
        yield Spans._of_table(table)


def gathering(piece: Spans) -> Spans:
    """Returns the spans that copy a slice's remote side into a buffer, end to end."""
    return Spans._of_table(_core.packed(piece._table, False))


def scattering(piece: Spans) -> Spans:
    """Returns the spans that copy from such a buffer to the slice's local side."""
    return Spans._of_table(_core.packed(piece._table, True))


def swapped(piece: Spans) -> Spans:
    """Returns the slice with its remote and its local side exchanged."""
    return Spans._of_table(_core.swapped(piece._table))


def send_request(connection: socket.socket, piece: Spans) -> None:
    """Asks a server for the remote side of a slice."""
    send_frame(connection, _core.encode(piece._table))


def receive_request(connection: socket.socket, size: int, max_bytes: int) -> Spans:
    """Returns a slice whose remote side lies within `size` bytes. Its local side means nothing."""
    try:
        piece = Spans._of_table(_core.decode(receive_frame(connection, _REQUEST_BYTES), size))
    except ValueError as error:
        raise ProtocolError(str(error)) from None
    if piece.nbytes > max_bytes:
        raise ProtocolError(f"it asked for more than {max_bytes} bytes at once")
    return piece
