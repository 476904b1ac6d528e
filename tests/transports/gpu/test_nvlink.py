"""NVLink between hosts, on the stand-in. This process is host 0, and its peers are host 1."""

import ctypes
import os
import socket
import struct
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from kvfabric import KVAgent
from kvfabric.transports import Endpoint, LaneUnavailable, Spans, TransferError
from kvfabric.transports.gpu import nvlink
from kvfabric.transports.lanes import lifeline
from tests.transports.gpu import emulated
from tests.transports.gpu.test_copier import MULTIPROCESSORS
from tests.transports.gpu.test_paths import SIZE, WHOLE, read_from
from tests.transports.peer import Peer, pattern, pool_of

RACK = {"cluster": 7, "clique": 1}


@pytest.fixture(autouse=True)
def in_the_rack(probe):
    with emulated.in_domain(**RACK):
        yield


def on_another_host(memory="fabric", buffers=1, **place):
    env = emulated.host_variable(1, **RACK | place)
    return Peer("cuda,shm,tcp", SIZE, device=f"emulated-{memory}", buffers=buffers, env=env)


@pytest.mark.parametrize(("memory", "buffers"), [("fabric", 5), ("both", 1)])
def test_a_pool_in_our_domain_is_read_by_our_kernel(probe, memory, buffers):
    with on_another_host(memory, buffers) as peer:
        connection = read_from(peer, "auto", buffers=buffers)
    assert (connection.lane, connection.staged, connection.fallbacks) == ("nvlink", False, [])
    assert probe.most_blocks == MULTIPROCESSORS // 2


@pytest.mark.parametrize(
    ("theirs", "why"),
    [
        ({"cluster": 8}, "another NVLink domain (cluster 00000000-0000-0000-0000-000000000008"),
        ({"clique": 2}, "clique 2) than ours"),
        ({"memory": "legacy"}, "cudaMalloc's memory has no fabric handle"),
        ({"memory": "file"}, "asked for no fabric handle"),
    ],
    ids=["cluster", "clique", "cudaMalloc", "file"],
)
def test_a_pool_out_of_reach_takes_the_next_lane_and_says_why(theirs, why):
    with on_another_host(**theirs) as peer:
        connection = read_from(peer, "cuda,shm,tcp")
    (fallback,) = connection.fallbacks
    assert (connection.lane, connection.staged) == ("tcp", True)
    assert fallback.startswith("cuda:nvlink: ") and why in fallback


def test_whatever_keeps_the_reader_from_nvlink_its_bytes_come_another_way():
    def read(into="emulated"):
        connection = read_from(peer, "cuda,shm,tcp", into)
        assert connection.lane == "tcp"
        return " ".join(connection.fallbacks)

    with on_another_host() as peer:
        with emulated.setting("lacks_imex_daemon"):
            assert "NOT_PERMITTED. They need the same IMEX channel" in read()
        assert read(into="shared") == ""
        with Endpoint("cuda,tcp", encrypt=True) as endpoint:
            into = endpoint.register(emulated.Array(SIZE))
            assert endpoint.connect(peer.descriptor, into).lane == "tcp-encrypted"
        with emulated.in_domain(0, 0):
            assert read() == ""


def test_requiring_the_lane_says_what_a_host_lacks(monkeypatch):
    def refusal():
        assert not nvlink.is_in_a_domain()
        with Endpoint(require_lane="nvlink") as endpoint, pytest.raises(LaneUnavailable) as caught:
            endpoint.register(emulated.Array(SIZE, "fabric"))
        return str(caught.value)

    def no_library():
        raise OSError("libnvidia-ml.so.1: cannot open shared object file")

    assert nvlink.is_in_a_domain()
    with emulated.in_domain(0, 0):
        assert "in no NVLink domain" in refusal()
    monkeypatch.setattr(nvlink, "_library", no_library)
    assert "NVML cannot be asked" in refusal()
    monkeypatch.setattr(nvlink, "IMEX_CHANNELS", "/nonexistent/channel*")
    assert "no IMEX channel" in refusal()


@pytest.mark.parametrize("end", [Peer.close_region, Peer.kill])
def test_a_pool_that_has_been_withdrawn_gives_no_bytes(end):
    with on_another_host() as peer, Endpoint("cuda") as endpoint:
        connection = endpoint.connect(peer.descriptor, endpoint.register(emulated.Array(SIZE)))
        end(peer)
        with pytest.raises(TransferError):
            connection.read(WHOLE).wait()


