"""How a layer's bytes are compressed."""

import math
from typing import Any, Literal

import numpy as np
import zstandard
from numpy.typing import NDArray

from kvfabric.base.errors import UsageError
from kvfabric.cache.backends.tier import Bytes
from kvfabric.kv.layout import DTYPE_BYTES

Codec = Literal["none", "lossless", "int8"]
GROUP = 64
"""In the codec `int8`, this many values share one scale."""


class CodecError(UsageError):
    """The KV has no form in the codec that a user has asked for."""


def encode(codec: Codec, data: Bytes, dtype: str) -> Bytes:
    """Compress one layer of a chunk. It may raise CodecError."""
    if codec == "none":
        return data
    if codec == "lossless":
        return _encode_lossless(data, dtype)
    return _encode_int8(data, dtype)


def decode(codec: Codec, data: Bytes, dtype: str, size: int) -> Bytes:
    """Undo `encode`. `size` is the layer's length in bytes before it was encoded."""
    if codec == "none":
        return data
    if codec == "lossless":
        return _decode_lossless(data, dtype, size)
    return _decode_int8(data, dtype, size)


def _encode_lossless(data: Bytes, dtype: str) -> Bytes:
    # Rotating the sign to the other end gives the exponent, which compresses well, its own byte.
    words = _words(data, dtype)
    words = (words << 1) | (words >> (8 * words.itemsize - 1))
    planes = np.ascontiguousarray(words.view(np.uint8).reshape(-1, words.itemsize).T)
    return zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY).compress(_bytes(planes))


def _decode_lossless(data: Bytes, dtype: str, size: int) -> Bytes:
    width = DTYPE_BYTES.get(dtype, 1)
    planes = np.frombuffer(zstandard.decompress(data, size), np.uint8).reshape(width, -1)
    words = np.stack(list(planes), axis=1).view(f"<u{width}").ravel()
    return _bytes((words >> 1) | (words << (8 * width - 1)))


def _encode_int8(data: Bytes, dtype: str) -> Bytes:
    values = _floats(data, dtype)
    if not np.isfinite(values).all():
        raise CodecError("the KV holds values that are not finite, so it has no 8-bit form")
    groups = np.pad(values, (0, -len(values) % GROUP)).reshape(-1, GROUP)
    scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
    steps = np.rint(groups / np.where(scales > 0, scales, 1)).clip(-127, 127).astype(np.int8)
    return b"".join([_bytes(scales.astype("<f4")), _bytes(steps)])


def _decode_int8(data: Bytes, dtype: str, size: int) -> Bytes:
    count = size // DTYPE_BYTES.get(dtype, 1)
    groups = math.ceil(count / GROUP)
    scales = np.frombuffer(data, "<f4", groups)
    steps = np.frombuffer(data, np.int8, offset=scales.nbytes).reshape(-1, GROUP)
    values = (steps * scales[:, None]).ravel()[:count]
    if dtype == "bfloat16":  # NumPy lacks it: round each float32 to its upper half
        return _bytes(((values.view(np.uint32) + 0x8000) >> 16).astype("<u2"))
    return _bytes(values.astype(dtype, copy=False))


# KV has next to no repeats, so looking for them would only cost time.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


def _bytes(array: NDArray[Any]) -> memoryview:
    return array.ravel().view(np.uint8).data


def _words(data: Bytes, dtype: str) -> NDArray[Any]:
    return np.frombuffer(data, f"<u{DTYPE_BYTES.get(dtype, 1)}")


def _floats(data: Bytes, dtype: str) -> NDArray[np.float32]:
    if dtype == "bfloat16":
        return (_words(data, dtype).astype(np.uint32) << 16).view(np.float32)
    if dtype not in ("float32", "float16"):
        raise CodecError(f"KV in {dtype} has no 8-bit form")
    return np.frombuffer(data, dtype).astype(np.float32, copy=False)
