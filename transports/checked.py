"""Records that users carry between processes end in a checksum.

They hold addresses and strides. With one wrong bit, a read would take other bytes and succeed.
"""

from typing import TypeVar

import msgspec
import xxhash

_CHECKSUM_BYTES = 16

Record = TypeVar("Record", bound=msgspec.Struct)


def encode_checked(record: msgspec.Struct) -> bytes:
    """Encode a record as a MessagePack map, whose last value is the checksum of all before it."""
    fields = msgspec.structs.asdict(record) | {"checksum": bytes(_CHECKSUM_BYTES)}
    content = msgspec.msgpack.encode(fields)[:-_CHECKSUM_BYTES]
    return content + xxhash.xxh3_128_digest(content)


def decode_checked(data: bytes, kind: type[Record]) -> Record:
    """Parse a record. Raise ValueError, with the cause, if it is malformed or has been changed."""
    try:
        record = msgspec.msgpack.decode(data, type=kind)
        names = msgspec.msgpack.decode(data, type=dict[str, msgspec.Raw]).keys()
    except (msgspec.DecodeError, TypeError, RecursionError, UnicodeError) as error:
        raise ValueError(str(error)) from None
    # The last release sends no checksum. A field whose name is damaged does not pass for that.
    has_checksum = not names <= set(kind.__struct_fields__)
    if has_checksum and data[-_CHECKSUM_BYTES:] != xxhash.xxh3_128_digest(data[:-_CHECKSUM_BYTES]):
        raise ValueError("its checksum is wrong, so it was damaged on its way here")
    return record
