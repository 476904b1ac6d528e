import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvfabric.base.errors import UsageError
from kvfabric.cache.format.codecs import decode, encode
from kvfabric.kv.layout import DTYPE_BYTES


def kv(dtype, count=10_001):
    values = torch.randn(count, generator=torch.Generator().manual_seed(0))
    return values.to(getattr(torch, dtype))


def bytes_of(values):
    return values.view(torch.uint8).numpy().tobytes()


@given(st.sampled_from(list(DTYPE_BYTES)), st.binary(min_size=4))
def test_lossless_gives_back_any_bits(dtype, data):
    data = data[: len(data) // 4 * 4]
    assert bytes(decode("lossless", encode("lossless", data, dtype), dtype, len(data))) == data


def test_lossless_shrinks_bfloat16():
    data = bytes_of(kv("bfloat16", 1 << 18))
    assert len(data) / len(encode("lossless", data, "bfloat16")) > 1.4


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_int8_takes_about_a_byte_a_value_and_stays_close(dtype):
    values = kv(dtype)
    values[:64] = 0
    packed = encode("int8", bytes_of(values), dtype)
    back = torch.frombuffer(
        bytearray(decode("int8", packed, dtype, values.nbytes)), dtype=values.dtype
    )
    assert len(packed) < 1.07 * len(values)
    assert (back.float() - values.float()).abs().max() < values.abs().max().float() / 127


@pytest.mark.parametrize(
    ("dtype", "cause"), [("float32", "not finite"), ("float8_e5m2", "no 8-bit form")]
)
def test_int8_refuses_what_it_would_ruin(dtype, cause):
    with pytest.raises(UsageError, match=cause):
        encode("int8", np.array([1, np.inf], np.float32).tobytes(), dtype)
