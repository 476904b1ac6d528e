"""The `ucx` transport reads with one-sided gets, except on TCP.

On TCP it uses vectored active messages, which are faster there. They are also safer, because UCX
does not check the bounds of the gets that it emulates.
"""

import contextlib
import copy
import logging
import secrets
import socket
import threading
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvfabric.base.errors import LaneNotApplicable, LaneUnavailable
from kvfabric.base.net import listen_for_peers
from kvfabric.base.sizes import MIB
from kvfabric.transports import _core
from kvfabric.transports.gpu.device import device
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.sockets import TOKEN_BYTES, Listener
from kvfabric.transports.lanes.ucx_library import load_ucx
from kvfabric.transports.lanes.ucx_settings import check_tcp_ports, memlock_advice, settings_by_rail
from kvfabric.transports.memory import Memory, Place, memory_map
from kvfabric.transports.native_link import NativeLink, file_of, reader_threads
from kvfabric.transports.registry import SAME_HOST_LANES

log = logging.getLogger(__name__)

_COPYING_LANES = ("cma", "tcp")
"""On these lanes the thread that drives UCX does the copying, so several threads drive it."""
_REAL_TRANSPORTS = {
    "rdma": {"rc_verbs", "rc_mlx5", "dc_mlx5", "srd"},
    "cma": {"cma"},
    "cuda-ipc": {"cuda_ipc"},
}
"""Over any other of its transports, UCX would imitate the lane's gets with messages."""
_EVENTLESS_TRANSPORT = "srd"
"""EFA's transport cannot wake a thread when a get has ended."""


class UcxAddress(msgspec.Struct, frozen=True):
    """The peer's UCX workers, and the buffers and remote keys of a region."""

    host: str
    workers: tuple[bytes, ...]
    token: bytes
    buffers: list[Place]
    keys: tuple[bytes, ...]
    lifeline: tcp.TcpAddress | None
    """It ends when the region closes. Within a host, a remote key would not notice."""


class _Registration(NamedTuple):
    """What the C core keeps for one registered region."""

    region: "_core.UcxRegion"
    destination: "_core.MemoryMap"


@dataclass
class _OpenLane:
    """One open UCX lane with its registered memory. The transport's lock guards changes."""

    native: "_core.Lane"
    workers: tuple[bytes, ...]
    registered: dict[Memory, _Registration] = field(repr=False)
    closing: list[Memory] = field(default_factory=list, repr=False)
    """Unregistered memory into which replies to a slow reader still point."""

    def release_closed(self) -> None:
        """Release each region in `closing` that no reply uses any more."""
        for memory in list(self.closing):
            with _on_gpu_of(memory):
                is_released = _core.ucx_unregister(self.native, self.registered[memory].region)
            if is_released:
                self.closing.remove(memory)
                del self.registered[memory]


def _on_gpu_of(memory: Memory) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if memory.gpu is None else device(memory.gpu).current()


def _usable(rails: tuple[dict[str, str], ...]) -> tuple[dict[str, str], ...]:
    """Leave out the rails that do not open. A pod sees its node's ports, and may use only some."""

    def opens(rail: dict[str, str]) -> bool:
        try:
            _core.ucx_close(_core.ucx_open(True, 1, (rail,), {})[0])
        except OSError as error:
            log.warning("the port %s is left out: %s", rail["NET_DEVICES"], error)
            return False
        return True

    return rails if len(rails) == 1 else tuple(filter(opens, rails)) or rails[:1]


def _hold_open(connection: socket.socket, _: object) -> None:
    """Keep a lifeline open until the reader leaves or the region is withdrawn."""
    tcp.tune(connection)
    connection.recv(1)


class _UcxLink(NativeLink):
    """Writes to its destinations through their UCX registrations."""

    def __init__(
        self,
        reader: "_core.Reader",
        resources: contextlib.ExitStack,
        lifeline: socket.socket | None,
        lane: _OpenLane,
    ) -> None:
        super().__init__(reader, resources, lifeline)
        self._registered = lane.registered

    def destination(self, into: Memory) -> "_core.MemoryMap":
        registration = self._registered.get(into)
        if registration is None:
            raise LaneUnavailable("the destination is not registered with UCX")
        return registration.destination


