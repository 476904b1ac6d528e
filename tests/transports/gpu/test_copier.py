"""How the copier launches, on the stand-in."""

import contextlib
import threading

import numpy as np
import pytest

from kvfabric.transports import Endpoint, Spans, TransferError, allocate
from tests.transports.gpu import emulated
from tests.transports.peer import Peer
from tests.transports.test_endpoint import in_child

SIZE = 64 << 20
MULTIPROCESSORS = 20


@contextlib.contextmanager
def linked(source, target):
    with Endpoint("cuda,shm") as endpoint:
        yield endpoint.connect(endpoint.register(source).descriptor, endpoint.register(target))


@pytest.mark.parametrize("blocks", [8, 8192])
def test_a_grid_of_any_size_takes_the_same_few_calls_on_the_callers_thread(probe, blocks):
    layers = [[emulated.Array(2 << 20) for _ in range(32)] for _ in range(2)]
    starts, table = np.arange(32) << 21, np.arange(blocks)[::-1] * 256
    spans = Spans.grid((starts, starts), (table, table[::-1]), length=256)
    event = emulated.Event().record(emulated.Stream())
    with linked(*layers) as connection:
        probe.launches = 0
        with emulated.listing_calls() as calls:
            read = connection.read(spans, after=event)
        read.wait()
    assert (probe.launches, probe.last_thread) == (1, threading.get_native_id())
    assert [name.removesuffix("_v2") for name in calls] == [
        *("cuThreadExchangeStreamCaptureMode", "cuEventQuery", "cuThreadExchangeStreamCaptureMode"),
        *("cuCtxPushCurrent", "cuMemcpyHtoDAsync"),
        *("cuLaunchKernel", "cuEventRecord", "cuCtxPopCurrent"),
    ]


@pytest.mark.parametrize(
    ("source", "target", "blocks"),
    [
        (emulated.Array, emulated.Array, 2 * MULTIPROCESSORS),
        (lambda size: emulated.Array(size, "file", gpu=1), emulated.Array, MULTIPROCESSORS // 2),
        (allocate, emulated.Array, 8),
        (emulated.Array, allocate, 4),
    ],
    ids=["same GPU", "peer GPU", "from the host", "to the host"],
)
def test_launches_are_urgent_and_bounded_by_where_the_memory_lies(probe, source, target, blocks):
    with linked(source(SIZE), target(SIZE)) as connection:
        connection.read(Spans(0, 0, SIZE)).wait()
    assert (probe.most_blocks, probe.last_priority) == (blocks, -5)


def test_a_peer_over_pcie_gets_no_more_blocks_than_host_memory_does(probe):
    source, target = emulated.Array(SIZE, "file", gpu=1), emulated.Array(SIZE)
    with emulated.setting("has_only_pcie"), linked(source, target) as connection:
        connection.read(Spans(0, 0, SIZE)).wait()
    assert (connection.lane, probe.most_blocks) == ("cuda-ipc", 8)


def test_more_reads_than_tables_each_copy_their_own_spans(probe):
    source, target = emulated.Array(SIZE), emulated.Array(SIZE)
    source[:] = np.arange(SIZE) >> 19
    with linked(source, target) as connection:
        reads = [connection.read(Spans(n << 19, n << 19, 1 << 19)) for n in range(128)]
        for read in reads:
            read.wait()
    assert np.array_equal(source.get(), target.get())


def test_a_failed_launch_fails_its_read_and_not_the_next(probe):
    source, target = emulated.Array(4096), emulated.Array(4096)
    source[:] = 1
    with linked(source, target) as connection:
        with (
            emulated.setting("fails_launches"),
            pytest.raises(TransferError, match="CUDA_ERROR_LAUNCH_FAILED"),
        ):
            connection.read(Spans(0, 0, 4096)).wait()
        connection.read(Spans(0, 0, 4096)).wait()
    assert target.get().all()


def test_no_thread_makes_a_context_on_another_gpu(probe):
    output = in_child(
        """
from tests.transports.gpu import emulated
target, stream = emulated.Array(SIZE, gpu=1), emulated.Stream(gpu=1)
for route in ("cuda", "tcp", "shm"):
    with Peer(route, SIZE, device="emulated") as peer, Endpoint(route) as endpoint:
        connection = endpoint.connect(peer.descriptor, endpoint.register(target))
        stream.fill(target, 0)
        connection.read(WHOLE, after=emulated.Event().record(stream)).wait()
        assert np.array_equal(target.get(), peer.contents)
with Peer("cuda,shm", SIZE, device="emulated") as peer:
    print(read_all(peer, "cuda,shm").lane, f"{emulated.probe().contexts:02b}")
"""
    )
    assert output == "mapped 10\n"


def test_a_gpu_is_known_by_its_name_whatever_its_ordinal(probe):
    swapped = {"CUDA_VISIBLE_DEVICES": "1,0"}
    with Peer("cuda", SIZE, device="emulated", env=swapped) as peer, Endpoint("cuda") as endpoint:
        for gpu, blocks in ((0, MULTIPROCESSORS // 2), (1, 2 * MULTIPROCESSORS)):
            into = endpoint.register(emulated.Array(SIZE, gpu=gpu))
            endpoint.connect(peer.descriptor, into).read(Spans(0, 0, 8 << 20)).wait()
            assert probe.last_blocks == blocks
