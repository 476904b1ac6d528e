"""The side that is written to. The C core reads, and calls here only when it needs a link."""

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import describe
from kvfabric.base.net import listen_for_peers
from kvfabric.transports import _core
from kvfabric.transports.connection import FIRST_BACKOFF_S, Connection, Opened
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.sockets import Listener, shut_down
from kvfabric.transports.native_link import as_native
from kvfabric.transports.writes import handshake
from kvfabric.transports.writes.directory import Buffers
from kvfabric.transports.writes.handshake import Address, Handshake, Hello, Welcome

log = logging.getLogger(__name__)

HANDSHAKE_TIMEOUT_S = 30.0
_FOR_GOOD_S = 1e9
_STRANGER = (
    "it has another KVFABRIC_SECRET, or does not use kvfabric's engine. Both sides must be alike"
)


class Lease(NamedTuple):
    """A link through which the C core may read for some `seconds`. py_writes.c knows the order."""

    reader: "_core.Reader"
    target: "_core.MemoryMap"
    source_size: int
    seconds: float
    totals_address: int
    route: str
    opened: Opened


@dataclass
class _Peer:
    """What a writer's channels share, for as long as it has any."""

    address: str
    channels: dict[int, tuple[socket.socket, threading.Event]] = field(default_factory=dict)
    """Each has an event, which is set once its last read has ended."""
    descriptors: dict[int, bytes] = field(default_factory=dict)
    connections: dict[tuple[int, int], Connection] = field(default_factory=dict)
    """By the numbers of the writer's region and of ours."""
    routes: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Reader:
    """Listens for writers, and reads for each of their channels on a thread of its own."""

    def __init__(self, host: str, buffers: Buffers, verify: bool) -> None:
        self._buffers = buffers
        self._verify = verify
        self._peers: dict[str, _Peer] = {}
        self._lock = threading.Lock()
        self.totals: dict[str, NDArray[np.uint64]] = {}
        """The bytes and nanoseconds of each route, which the C core adds to."""
        token = handshake.token()
        listening = listen_for_peers(host)
        self.address = str(Address.new(host, listening.getsockname()[1]))
        self._listener: Listener[None] = Listener(listening, self._serve, _STRANGER)
        self._listener.share(self, None, token)

    def _serve(self, connection: socket.socket, _: None) -> None:
        tcp.tune(connection)
        connection.settimeout(HANDSHAKE_TIMEOUT_S)
        talk = Handshake(connection, serves=True)
        hello = talk.receive(Hello)
        if refusal := self._refusal(hello):
            log.warning("refused a write from %s: %s", hello.writer, refusal)
            talk.send(Welcome(refusal=refusal))
            return
        with self._joined(hello, connection) as peer:
            with peer.lock:
                self._forget_closed_regions(peer, hello.regions)
                unknown = [number for number in hello.regions if number not in peer.descriptors]
                talk.send(Welcome(self._buffers.directory.entries, unknown))
                peer.descriptors |= talk.receive(dict[int, bytes])
            _core.write_serve(talk.finish(), partial(self._lease, peer))

    def _refusal(self, hello: Hello) -> str | None:
        if hello.version != handshake.VERSION:
            return "the two sides run different releases of kvfabric"
        if hello.reader != self.address:
            return f"{hello.reader} has gone, and another engine has its port"
        if hello.verify != self._verify:
            return "only one side has `verify` (KVFABRIC_VERIFY). Set it on both, or on neither"
        return None

    @contextlib.contextmanager
    def _joined(self, hello: Hello, connection: socket.socket) -> Iterator[_Peer]:
        ended = threading.Event()
        with self._lock:
            peer = self._peers.setdefault(hello.writer, _Peer(hello.writer))
            peer.channels[hello.channel] = connection, ended
            replaced = None if hello.replaces is None else peer.channels.get(hello.replaces)
            if replaced:
                shut_down(replaced[0])
        try:
            if replaced:
                replaced[1].wait()
            yield peer
        finally:
            with self._lock:
                del peer.channels[hello.channel]
                was_last = not peer.channels
                if was_last:
                    del self._peers[hello.writer]
            ended.set()
            if was_last:
                self._forget_closed_regions(peer, [])

    def _forget_closed_regions(self, peer: _Peer, open_ones: list[int]) -> None:
        peer.descriptors = {n: each for n, each in peer.descriptors.items() if n in open_ones}
        for source, target in list(peer.connections):
            if source not in peer.descriptors or target not in self._buffers.directory.regions:
                peer.connections.pop((source, target)).close()

    def _lease(
        self,
        peer: _Peer,
        source: int,
        target: int,
        is_scattered: bool,
        failed: Lease | None,
        seconds: float,
    ) -> Lease | str | None:
        """Find a link for the C core. _core.pyi says what the arguments and the results mean."""
        try:
            connection = self._connection(peer, source, target)
            if connection is None:
                return None
            opened = connection._lend(failed.opened if failed else None, max(seconds, 0.01))
            carrier, may_change = opened.link._carrier(is_scattered)
            link = as_native(carrier)
            destination = link.destination(connection._into)
        except Exception as error:
            return describe(error) if target in self._buffers.directory.regions else None
        route = str(opened.route)
        if route not in peer.routes:
            peer.routes.add(route)
            log.info("kvfabric reads from %s over %s", peer.address, opened.name)
        totals = self.totals.setdefault(route, np.zeros(2, np.uint64)).ctypes.data
        valid_s = FIRST_BACKOFF_S if may_change or opened.skipped else _FOR_GOOD_S
        size = connection._remote_size
        return Lease(link.reader, destination, size, valid_s, totals, route, opened)

    def _connection(self, peer: _Peer, source: int, target: int) -> Connection | None:
        with peer.lock:
            ours = self._buffers.directory.regions.get(target)
            if ours is None or source not in peer.descriptors:
                return None
            if (source, target) not in peer.connections:
                connection = ours.endpoint.connect(peer.descriptors[source], ours.region)
                peer.connections[source, target] = connection
            return peer.connections[source, target]

    def close(self) -> None:
        """Stop listening, and end every channel."""
        self._listener.close()
