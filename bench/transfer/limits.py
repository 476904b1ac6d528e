"""The limits, which show what the machine can do on a lane: bare C loops, or one cudaMemcpy."""

import ctypes
import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import msgspec
import numpy as np

from kvfabric.base.net import listen
from kvfabric.bench.transfer.contender import Entrant, TransferContender
from kvfabric.bench.transfer.workload import Pages
from kvfabric.transports.gpu.driver import gpu_package
from kvfabric.transports.lanes.sockets import receive_exactly
from kvfabric.transports.lanes.tcp import tune
from kvfabric.transports.memory import memory_of
from kvfabric.transports.native_link import reader_threads
from kvfabric.transports.shared_memory import backing_file, map_file

ONE_STREAM = "one stream"
_REQUEST = struct.Struct("<QQ")


def limit_entries(lane: str, device: str) -> list[Entrant]:
    """Return the entries that measure the limit of a lane. Some lanes have none."""
    if device != "cpu":
        if lane not in ("cuda-ipc", "mapped"):
            return []
        stays_on_gpu = device == "cuda" and lane == "cuda-ipc"
        return [Entrant("limit", lane, "one device copy" if stays_on_gpu else "one pinned copy")]
    settings = {"mapped": [""], "cma": [""], "tcp": [ONE_STREAM, "a stream a core"]}
    return [Entrant("limit", lane, setting) for setting in settings.get(lane, [])]


class GpuLimit(TransferContender):
    """One contiguous cudaMemcpy within the reader process.

    It copies on the GPU, or between the GPU and pinned host memory.
    """

    scatters = False

    def start(self) -> bytes:
        if self.setup.is_source:
            return b""
        self._cuda = gpu_package("cupy").cuda
        self._stream = self._cuda.Stream(non_blocking=True)
        if not self.setup.is_on_gpu:
            self._source = gpu_package("cupy").asarray(self.pool)
            self._cuda.runtime.hostRegister(self.pool.ctypes.data, self.pool.nbytes, 0)
        elif self.entry.setting == "one device copy":
            self._source = self.pool.copy()
        else:
            self._source = gpu_package("cupyx").empty_pinned(len(self.pool), np.uint8)
            self.pool.get(out=self._source)
        self._cuda.runtime.deviceSynchronize()
        self._addresses = memory_of(self.pool).address, memory_of(self._source).address
        return b""

    def connect(self, other: bytes) -> None:
        pass

    def move(self, remote: Pages, local: Pages, page_bytes: int) -> None:
        runtime = self._cuda.runtime
        size = len(remote) * page_bytes
        runtime.memcpyAsync(*self._addresses, size, runtime.memcpyDefault, self._stream.ptr)
        self._stream.synchronize()


class Limit(TransferContender):
    """Moves host memory with the loops in limits.c, split over a pool of threads."""

    def start(self) -> bytes:
        module = import_module("kvfabric.bench.transfer._limits")
        self._loops = ctypes.CDLL(module.__file__, use_errno=True)
        self._memory = memory_of(self.pool)
        self._count = 1 if self.entry.setting == ONE_STREAM else reader_threads()
        self._threads = ThreadPoolExecutor(self._count)
        if not self.setup.is_source:
            return b""
        listening = listen(self.host, 0)
        threading.Thread(target=self._accept, args=[listening], daemon=True).start()
        file, _ = backing_file(self._memory) or (-1, 0)
        port = listening.getsockname()[1]
        return msgspec.msgpack.encode((os.getpid(), self._memory.address, file, self.host, port))

    def connect(self, other: bytes) -> None:
        if self.setup.is_source:
            return
        self._pid, self._source, file, host, port = msgspec.msgpack.decode(other)
        if self.entry.lane == "mapped":
            opened = os.open(f"/proc/{self._pid}/fd/{file}", os.O_RDONLY)
            self._mapping = map_file(opened, os.fstat(opened).st_size, writable=False)
            self._source = self._mapping.ctypes.data
        elif self.entry.lane == "tcp":
            self._streams = [socket.create_connection((host, port)) for _ in range(self._count)]
            for stream in self._streams:
                tune(stream)

    def _call(self, loop: str, *arguments: int | Pages) -> None:
        """Call a C loop. An array is passed as its address."""
        words = (each if isinstance(each, int) else each.ctypes.data for each in arguments)
        if getattr(self._loops, loop)(*map(ctypes.c_size_t, words)):
            raise OSError(f"{loop}: {os.strerror(ctypes.get_errno())}")

    def move(self, remote: Pages, local: Pages, page_bytes: int) -> None:
        def move_share(index: int, theirs: Pages, ours: Pages) -> None:
            into = self._memory.address
            pages = len(ours)
            if self.entry.lane == "tcp":
                stream = self._streams[index]
                stream.sendall(_REQUEST.pack(pages, page_bytes) + theirs.tobytes())
                self._call("limit_socket", into, ours, pages, page_bytes, stream.fileno(), 0)
            elif self.entry.lane == "cma":
                source = self._source
                self._call("limit_cma", into, ours, source, theirs, pages, page_bytes, self._pid)
            else:
                self._call("limit_copy", into, ours, self._source, theirs, pages, page_bytes)

        remote_shares = np.array_split(remote * page_bytes, self._count)
        local_shares = np.array_split(local * page_bytes, self._count)
        first, *rest = zip(range(self._count), remote_shares, local_shares, strict=True)
        others = [self._threads.submit(move_share, *share) for share in rest]
        move_share(*first)
        for other in others:
            other.result()

    def _accept(self, listening: socket.socket) -> None:
        while True:
            stream, _ = listening.accept()
            threading.Thread(target=self._send, args=[stream], daemon=True).start()

    def _send(self, stream: socket.socket) -> None:
        """Answer one reader's requests for pages, and stop at any that is out of bounds."""
        tune(stream)
        size = self._memory.size
        while stream.recv(1, socket.MSG_PEEK):
            pages, page = _REQUEST.unpack(receive_exactly(stream, _REQUEST.size))
            if not 8 <= page <= size // max(pages, 1):
                return
            offsets = np.frombuffer(receive_exactly(stream, 8 * pages), np.int64)
            if ((offsets < 0) | (offsets > size - page)).any():
                return
            self._call(
                "limit_socket", self._memory.address, offsets, pages, page, stream.fileno(), 1
            )
