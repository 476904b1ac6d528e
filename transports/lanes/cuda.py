"""The `cuda` transport reads GPU memory: it maps the peer's pool and runs a kernel.

The lane `cuda-ipc` reaches a peer on this host. The lane `nvlink` reaches one on any host of our
GPU's NVLink domain, if its pool has fabric handles.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import msgspec

from kvfabric.base.errors import LaneNotApplicable, LaneUnavailable
from kvfabric.base.net import listen_for_peers
from kvfabric.transports.gpu import ipc, nvlink
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import CopyPath, Device, device
from kvfabric.transports.gpu.driver import ordinal_if_in_use
from kvfabric.transports.interface import Link, Transfer, Transport
from kvfabric.transports.lanes import lifeline, tcp
from kvfabric.transports.lanes.same_host import (
    LocalAddress,
    LocalServer,
    close_files,
    dial_local,
    peer_pid,
)
from kvfabric.transports.lanes.sockets import Listener
from kvfabric.transports.memory import Memory, Place
from kvfabric.transports.spans import Spans


class ExportedBuffer(NamedTuple):
    """A buffer lies `offset` bytes into export number `export`, and at `address` in its owner."""

    export: int
    offset: int
    size: int
    address: int


class IpcAddress(msgspec.Struct, frozen=True):
    """Tells a reader how to map a GPU region. `gpu` is the UUID of the region's GPU."""

    server: LocalAddress
    gpu: str
    exports: list[ipc.Export]
    buffers: list[ExportedBuffer]


class FabricAddress(msgspec.Struct, frozen=True):
    """The address of a region on the lane `nvlink`."""

    domain: str
    gpu: str
    exports: list[ipc.Export] = []
    buffers: list[ExportedBuffer] = []
    lifeline: tcp.TcpAddress | None = None
    refusal: str | None = None
    """If there is no lifeline, this says why. The region can still be a read's destination."""


_AnyAddress = TypeVar("_AnyAddress", IpcAddress, FabricAddress)


class CudaTransport(Transport):
    """Exports GPU regions for peers to map. It belongs to one endpoint."""

    lanes = ("cuda-ipc", "nvlink")
    gpu_lanes = lanes

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._server: LocalServer | None = None
        self._lifelines: Listener[tcp.Grant] | None = None

    def register(self, memory: Memory, lane: str) -> bytes:
        if memory.gpu is None:
            raise LaneNotApplicable("it is for GPU memory")
        share = self._share_in_domain if lane == "nvlink" else self._share_on_host
        return msgspec.msgpack.encode(share(memory, device(memory.gpu)))

    def _share_on_host(self, memory: Memory, gpu: Device) -> IpcAddress:
        self._server = self._server or LocalServer()
        exports, buffers, files = _export(memory, gpu, across_hosts=False)
        return IpcAddress(self._server.share(memory, files), gpu.name, exports, buffers)

    def _share_in_domain(self, memory: Memory, gpu: Device) -> FabricAddress:
        domain = nvlink.domain_of(gpu.name)
        try:
            exports, buffers, _ = _export(memory, gpu, across_hosts=True)
        except LaneUnavailable as error:
            return FabricAddress(domain, gpu.name, refusal=str(error))
        self._lifelines = self._lifelines or Listener(listen_for_peers(self.host), lifeline.serve)
        address = tcp.share(self._lifelines, self.host, memory)
        return FabricAddress(domain, gpu.name, exports, buffers, address)

    def unregister(self, memory: Memory, lane: str) -> None:
        server = self._lifelines if lane == "nvlink" else self._server
        if server:
            server.withdraw(memory)

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        if lane == "nvlink":
            return _LinkToAnyGpu(partial(_open_in_domain, _decode(address, FabricAddress), timeout))
        return _LinkToAnyGpu(partial(_open_on_host, _decode(address, IpcAddress), timeout))

    def close(self) -> None:
        for server in (self._server, self._lifelines):
            if server:
                server.close()


def _export(
    memory: Memory, gpu: Device, *, across_hosts: bool
) -> tuple[list[ipc.Export], list[ExportedBuffer], list[int]]:
    """Export the allocations behind a region. The caller must close the files."""
    export_numbers: dict[ipc.Allocations, int] = {}  # Layers often share an allocation.
    exports: list[ipc.Export] = []
    buffers: list[ExportedBuffer] = []
    files: list[int] = []
    with gpu.current(), contextlib.ExitStack() as on_failure:
        on_failure.callback(close_files, files)
        for buffer in memory.buffers:
            allocations = ipc.allocations_of(buffer)
            if allocations not in export_numbers:
                export_numbers[allocations] = len(exports)
                export, its_files = ipc.export(allocations, across_hosts=across_hosts)
                exports.append(export)
                files += its_files
            offset = buffer.address - allocations.base
            buffers.append(
                ExportedBuffer(export_numbers[allocations], offset, buffer.size, buffer.address)
            )
        on_failure.pop_all()
    return exports, buffers, files


