"""The copy kernel: that it compiles for real GPUs, and its logic on the stand-in."""

import numpy as np
import pytest

from kvfabric.transports import Endpoint, LaneUnavailable, Spans
from kvfabric.transports.gpu.device import compile_kernel
from tests.transports.peer import contents_of, pattern, pools_of

SIZE = 4 << 20


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_the_kernel_compiles(architecture):
    code = compile_kernel(architecture)
    assert code.startswith(b"\x7fELF") and b"copy_grid" in code


def test_a_gpu_that_nvrtc_does_not_know_is_refused_with_its_words():
    with pytest.raises(LaneUnavailable, match="gpu-architecture"):
        compile_kernel("sm_11")


def check_copy(spans, buffers):
    source, expected = pattern(SIZE), np.zeros(SIZE, np.uint8)
    for start, place, length in spans.rows():
        expected[place : place + length] = source[start : start + length]
    targets = pools_of(np.zeros(SIZE, np.uint8), "emulated", buffers[1])
    with Endpoint("cuda") as endpoint:
        descriptor = endpoint.register(pools_of(source, "emulated", buffers[0])).descriptor
        endpoint.connect(descriptor, endpoint.register(targets)).read(spans).wait()
    assert np.array_equal(contents_of(targets), expected)


@pytest.mark.parametrize("buffers", [(1, 1), (9, 30)])
@pytest.mark.parametrize("alignment", [1, 2, 4, 16])
@pytest.mark.parametrize(
    "lengths", [(1, 1), (1, 40), (1500, 1500), (4096, 4096), (1, 20_000), (70_001, 300_000)]
)
def test_flat_spans_match_numpy(probe, buffers, alignment, lengths):
    rng = np.random.default_rng([alignment, *lengths])
    pitch = (lengths[1] + 128) // 64 * 64
    count = min(SIZE // pitch, 700)
    remote = rng.integers(0, (SIZE - pitch) // alignment, count) * alignment
    local = rng.permutation(count) * pitch + rng.integers(0, 64 // alignment, count) * alignment
    check_copy(Spans(remote, local, rng.integers(lengths[0], lengths[1] + 1, count)), buffers)


@pytest.mark.parametrize("length", [5, 512, 5000])
@pytest.mark.parametrize("counts", [(7, 5), (3, 11, 4), (2,) * 8])
def test_grids_match_numpy(probe, counts, length):
    rng, axes, stride = np.random.default_rng([length, *counts]), [], length
    for count in counts:
        order = np.r_[0, 1, 2 + rng.permutation(count - 2)] if count > 2 else np.array([1, 0])
        axes.append((order * stride, np.arange(count) * stride))  # some runs merge, and some not
        stride *= count
    check_copy(Spans.grid(*axes, length=length), (3, 4))
