"""The `cuda` transport reads GPU memory on one host: it maps the peer's pool and runs a kernel."""

import contextlib
import os
import socket
import threading
from itertools import islice
from typing import NamedTuple

import msgspec

from kvfabric.base.errors import LaneNotApplicable, LaneUnavailable
from kvfabric.transports.gpu import ipc
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import Device, Path, device
from kvfabric.transports.gpu.driver import ordinal_if_in_use
from kvfabric.transports.interface import Link, Transfer, Transport
from kvfabric.transports.local_socket import (
    LocalAddress,
    LocalServer,
    close_files,
    dial_local,
    peer_pid,
)
from kvfabric.transports.memory import Memory, Place
from kvfabric.transports.spans import Spans


class Buffer(NamedTuple):
    """A buffer lies `offset` bytes into export number `export`, and at `address` in its owner."""

    export: int
    offset: int
    size: int
    address: int


class Address(msgspec.Struct, frozen=True):
    """This tells a reader how to map a GPU region. `gpu` is the UUID of the region's GPU."""

    server: LocalAddress
    gpu: str
    exports: list[ipc.Export]
    buffers: list[Buffer]


class CudaTransport(Transport):
    """This transport exports GPU regions over CUDA IPC. It belongs to one endpoint."""

    lanes = ("cuda-ipc",)
    gpu_lanes = ("cuda-ipc",)
    _takes_buffer_lists = True

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._server: LocalServer | None = None

    def register(self, memory: Memory, lane: str) -> bytes:
        if memory.gpu is None:
            raise LaneNotApplicable("it is for GPU memory")
        gpu = device(memory.gpu)
        self._server = self._server or LocalServer()
        export_numbers: dict[ipc.Allocations, int] = {}  # Layers often share an allocation.
        exports: list[ipc.Export] = []
        buffers: list[Buffer] = []
        files: list[int] = []
        with gpu.current(), contextlib.ExitStack() as on_failure:
            on_failure.callback(close_files, files)
            for buffer in memory.buffers:
                allocations = ipc.allocations_of(buffer)
                if allocations not in export_numbers:
                    export_numbers[allocations] = len(exports)
                    export, its_files = ipc.export(allocations)
                    exports.append(export)
                    files += its_files
                offset = buffer.address - allocations.base
                buffers.append(
                    Buffer(export_numbers[allocations], offset, buffer.size, buffer.address)
                )
            on_failure.pop_all()
        server = self._server.share(memory, files)
        return msgspec.msgpack.encode(Address(server, gpu.name, exports, buffers))

    def unregister(self, memory: Memory, lane: str) -> None:
        if self._server:
            self._server.withdraw(memory)

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        return _LinkToAnyGpu(_decode(address), timeout)

    def close(self) -> None:
        if self._server:
            self._server.close()


class _LinkToAnyGpu(Link):
    """This link connects at its first read, the probe, because only a destination names our GPU."""

    def __init__(self, peer: Address, timeout: float) -> None:
        self._peer = peer
        self._timeout = timeout
        self._link: CopierLink | None = None
        self._connecting = threading.Lock()

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        link = self._link or self._connect(into)
        return link.read(spans, into, timeout)

    def _connect(self, into: Memory) -> CopierLink:
        assert into.gpu is not None
        gpu = device(into.gpu)
        path = Path.SAME_GPU if gpu.name == self._peer.gpu else Path.PEER_GPU
        with self._connecting:
            self._link = self._link or _open(self._peer, gpu, path, self._timeout)
            return self._link

    def close(self) -> None:
        if self._link:
            self._link.close()


def connect_to_host(address: bytes, into: Memory, timeout: float) -> Link:
    """Open a link that reads a peer's GPU memory into pinned host memory, with no ring.

    The copy is a kernel on the peer's GPU, so this process must already use that GPU.
    """
    peer = _decode(address)
    ordinal = ordinal_if_in_use(peer.gpu)
    if ordinal is None:
        raise LaneNotApplicable("this process does not use the peer's GPU")
    with contextlib.ExitStack() as on_failure:
        link = _open(peer, device(ordinal), Path.TO_HOST, timeout)
        on_failure.callback(link.close)
        link.destination(into)  # Pin it now, while a failure can still fall back to a ring.
        on_failure.pop_all()
    return link


def _decode(address: bytes) -> Address:
    peer = msgspec.msgpack.decode(address, type=Address)
    for export, offset, size, _ in peer.buffers:
        room = sum(peer.exports[export].sizes) if 0 <= export < len(peer.exports) else 0
        if not 0 <= offset <= room - size:
            raise LaneUnavailable("the peer's region does not lie within its allocation")
    return peer


def _open(peer: Address, gpu: Device, path: Path, timeout: float) -> CopierLink:
    with contextlib.ExitStack() as resources:
        lifeline, files = dial_local(peer.server, timeout, resources)
        source = _map(peer, lifeline, files, gpu, resources)
        close_files(files)
        return CopierLink(gpu, path, source, resources, lifeline.fileno())


def _map(
    peer: Address,
    lifeline: socket.socket,
    files: list[int],
    gpu: Device,
    resources: contextlib.ExitStack,
) -> list[Place]:
    """Map the peer's buffers until `resources` closes, and return where our kernels reach them."""
    if peer_pid(lifeline) == os.getpid():
        if peer.gpu == gpu.name:
            return [(buffer.address, buffer.size) for buffer in peer.buffers]
        if any(export.kind == "legacy" for export in peer.exports):
            raise LaneUnavailable("a process cannot map its own memory on another GPU")
    mappings = contextlib.ExitStack()
    resources.callback(_unmap, gpu, mappings)
    bases = []
    unused_files = iter(files)
    try:
        with gpu.current():
            for export in peer.exports:
                its_files = list(islice(unused_files, export.file_count))
                bases.append(ipc.map_export(export, its_files, gpu.ordinal, mappings))
    except LaneUnavailable as error:
        raise LaneUnavailable(
            f"{gpu.name} cannot map memory of {peer.gpu}: {error}. They need peer access, "
            "and containers a shared IPC and PID namespace."
        ) from None
    return [(bases[buffer.export] + buffer.offset, buffer.size) for buffer in peer.buffers]


def _unmap(gpu: Device, mappings: contextlib.ExitStack) -> None:
    # When the process exits, CUDA may have shut down already.
    with contextlib.suppress(LaneUnavailable), gpu.current():
        mappings.close()
