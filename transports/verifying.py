"""Checks each read against the source, on any lane. Each side hashes its own memory."""

import contextlib
import socket

import xxhash

from kvfabric.base.errors import TransferError
from kvfabric.base.sizes import MIB
from kvfabric.transports.blocking import BlockingLink, read_through
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import CopyPath
from kvfabric.transports.interface import Link
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.encrypted import frames_on
from kvfabric.transports.lanes.sockets import shut_down
from kvfabric.transports.memory import Memory, memory_of
from kvfabric.transports.shared_memory import allocate
from kvfabric.transports.spans import (
    REQUEST_BYTES,
    WIRE_SPANS,
    Spans,
)

CHECKED_BYTES = 32 * MIB
_BUFFER_BYTES = MIB
"""The order in which a grid is hashed depends on this, so both sides must have the same."""
_GATHER_TIMEOUT_S = 60.0


class _Hasher:
    """A hasher checksums slices of memory through one small buffer. It belongs to one thread."""

    def __init__(self) -> None:
        self._buffer = memory_of(allocate(_BUFFER_BYTES))
        self._gatherers: dict[Memory, CopierLink] = {}

    def checksum(self, memory: Memory, spans: Spans) -> bytes:
        """Return the XXH3-128 of the bytes on the slice's remote side."""
        digest = xxhash.xxh3_128()
        content = self._buffer.view()
        for part in spans.slices(_BUFFER_BYTES):
            self._gather(memory, part.gathering())
            digest.update(content[: part.nbytes].data)
        return digest.digest()

    def _gather(self, memory: Memory, spans: Spans) -> None:
        if memory.gpu is None:
            spans.copy(memory, self._buffer)
            return
        if memory not in self._gatherers:
            self._gatherers[memory] = CopierLink(memory.gpu, CopyPath.TO_HOST, memory.places)
        read_through(self._gatherers[memory], spans, self._buffer, _GATHER_TIMEOUT_S)

    def close(self) -> None:
        while self._gatherers:
            _, gatherer = self._gatherers.popitem()
            gatherer.close()


def serve_checksums(connection: socket.socket, shared: tcp.Grant) -> None:
    """Answer one reader's requests for checksums until it disconnects.

    The answers are encrypted, because the checksum of a short span would give its bytes away.
    """
    memory, key, by_hidden_token = shared
    tcp.tune(connection)
    frames = frames_on(connection, key, by_hidden_token=by_hidden_token, serves=True)
    with contextlib.closing(_Hasher()) as hasher:
        while True:
            spans = Spans.from_request(frames.receive(REQUEST_BYTES), memory.size, CHECKED_BYTES)
            frames.send(hasher.checksum(memory, spans))


class VerifiedLink(BlockingLink):
    """Reads through another, and compares each slice with the source's checksum.

    Its socket and its hasher belong to the thread that copies the slices.
    """

    slice_bytes = CHECKED_BYTES
    slice_spans = WIRE_SPANS

    def __init__(self, inner: Link, checker: socket.socket, address: tcp.TcpAddress) -> None:
        is_hidden = bool(address.hidden_token)
        self._frames = frames_on(checker, address.key, by_hidden_token=is_hidden, serves=False)
        super().__init__()
        self._inner = inner
        self._checker = checker
        self._hasher = _Hasher()

    def copy(self, spans: Spans, into: Memory, timeout: float) -> None:
        self._checker.settimeout(timeout)
        self._frames.send(spans.request())
        read_through(self._inner, spans, into, timeout)
        ours = self._hasher.checksum(into, spans._swapped())
        theirs = self._frames.receive(len(ours))
        if ours != theirs:
            raise TransferError("the bytes that arrived do not have the source's checksum")

    def interrupt(self) -> None:
        self._inner.close()
        shut_down(self._checker)

    def close(self) -> None:
        super().close()
        self._checker.close()
        self._hasher.close()
