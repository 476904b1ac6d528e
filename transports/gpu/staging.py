"""Carries GPU memory over a host lane, through rings of pinned host memory.

The source's kernel gathers into some slots of a ring, while the lane carries other slots and the
reader's kernel scatters yet others. This file sets that pipeline up, and native/staging_*.c run it.
A reader has the source's ring to itself for as long as its connection lasts. That connection
is encrypted on every lane, because its requests and answers decide which bytes a read takes.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvfabric.base.errors import TransferError
from kvfabric.base.net import listen_for_peers
from kvfabric.base.sizes import MIB
from kvfabric.transports import _core
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import CopyPath, device
from kvfabric.transports.gpu.pinning import pin_all
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.encrypted import Sealing, agree, frames_on
from kvfabric.transports.lanes.sockets import Listener
from kvfabric.transports.memory import Memory, Place, memory_map, memory_of
from kvfabric.transports.native_link import NativeLink, file_of
from kvfabric.transports.region import Descriptor, Region, decode_descriptor
from kvfabric.transports.registry import Route
from kvfabric.transports.shared_memory import allocate

MAX_RINGS = 256


@dataclass(frozen=True)
class Ring:
    """A ring is pinned host memory. Lanes reach it as `region`, and GPU kernels at `places`."""

    region: Region
    gpu: int
    places: list[Place]


class Stager:
    """A stager owns an endpoint's rings, and fills them for readers. Any thread may use it."""

    def __init__(self, host: str, register: Callable[[Memory], Region]) -> None:
        self._host = host
        self._register = register
        self._listener = Listener(listen_for_peers(host), self._serve)
        self._pins = contextlib.ExitStack()
        self._rings: list[Ring] = []
        self._spare: list[Ring] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def ring(self, gpu: int) -> Iterator[Ring]:
        """Yield a ring for one connection. Rings are reused, because pinning stalls the GPU."""
        ring = self._take_spare(gpu) or self._new_ring(gpu)
        try:
            yield ring
        finally:
            self._spare.append(ring)

    def _take_spare(self, gpu: int) -> Ring | None:
        with self._lock:
            ring = next((each for each in self._spare if each.gpu == gpu), None)
            if ring:
                self._spare.remove(ring)
            return ring

    def _new_ring(self, gpu: int) -> Ring:
        if len(self._rings) >= MAX_RINGS:
            raise TransferError(f"{MAX_RINGS} staging rings are in use")
        memory = memory_of(allocate(_core.RING_BYTES))
        with contextlib.ExitStack() as pin:
            places = pin_all(memory, device(gpu), pin)
            region = self._register(memory)
            self._pins.push(pin.pop_all())
        ring = Ring(region, gpu, places)
        self._rings.append(ring)
        return ring

    def routes(self, gpu: int) -> tuple[Route, ...]:
        """Return the routes that can read a ring. The first call makes a ring to find out."""
        if not self._rings:
            self._spare.append(self._new_ring(gpu))
        return self._rings[0].region._served

    def share(self, memory: Memory) -> tcp.TcpAddress:
        """Offer GPU memory for staging, and return the address at which readers ask for it."""
        return tcp.share(self._listener, self._host, memory)

    def withdraw(self, memory: Memory) -> None:
        """Stop staging that memory, and end its readers' connections."""
        self._listener.withdraw(memory)

    def _serve(self, reader: socket.socket, shared: tcp.Grant) -> None:
        """Tell one reader which ring is its own, then fill that ring as the reader asks."""
        memory, key, by_hidden_token = shared
        assert memory.gpu is not None
        tcp.tune(reader)
        frames = frames_on(reader, key, by_hidden_token=by_hidden_token, serves=True)
        sealing = agree([reader], key, serves=True) if by_hidden_token else None
        gatherer = CopierLink(memory.gpu, CopyPath.TO_HOST, memory.places)
        with self.ring(memory.gpu) as ring, contextlib.closing(gatherer):
            frames.send(ring.region.descriptor)
            slots = memory_map(ring.places)
            _core.staging_serve(reader.fileno(), sealing, gatherer.reader, memory.size, slots)

    def stop_serving(self) -> None:
        """End all readers' connections. The rings stay pinned until `unpin`."""
        self._listener.close()

    def unpin(self) -> None:
        """Release the rings. Call this only once no transport can touch them."""
        self._pins.close()
        self._rings.clear()
        self._spare.clear()


class Gatherer(NamedTuple):
    """A reader's connection to a source's `Stager`, with the ring that it was given."""

    socket: socket.socket
    sealing: Sealing | None
    ring: Descriptor


def dial_gatherer(
    address: tcp.TcpAddress, timeout: float, resources: contextlib.ExitStack
) -> Gatherer:
    """Ask a source on a GPU for a ring, which is ours until `resources` closes."""
    connection = resources.enter_context(tcp.dial(address, timeout))
    is_hidden = bool(address.hidden_token)
    frames = frames_on(connection, address.key, by_hidden_token=is_hidden, serves=False)
    sealing = agree([connection], address.key, serves=False) if is_hidden else None
    return Gatherer(connection, sealing, decode_descriptor(frames.receive(MIB)))


class StagedLink(NativeLink):
    """Reads over a host lane, with a ring at each end that is on a GPU.

    `gatherer` fills the ring of a source on a GPU. `ring` is our own ring, for a destination on a
    GPU. Any thread may use the link.
    """

    def __init__(
        self,
        lane: NativeLink,
        gatherer: Gatherer | None,
        ring: Ring | None,
        resources: contextlib.ExitStack,
    ) -> None:
        requests = file_of(gatherer.socket if gatherer else None)
        sealing = gatherer.sealing if gatherer else None
        if ring:
            scatterer = CopierLink(ring.gpu, CopyPath.FROM_HOST, ring.places)
            slots = lane.destination(ring.region.memory)
            reader = _core.staging_reader(lane.reader, requests, sealing, (slots, scatterer.reader))
        else:
            reader = _core.staging_reader(lane.reader, requests, sealing)
        super().__init__(reader, resources)
        self._lane = lane
        self._has_ring = ring is not None

    def destination(self, into: Memory) -> "_core.MemoryMap":
        return into._map if self._has_ring else self._lane.destination(into)

    def close(self) -> None:
        self._lane.close()  # Close it first, because the pipeline's thread may be waiting in it.
        super().close()
