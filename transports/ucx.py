"""UCX: one-sided gets, except on TCP, where vectored messages are safer and faster."""

import contextlib
import secrets
import threading
import weakref
from dataclasses import dataclass, field

import msgspec

from kvfabric.base.errors import LaneNotApplicable, LaneUnavailable
from kvfabric.transports import _core
from kvfabric.transports.gpu.device import device
from kvfabric.transports.interface import Link, Transfer, Transport
from kvfabric.transports.listener import TOKEN_BYTES
from kvfabric.transports.memory import Memory
from kvfabric.transports.native_link import NativeLink, reader_threads
from kvfabric.transports.spans import Spans
from kvfabric.transports.ucx_library import load_ucx
from kvfabric.transports.ucx_settings import memlock_advice, settings_for


class Address(msgspec.Struct, frozen=True):
    workers: tuple[bytes, ...]
    key: bytes
    base: int


@dataclass
class _Lane:
    native: "_core.Lane"
    workers: tuple[bytes, ...]
    handles: dict[Memory, int] = field(repr=False)


class _UcxLink(NativeLink):
    def __init__(self, reader: "_core.Reader", handles: dict[Memory, int]) -> None:
        super().__init__(reader)
        self._handles = handles

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        if (handle := self._handles.get(into)) is None:
            raise LaneUnavailable("the destination is not registered with UCX")
        return _core.read(self._reader, spans._table, into.address, handle, timeout)


class UcxTransport(Transport):
    lanes = ("cuda-ipc", "rdma", "cma", "tcp")
    gpu_lanes = ("cuda-ipc", "rdma")

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._lanes: dict[str, _Lane | LaneUnavailable] = {}
        # No link may outlive its lane, not even one that is being made as we close.
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()
        self._lock = threading.Lock()

    def _lane(self, name: str, gpu: int | None = None) -> _Lane:
        """The first memory to be registered decides which NICs the lane uses."""
        if name not in self._lanes:
            handles: dict[Memory, int] = {}
            try:
                settings = settings_for(name, self.host, gpu, load_ucx)
                self._lanes[name] = _Lane(
                    *_core.ucx_open(name != "tcp", reader_threads(), settings, handles), handles
                )
            except LaneUnavailable as refusal:
                self._lanes[name] = refusal
            except OSError as error:
                self._lanes[name] = LaneUnavailable(str(error))
        if isinstance(lane := self._lanes[name], LaneUnavailable):
            raise lane
        return lane

    def register(self, memory: Memory, lane: str) -> bytes:
        on_gpu, token = memory.gpu is not None, secrets.token_bytes(TOKEN_BYTES)
        if lane == "cuda-ipc" and not on_gpu:
            raise LaneNotApplicable("it is for GPU memory")
        try:
            with contextlib.nullcontext() if memory.gpu is None else device(memory.gpu).current():
                opened = self._lane(lane, memory.gpu)
                key, opened.handles[memory] = _core.ucx_register(
                    opened.native, memory.address, memory.size, on_gpu, token
                )
        except OSError as error:
            advice = memlock_advice() if lane == "rdma" and not on_gpu else None
            raise LaneUnavailable(f"{error}. {advice}" if advice else str(error)) from None
        return msgspec.msgpack.encode(Address(opened.workers, key, memory.address))

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        peer = msgspec.msgpack.decode(address, type=Address)
        with self._lock:
            opened = self._lane(lane)
            reader = _core.ucx_connect(opened.native, peer.workers, peer.key, peer.base)
            self._links.add(link := _UcxLink(reader, opened.handles))
        return link

    def close(self) -> None:
        with self._lock:
            for link in list(self._links):
                link.close()
            for lane in self._lanes.values():
                if isinstance(lane, _Lane):
                    _core.ucx_close(lane.native)
            self._lanes = dict.fromkeys(self.lanes, LaneUnavailable("the transport is closed"))
