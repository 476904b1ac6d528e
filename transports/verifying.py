"""Checksums from one pool to the other, whatever the lane: each side hashes its own memory."""

import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvfabric.base.errors import TransferError
from kvfabric.base.sizes import KIB, MIB
from kvfabric.transports import _core, tcp
from kvfabric.transports.blocking import BlockingLink, read_through
from kvfabric.transports.encrypted import open_once, seal_once
from kvfabric.transports.frames import receive_extents, receive_frame, send_frame, shut_down
from kvfabric.transports.gpu.device import device
from kvfabric.transports.gpu.staging import SLOT_BYTES, SLOT_SPANS, Ring
from kvfabric.transports.interface import Link
from kvfabric.transports.memory import Memory
from kvfabric.transports.spans import Spans, cut, packed_offsets

CHECKED_BYTES = 32 * MIB
CHECKED_SPANS = 16_384
_BUFFER_BYTES = 256 * KIB

Rings = Callable[[int], AbstractContextManager[Ring]]


def checksum(memory: Memory, extents: NDArray[np.int64], rings: Rings) -> bytes:
    """XXH3-128 of the (offset, length) rows' bytes, in order."""
    digest, (offsets, lengths) = xxhash.xxh3_128(), extents.T
    spans = Spans(offsets, packed_offsets(lengths), lengths)
    if memory.gpu is None:
        buffer = np.empty(_BUFFER_BYTES, np.uint8)
        for start in range(0, spans.nbytes, _BUFFER_BYTES):
            size = min(_BUFFER_BYTES, spans.nbytes - start)
            _core.gather(spans._table, memory.address, buffer.ctypes.data, start, size)
            digest.update(buffer[:size].data)
        return digest.digest()
    copier = device(memory.gpu).copier()
    with rings(memory.gpu) as ring:
        for rows in cut(spans.rows(), SLOT_BYTES, SLOT_SPANS):
            copier.start(rows - [0, rows[0, 1], 0], memory.address, ring.kernel_address)()
            digest.update(ring.region.memory.view()[: rows[:, 2].sum()].data)
    return digest.digest()


def serve_checksums(rings: Rings, connection: socket.socket, shared: tuple[Memory, bytes]) -> None:
    """They are sealed, since that of a short span would give its bytes away."""
    memory, key = shared
    tcp.tune(connection)
    while True:
        extents = receive_extents(connection, memory.size, CHECKED_SPANS, CHECKED_BYTES)
        send_frame(connection, seal_once(key, checksum(memory, extents, rings)))


class VerifiedLink(BlockingLink):
    slice_bytes = CHECKED_BYTES
    slice_spans = CHECKED_SPANS

    def __init__(self, inner: Link, checker: socket.socket, key: bytes, rings: Rings) -> None:
        super().__init__()
        self._inner, self._checker, self._key, self._rings = inner, checker, key, rings

    def copy(self, rows: NDArray[np.int64], into: Memory, timeout: float) -> None:
        self._checker.settimeout(timeout)
        send_frame(self._checker, rows[:, ::2].tobytes())
        read_through(self._inner, Spans(*rows.T), into, timeout)
        if checksum(into, rows[:, 1:], self._rings) != open_once(
            self._key, receive_frame(self._checker, 64)
        ):
            raise TransferError("the bytes that arrived do not have the source's checksum")

    def interrupt(self) -> None:
        self._inner.close()
        shut_down(self._checker)

    def close(self) -> None:
        super().close()
        self._checker.close()
