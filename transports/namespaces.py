"""Which same-host lanes can reach a peer in another container, such as another pod on this node."""

import os

from kvfabric.base.errors import LaneNotApplicable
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
