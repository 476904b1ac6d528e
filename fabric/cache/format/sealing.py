"""The stored form of entries and pins, which docs/cache-format.md describes."""

import hmac
import secrets
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate, pairwise
from typing import TypeVar

import msgspec
import numpy as np
import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvfabric.base.direct_io import aligned_buffer
from kvfabric.base.errors import KVFabricError
from kvfabric.base.secret import derive_key
from kvfabric.cache.backends.tier import Bytes, ReadNext
from kvfabric.cache.format import codecs
from kvfabric.cache.format.chunks import Label
from kvfabric.cache.format.codecs import Codec
from kvfabric.kv.keys import Key, keyed_digests

VERSION = 1
MAGIC = b"KVFE"
MAX_RECORD_BYTES = 64 << 20
_TAG_BYTES = 16
_NONCE_BYTES = 12
_NAME_BYTES = 20
_PREAMBLE = struct.Struct("<4sHI16s")  # magic, version, the record's length, salt
_ALIGNMENT = 64
SHORTEST_RECORD = _ALIGNMENT
"""`Seal.record_end` needs this many of a record's first bytes, and every record has as many."""

Record = TypeVar("Record")
Fill = Callable[[int], AbstractContextManager[memoryview | None]]
"""Lends the memory that the layer with a number goes to. None means that it is not wanted."""


class Damaged(KVFabricError):
    """A stored entry or pin was changed, cut short, or put under another name."""


class Header(msgspec.Struct, frozen=True):
    """The record at the start of a stored entry, which describes the layers that follow it."""

    label: Label
    layout: str
    dtype: str
    codec: Codec
    layer_bytes: list[int]
    """The layers' sizes before they were encoded."""
    stored_bytes: list[int]
    """Their sizes in the tier, once encoded and encrypted."""
    salt: bytes


