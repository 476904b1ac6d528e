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
_TAG_BYTES = 16
_NONCE_BYTES = 12
_PREAMBLE = struct.Struct("<4sHI16s")  # magic, version, the record's length, salt
_ALIGNMENT = 64

Record = TypeVar("Record")


class Damaged(KVFabricError):
    """A stored entry or pin was changed, cut short, or put under another name."""


class Header(msgspec.Struct, frozen=True):
    """The record at the start of a stored entry, which describes the layers that follow it."""

    label: Label
    layout: str
    dtype: str
    codec: Codec
    layer_bytes: list[int]
    """These are the layers' sizes before they were encoded."""
    stored_bytes: list[int]
    """These are their sizes in the tier, once encoded and encrypted."""
    salt: bytes


class Seal:
    """Names, encrypts and authenticates what a tier stores. Any thread may use it.

    With no secret it encrypts nothing, which is only right for this process's own memory.
    """

    def __init__(self, secret: str | None) -> None:
        self._master = derive_key(secret, "cache") if secret else None
        self.namespace = f"v{VERSION}-{self._derive(b'namespace')[:8].hex()}"
        self._recent_cipher = lru_cache(1024)(self._new_cipher)  # an entry is read layer by layer

    def _derive(self, *parts: bytes, key: bytes | None = None) -> bytes:
        return hmac.digest(key or self._master or b"", msgspec.msgpack.encode(parts), "sha256")

    def name(self, kind: str, *parts: bytes) -> str:
        """Derive a name to store under. It is keyed, so the storage cannot confirm a guessed
        prompt.
        """
        return f"{kind}-{self._derive(b'name', *parts)[:20].hex()}"

    def pack_record(self, name: str, record: object) -> bytes:
        """Serialize and encrypt a header or a pin, so that it opens only under `name`."""
        content = msgspec.msgpack.encode(record)
        salt = secrets.token_bytes(16)
        preamble = _PREAMBLE.pack(MAGIC, VERSION, len(content) + self.tag_bytes, salt)
        if self._master:
            cipher = AESGCM(self._derive(b"record", salt))
            content = cipher.encrypt(bytes(_NONCE_BYTES), content, preamble + name.encode())
        return (preamble + content).ljust(self.record_end(preamble), b"\0")

    @property
    def tag_bytes(self) -> int:
        """The number of bytes that encryption adds to a record or a layer."""
        return _TAG_BYTES if self._master else 0

    @staticmethod
    def record_end(start: Bytes) -> int:
        """Read from a record's first bytes where it ends, and so where the first layer begins."""
        if len(start) < _PREAMBLE.size:
            raise Damaged("it is cut short")
        magic, version, length, _ = _PREAMBLE.unpack_from(start)
        if (magic, version) != (MAGIC, VERSION) or length > MAX_RECORD_BYTES:
            raise Damaged("it does not begin like an entry")
        end: int = _PREAMBLE.size + length
        padding = -end % _ALIGNMENT
        return end + padding

    def unpack_record(self, name: str, data: Bytes, kind: type[Record]) -> Record:
        """Authenticate and decode what `pack_record` made, or raise Damaged."""
        self.record_end(data)  # checks the preamble
        preamble = bytes(data[: _PREAMBLE.size])
        _, _, length, salt = _PREAMBLE.unpack(preamble)
        content = data[_PREAMBLE.size : _PREAMBLE.size + length]
        try:
            if self._master:
                cipher = AESGCM(self._derive(b"record", salt))
                content = cipher.decrypt(bytes(_NONCE_BYTES), content, preamble + name.encode())
            return msgspec.msgpack.decode(content, type=kind)
        except (InvalidTag, msgspec.DecodeError):
            raise Damaged("its header fails authentication") from None

    def _cipher(self, header: Header) -> AESGCM:
        """Each write has a key of its own, under its tenant's, so a layer's number is its nonce."""
        label = header.label
        return self._recent_cipher(label.scope.tenant, header.salt, label.key, header.layout)

    def _new_cipher(self, tenant: str | None, salt: bytes, key: bytes, layout: str) -> AESGCM:
        tenant_key = self._derive(b"tenant", msgspec.msgpack.encode(tenant))
        return AESGCM(self._derive(salt, key, layout.encode(), key=tenant_key))

    def pack_layers(self, header: Header, layers: Sequence[Bytes]) -> Sequence[Bytes]:
        """Encrypt each layer by itself, so that each can be read and checked without the others."""
        if not self._master:
            return layers
        cipher = self._cipher(header)
        return [
            cipher.encrypt(index.to_bytes(_NONCE_BYTES), layer, None)
            for index, layer in enumerate(layers)
        ]

    def unpack_layer(self, header: Header, index: int, data: Bytes | None) -> Bytes:
        """Authenticate and decrypt what a tier returned for one layer, or raise Damaged."""
        if data is None or len(data) != header.stored_bytes[index]:
            raise Damaged("it is cut short, or has gone")
        if not self._master:
            return data
        try:
            return self._cipher(header).decrypt(index.to_bytes(_NONCE_BYTES), data, None)
        except InvalidTag:
            raise Damaged(f"its layer {index} fails authentication") from None
