"""The stored form of entries and pins, which docs/cache-format.md describes."""

import hmac
import secrets
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvfabric.base.errors import KVFabricError
from kvfabric.base.secret import derive_key
from kvfabric.cache.catalog import Label
from kvfabric.cache.codecs import Codec
from kvfabric.cache.tier import Bytes

VERSION = 1
MAGIC = b"KVFE"
MAX_RECORD_BYTES = 64 << 20
_FRONT = struct.Struct("<4sHI16s")  # magic, version, the record's length, salt
_ALIGNMENT = 64

Record = TypeVar("Record")


class Damaged(KVFabricError):
    """It was changed, cut short, or put under another name."""


class Header(msgspec.Struct, frozen=True):
    label: Label
    layout: str
    dtype: str
    codec: Codec
    layer_bytes: list[int]
    """Before encoding."""
    stored_bytes: list[int]
    salt: bytes


class Seal:
    """Without a secret it encrypts nothing, which is only for this process's own memory."""

    def __init__(self, secret: str | None) -> None:
        self._master = derive_key(secret, "cache") if secret else None
        self.namespace = f"v{VERSION}-{self._derive(b'namespace')[:8].hex()}"
        self._recent_cipher = lru_cache(1024)(self._new_cipher)  # an entry is read layer by layer

    def _derive(self, *parts: bytes, key: bytes | None = None) -> bytes:
        return hmac.digest(key or self._master or b"", msgspec.msgpack.encode(parts), "sha256")

    def name(self, kind: str, *parts: bytes) -> str:
        """Keyed, so that whoever sees the storage cannot test a guess at a prompt."""
        return f"{kind}-{self._derive(b'name', *parts)[:20].hex()}"

    def pack_record(self, name: str, record: object) -> bytes:
        content, salt = msgspec.msgpack.encode(record), secrets.token_bytes(16)
        front = _FRONT.pack(MAGIC, VERSION, len(content) + self.tag_bytes, salt)
        if self._master:
            cipher = AESGCM(self._derive(b"record", salt))
            content = cipher.encrypt(bytes(12), content, front + name.encode())
        return (front + content).ljust(self.record_end(front), b"\0")

    @property
    def tag_bytes(self) -> int:
        return 16 if self._master else 0

    @staticmethod
    def record_end(start: Bytes) -> int:
        """From its first bytes: where the record ends, and an entry's first layer begins."""
        if len(start) < _FRONT.size:
            raise Damaged("it is cut short")
        magic, version, length, _ = _FRONT.unpack_from(start)
        if (magic, version) != (MAGIC, VERSION) or length > MAX_RECORD_BYTES:
            raise Damaged("it does not begin like an entry")
        return int(-(-(_FRONT.size + length) // _ALIGNMENT) * _ALIGNMENT)

    def unpack_record(self, name: str, data: Bytes, kind: type[Record]) -> Record:
        self.record_end(data)
        front = bytes(data[: _FRONT.size])
        _, _, length, salt = _FRONT.unpack(front)
        content = data[_FRONT.size : _FRONT.size + length]
        try:
            if self._master:
                cipher = AESGCM(self._derive(b"record", salt))
                content = cipher.decrypt(bytes(12), content, front + name.encode())
            return msgspec.msgpack.decode(content, type=kind)
        except (InvalidTag, msgspec.DecodeError):
            raise Damaged("its header fails authentication") from None

    def _cipher(self, header: Header) -> AESGCM:
        """Each write has a key of its own, under its tenant's, so a layer's number is its nonce."""
        label = header.label
        return self._recent_cipher(label.scope.tenant, header.salt, label.key, header.layout)

    def _new_cipher(self, tenant: str | None, salt: bytes, key: bytes, layout: str) -> AESGCM:
        theirs = self._derive(b"tenant", msgspec.msgpack.encode(tenant))
        return AESGCM(self._derive(salt, key, layout.encode(), key=theirs))

    def pack_layers(self, header: Header, layers: Sequence[Bytes]) -> Sequence[Bytes]:
        if not self._master:
            return layers
        cipher = self._cipher(header)
        return [cipher.encrypt(at.to_bytes(12), layer, None) for at, layer in enumerate(layers)]

    def unpack_layer(self, header: Header, index: int, data: Bytes | None) -> Bytes:
        if data is None or len(data) != header.stored_bytes[index]:
            raise Damaged("it is cut short, or has gone")
        try:
            return (
                self._cipher(header).decrypt(index.to_bytes(12), data, None)
                if self._master
                else data
            )
        except InvalidTag:
            raise Damaged(f"its layer {index} fails authentication") from None
