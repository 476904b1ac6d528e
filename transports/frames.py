"""These functions send and receive length-prefixed messages on a blocking socket."""

import contextlib
import select
import socket
import struct

from kvfabric.base.errors import ProtocolError

_LENGTH = struct.Struct("<I")


def receive_exactly(connection: socket.socket, size: int) -> bytearray:
    """Receive `size` bytes, or raise ConnectionError if the peer closes first."""
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionError("the peer closed the connection")
        rest = rest[count:]
    return data


def send_frame(connection: socket.socket, data: bytes) -> None:
    """Send the data with its length in front."""
    connection.sendall(_LENGTH.pack(len(data)) + data)


def receive_frame(connection: socket.socket, limit: int) -> bytes:
    """Receive one message, and refuse it if it is longer than `limit` bytes."""
    (length,) = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size))
    if length > limit:
        raise ProtocolError(f"the peer sent a frame of {length} bytes, and the limit is {limit}")
    return bytes(receive_exactly(connection, length))


def check_connected(connection: socket.socket) -> None:
    """Raise ConnectionError if the peer has hung up. This does not block."""
    hang_up = select.poll()
    hang_up.register(connection, select.POLLRDHUP)
    if hang_up.poll(0):
        raise ConnectionError("the peer has gone")


def shut_down(connection: socket.socket) -> None:
    """Shut the socket down, which wakes any thread that is blocked on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
