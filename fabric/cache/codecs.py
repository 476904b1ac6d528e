"""How a layer's bytes are compressed."""

from typing import Any, Literal

import numpy as np
import zstandard
from numpy.typing import NDArray

from kvfabric.base.errors import UsageError
from kvfabric.cache.tier import Bytes
from kvfabric.kv.layout import DTYPE_BYTES

Codec = Literal["none", "lossless", "int8"]
GROUP = 64
"""Values that share a scale in `int8`."""


def encode(codec: Codec, data: Bytes, dtype: str) -> Bytes:
    if codec == "none":
        return data
    if codec == "lossless":
        # With the sign moved to the other end, the exponent's byte alone is worth compressing.
        words = _words(data, dtype)
        words = (words << 1) | (words >> (8 * words.itemsize - 1))
        planes = np.ascontiguousarray(words.view(np.uint8).reshape(-1, words.itemsize).T)
        return zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY).compress(_bytes(planes))
    values = _floats(data, dtype)
    if not np.isfinite(values).all():
        raise UsageError("the KV holds values that are not finite, so it has no 8-bit form")
    groups = np.pad(values, (0, -len(values) % GROUP)).reshape(-1, GROUP)
    scales = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
    steps = np.rint(groups / np.where(scales > 0, scales, 1)).clip(-127, 127).astype(np.int8)
    return b"".join([_bytes(scales.astype("<f4")), _bytes(steps)])


def decode(codec: Codec, data: Bytes, dtype: str, size: int) -> Bytes:
    if codec == "none":
        return data
    width = DTYPE_BYTES.get(dtype, 1)
    if codec == "lossless":
        planes = np.frombuffer(zstandard.decompress(data, size), np.uint8).reshape(width, -1)
        words = np.stack(list(planes), axis=1).view(f"<u{width}").ravel()
        return _bytes((words >> 1) | (words << (8 * width - 1)))
    count = -(-size // width // GROUP)
    scales = np.frombuffer(data, "<f4", count)[:, None]
    values = (np.frombuffer(data, np.int8, offset=4 * count).reshape(-1, GROUP) * scales).ravel()
    values = values[: size // width]
    if dtype == "bfloat16":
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
        raise UsageError(f"KV in {dtype} has no 8-bit form")
    return np.frombuffer(data, dtype).astype(np.float32, copy=False)
