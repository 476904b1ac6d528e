"""Two processes on one host: copy from a mapping of the peer's pool, or through the kernel."""

import os

import msgspec

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports import _core
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.local_socket import LocalAddress, LocalServer, dial_local, peer_pid
from kvfabric.transports.memory import Memory, backing_file, map_file
from kvfabric.transports.native_link import NativeLink, reader_threads


class Address(msgspec.Struct, frozen=True):
    server: LocalAddress
    start: int
    """An offset in the file on `mapped`, and an address in the peer on `cma`."""
    size: int


class ShmTransport(Transport):
    lanes = ("mapped", "cma")

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._server = LocalServer()
        self._files: list[int] = []

    def register(self, memory: Memory, lane: str) -> bytes | None:
        files, start = [], memory.address
        if lane == "mapped":
            if not (backing := backing_file(memory)):
                return None  # only memory from allocate() has a file to map
            # Opened anew and read-only, so that the kernel refuses the peer a writable mapping.
            files = [os.open(f"/proc/self/fd/{backing[0]}", os.O_RDONLY)]
            self._files += files
            start = backing[1]
        return msgspec.msgpack.encode(Address(self._server.share(files), start, memory.size))

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        peer = msgspec.msgpack.decode(address, type=Address)
        lifeline, files = dial_local(peer.server, timeout)
        try:
            if lane == "mapped":
                file_size = os.fstat(files[0]).st_size if files else 0
                if not 0 <= peer.start <= file_size - peer.size:
                    raise LaneUnavailable("the peer's region does not lie within its file")
                mapping = map_file(files[0], file_size, writable=False)
                start, pid = mapping.ctypes.data + peer.start, 0
            else:
                mapping, start, pid = None, peer.start, peer_pid(lifeline)
                if not pid:
                    raise LaneUnavailable(
                        "the peer is in another PID namespace. Share one, as with --pid=host."
                    )
            kept = [mapping, lifeline]
            reader = _core.shm_reader(start, pid, lifeline.fileno(), reader_threads(), kept)
        except BaseException:
            lifeline.close()
            raise
        finally:
            for file in files:
                os.close(file)
        # Left to the garbage collector, a dead peer's pool could stay allocated for hours.
        return NativeLink(reader, [lifeline], kept.clear)

    def close(self) -> None:
        self._server.close()
        while self._files:
            os.close(self._files.pop())
