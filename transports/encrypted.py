"""The lane `tcp-encrypted`: AES-256-GCM records, under a key that only the descriptor carries.

Each connection derives a key for each direction from that one and a nonce from each side, and
numbers its records. So nothing can be read, changed, reordered or replayed.
"""

import hmac
import itertools
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from kvfabric.base.errors import ProtocolError
from kvfabric.base.sizes import KIB, MIB
from kvfabric.transports import _core
from kvfabric.transports.blocking import BlockingLink
from kvfabric.transports.frames import (
    EXTENT_BYTES,
    checked_extents,
    receive_exactly,
    receive_frame,
    receive_into,
    send_frame,
    shut_down,
)
from kvfabric.transports.memory import Memory
from kvfabric.transports.spans import Spans, cut, packed_offsets

KEY_BYTES = 32
REQUEST_BYTES = 16 * MIB
REQUEST_SPANS = 8192
RECORD_BYTES = 256 * KIB
"""Small enough to stay in the cache between gathering, encrypting and sending."""
_TAG_BYTES = 16


class _Direction:
    def __init__(self, key: bytes, context: bytes) -> None:
        self._cipher = AESGCM(hmac.digest(key, context, "sha256"))
        self._numbers = itertools.count()

    def seal(self, plain: bytes | memoryview, into: memoryview) -> memoryview:
        sealed = into[: len(plain) + _TAG_BYTES]
        self._cipher.encrypt_into(next(self._numbers).to_bytes(12), plain, None, sealed)
        return sealed

    def open(self, sealed: bytes | memoryview, into: memoryview) -> memoryview:
        plain = into[: max(len(sealed) - _TAG_BYTES, 0)]
        try:
            self._cipher.decrypt_into(next(self._numbers).to_bytes(12), sealed, None, plain)
        except (InvalidTag, ValueError):
            raise ProtocolError("a record fails authentication") from None
        return plain


class _Session:
    def __init__(self, connection: socket.socket, key: bytes, *, serves: bool) -> None:
        self.connection = connection
        connection.sendall(ours := secrets.token_bytes(32))
        theirs = bytes(receive_exactly(connection, 32))
        nonces = ours + theirs if serves else theirs + ours
        self.requests, self.replies = (_Direction(key, way + nonces) for way in (b"ask", b"answer"))
        self._plain = np.empty(RECORD_BYTES, np.uint8)
        self.plain, self.plain_address = self._plain.data, self._plain.ctypes.data
        self.sealed = np.empty(RECORD_BYTES + _TAG_BYTES, np.uint8).data


def _records(spans: Spans) -> list[tuple[int, int]]:
    return [
        (at, min(RECORD_BYTES, spans.nbytes - at)) for at in range(0, spans.nbytes, RECORD_BYTES)
    ]


def serve(connection: socket.socket, memory: Memory, key: bytes) -> None:
    session = _Session(connection, key, serves=True)
    while True:
        request = receive_frame(connection, REQUEST_SPANS * EXTENT_BYTES + _TAG_BYTES)
        request = bytes(session.requests.open(request, session.plain))
        offsets, lengths = checked_extents(request, memory.size, REQUEST_BYTES).T
        spans = Spans(offsets, packed_offsets(lengths), lengths)
        for start, size in _records(spans):
            _core.gather(spans._table, memory.address, session.plain_address, start, size)
            connection.sendall(session.replies.seal(session.plain[:size], session.sealed))


def _fetch(session: _Session, rows: NDArray[np.int64], into: Memory, timeout: float) -> None:
    connection, deadline = session.connection, time.monotonic() + timeout
    connection.settimeout(timeout)
    send_frame(connection, bytes(session.requests.seal(rows[:, ::2].tobytes(), session.sealed)))
    spans = Spans(packed_offsets(rows[:, 2]), rows[:, 1], rows[:, 2])
    for start, size in _records(spans):
        if time.monotonic() > deadline:
            raise TimeoutError
        receive_into(connection, sealed := session.sealed[: size + _TAG_BYTES])
        session.replies.open(sealed, session.plain)
        _core.scatter(spans._table, session.plain_address, into.address, start, size)


class EncryptedLink(BlockingLink):
    """The cipher binds each stream to a core, so a large read is shared among several."""

    slice_bytes = REQUEST_BYTES
    slice_spans = REQUEST_SPANS

    def __init__(self, streams: list[socket.socket], key: bytes) -> None:
        self._sessions = [_Session(stream, key, serves=False) for stream in streams]
        self._helpers = ThreadPoolExecutor(len(streams), "kvfabric-decrypt")
        super().__init__()

    def copy(self, rows: NDArray[np.int64], into: Memory, timeout: float) -> None:
        share = max(-(-int(rows[:, 2].sum()) // len(self._sessions)), RECORD_BYTES)
        first, *rest = zip(self._sessions, cut(rows, share, REQUEST_SPANS), strict=False)
        others = [self._helpers.submit(_fetch, *part, into, timeout) for part in rest]
        try:
            _fetch(*first, into, timeout)
        finally:
            wait(others)
        for other in others:
            other.result()

    def interrupt(self) -> None:
        for session in self._sessions:
            shut_down(session.connection)

    def close(self) -> None:
        super().close()
        self._helpers.shutdown()
        for session in self._sessions:
            session.connection.close()


def seal_once(key: bytes, content: bytes) -> bytes:
    return (nonce := secrets.token_bytes(12)) + AESGCM(key).encrypt(nonce, content, None)


def open_once(key: bytes, sealed: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(sealed[:12], sealed[12:], None)
    except (InvalidTag, ValueError):
        raise ProtocolError("the peer's message fails authentication") from None