class Seal:
    """Names, encrypts and authenticates what a tier stores. Any thread may use it.

    With no secret it encrypts nothing, which is only right for this process's own memory.
    """

    def __init__(self, secret: str | None) -> None:
        self._master = derive_key(secret, "cache") if secret else None
        self.namespace = f"v{VERSION}-{self._derive(b'namespace')[:8].hex()}"
        self._index_cipher = AESGCM(self._derive(b"index"))
        self._hint_cipher = Cipher(algorithms.AES(self._derive(b"hint")), modes.ECB())

    def _derive(self, *parts: bytes, key: bytes | None = None) -> bytes:
        return hmac.digest(key or self._master or b"", msgspec.msgpack.encode(parts), "sha256")

    def name(self, kind: str, *parts: bytes) -> str:
        """Derive a name to store under. It is keyed, so the storage cannot confirm a guess."""
        if not self._master:
            return f"{kind}-{b''.join(parts).hex()}"
        return f"{kind}-{self._derive(b'name', *parts)[:_NAME_BYTES].hex()}"

    def names(self, kind: str, keys: Sequence[Key]) -> list[str]:
        """Derive the `name` of each key, with no Python for each."""
        if not keys:
            return []
        if self._master:
            start = msgspec.msgpack.encode((b"name", keys[0])).removesuffix(keys[0])
            digests = np.frombuffer(keyed_digests(self._master, start, keys), np.uint8)
            text = digests.reshape(len(keys), -1)[:, :_NAME_BYTES].tobytes().hex(" ", _NAME_BYTES)
        else:
            text = b"".join(keys).hex(" ", len(keys[0]))
        return f"{kind}-{text.replace(' ', f' {kind}-')}".split(" ")

    def number(self, *parts: bytes) -> int:
        """Derive a 63-bit number, by which an index can find a value that it must not show."""
        if not self._master:
            return xxhash.xxh3_64_intdigest(b"".join(parts)) >> 1
        return int.from_bytes(self._derive(b"number", *parts)[:8]) >> 1

    def encrypt_hint(self, hint: bytes) -> bytes:
        """Encrypt the first 16 bytes of a key, which are random, as one block of AES."""
        if not self._master:
            return hint[:16]
        return self._hint_cipher.encryptor().update(hint[:16])

    def decrypt_hints(self, encrypted: Sequence[bytes]) -> list[int]:
        """Undo `encrypt_hint` for many keys, and return their hints."""
        blocks = b"".join(encrypted)
        if self._master:
            blocks = self._hint_cipher.decryptor().update(blocks)
        return list(np.frombuffer(blocks, "<i8")[::2].tolist())

    def page_numbers(self, ids: bytes) -> list[int]:
        """Derive the number that stands for each page in an index. An id is one block of AES."""
        if self._master:
            ids = self._hint_cipher.encryptor().update(ids)
        return list(np.frombuffer(ids, "<i8")[::2].tolist())

    def pack_label(self, name: str, label: Label) -> bytes:
        """Serialize and encrypt the label of the entry of that name, for an index."""
        content = msgspec.msgpack.encode(label)
        if not self._master:
            return content
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + self._index_cipher.encrypt(nonce, content, name.encode())

    def unpack_label(self, name: str, data: bytes) -> Label:
        """Authenticate and decode what `pack_label` made, or raise Damaged."""
        try:
            if self._master:
                nonce, sealed = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
                data = self._index_cipher.decrypt(nonce, sealed, name.encode())
            return msgspec.msgpack.decode(data, type=Label)
        except (InvalidTag, ValueError, msgspec.DecodeError):
            raise Damaged("its index fails authentication") from None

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
        tenant_key = self._derive(b"tenant", msgspec.msgpack.encode(label.scope.tenant))
        return AESGCM(self._derive(header.salt, label.key, header.layout.encode(), key=tenant_key))

    @contextmanager
    def packed(
        self, record: bytes, header: Header, layers: Sequence[Bytes]
    ) -> Iterator[Sequence[Bytes]]:
        """Encrypt each layer by itself, and lend the entry's stored form, in parts.

        An encrypted entry is one part, which a drive can take straight from where it lies.
        """
        if not self._master:
            yield [record, *layers]
            return
        cipher = self._cipher(header)
        with aligned_buffer(len(record) + sum(header.stored_bytes)) as entry:
            entry[: len(record)] = record
            sealed = cut_up(entry[len(record) :], header.stored_bytes)
            for index, (layer, target) in enumerate(zip(layers, sealed, strict=True)):
                cipher.encrypt_into(index.to_bytes(_NONCE_BYTES), layer, None, target)
            yield [entry]

    def unpack_layers(self, header: Header, read_next: ReadNext, fill: Fill) -> None:
        """Read, authenticate and decode an entry's layers. Or else raise Damaged.

        After an error, the memory that `fill` has lent may hold anything.
        """
        cipher = self._cipher(header) if self._master else None
        for index, size in enumerate(header.stored_bytes):
            data = read_next(size)
            if len(data) != size:
                raise Damaged("it is cut short")
            try:
                with fill(index) as target:
                    if target is not None:
                        _open_layer(header, cipher, index, data, target)
            except InvalidTag:
                raise Damaged(f"its layer {index} fails authentication") from None


def _open_layer(
    header: Header, cipher: AESGCM | None, index: int, data: Bytes, target: memoryview
) -> None:
    nonce = index.to_bytes(_NONCE_BYTES)
    if cipher is not None and header.codec == "none":
        cipher.decrypt_into(nonce, data, None, target)
        return
    if cipher is not None:
        data = cipher.decrypt(nonce, data, None)
    decoded = codecs.decode(header.codec, data, header.dtype, len(target))
    np.copyto(np.asarray(target), np.frombuffer(decoded, np.uint8))  # without the GIL


def end_to_end(into: memoryview, header: Header) -> Fill:
    """Have an entry's layers go into one buffer."""
    if sum(header.layer_bytes) > len(into):
        raise Damaged("it is larger than its layout allows")
    layers = cut_up(into, header.layer_bytes)
    return lambda index: nullcontext(layers[index])


def cut_up(data: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    """Return views of consecutive ranges of those sizes."""
    return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
