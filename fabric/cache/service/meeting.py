"""How an engine finds its host's cache, and how each proves itself to the other.

They meet at a Unix socket, which can pass the slab's file, and which closes when either dies. Each
side proves the cluster's secret. Without one, both must belong to the same user.
"""

import asyncio
import contextlib
import errno
import fcntl
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from kvfabric.base.errors import KVFabricError, ProtocolError, UsageError, describe
from kvfabric.base.secret import cluster_secret, derive_key
from kvfabric.base.sizes import MIB
from kvfabric.cache.service.calls import Calls
from kvfabric.cache.service.messages import Service
from kvfabric.transports.lanes.same_host import socket_folder
from kvfabric.transports.lanes.sockets import receive_exactly, receive_frame, send_frame

VERSION = 1
TIMEOUT_S = 5.0
MAX_GREETING_BYTES = MIB
MAX_BACKLOG_BYTES = 256 * MIB
"""A side that is this far behind is frozen. It is cut off, and attaches again when it wakes."""
_NONCE_BYTES = 16
_LENGTH = struct.Struct("<I")

Greeting = TypeVar("Greeting")


class NoService(KVFabricError):
    """No service of that name, and of our secret or user, listens on this host."""


def _folder() -> str | None:
    """It may be another than the lanes', for containers that share a cache but not their GPUs."""
    folder = os.environ.get("KVFABRIC_CACHE_SOCKET_FOLDER")
    return os.path.abspath(folder) if folder else socket_folder()


def _key() -> bytes | None:
    secret = cluster_secret()
    return derive_key(secret, "cache service") if secret else None


def address_of(name: str) -> str:
    """Return the socket's path. Clusters with other secrets, and other users, have other ones."""
    key = _key()
    owner = hmac.digest(key, b"address", "sha256")[:6].hex() if key else os.geteuid()
    file, folder = f"kvfabric-cache{VERSION}-{owner}-{name}", _folder()
    return os.path.join(folder, file) if folder else f"\0{file}"


@contextlib.contextmanager
def listening(name: str) -> Iterator[socket.socket]:
    """Take a service's name on this host, or raise UsageError."""
    address = address_of(name)
    with contextlib.ExitStack() as resources:
        server = resources.enter_context(socket.socket(socket.AF_UNIX))
        try:
            if _folder():  # A file outlives its process, and a lock does not.
                lock = resources.enter_context(open(f"{address}.lock", "a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(address)
            server.bind(address)
        except OSError as error:
            if isinstance(error, BlockingIOError) or error.errno == errno.EADDRINUSE:
                raise UsageError(
                    f"this host has a cache of the name {name!r} already. "
                    "Give another --cache-service."
                ) from None
            raise UsageError(f"cannot listen in {_folder()}: {describe(error)}") from None
        if _folder():
            resources.callback(Path(address).unlink, missing_ok=True)
        server.listen(128)
        server.setblocking(False)
        yield server


def prove(connection: socket.socket, name: str, *, is_service: bool) -> None:
    """Have both sides prove who they are, or raise ProtocolError. This blocks."""
    key = _key()
    if key is None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            raise ProtocolError("it belongs to another user")
        return

    def proof(by_service: bool, challenge: bytes) -> bytes:
        return hmac.digest(key, msgspec.msgpack.encode((name, by_service, challenge)), "sha256")

    ours = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(ours)
    connection.sendall(proof(is_service, bytes(receive_exactly(connection, _NONCE_BYTES))))
    expected = proof(not is_service, ours)
    if not hmac.compare_digest(receive_exactly(connection, len(expected)), expected):
        raise ProtocolError("it does not have the cluster's secret")


def dial(name: str) -> tuple[socket.socket, Service]:
    """Connect to a service. This blocks, and raises OSError if it does not answer."""
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(TIMEOUT_S)
        try:
            connection.connect(address_of(name))
        except (ConnectionRefusedError, FileNotFoundError):
            raise NoService(f"this host has no cache of the name {name!r}") from None
        prove(connection, name, is_service=False)
        service = receive(connection, Service)
        on_failure.pop_all()
    return connection, service


def look_at(name: str) -> Service:
    """Ask a service how it stands, as `dial` does, and hang up."""
    connection, service = dial(name)
    connection.close()
    return service


def send(connection: socket.socket, greeting: object) -> None:
    """Send one of the records with which a connection begins."""
    send_frame(connection, msgspec.msgpack.encode(greeting))


def receive(connection: socket.socket, kind: type[Greeting]) -> Greeting:
    """Receive what `send` has sent."""
    try:
        return msgspec.msgpack.decode(receive_frame(connection, MAX_GREETING_BYTES), type=kind)
    except msgspec.DecodeError as error:
        raise ProtocolError(f"its greeting is malformed: {error}") from None


class Stream:
    """Carries the frames of `Calls` over a connection that has been greeted, on one event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, connection: socket.socket) -> "Stream":
        """Take the connection over."""
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=16 * MIB))

    def send(self, frame: bytes) -> None:
        """Queue a frame."""
        if self._writer.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES:
            self.close()
        if not self._writer.is_closing():
            self._writer.writelines([_LENGTH.pack(len(frame)), frame])

    async def feed(self, calls: Calls) -> None:
        """Hand over each frame that comes, and return when the connection has ended."""
        with contextlib.suppress(OSError, EOFError, msgspec.DecodeError):
            while True:
                (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                calls.receive(await self._reader.readexactly(length))

    def close(self) -> None:
        """End the connection at once."""
        self._writer.transport.abort()
