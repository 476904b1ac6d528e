"""Length-prefixed messages on a blocking socket."""

import contextlib
import select
import socket
import struct

from kvfabric.base.errors import ProtocolError

_LENGTH = struct.Struct("<I")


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


def check_connected(connection: socket.socket) -> None:
    hang_up = select.poll()
    hang_up.register(connection, select.POLLRDHUP)
    if hang_up.poll(0):
        raise ConnectionError("the peer has gone")


def shut_down(connection: socket.socket) -> None:
    """Wakes whichever thread is blocked on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
