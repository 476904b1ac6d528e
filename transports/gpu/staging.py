"""Reaching GPU memory over a lane that cannot, through rings of pinned host memory.

The source's kernel gathers into one slot while the lane carries another and the reader's kernel
scatters a third. A reader has the source's ring to itself for as long as its connection lasts.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import TransferError
from kvfabric.base.net import listen
from kvfabric.base.sizes import MIB
from kvfabric.transports import tcp
from kvfabric.transports.blocking import BlockingLink, read_through
from kvfabric.transports.encrypted import seal_once
from kvfabric.transports.frames import (
    receive_extents,
    receive_frame,
    send_frame,
    shut_down,
)
from kvfabric.transports.gpu.device import Wait, device
from kvfabric.transports.interface import Link, Transfer
from kvfabric.transports.listener import Listener
from kvfabric.transports.memory import Memory, allocate, memory_of
from kvfabric.transports.region import Region
from kvfabric.transports.spans import Spans, cut, packed_offsets

SLOTS = 3
SLOT_BYTES = 4 * MIB
SLOT_SPANS = 16_384
MAX_RINGS = 256


@dataclass(frozen=True)
class Ring:
    region: Region
    gpu: int
    kernel_address: int


class Stager:
    """An endpoint's rings, and the server that fills them for readers."""

    def __init__(self, host: str, register: Callable[[Memory], Region]) -> None:
        self._host, self._register = host, register
        self._listener = Listener(listen(host, 0), self._serve)
        self._rings: list[Ring] = []
        self._spare: list[Ring] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def ring(self, gpu: int) -> Iterator[Ring]:
        with self._lock:
            if ring := next((each for each in self._spare if each.gpu == gpu), None):
                self._spare.remove(ring)
        ring = ring or self._new_ring(gpu)
        try:
            yield ring
        finally:
            self._spare.append(ring)

    def _new_ring(self, gpu: int) -> Ring:
        if len(self._rings) >= MAX_RINGS:
            raise TransferError(f"{MAX_RINGS} staging rings are in use")
        region = self._register(memory_of(allocate(SLOTS * SLOT_BYTES)))
        self._rings.append(ring := Ring(region, gpu, device(gpu).pin(region.memory)))
        return ring

    def share(self, memory: Memory) -> tcp.Address:
        return tcp.share(self._listener, self._host, memory)

    def _serve(self, reader: socket.socket, shared: tuple[Memory, bytes]) -> None:
        """Each request fills the next slot. An empty one asks if the ring is still the reader's."""
        memory, key = shared
        assert memory.gpu is not None
        tcp.tune(reader)
        copier, slot = device(memory.gpu).copier(), 0
        with self.ring(memory.gpu) as ring:
            send_frame(reader, seal_once(key, ring.region.descriptor))
            while True:
                extents = receive_extents(reader, memory.size, SLOT_SPANS, SLOT_BYTES)
                if len(extents):
                    packed = slot * SLOT_BYTES + packed_offsets(extents[:, 1])
                    rows = np.column_stack([extents[:, 0], packed, extents[:, 1]])
                    copier.start(rows, memory.address, ring.kernel_address)()
                    slot = (slot + 1) % SLOTS
                send_frame(reader, b"")

    def stop_serving(self) -> None:
        self._listener.close()

    def unpin(self) -> None:
        while self._rings:
            ring = self._rings.pop()
            with contextlib.suppress(TransferError):  # at exit, CUDA may have gone first
                device(ring.gpu).unpin(ring.region.memory)


class StagedLink(BlockingLink):
    """`gatherer` is there if the source is on a GPU, and `ring` if the destination is."""

    slice_bytes = 16 * SLOT_BYTES
    slice_spans = 16 * SLOT_SPANS

    def __init__(
        self,
        inner: Link,
        gatherer: socket.socket | None,
        ring: Ring | None,
        resources: contextlib.ExitStack,
    ) -> None:
        super().__init__()
        self._inner, self._gatherer, self._ring = inner, gatherer, ring
        self._copier = device(ring.gpu).copier() if ring else None
        self._next_slot = 0
        self._resources = resources.pop_all()

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        if self._copier:
            self._copier.follow_caller()
        return super().read(spans, into, timeout)

    def copy(self, rows: NDArray[np.int64], into: Memory, timeout: float) -> None:
        self._deadline = time.monotonic() + timeout
        chunks = list(cut(rows, SLOT_BYTES, SLOT_SPANS))
        landing: dict[int, Wait] = {}
        try:
            for chunk in chunks[:SLOTS]:
                self._ask(chunk)
            for index, chunk in enumerate(chunks):
                self._await_answer()
                self._carry(chunk, into, landing)
                if index + SLOTS < len(chunks):
                    self._ask(chunks[index + SLOTS])  # for the slot that has just been emptied
            self._ask(rows[:0])
            self._await_answer()
        finally:
            for wait in landing.values():
                wait()

    def _time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 1e-3)

    def _ask(self, chunk: NDArray[np.int64]) -> None:
        if self._gatherer:
            self._gatherer.settimeout(self._time_left())
            send_frame(self._gatherer, chunk[:, ::2].tobytes())

    def _await_answer(self) -> None:
        if self._gatherer:
            self._gatherer.settimeout(self._time_left())
            receive_frame(self._gatherer, 0)

    def _carry(self, chunk: NDArray[np.int64], into: Memory, landing: dict[int, Wait]) -> None:
        slot, self._next_slot = self._next_slot, (self._next_slot + 1) % SLOTS
        remote, local, lengths = chunk.T
        packed = slot * SLOT_BYTES + packed_offsets(lengths)
        if slot in landing:
            landing.pop(slot)()
        spans = Spans(
            packed if self._gatherer else remote, packed if self._ring else local, lengths
        )
        target = self._ring.region.memory if self._ring else into
        read_through(self._inner, spans, target, self._time_left())
        if self._ring and self._copier:
            rows = np.column_stack([packed, local, lengths])
            landing[slot] = self._copier.start(rows, self._ring.kernel_address, into.address)

    def interrupt(self) -> None:
        self._inner.close()
        if self._gatherer:
            shut_down(self._gatherer)

    def close(self) -> None:
        super().close()
        self._copier = None
        self._resources.close()
