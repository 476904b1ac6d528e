"""Keys and the cipher for the lane `tcp-encrypted`, whose records native/sealed.c moves.

Each connection derives a key for each direction from one that only the descriptor carries and a
nonce from each side. Records are numbered, so none can be read, changed, reordered or replayed.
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
    encrypt: int
    decrypt: int
    keys: bytes


def _address_of(function: str) -> int:
    """PyNaCl's own wrappers would copy each record twice, and hold the GIL meanwhile."""
    import_module("nacl.bindings")  # which has libsodium choose its instruction set
    sodium = import_module("nacl._sodium")
    return int(sodium.ffi.cast("uintptr_t", sodium.ffi.addressof(sodium.lib, function)))


def _keys_for(connection: socket.socket, key: bytes, serves: bool) -> bytes:
    connection.sendall(ours := secrets.token_bytes(_NONCE_BYTES))
    theirs = bytes(receive_exactly(connection, _NONCE_BYTES))
    nonces = ours + theirs if serves else theirs + ours
    keys = (hmac.digest(key, way + nonces, "sha256") for way in (b"ask", b"answer"))
    return b"".join(each[:_RECORD_KEY_BYTES] for each in keys)


def agree(connections: Sequence[socket.socket], key: bytes, *, serves: bool) -> Sealing:
    return Sealing(
        _address_of("crypto_aead_aegis128l_encrypt"),
        _address_of("crypto_aead_aegis128l_decrypt"),
        b"".join(_keys_for(connection, key, serves) for connection in connections),
    )


def seal_once(key: bytes, content: bytes) -> bytes:
    return (nonce := secrets.token_bytes(12)) + AESGCM(key).encrypt(nonce, content, None)


def open_once(key: bytes, sealed: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(sealed[:12], sealed[12:], None)
    except (InvalidTag, ValueError):
        raise ProtocolError("the peer's message fails authentication") from None
