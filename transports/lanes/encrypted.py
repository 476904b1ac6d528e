"""This module sets up the keys and the cipher of `tcp-encrypted`; native/sealed.c moves the data.

Each connection derives a key for each direction, from a key that only the region's descriptor
carries and a nonce from each side. Records are encrypted and numbered, so none can be read,
changed, reordered or replayed.
"""

import hmac
import secrets
import socket
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvfabric.base.errors import ProtocolError
from kvfabric.transports.frames import receive_exactly

KEY_BYTES = 32
_NONCE_BYTES = 32
_RECORD_KEY_BYTES = 16


class Sealing(NamedTuple):
    """This gives the C core the addresses of the cipher's functions, and each connection's keys."""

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


def seal_once(key: bytes, content: bytes) -> bytes:
    """Encrypt one small message with AES-GCM, under a random nonce that goes in front of it."""
    nonce = secrets.token_bytes(12)
    return nonce + AESGCM(key).encrypt(nonce, content, None)


def open_once(key: bytes, sealed: bytes) -> bytes:
    """Decrypt a message from `seal_once`, or raise ProtocolError if it has been changed."""
    try:
        return AESGCM(key).decrypt(sealed[:12], sealed[12:], None)
    except (InvalidTag, ValueError):
        raise ProtocolError("the peer's message fails authentication") from None
