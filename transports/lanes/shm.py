"""Two processes on one host: copy from a mapping of the peer's pool, or through the kernel."""

import contextlib
import os
import threading
import weakref
from typing import NamedTuple

import msgspec

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports import _core
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import Path, device
from kvfabric.transports.gpu.pinning import pinned
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.local_socket import (
    LocalAddress,
    LocalServer,
    close_files,
    dial_local,
    peer_pid,
)
from kvfabric.transports.memory import Memory, Place, memory_map
from kvfabric.transports.native_link import NativeLink, reader_threads
from kvfabric.transports.shared_memory import backing_file, map_file


class Buffer(NamedTuple):
    """On `mapped`, `start` is an offset in the `file`-th file. On `cma` it is an address."""

    start: int
    size: int
    file: int = 0


class Address(msgspec.Struct, frozen=True):
    server: LocalAddress
    buffers: list[Buffer]


class ShmTransport(Transport):
    lanes = ("mapped", "cma")
    _takes_buffer_lists = True

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._server = LocalServer()

    def register(self, memory: Memory, lane: str) -> bytes | None:
        numbers: dict[int, int] = {}
        buffers = []
        for buffer in memory.buffers:
            if lane == "cma":
                buffers.append(Buffer(buffer.address, buffer.size))
                continue
            backing = backing_file(buffer)
            if backing is None:
                return None  # only memory from allocate() has a file to map
            file, offset = backing
            buffers.append(Buffer(offset, buffer.size, numbers.setdefault(file, len(numbers))))
        # Opened anew and read-only, so that the kernel refuses the peer a writable mapping.
        files = [os.open(f"/proc/self/fd/{file}", os.O_RDONLY) for file in numbers]
        return msgspec.msgpack.encode(Address(self._server.share(memory, files), buffers))

    def unregister(self, memory: Memory, lane: str) -> None:
        self._server.withdraw(memory)

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        peer = msgspec.msgpack.decode(address, type=Address)
        with contextlib.ExitStack() as resources:
            lifeline, files = dial_local(peer.server, timeout, resources)
            if lane == "mapped":
                mappings = _map_files(peer, files, resources)
                places, pid = _places(peer, [mapping.address for mapping in mappings]), 0
            else:
                places, pid = [(each.start, each.size) for each in peer.buffers], peer_pid(lifeline)
                if not pid:
                    raise LaneUnavailable(
                        "the peer is in another PID namespace. Share one, as with --pid=host."
                    )
            reader = _core.shm_reader(memory_map(places), pid, lifeline.fileno(), reader_threads())
            return NativeLink(reader, resources)

    def close(self) -> None:
        self._server.close()


def connect_to_gpu(address: bytes, ordinal: int, timeout: float) -> Link:
    """Maps and pins a peer's pool on the lane `mapped`, so that a kernel reads it directly."""
    peer, gpu = msgspec.msgpack.decode(address, type=Address), device(ordinal)
    with contextlib.ExitStack() as resources:
        lifeline, files = dial_local(peer.server, timeout, resources)
        mappings = _map_files(peer, files, resources)
        bases = [resources.enter_context(pinned(mapping, gpu)) for mapping in mappings]
        return CopierLink(gpu, Path.FROM_HOST, _places(peer, bases), resources, lifeline.fileno())


def _places(peer: Address, file_addresses: list[int]) -> list[Place]:
    return [(file_addresses[each.file] + each.start, each.size) for each in peer.buffers]


def _map_files(peer: Address, files: list[int], resources: contextlib.ExitStack) -> list[Memory]:
    """Maps the peer's files until `resources` closes, and closes them."""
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
    """All connections of this process share one mapping of a file, and so pin it once."""
    status = os.fstat(file)
    identity = status.st_dev, status.st_ino
    with _mappings_lock:
        mapping = _mappings.get(identity)
        if mapping is None:
            array = map_file(file, status.st_size, writable=False)
            mapping = Memory(array.ctypes.data, array.size, writable=False, owner=array)
            _mappings[identity] = mapping
        return mapping
