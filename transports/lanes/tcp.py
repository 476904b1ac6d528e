"""The `tcp` transport uses vectored sockets, so the kernel gathers and scatters the pages."""

import contextlib
import secrets
import socket
from functools import partial
from typing import NamedTuple

import msgspec

from kvfabric.base.net import is_loopback, listen_for_peers
from kvfabric.base.sizes import MIB
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.lanes import encrypted
from kvfabric.transports.lanes.sockets import Listener, greet
from kvfabric.transports.memory import Memory
from kvfabric.transports.native_link import StreamLink, reader_threads, serve_stream


class TcpAddress(msgspec.Struct, frozen=True):
    """Tells a reader where to connect, and which token gives access to the region."""

    host: str
    port: int
    token: bytes
    key: bytes = b""
    """The key encrypts what is sent. Unlike `token`, it never crosses the connection."""
    hidden_token: bytes = b""
    """If there is one, a reader proves that it has this, and does not send `token`. All that
    follows is then authenticated. The plain lane has none, and neither has the last release."""


class Grant(NamedTuple):
    """What a token gives access to."""

    memory: Memory
    key: bytes
    by_hidden_token: bool


def _is_within_host(connection: socket.socket) -> bool:
    return bool(connection.getsockname()[0] == connection.getpeername()[0])


def _avoid_pacing(connection: socket.socket) -> None:
    """Within one host nothing is congested, and BBR's pacing costs up to half of the speed."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def tune(connection: socket.socket) -> None:
    """Set the socket options that every data connection uses, on both of its ends."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if _is_within_host(connection):
        _avoid_pacing(connection)
    # A host that vanishes says nothing, and would hold a serving thread for ever.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)


def dial(address: TcpAddress, timeout: float) -> socket.socket:
    """Connect to a peer's listener, and present the region's token."""
    connection = socket.create_connection((address.host, address.port), timeout)
    try:
        tune(connection)
        greet(connection, address.hidden_token or address.token, hides=bool(address.hidden_token))
    except BaseException:
        connection.close()
        raise
    return connection


def share(
    listener: Listener[Grant], host: str, memory: Memory, *, hides: bool = True
) -> TcpAddress:
    """Offer the memory on a listener under new tokens and a new key, and return its address."""
    key = secrets.token_bytes(encrypted.KEY_BYTES)
    token = listener.share(memory, Grant(memory, key, False))
    hidden_token = listener.share(memory, Grant(memory, key, True)) if hides else b""
    return TcpAddress(host, listener.address[1], token, key, hidden_token)


def _serve(lane: str, connection: socket.socket, shared: Grant) -> None:
    memory, key, _ = shared
    tune(connection)
    sealing = None if lane == "tcp" else encrypted.agree([connection], key, serves=True)
    serve_stream(connection, memory, sealing=sealing)


class TcpTransport(Transport):
    """Serves one endpoint's host memory over TCP, plain or encrypted."""

    lanes = ("tcp", "tcp-encrypted")

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._listeners: dict[str, Listener[Grant]] = {}

    def register(self, memory: Memory, lane: str) -> bytes:
        if lane not in self._listeners:
            listening = listen_for_peers(self.host)
            if is_loopback(self.host):  # A socket that has begun with BBR keeps its pacing timer.
                _avoid_pacing(listening)
            self._listeners[lane] = Listener(listening, partial(_serve, lane))
        address = share(self._listeners[lane], self.host, memory, hides=lane != "tcp")
        return msgspec.msgpack.encode(address)

    def unregister(self, memory: Memory, lane: str) -> None:
        self._listeners[lane].withdraw(memory)

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        peer = msgspec.msgpack.decode(address, type=TcpAddress)
        with contextlib.ExitStack() as resources:
            count = reader_threads() + 1  # Small reads have a stream of their own.
            streams = [resources.enter_context(dial(peer, timeout)) for _ in range(count)]
            sealing = None if lane == "tcp" else encrypted.agree(streams, peer.key, serves=False)
            for stream in streams:
                stream.settimeout(None)
            # Long requests hide a network's round trips. Short ones stay in this host's caches.
            slice_bytes = 2 * MIB if _is_within_host(streams[0]) else 4 * MIB
            return StreamLink(streams, resources, slice_bytes=slice_bytes, sealing=sealing)

    def close(self) -> None:
        for listener in self._listeners.values():
            listener.close()
