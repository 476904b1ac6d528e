"""The `shm` transport reads host memory between two processes on one host.

The lane `mapped` maps the peer's pool and copies from the mapping. The lane `cma` (cross-memory
attach) has the kernel copy with process_vm_readv, which works for any memory.
"""

import contextlib
import os
import threading
import weakref
from typing import NamedTuple

import msgspec

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import CopyPath, device
from kvfabric.transports.gpu.pinning import pin_all, pin_in_segments
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.lanes.same_host import (
    LocalAddress,
    LocalServer,
    close_files,
    dial_local,
    peer_pid,
)
from kvfabric.transports.memory import Memory, Place, memory_of
from kvfabric.transports.native_link import MemoryLink
from kvfabric.transports.shared_memory import backing_file, map_file


class SharedBuffer(NamedTuple):
    """A buffer's `start` is an offset in file number `file`, or an address on the lane `cma`."""

    start: int
    size: int
    file: int = 0


class ShmAddress(msgspec.Struct, frozen=True):
    """Tells a reader where to get a region's files, and where the region's buffers lie."""

    server: LocalAddress
    buffers: list[SharedBuffer]


class ShmTransport(Transport):
    """Serves host memory to processes on this host. It belongs to one endpoint."""

    lanes = ("mapped", "cma")

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._server = LocalServer()

    def register(self, memory: Memory, lane: str) -> bytes | None:
        file_numbers: dict[int, int] = {}  # This maps each descriptor to its index in `files`.
        buffers = []
        for buffer in memory.buffers:
            if lane == "cma":
                buffers.append(SharedBuffer(buffer.address, buffer.size))
                continue
            backing = backing_file(buffer)
            if backing is None:
                return None  # Only memory from allocate() has a file to map.
            file, offset = backing
            number = file_numbers.setdefault(file, len(file_numbers))
            buffers.append(SharedBuffer(offset, buffer.size, number))
        # Open each file anew and read-only, so that the kernel refuses the peer a writable mapping.
        files = [os.open(f"/proc/self/fd/{file}", os.O_RDONLY) for file in file_numbers]
        return msgspec.msgpack.encode(ShmAddress(self._server.share(memory, files), buffers))

    def unregister(self, memory: Memory, lane: str) -> None:
        self._server.withdraw(memory)

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        peer = msgspec.msgpack.decode(address, type=ShmAddress)
        with contextlib.ExitStack() as resources:
            lifeline, files = dial_local(peer.server, timeout, resources)
            if lane == "mapped":
                mappings = _map_files(peer, files, resources)
                places = _places(peer, [mapping.address for mapping in mappings])
                return MemoryLink(places, resources, lifeline)
            pid = peer_pid(lifeline)
            if not pid:
                raise LaneUnavailable(
                    "the peer is in another PID namespace. Share one, as with --pid=host."
                )
            places = [(each.start, each.size) for each in peer.buffers]
            return MemoryLink(places, resources, lifeline, pid=pid)

    def close(self) -> None:
        self._server.close()


def connect_to_gpu(address: bytes, ordinal: int, timeout: float) -> Link:
    """Map and pin a peer's pool on the lane `mapped`, so that a GPU kernel reads it directly."""
    peer = msgspec.msgpack.decode(address, type=ShmAddress)
    gpu = device(ordinal)
    with contextlib.ExitStack() as resources:
        lifeline, files = dial_local(peer.server, timeout, resources)
        mappings = _map_files(peer, files, resources)
        for mapping in mappings:
            pin_in_segments(mapping, gpu, resources)
        on_host = _places(peer, [mapping.address for mapping in mappings])
        source = memory_of([Memory(*place, writable=False) for place in on_host])
        places = pin_all(source, gpu, resources)
        return CopierLink(gpu.ordinal, CopyPath.FROM_HOST, places, resources, lifeline)


def _places(peer: ShmAddress, file_addresses: list[int]) -> list[Place]:
    return [(file_addresses[each.file] + each.start, each.size) for each in peer.buffers]


def _map_files(peer: ShmAddress, files: list[int], resources: contextlib.ExitStack) -> list[Memory]:
    """Map the peer's files until `resources` closes. The files themselves are closed at once."""
    mappings = [_mapping_of(file) for file in files]
    close_files(files)
    # Left to the garbage collector, a dead peer's pool could stay allocated for hours.
    resources.callback(mappings.clear)
    for start, size, file in peer.buffers:
        if not (0 <= file < len(mappings) and 0 <= start <= mappings[file].size - size):
            raise LaneUnavailable("the peer's region does not lie within its file")
    return mappings


_mappings: weakref.WeakValueDictionary[tuple[int, int], Memory] = weakref.WeakValueDictionary()
_mappings_lock = threading.Lock()


def _mapping_of(file: int) -> Memory:
    """Return this process's one mapping of a file. Connections share it, so it is pinned once."""
    status = os.fstat(file)
    identity = status.st_dev, status.st_ino
    with _mappings_lock:
        mapping = _mappings.get(identity)
        if mapping is None:
            array = map_file(file, status.st_size, writable=False)
            mapping = Memory(array.ctypes.data, array.size, writable=False, owner=array)
            _mappings[identity] = mapping
        return mapping