def drop_incoming_packets(connection):
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    attach_filter = 26
    program = struct.pack("HP", 1, ctypes.addressof(drop_all))
    connection.setsockopt(socket.SOL_SOCKET, attach_filter, program)


def test_a_reader_that_cannot_be_told_has_stopped_by_the_time_the_region_is_closed(monkeypatch):
    """The network between the hosts is down, while NVLink still works."""
    dial, lifelines = lifeline.dial, []

    def dial_and_note(*arguments):
        lifelines.append(dial(*arguments))
        return lifelines[-1]

    monkeypatch.setattr(lifeline, "SILENCE_S", 1)
    monkeypatch.setattr(lifeline, "dial", dial_and_note)
    with Endpoint("cuda:nvlink") as theirs, Endpoint("cuda:nvlink") as ours:
        region = theirs.register(pool_of(pattern(SIZE), "emulated-fabric"))
        connection = ours.connect(region.descriptor, ours.register(emulated.Array(SIZE, gpu=1)))
        drop_incoming_packets(lifelines[0])
        connection.read(Spans(0, 0, 4096)).wait()
        region.close()
        with pytest.raises(TransferError):
            connection.read(Spans(0, 0, 4096)).wait()


def test_what_we_declare_of_nvml_is_what_nvidias_bindings_do():
    import pynvml

    def offsets(kind):
        return {name: getattr(kind, name).offset for name, _ in kind._fields_}

    assert offsets(nvlink._FabricInfo) == offsets(pynvml.c_nvmlGpuFabricInfo_v2_t)
    assert pynvml.nvmlGpuFabricInfo_v2 == nvlink._FABRIC_INFO_V2
    assert pynvml.NVML_GPU_FABRIC_STATE_COMPLETED == nvlink._FABRIC_STATE_COMPLETED
    assert pynvml.NVML_P2P_CAPS_INDEX_NVLINK == nvlink._P2P_CAPS_INDEX_NVLINK
    assert pynvml.NVML_P2P_STATUS_OK == nvlink._P2P_STATUS_OK


# ---- between two agents ----

BLOCKS, BLOCK_BYTES = 4, 1 << 20


def layers_of(kind):
    layers = [emulated.Array(BLOCKS * BLOCK_BYTES, kind) for _ in range(2)]
    for layer in layers:
        layer.shape, layer.strides, layer.dtype = (BLOCKS, BLOCK_BYTES), (BLOCK_BYTES, 1), "uint8"
        layer.data.mem = SimpleNamespace(ptr=layer.data.ptr)
    return layers


def produce():
    layers = layers_of("fabric")
    for seed, layer in enumerate(layers):
        layer[:] = pattern(layer.nbytes, seed)
    with KVAgent(layers, block_axis=0) as agent:
        offer = agent.offer([3, 1])
        offer.ready()
        print("ticket", offer.ticket.hex(), flush=True)
        offer.wait(timeout=60)


@pytest.mark.parametrize(("clique", "lane"), [(1, "nvlink"), (2, "tcp")])
def test_a_handoff_between_hosts(clique, lane):
    command = [sys.executable, "-c", f"import {__name__} as tests; tests.produce()"]
    env = os.environ | emulated.host_variable(1, RACK["cluster"], clique)
    layers = layers_of("legacy")
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as producer:
        ticket = next(line for line in producer.stdout if line.startswith("ticket")).split()[1]
        with KVAgent(layers, block_axis=0) as agent:
            receipt = agent.load(bytes.fromhex(ticket), [0, 2]).wait(timeout=30)
    assert (producer.returncode, receipt.lane) == (0, lane)
    assert ("another NVLink domain" in " ".join(receipt.fallbacks)) == (lane == "tcp")
    assert set(receipt.fallback_causes) == ({"slower_lane"} if lane == "tcp" else set())
    for seed, layer in enumerate(layers):
        theirs = pattern(layer.nbytes, seed).reshape(BLOCKS, -1)
        assert np.array_equal(layer.get().reshape(BLOCKS, -1)[[0, 2]], theirs[[3, 1]])