class _LinkToAnyGpu(Link):
    """Connects at its first read, the probe, because only a destination names our GPU."""

    def __init__(self, open_for: Callable[[Device], CopierLink]) -> None:
        self._open_for = open_for
        self._link: CopierLink | None = None
        self._connecting = threading.Lock()

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        link = self._link or self._connect(into)
        return link.read(spans, into, timeout)

    def _carrier(self, is_scattered: bool) -> tuple[Link, bool]:
        return self._link or self, False

    def _connect(self, into: Memory) -> CopierLink:
        assert into.gpu is not None
        with self._connecting:
            self._link = self._link or self._open_for(device(into.gpu))
            return self._link

    def close(self) -> None:
        if self._link:
            self._link.close()


def connect_to_host(address: bytes, into: Memory, timeout: float) -> Link:
    """Open a link that reads a peer's GPU memory into pinned host memory, with no ring.

    The copy is a kernel on the peer's GPU, so this process must already use that GPU.
    """
    peer = _decode(address, IpcAddress)
    ordinal = ordinal_if_in_use(peer.gpu)
    if ordinal is None:
        raise LaneNotApplicable("this process does not use the peer's GPU")
    with contextlib.ExitStack() as on_failure:
        link = _open_on_host(peer, timeout, device(ordinal), CopyPath.TO_HOST)
        on_failure.callback(link.close)
        link.destination(into)  # Pin it now, while a failure can still fall back to a ring.
        on_failure.pop_all()
    return link


def _decode(address: bytes, kind: type[_AnyAddress]) -> _AnyAddress:
    peer = msgspec.msgpack.decode(address, type=kind)
    for export, offset, size, _ in peer.buffers:
        room = sum(peer.exports[export].sizes) if 0 <= export < len(peer.exports) else 0
        if not 0 <= offset <= room - size:
            raise LaneUnavailable("the peer's region does not lie within its allocation")
    return peer


def _path_between(ours: str, theirs: str) -> CopyPath:
    if ours == theirs:
        return CopyPath.SAME_GPU
    return CopyPath.NVLINK_PEER if nvlink.are_linked(ours, theirs) else CopyPath.PCIE_PEER


def _open_on_host(
    peer: IpcAddress, timeout: float, gpu: Device, path: CopyPath | None = None
) -> CopierLink:
    with contextlib.ExitStack() as resources:
        owner, files = dial_local(peer.server, timeout, resources)
        is_ours = peer_pid(owner) == os.getpid()
        if is_ours and peer.gpu == gpu.name:
            source = [(buffer.address, buffer.size) for buffer in peer.buffers]
        elif is_ours and any(export.kind == "legacy" for export in peer.exports):
            raise LaneUnavailable("a process cannot map its own memory on another GPU")
        else:
            needs = "peer access, and containers a shared IPC and PID namespace"
            source = _map(peer, files, gpu, resources, needs)
        close_files(files)
        path = path or _path_between(gpu.name, peer.gpu)
        return CopierLink(gpu.ordinal, path, source, resources, owner)


def _open_in_domain(peer: FabricAddress, timeout: float, gpu: Device) -> CopierLink:
    domain = nvlink.domain_of(gpu.name)
    if peer.domain != domain:
        raise LaneUnavailable(
            f"the peer's GPU is in another NVLink domain ({peer.domain}) than ours ({domain})"
        )
    if peer.lifeline is None:
        raise LaneUnavailable(f"the peer cannot export its memory to other hosts: {peer.refusal}")
    with contextlib.ExitStack() as resources:
        owner = resources.enter_context(lifeline.dial(peer.lifeline, timeout))
        needs = "the same IMEX channel, and nvidia-imex running on both hosts"
        source = _map(peer, [], gpu, resources, needs)
        path = CopyPath.SAME_GPU if gpu.name == peer.gpu else CopyPath.NVLINK_PEER
        return CopierLink(gpu.ordinal, path, source, resources, owner)


def _map(
    peer: IpcAddress | FabricAddress,
    files: list[int],
    gpu: Device,
    resources: contextlib.ExitStack,
    needs: str,
) -> list[Place]:
    """Map the peer's buffers until `resources` closes, and return where our kernels reach them."""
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
            f"{gpu.name} cannot map memory of {peer.gpu}: {error}. They need {needs}."
        ) from None
    return [(bases[buffer.export] + buffer.offset, buffer.size) for buffer in peer.buffers]


def _unmap(gpu: Device, mappings: contextlib.ExitStack) -> None:
    # When the process exits, CUDA may have shut down already.
    with contextlib.suppress(LaneUnavailable), gpu.current():
        mappings.close()
