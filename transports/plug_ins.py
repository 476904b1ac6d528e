"""This module adapts plug-in transports, which take one buffer, to regions of many buffers."""

import contextlib
import time
from collections.abc import Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import LaneUnavailable, TransferError
from kvfabric.base.sizes import MIB
from kvfabric.transports.blocking import BlockingLink, SlicedLink, read_through
from kvfabric.transports.interface import Link, Transfer, Transport
from kvfabric.transports.memory import Memory
from kvfabric.transports.spans import Spans, cut

Offsets = NDArray[np.int64]


class Buffer(msgspec.Struct, frozen=True):
    """This record describes one buffer, with the address that the plug-in's `register` gave."""

    address: bytes
    size: int


class PlugIn(Transport):
    """A `PlugIn` wraps a third-party transport, and gives it one contiguous buffer at a time.

    It registers each buffer of a region separately, and opens one of the transport's links to each.
    Its endpoint calls it from the same threads as any other `Transport`.
    """

    def __init__(self, transport: Transport, host: str) -> None:
        super().__init__(host)
        self._transport = transport
        self._still_served: list[Memory] = []

    def register(self, memory: Memory, lane: str) -> bytes | None:
        buffers = []
        with contextlib.ExitStack() as on_failure:
            for buffer in memory.buffers:
                address = self._transport.register(buffer, lane)
                on_failure.callback(self.unregister, buffer, lane)
                if address:
                    buffers.append(Buffer(address, buffer.size))
            on_failure.pop_all()
        return msgspec.msgpack.encode(buffers) if len(buffers) == len(memory.buffers) else None

    def unregister(self, memory: Memory, lane: str) -> None:
        if type(self._transport).unregister is Transport.unregister:
            # The plug-in cannot stop serving the memory, so keep the memory alive until `close`.
            self._still_served.append(memory)
        for buffer in memory.buffers:
            self._transport.unregister(buffer, lane)

    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        buffers = msgspec.msgpack.decode(address, type=list[Buffer])
        if not buffers or min(buffer.size for buffer in buffers) < 1:
            raise LaneUnavailable("the region's list of buffers is not valid")
        links = []
        with contextlib.ExitStack() as on_failure:
            for buffer in buffers:
                links.append(self._transport.connect(buffer.address, lane, timeout))
                on_failure.callback(links[-1].close)
            on_failure.pop_all()
        return _LinkPerBuffer(links, [buffer.size for buffer in buffers])

    def close(self) -> None:
        self._transport.close()
        self._still_served.clear()


class _LinkPerBuffer(SlicedLink):
    """This link splits each slice by the source and destination buffer of each span."""

    slice_bytes = 32 * MIB
    slice_spans = 16_384

    def __init__(self, links: list[Link], sizes: list[int]) -> None:
        super().__init__()
        self._links = links
        self._remote_starts = np.cumsum([0, *sizes])

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        if len(self._links) == len(into.buffers) == 1:
            return self._links[0].read(spans, into, timeout)
        return super().read(spans, into, timeout)

    def _copy_slice(self, piece: Spans, into: Memory, timeout: float) -> None:
        if piece._remote_end > self._remote_starts[-1]:
            raise TransferError("a span lies outside the peer's region")
        deadline = time.monotonic() + timeout
        local_starts = np.cumsum([0, *(buffer.size for buffer in into.buffers)])
        for theirs, ours, spans in _by_buffers(piece.rows(), self._remote_starts, local_starts):
            time_left = max(deadline - time.monotonic(), 1e-3)
            _read_on_this_thread(self._links[theirs], spans, into.buffers[ours], time_left)

    def interrupt(self) -> None:
        for link in self._links:
            if isinstance(link, BlockingLink) and _has_plain_read(link):
                link.interrupt()
            else:
                link.close()

    def close(self) -> None:
        super().close()
        for link in self._links:
            link.close()


def _has_plain_read(link: BlockingLink) -> bool:
    """Tell whether the plug-in has left `BlockingLink.read` as it is."""
    return type(link).read is BlockingLink.read


def _read_on_this_thread(link: Link, spans: Spans, into: Memory, timeout: float) -> None:
    """Read without `BlockingLink.read`, which would start a thread for each buffer's link."""
    if isinstance(link, BlockingLink) and _has_plain_read(link):
        for piece in cut(spans, link.slice_bytes, link.slice_spans):
            link.copy(piece.rows(), into, timeout)
    else:
        read_through(link, spans, into, timeout)


def _by_buffers(
    rows: Offsets, remote_starts: Offsets, local_starts: Offsets
) -> Iterator[tuple[int, int, Spans]]:
    """Group spans by buffer. Yield each remote buffer's and local buffer's number with its spans.

    The yielded offsets count from the starts of those two buffers. Where a span crosses into the
    next buffer, a later round of the loop takes the rest of it.
    """
    remote, local, length = rows.T
    while len(length):
        theirs = np.searchsorted(remote_starts, remote, side="right") - 1
        ours = np.searchsorted(local_starts, local, side="right") - 1
        room = np.minimum(remote_starts[theirs + 1] - remote, local_starts[ours + 1] - local)
        taken = np.minimum(length, room)
        within = np.stack([remote - remote_starts[theirs], local - local_starts[ours], taken])
        pairs = theirs * len(local_starts) + ours
        order = np.argsort(pairs, kind="stable")
        group_starts = np.flatnonzero(np.diff(pairs[order])) + 1
        for group in np.split(order, group_starts):
            yield int(theirs[group[0]]), int(ours[group[0]]), Spans(*within[:, group])
        left = length > taken
        remote = (remote + taken)[left]
        local = (local + taken)[left]
        length = (length - taken)[left]
