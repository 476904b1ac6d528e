"""Reaching GPU memory over a lane that cannot, through rings of pinned host memory.

The source's kernel gathers into some slots while the lane carries others and the reader's kernel
scatters yet others. This file sets that up, and native/staging_*.c run it. A reader has the
source's ring to itself for as long as its connection lasts.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvfabric.base.errors import TransferError
from kvfabric.base.net import listen
from kvfabric.transports import _core
from kvfabric.transports.frames import send_frame
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import Path, device
from kvfabric.transports.gpu.pinning import pin_all
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.encrypted import seal_once
from kvfabric.transports.listener import Listener
from kvfabric.transports.memory import Memory, Place, memory_map, memory_of
from kvfabric.transports.native_link import NO_SOCKET, NativeLink
from kvfabric.transports.region import Region
from kvfabric.transports.registry import Route
from kvfabric.transports.shared_memory import allocate

MAX_RINGS = 256


@dataclass(frozen=True)
class Ring:
    """Pinned host memory that lanes reach as `region`, and one GPU's kernels at `places`."""

    region: Region
    gpu: int
    places: list[Place]


class Stager:
    """An endpoint's rings, and the server that fills them for readers. Any thread may use it."""

    def __init__(self, host: str, register: Callable[[Memory], Region]) -> None:
        self._host, self._register = host, register
        self._listener = Listener(listen(host, 0), self._serve)
        self._pins = contextlib.ExitStack()
        self._rings: list[Ring] = []
        self._spare: list[Ring] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def ring(self, gpu: int) -> Iterator[Ring]:
        """Lends a ring. Rings are kept for later connections, because pinning stalls the GPU."""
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
        """Returns the routes that reach a ring, which it finds out by making the first."""
        if not self._rings:
            self._spare.append(self._new_ring(gpu))
        return self._rings[0].region._served

    def share(self, memory: Memory) -> tcp.Address:
        return tcp.share(self._listener, self._host, memory)

    def withdraw(self, memory: Memory) -> None:
        self._listener.withdraw(memory)

    def _serve(self, reader: socket.socket, shared: tuple[Memory, bytes]) -> None:
        memory, key = shared
        assert memory.gpu is not None
        tcp.tune(reader)
        gatherer = CopierLink(device(memory.gpu), Path.TO_HOST, memory._places)
        with self.ring(memory.gpu) as ring, contextlib.closing(gatherer):
            send_frame(reader, seal_once(key, ring.region.descriptor))
            slots = memory_map(ring.places)
            _core.staging_serve(reader.fileno(), gatherer.reader, memory.size, slots)

    def stop_serving(self) -> None:
        self._listener.close()

    def unpin(self) -> None:
        self._pins.close()
        self._rings.clear()
        self._spare.clear()


class StagedLink(NativeLink):
    """`gatherer` is there if the source is on a GPU, and `ring` if the destination is."""

    def __init__(
        self,
        lane: NativeLink,
        gatherer: socket.socket | None,
        ring: Ring | None,
        resources: contextlib.ExitStack,
    ) -> None:
        requests = gatherer.fileno() if gatherer else NO_SOCKET
        if ring:
            scatterer = CopierLink(device(ring.gpu), Path.FROM_HOST, ring.places)
            slots = lane.destination(ring.region.memory)
            reader = _core.staging_reader(lane.reader, requests, (slots, scatterer.reader))
        else:
            reader = _core.staging_reader(lane.reader, requests)
        super().__init__(reader, resources)
        self._lane, self._has_ring = lane, ring is not None

    def destination(self, into: Memory) -> "_core.MemoryMap":
        return into._map if self._has_ring else self._lane.destination(into)

    def close(self) -> None:
        self._lane.close()  # first, because the pipeline's thread may be waiting inside it
        super().close()