class UcxTransport(Transport):
    """Serves host and GPU memory through UCX. It belongs to one endpoint.

    A lock makes it safe from any thread, and the C core's own threads drive UCX.
    """

    lanes = ("cuda-ipc", "rdma", "cma", "tcp")
    gpu_lanes = ("cuda-ipc", "rdma")

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._lanes: dict[str, _OpenLane | LaneUnavailable] = {}
        self._lifelines: Listener[tcp.Grant] | None = None
        # No link may outlive its lane, not even one that is being made as we close.
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()
        self._lock = threading.Lock()

    def _lane(self, name: str, gpu: int | None = None) -> _OpenLane:
        """Return the lane, and open it on first use. The first region's GPU decides its NICs."""
        if name not in self._lanes:
            registered: dict[Memory, _Registration] = {}
            streams = reader_threads() if name in _COPYING_LANES else 1
            try:
                settings = _usable(settings_by_rail(name, self.host, gpu, load_ucx))
                native, workers = _core.ucx_open(name != "tcp", streams, settings, registered)
                self._lanes[name] = _OpenLane(native, workers, registered)
            except LaneUnavailable as refusal:
                self._lanes[name] = copy.copy(refusal)
            except OSError as error:
                self._lanes[name] = LaneUnavailable(str(error))
        lane = self._lanes[name]
        if isinstance(lane, LaneUnavailable):
            # Raise a copy: a traceback on the stored error would keep the caller's memory alive.
            raise copy.copy(lane)
        return lane

    def register(self, memory: Memory, lane: str) -> bytes:
        on_gpu = memory.gpu is not None
        token = secrets.token_bytes(TOKEN_BYTES)
        if lane == "cuda-ipc" and not on_gpu:
            raise LaneNotApplicable("it is for GPU memory")
        try:
            with self._lock, _on_gpu_of(memory):
                opened = self._lane(lane, memory.gpu)
                opened.release_closed()
                region, keys, destination = _core.ucx_register(
                    opened.native, memory._map, on_gpu, token
                )
                opened.registered[memory] = _Registration(region, destination)
        except OSError as error:
            advice = memlock_advice() if lane == "rdma" and not on_gpu else None
            raise LaneUnavailable(f"{error}. {advice}" if advice else str(error)) from None
        lifeline = None
        if lane in SAME_HOST_LANES:
            # The lifeline uses TCP, because these lanes also work across network namespaces.
            self._lifelines = self._lifelines or Listener(listen_for_peers(self.host), _hold_open)
            lifeline = tcp.share(self._lifelines, self.host, memory)
        address = UcxAddress(self.host, opened.workers, token, memory.places, keys, lifeline)
        return msgspec.msgpack.encode(address)

    def unregister(self, memory: Memory, lane: str) -> None:
        if self._lifelines:
            self._lifelines.withdraw(memory)
        with self._lock:
            opened = self._lane(lane)
            opened.closing.append(memory)
            opened.release_closed()

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        peer = msgspec.msgpack.decode(address, type=UcxAddress)
        with contextlib.ExitStack() as resources:
            lifeline = None
            if peer.lifeline:
                lifeline = resources.enter_context(tcp.dial(peer.lifeline, timeout))
            with self._lock:
                opened = self._lane(lane)
                transports: tuple[str, ...] = ()
                if lane == "tcp":
                    check_tcp_ports(self.host)
                    # UCX copies each byte three times. Within a host, short requests keep it in
                    # the caches meanwhile; over a network, long ones hide the round trips.
                    slice_bytes = MIB if peer.host == self.host else 8 * MIB
                    reader = _core.ucx_messages_reader(
                        opened.native, peer.workers, peer.token, slice_bytes
                    )
                else:
                    remote = memory_map(peer.buffers)
                    reader, transports = _core.ucx_gets_reader(
                        opened.native,
                        peer.workers,
                        remote,
                        peer.keys,
                        file_of(lifeline),
                        _EVENTLESS_TRANSPORT,
                    )
                link = _UcxLink(reader, resources, lifeline, opened)
                self._links.add(link)
        for taken in map(str.split, transports):
            if _REAL_TRANSPORTS[lane].isdisjoint(taken):
                link.close()
                raise LaneUnavailable(f"UCX would only imitate it, over {' and '.join(taken)}")
        if lane == "rdma":
            link.rails = len(transports)
        return link

    def close(self) -> None:
        if self._lifelines:
            self._lifelines.close()
        with self._lock:
            for link in list(self._links):
                link.close()
            for lane in self._lanes.values():
                if isinstance(lane, _OpenLane):
                    _core.ucx_close(lane.native)
                    lane.registered.clear()
            self._lanes = dict.fromkeys(self.lanes, LaneUnavailable("the transport is closed"))
