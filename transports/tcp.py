"""Vectored sockets: the kernel gathers from the peer's pages and scatters into ours."""

import contextlib
import socket

import msgspec

from kvfabric.base.net import listen
from kvfabric.transports import _core
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.listener import Listener, greet
from kvfabric.transports.memory import Memory
from kvfabric.transports.native_link import NativeLink, reader_threads


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int
    token: bytes


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if connection.getsockname()[0] == connection.getpeername()[0]:
        # Within one host nothing is congested, and BBR's pacing costs a fifth of the speed.
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    # A host that vanishes says nothing, and would hold a serving thread for ever.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)


def dial(address: Address, timeout: float) -> socket.socket:
    connection = socket.create_connection((address.host, address.port), timeout)
    try:
        tune(connection)
        greet(connection, address.token)
    except BaseException:
        connection.close()
        raise
    return connection


def _serve(connection: socket.socket, memory: Memory) -> None:
    tune(connection)
    _core.stream_serve(connection.fileno(), memory.address, memory.size)


class TcpTransport(Transport):
    lanes = ("tcp",)
    _listener: Listener[Memory] | None = None

    def register(self, memory: Memory, lane: str) -> bytes:
        if self._listener is None:
            self._listener = Listener(listen(self.host, 0), _serve)
        port = self._listener.address[1]
        return msgspec.msgpack.encode(Address(self.host, port, self._listener.share(memory)))

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        peer = msgspec.msgpack.decode(address, type=Address)
        with contextlib.ExitStack() as on_failure:
            # One more than the threads: small reads have a stream of their own.
            streams = [
                on_failure.enter_context(dial(peer, timeout)) for _ in range(reader_threads() + 1)
            ]
            for stream in streams:
                stream.settimeout(None)
            link = NativeLink(_core.stream_reader(streams, None), streams)
            on_failure.pop_all()
        return link

    def close(self) -> None:
        if self._listener:
            self._listener.close()
