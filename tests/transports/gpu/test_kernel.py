import numpy as np
import pytest
from cupy.cuda import nvrtc

from kvfabric.transports.gpu.device import BLOCK_BYTES, BLOCK_THREADS, kernel_source
from tests.transports.gpu.emulated import kernel_on_cpu
from tests.transports.peer import pattern

SIZE = 4 << 20


@pytest.mark.parametrize("architecture", ["80", "90", "100"])
def test_the_kernel_compiles_to_wide_loads_and_stores(architecture):
    program = nvrtc.createProgram(kernel_source(), "copy.cu", [], [])
    nvrtc.compileProgram(program, [f"-arch=sm_{architecture}"])
    assert not nvrtc.getProgramLog(program).strip()
    assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    assembly = nvrtc.getPTX(program).decode().replace(".b64", ".u64")
    assert ".entry copy_spans" in assembly
    assert "st.global.v2.u64" in assembly or "st.global.v4" in assembly


@pytest.mark.parametrize("blocks", [1, 3, 2 * SIZE // BLOCK_BYTES])
@pytest.mark.parametrize("alignment", [1, 2, 4, 16])
@pytest.mark.parametrize("lengths", [(1, 1), (1, 40), (4096, 4096), (1, 20_000), (70_001, 300_000)])
def test_its_logic_matches_numpy(blocks, alignment, lengths):
    rng = np.random.default_rng([blocks, alignment, *lengths])
    pitch = (lengths[1] + 128) // 64 * 64
    count = min(SIZE // pitch, 700)
    rows = np.column_stack(
        [
            rng.integers(0, (SIZE - pitch) // alignment, count) * alignment,
            rng.permutation(count) * pitch + rng.integers(0, 64 // alignment, count) * alignment,
            rng.integers(lengths[0], lengths[1] + 1, count),
        ]
    )
    source, target, expected = pattern(SIZE), np.zeros(SIZE, np.uint8), np.zeros(SIZE, np.uint8)
    for start, place, length in rows:
        expected[place : place + length] = source[start : start + length]
    table = np.concatenate([rows.ravel(), np.cumsum(rows[:, 2])])
    # A GPU faults on a misaligned word. With these flags the CPU does too.
    launch = kernel_on_cpu("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")
    launch(blocks, BLOCK_THREADS, target.ctypes.data, source.ctypes.data, table.ctypes.data, count)
    assert np.array_equal(target, expected)
