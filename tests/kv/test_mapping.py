import msgspec
import numpy as np
import pytest

from kvfabric.base.errors import HandoffError
from kvfabric.kv.layout import AXES, DTYPE_BYTES, check_compatible
from kvfabric.kv.mapping import SequenceInPool, spans_between
from tests.kv.pools import ArrayPool

FAMILIES = {"mha": {"heads": 8}, "gqa": {"heads": 2}, "mla": {"heads": 1, "parts": 1}}


def copy(source, source_table, target, target_table, layers, tokens):
    spans = spans_between(
        SequenceInPool(source.layout, np.array(source_table)),
        SequenceInPool(target.layout, np.array(target_table)),
        layers,
        target.layout.head_range,
        tokens,
    )
    for remote, local, length in spans.rows():
        target.bytes[local : local + length] = source.bytes[remote : remote + length]
    return spans


@pytest.mark.parametrize("dtype", DTYPE_BYTES)
@pytest.mark.parametrize("family", FAMILIES)
def test_any_axis_order_and_block_size_converts_byte_for_byte(family, dtype):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        source, target = (
            ArrayPool(
                order=tuple(rng.permutation(AXES)),
                dtype=dtype,
                block_tokens=int(rng.choice([4, 6, 16, 32])),
                **FAMILIES[family],
            )
            for _ in range(2)
        )
        start, stop = sorted(rng.integers(0, 100, 2))
        tables = source.random_table(100, seed), target.random_table(100, seed + 1)
        kv = source.random_kv(100)
        source.put(tables[0], range(100), kv)
        spans = copy(source, tables[0], target, tables[1], range(1, 3), range(start, stop))
        wanted = kv[start:stop, 1:]
        assert np.array_equal(target.get(tables[1], range(start, stop))[:, 1:], wanted)
        assert spans.nbytes == np.count_nonzero(target.bytes) == wanted.size


def test_like_layouts_need_one_span_a_page_and_neighbours_merge():
    source, target = ArrayPool(), ArrayPool()
    assert len(copy(source, [5, 2, 9], target, [1, 7, 3], range(3), range(48))) == 9
    assert len(copy(source, [5, 6, 7], target, [1, 2, 3], range(3), range(48))) == 3


def test_a_packed_block_is_moved_whole():
    source, target = ArrayPool(), ArrayPool()
    for pool in (source, target):
        pool.layout = msgspec.structs.replace(pool.layout, packing="tiles")
    spans = copy(source, [5, 2], target, [1, 7], range(3), range(17))
    assert spans.nbytes == 32 * source.layout.token_bytes


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"dtype": "bfloat16"}, "its KV dtype is bfloat16, ours is float16"),
        ({"layers": 4}, "its layer count is 4, ours is 3"),
        ({"heads": 4}, "KV head count"),
        ({"head_size": 16}, "head size"),
        ({"parts": 1}, "parts"),
    ],
)
def test_a_mismatch_is_refused_with_the_field_named(difference, named):
    with pytest.raises(HandoffError, match=named):
        check_compatible(ArrayPool(**difference).layout, ArrayPool().layout)


def layout_with(**fields):
    return msgspec.structs.replace(ArrayPool(block_tokens=16).layout, **fields)


def test_backends_may_differ_only_if_both_pools_name_the_same_bytes():
    flash = layout_with(backend="FLASH_ATTN", byte_format="key, then value")
    check_compatible(layout_with(backend="FLASHINFER", byte_format="key, then value"), flash)
    check_compatible(layout_with(backend="FLASH_ATTN"), flash)  # An earlier release names none.
    with pytest.raises(HandoffError, match="attention backend is FLASHINFER"):
        check_compatible(layout_with(backend="FLASHINFER"), flash)
    with pytest.raises(HandoffError, match="KV format is tiles"):
        check_compatible(layout_with(backend="FLASH_ATTN", byte_format="tiles"), flash)


def test_an_engines_last_block_is_filled_even_from_a_shorter_table():
    source, target = ArrayPool(block_tokens=16), ArrayPool(block_tokens=16)
    kv = source.random_kv(32)
    source.put([5, 2], range(32), kv)
    target.layout = layout_with(packing="zeroed blocks", engine_block_tokens=64)
    copy(source, [5, 2], target, [1, 7, 3, 4], range(3), range(20))
    expected = np.concatenate([kv, kv[16:], kv[16:]])
    assert np.array_equal(target.get([1, 7, 3, 4], range(64)), expected)
    with pytest.raises(IndexError):
        copy(source, [5], target, [1, 7, 3, 4], range(3), range(20))


def test_a_window_is_filled_only_from_blocks_that_reach_as_far_back():
    small, large = (
        layout_with(packing="a window", byte_format="rows", engine_block_tokens=n, is_window=True)
        for n in (32, 64)
    )
    check_compatible(large, small)
    with pytest.raises(HandoffError, match="its block size is 32, ours is 64"):
        check_compatible(small, large)
