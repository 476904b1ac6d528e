"""How a process hands a file to another on its host, and how that one knows it is still there."""

import secrets
import socket
import struct
from collections.abc import Sequence

import msgspec

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports.listener import Listener, greet

_FILES_PER_MESSAGE = 250  # the kernel's SCM_MAX_FD is 253


class LocalAddress(msgspec.Struct, frozen=True):
    name: bytes
    token: bytes
    files: int


def _serve(connection: socket.socket, files: Sequence[int]) -> None:
    for start in range(0, len(files), _FILES_PER_MESSAGE):
        socket.send_fds(connection, [b"f"], files[start : start + _FILES_PER_MESSAGE])
    connection.recv(1)  # the open connection is the reader's proof that we still serve


class LocalServer:
    """Listens in the abstract namespace, which leaves no file behind."""

    def __init__(self) -> None:
        listening = socket.socket(socket.AF_UNIX)
        listening.bind(f"\0kvfabric-{secrets.token_hex(16)}")
        listening.listen(128)
        self._listener = Listener(listening, _serve)

    def share(self, files: Sequence[int]) -> LocalAddress:
        return LocalAddress(self._listener.address, self._listener.share(files), len(files))

    def close(self) -> None:
        self._listener.close()


def dial_local(address: LocalAddress, timeout: float) -> tuple[socket.socket, list[int]]:
    """A connection that turns readable when the peer stops serving, and the peer's files."""
    lifeline = socket.socket(socket.AF_UNIX)
    files: list[int] = []
    try:
        lifeline.settimeout(timeout)
        try:
            lifeline.connect(address.name)
        except ConnectionRefusedError:
            raise LaneUnavailable(
                "the peer has gone, or is in another network namespace, such as a container's"
            ) from None
        greet(lifeline, address.token)
        while len(files) < address.files:
            _, more, _, _ = socket.recv_fds(lifeline, 1, _FILES_PER_MESSAGE)
            if not more:
                raise LaneUnavailable("the peer's memory files did not arrive")
            files += more
    except BaseException:
        lifeline.close()
        for file in files:
            socket.close(file)
        raise
    return lifeline, files


def peer_pid(lifeline: socket.socket) -> int:
    """The peer's process id as our namespace sees it, or 0 if it does not."""
    credentials = lifeline.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iii", credentials)[0])
