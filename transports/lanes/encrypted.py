"""Encrypts TCP connections: `tcp-encrypted`, and those for rings and checksums.

Each connection derives a key for each direction, from a key that only the region's descriptor
carries and a nonce from each side. Records are encrypted and numbered, so none can be read,
changed, reordered or replayed. native/sealed.c moves the data.
"""

import hmac
import itertools
import secrets
import socket
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvfabric.base.errors import ProtocolError
from kvfabric.transports.lanes.sockets import receive_exactly, receive_frame, send_frame

KEY_BYTES = 32
_NONCE_BYTES = 32
_RECORD_KEY_BYTES = 16
_GCM_NONCE_BYTES = 12
_GCM_TAG_BYTES = 16


class Sealing(NamedTuple):
    """Gives the C core the addresses of the cipher's functions, and each connection's keys."""

    encrypt: int
    decrypt: int
    keys: bytes


def _address_of(function: str) -> int:
    """Return the address of a libsodium function, for the C core to call directly.

    PyNaCl's own wrappers would copy each record twice, and would hold the GIL meanwhile.
    """
    import_module("nacl.bindings")  # This import makes libsodium choose its instruction set.
    sodium = import_module("nacl._sodium")
    return int(sodium.ffi.cast("uintptr_t", sodium.ffi.addressof(sodium.lib, function)))


def _keys_for(connection: socket.socket, key: bytes, serves: bool) -> bytes:
    ours = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(ours)
    theirs = bytes(receive_exactly(connection, _NONCE_BYTES))
    nonces = ours + theirs if serves else theirs + ours
    request_key = hmac.digest(key, b"ask" + nonces, "sha256")
    reply_key = hmac.digest(key, b"answer" + nonces, "sha256")
    return request_key[:_RECORD_KEY_BYTES] + reply_key[:_RECORD_KEY_BYTES]


def agree(connections: Sequence[socket.socket], key: bytes, *, serves: bool) -> Sealing:
    """Exchange nonces on each connection, and derive its keys. The source passes `serves=True`."""
    return Sealing(
        _address_of("crypto_aead_aegis128l_encrypt"),
        _address_of("crypto_aead_aegis128l_decrypt"),
        b"".join(_keys_for(connection, key, serves) for connection in connections),
    )


class SealedFrames:
    """Sends and receives encrypted, numbered frames on one connection. It belongs to one thread."""

    def __init__(self, connection: socket.socket, key: bytes, *, serves: bool) -> None:
        keys = _keys_for(connection, key, serves)
        requests, replies = AESGCM(keys[:_RECORD_KEY_BYTES]), AESGCM(keys[_RECORD_KEY_BYTES:])
        self._connection = connection
        self._ours, self._theirs = (replies, requests) if serves else (requests, replies)
        self._sent, self._received = itertools.count(), itertools.count()

    def send(self, content: bytes) -> None:
        """Send the next frame."""
        nonce = next(self._sent).to_bytes(_GCM_NONCE_BYTES)
        send_frame(self._connection, self._ours.encrypt(nonce, content, None))

    def receive(self, limit: int) -> bytes:
        """Receive the next frame, of at most `limit` bytes. Raise ProtocolError for a false one."""
        sealed = receive_frame(self._connection, limit + _GCM_TAG_BYTES)
        return _decrypt(self._theirs, next(self._received).to_bytes(_GCM_NONCE_BYTES), sealed)


class SealedReplies:
    """Stands in for `SealedFrames` with a peer of the last release, whose requests are plain."""

    def __init__(self, connection: socket.socket, key: bytes, *, serves: bool) -> None:
        self._connection = connection
        self._cipher = AESGCM(key)
        self._serves = serves

    def send(self, content: bytes) -> None:
        """Send a request as it is, or a reply under a random nonce."""
        if self._serves:
            nonce = secrets.token_bytes(_GCM_NONCE_BYTES)
            content = nonce + self._cipher.encrypt(nonce, content, None)
        send_frame(self._connection, content)

    def receive(self, limit: int) -> bytes:
        """Receive the next frame, of about `limit` bytes at most."""
        frame = receive_frame(self._connection, limit + _GCM_NONCE_BYTES + _GCM_TAG_BYTES)
        if self._serves:
            return frame
        return _decrypt(self._cipher, frame[:_GCM_NONCE_BYTES], frame[_GCM_NONCE_BYTES:])


def frames_on(
    connection: socket.socket, key: bytes, *, by_hidden_token: bool, serves: bool
) -> SealedFrames | SealedReplies:
    """Return the framing that goes with the token by which the connection was opened."""
    return (SealedFrames if by_hidden_token else SealedReplies)(connection, key, serves=serves)


def _decrypt(cipher: AESGCM, nonce: bytes, sealed: bytes) -> bytes:
    try:
        return cipher.decrypt(nonce, sealed, None)
    except (InvalidTag, ValueError):
        raise ProtocolError("the peer's message fails authentication") from None
