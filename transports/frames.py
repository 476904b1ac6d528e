"""Length-prefixed messages on a blocking socket."""

import contextlib
import select
import socket
import struct

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import ProtocolError

_LENGTH = struct.Struct("<I")
EXTENT_BYTES = 16


def receive_exactly(connection: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the peer closed the connection")
        rest = rest[count:]
    return data


def send_frame(connection: socket.socket, data: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(data)) + data)


def receive_frame(connection: socket.socket, limit: int) -> bytes:
    (length,) = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size))
    if length > limit:
        raise ProtocolError(f"the peer sent a frame of {length} bytes, and the limit is {limit}")
    return bytes(receive_exactly(connection, length))


def receive_extents(
    connection: socket.socket, size: int, max_count: int, max_bytes: int
) -> NDArray[np.int64]:
    """(offset, length) rows that lie within `size` bytes."""
    frame = receive_frame(connection, max_count * EXTENT_BYTES)
    if len(frame) % EXTENT_BYTES:
        raise ProtocolError("the peer sent something that is not a read request")
    extents = np.frombuffer(frame, np.int64).reshape(-1, 2)
    offsets, lengths = extents.T
    if ((offsets < 0) | (lengths < 1) | (lengths > max_bytes) | (offsets > size - lengths)).any():
        raise ProtocolError("the peer asked for a span outside the region")
    if lengths.sum() > max_bytes:
        raise ProtocolError(f"the peer asked for more than {max_bytes} bytes at once")
    return extents


def check_connected(connection: socket.socket) -> None:
    hang_up = select.poll()
    hang_up.register(connection, select.POLLRDHUP)
    if hang_up.poll(0):
        raise ConnectionError("the peer has gone")


def shut_down(connection: socket.socket) -> None:
    """Wakes whichever thread is blocked on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
