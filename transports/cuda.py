"""GPUs of one host: map the peer's pool once, then copy each span list with one kernel."""

import contextlib
import os
import socket

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import LaneNotApplicable, LaneUnavailable
from kvfabric.base.sizes import GIB
from kvfabric.transports.blocking import BlockingLink
from kvfabric.transports.frames import check_connected
from kvfabric.transports.gpu import ipc
from kvfabric.transports.gpu.device import Copier, Device, device
from kvfabric.transports.interface import Link, Transfer, Transport
from kvfabric.transports.local_socket import LocalAddress, LocalServer, dial_local, peer_pid
from kvfabric.transports.memory import Memory
from kvfabric.transports.spans import MAX_SPANS, Spans


class Address(msgspec.Struct, frozen=True):
    server: LocalAddress
    export: ipc.Export
    start: int
    size: int


class _CudaLink(BlockingLink):
    # A kernel cannot be recalled, so this bounds how long a cancel or a small read waits.
    slice_bytes = GIB
    slice_spans = MAX_SPANS

    def __init__(self, peer: Address, lifeline: socket.socket, files: list[int]) -> None:
        super().__init__()
        self._peer, self._lifeline, self._files = peer, lifeline, files
        self._unmap = contextlib.ExitStack()
        self._mapped: tuple[Device, Copier, int] | None = None

    def _map(self, ordinal: int) -> tuple[Device, Copier, int]:
        ours, theirs = device(ordinal), self._peer.export
        with ours.current():
            name = ipc.gpu_name(ordinal)
            if theirs.kind == "legacy" and peer_pid(self._lifeline) == os.getpid():
                if theirs.gpu != name:
                    raise LaneUnavailable("a process cannot map its own memory on another GPU")
                return ours, ours.copier(), self._peer.start  # nor open its own handle
            try:
                return (
                    ours,
                    ours.copier(),
                    ipc.map_export(theirs, self._files, ordinal, self._unmap),
                )
            except LaneUnavailable as error:
                raise LaneUnavailable(
                    f"{name} cannot map memory of {theirs.gpu}: {error}. They need peer access, "
                    "and containers a shared IPC and PID namespace."
                ) from None

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        assert into.gpu is not None
        # The first read is the probe, which tells us our GPU before any other thread can read.
        if not self._broken:
            mapped = self._mapped = self._mapped or self._map(into.gpu)
            mapped[1].follow_caller()
        return super().read(spans, into, timeout)

    def copy(self, rows: NDArray[np.int64], into: Memory, timeout: float) -> None:
        assert self._mapped
        _, copier, source = self._mapped
        check_connected(self._lifeline)
        copier.start(rows, source, into.address)()
        check_connected(self._lifeline)  # a peer that is here now owned its memory throughout

    def close(self) -> None:
        super().close()
        mapped, self._mapped = self._mapped, None
        with mapped[0].current() if mapped else contextlib.nullcontext():
            self._unmap.close()
        self._lifeline.close()
        while self._files:
            os.close(self._files.pop())


class CudaTransport(Transport):
    lanes = gpu_lanes = ("cuda-ipc",)

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._server: LocalServer | None = None
        self._files: list[int] = []

    def register(self, memory: Memory, lane: str) -> bytes:
        if memory.gpu is None:
            raise LaneNotApplicable("it is for GPU memory")
        with device(memory.gpu).current():
            export, files = ipc.export(memory, memory.gpu)
        self._files += files
        self._server = self._server or LocalServer()
        address = Address(self._server.share(files), export, memory.address, memory.size)
        return msgspec.msgpack.encode(address)

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        peer = msgspec.msgpack.decode(address, type=Address)
        if not 0 <= peer.export.offset <= sum(peer.export.sizes) - peer.size:
            raise LaneUnavailable("the peer's region does not lie within its allocation")
        return _CudaLink(peer, *dial_local(peer.server, timeout))

    def close(self) -> None:
        if self._server:
            self._server.close()
        while self._files:
            os.close(self._files.pop())
