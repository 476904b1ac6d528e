"""How lanes meet a peer on this host, which may be in another container, such as another pod.

Open files are passed over a Unix socket. The connection then stays open as a lifeline: when it
closes, the reader knows that the owner has died or has withdrawn the memory.
"""

import contextlib
import os
import secrets
import socket
import struct
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvfabric.base.errors import LaneNotApplicable, LaneUnavailable, describe
from kvfabric.transports.lanes.sockets import Listener, greet
from kvfabric.transports.registry import Route

SOCKET_FOLDER = "KVFABRIC_SOCKET_FOLDER"

# Our own lanes meet at a Unix socket. UCX's meet in shared memory, which they open through /proc.
_NEEDS = {
    Route("shm", "mapped"): ("sockets",),
    Route("shm", "cma"): ("sockets", "pid"),
    Route("cuda", "cuda-ipc"): ("sockets",),
    Route("ucx", "cma"): ("pid", "ipc"),
    Route("ucx", "cuda-ipc"): ("pid", "ipc"),
}
_APART = {
    "sockets": f"shares neither our network namespace nor our {SOCKET_FOLDER}",
    "pid": "is in another PID namespace",
    "ipc": "is in another IPC namespace",
}


def socket_folder() -> str | None:
    """Return the folder in which containers with networks of their own meet, if one is named."""
    folder = os.environ.get(SOCKET_FOLDER)
    return os.path.abspath(folder) if folder else None


def own_namespaces() -> dict[str, str]:
    """Name what a peer on this host must share with us, for one lane or another."""
    paths = {name: f"/proc/thread-self/ns/{name}" for name in ("net", "pid", "ipc")}
    folder = socket_folder()
    identities = {name: _identity(path) for name, path in paths.items()}
    return identities | ({"folder": _identity(folder)} if folder else {})


def _identity(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError:  # A kernel may lack a kind of namespace.
        return ""
    return f"{status.st_dev} {status.st_ino}"


def check_shared(route: Route, theirs: dict[str, str]) -> None:
    """Raise LaneNotApplicable unless we share with the peer what the route needs."""
    ours = own_namespaces()
    for need in _NEEDS.get(route, ()):
        name = need if need != "sockets" else "folder" if "folder" in theirs else "net"
        if name in theirs and theirs[name] != ours.get(name):
            raise LaneNotApplicable(f"the peer {_APART[need]}")


_FILES_PER_MESSAGE = 250  # The kernel's limit, SCM_MAX_FD, is 253.


class LocalAddress(msgspec.Struct, frozen=True):
    """Tells a reader which socket to dial, with what token, and how many files to expect."""

    name: bytes
    token: bytes
    files: int


def _serve(connection: socket.socket, files: Sequence[int]) -> None:
    for start in range(0, len(files), _FILES_PER_MESSAGE):
        socket.send_fds(connection, [b"f"], files[start : start + _FILES_PER_MESSAGE])
    connection.recv(1)  # Hold the lifeline open until either side ends it.


class LocalServer:
    """A local server hands a region's files to each reader that presents the region's token.

    It listens in the abstract namespace, which leaves no file behind, unless a `socket_folder` is
    named. Its transport calls it under the endpoint's lock.
    """

    def __init__(self) -> None:
        listening = socket.socket(socket.AF_UNIX)
        name, folder = f"kvfabric-{secrets.token_hex(16)}", socket_folder()
        self._path = folder and os.path.join(folder, name)
        try:
            listening.bind(self._path or f"\0{name}")
        except OSError as error:
            listening.close()
            raise LaneUnavailable(f"cannot make a socket in {folder}: {describe(error)}") from None
        listening.listen(128)
        self._listener = Listener(listening, _serve)
        self._files: dict[object, list[int]] = {}

    def share(self, owner: object, files: Sequence[int]) -> LocalAddress:
        """Offer the files to readers. The server closes them when their owner is withdrawn."""
        self._files.setdefault(owner, []).extend(files)
        token = self._listener.share(owner, files)
        return LocalAddress(os.fsencode(self._listener.address), token, len(files))

    def withdraw(self, owner: object) -> None:
        """Cut the lifelines of that owner's readers, and close the owner's files."""
        self._listener.withdraw(owner)
        close_files(self._files.pop(owner, []))

    def close(self) -> None:
        """Stop listening, and withdraw every owner."""
        self._listener.close()
        if self._path:
            Path(self._path).unlink(missing_ok=True)
        for owner in list(self._files):
            self.withdraw(owner)


def dial_local(
    address: LocalAddress, timeout: float, resources: contextlib.ExitStack
) -> tuple[socket.socket, list[int]]:
    """Connect to a `LocalServer`, and return the lifeline and the peer's files.

    The lifeline turns readable when the peer stops serving. Closing `resources` closes the
    lifeline, and whichever files are still on the list.
    """
    lifeline = resources.enter_context(socket.socket(socket.AF_UNIX))
    files: list[int] = []
    resources.callback(close_files, files)
    lifeline.settimeout(timeout)
    try:
        lifeline.connect(address.name)
    except (ConnectionRefusedError, FileNotFoundError):
        raise LaneUnavailable("the peer has gone") from None
    greet(lifeline, address.token)
    while len(files) < address.files:
        _, more, _, _ = socket.recv_fds(lifeline, 1, _FILES_PER_MESSAGE)
        if not more:
            raise LaneUnavailable("the peer's memory files did not arrive")
        files += more
    return lifeline, files


def close_files(files: list[int]) -> None:
    """Close every file, and empty the list so that none is closed twice."""
    while files:
        os.close(files.pop())


def peer_pid(lifeline: socket.socket) -> int:
    """Return the peer's process id in our PID namespace, or 0 if it is not visible there."""
    credentials = lifeline.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iii", credentials)[0])
