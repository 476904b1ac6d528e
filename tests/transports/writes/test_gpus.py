"""SGLang's calls with KV on a GPU: a real one if there is any, and else the stand-in."""

import numpy as np
import pytest

from kvfabric.transports import LaneUnavailable, Memory, TransferError, UsageError
from kvfabric.transports.gpu.driver import has_gpu
from kvfabric.transports.memory import memory_of
from tests.transports.gpu import emulated
from tests.transports.peer import pool_of
from tests.transports.writes.sides import FarSide, Side, call_for, sglang_calls, write_and_check

GPU = "cuda" if has_gpu() else "emulated"
POOLS = (GPU, GPU, GPU, "private")


@pytest.mark.parametrize(
    ("options", "lane"),
    [
        ({}, "cuda-ipc"),
        ({"require_lane": "cuda-ipc"}, "cuda-ipc"),
        ({"verify": True}, "cuda-ipc"),
        ({"transport": "tcp:tcp"}, "tcp"),
        ({"transport": "tcp", "encrypt": True}, "tcp-encrypted"),
    ],
    ids=str,
)
def test_kv_on_a_gpu_and_metadata_on_the_host(options, lane):
    with Side(POOLS, seed=1, **options) as writer, FarSide(POOLS, **options) as reader:
        calls = sglang_calls(len(POOLS))
        write_and_check(writer, reader, *calls["whole pages"])
        assert reader.totals() == {("received", lane): calls["whole pages"][2].sum()}
        if "require_lane" in options:
            with pytest.raises(TransferError, match="no lane as fast as cuda-ipc"):
                write_and_check(writer, reader, *calls.pop("from KV to metadata and back"))
        for call in calls.values():
            write_and_check(writer, reader, *call)


def test_gpu_buffers_come_and_go():
    with Side(POOLS, seed=1) as writer, FarSide(POOLS) as reader:
        first, second = [0], [writer.size]
        write_and_check(writer, reader, first, second, 4096)
        writer.unregister(0)
        reader.unregister(1)
        write_and_check(writer, reader, second, first, 4096)
        with pytest.raises(UsageError, match="no buffer that the peer has"):
            writer.write(*call_for(writer, reader, second, second, 4096))
        writer.add([GPU])
        reader.register(1)
        write_and_check(writer, reader, [4 * writer.size], second, 4096)
        call = call_for(writer, reader, second, second, 4096)
        reader.kill()
        with pytest.raises(TransferError, match="it has gone"):
            writer.write(*call)


def test_the_driver_tells_where_a_pointer_lies():
    on_gpu, on_host = (pool_of(np.zeros(4096, np.uint8), each) for each in (GPU, "private"))
    assert Memory.at(memory_of(on_gpu).address + 100, 1000).gpu == 0
    assert Memory.at(memory_of(on_host).address, 4096).gpu is None
    with pytest.raises(UsageError, match="not all in host memory, nor on one CUDA GPU"):
        Memory.at(memory_of(on_gpu).address, 1 << 40)


def test_another_gpu_and_pinned_memory_are_told_apart():
    if has_gpu():
        import torch

        pinned = torch.zeros(4096, pin_memory=True)
        assert Memory.at(pinned.data_ptr(), 4096).gpu is None
    else:
        second = emulated.Array(4096, gpu=1)
        assert Memory.at(second.data.ptr, 4096).gpu == 1


def test_a_lane_between_gpus_cannot_be_required_without_any():
    with pytest.raises(LaneUnavailable, match="required lane cuda-ipc"):
        Side(require_lane="cuda-ipc")
