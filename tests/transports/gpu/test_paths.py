"""Choosing among the GPU paths, on the emulated GPU. The conformance suite covers each path."""

import ast
import inspect
import threading
import time

import numpy as np
import pytest

from kvfabric.transports import Endpoint, LaneUnavailable, Spans, TransferError, nics
from kvfabric.transports.frames import receive_frame, send_frame
from kvfabric.transports.gpu import device, ipc
from kvfabric.transports.region import decode_descriptor
from kvfabric.transports.tcp import dial
from tests.transports.gpu import emulated
from tests.transports.peer import Peer, pattern, pool_of

SIZE = 5 << 20
WHOLE = Spans(0, 0, SIZE)


def read_from(peer, transport="auto", into="emulated"):
    pool = pool_of(np.zeros(SIZE, np.uint8), into)
    with Endpoint(transport) as endpoint:
        connection = endpoint.connect(peer.descriptor, endpoint.register(pool))
        connection.read(WHOLE).wait()
    assert np.array_equal(pool.get() if into == "emulated" else pool, peer.contents)
    return connection


@pytest.mark.parametrize(
    ("theirs", "ours", "route", "staged"),
    [
        ("emulated", "emulated", "cuda:cuda-ipc", False),
        ("emulated-file", "emulated", "cuda:cuda-ipc", False),
        ("emulated-fabric", "emulated", "cuda:cuda-ipc", False),
        ("emulated", "private", "shm:mapped", True),
        ("shared", "emulated", "shm:mapped", True),
        ("private", "emulated", "shm:cma", True),
    ],
)
def test_the_fastest_path_is_taken_and_leaves_nothing_mapped(theirs, ours, route, staged):
    with Peer("cuda,shm,tcp", SIZE, device=theirs) as peer:
        connection = read_from(peer, "cuda,shm,tcp", ours)
    assert (f"{connection.transport}:{connection.lane}", connection.staged) == (route, staged)
    assert not connection.fallbacks
    assert not emulated.mappings and not emulated.pinned


def test_memory_that_cannot_be_shared_is_staged_and_says_so():
    with Peer("cuda,shm", SIZE, device="emulated-private") as peer:
        connection = read_from(peer, "cuda,shm")
        assert connection.staged
        assert "unshareable" in connection.fallbacks[0]
        with Endpoint(require_lane="cuda-ipc") as strict:
            region = strict.register(pool_of(pattern(SIZE), "emulated"))
            with pytest.raises(TransferError, match="no lane as fast as cuda-ipc"):
                strict.connect(peer.descriptor, region)


@pytest.mark.parametrize("transport", ["cuda", "tcp"])
def test_a_copy_waits_for_the_work_queued_before_it(transport):
    source, target = pool_of(pattern(SIZE), "emulated"), pool_of(pattern(SIZE, 1), "emulated")
    go = threading.Event()
    with Endpoint(transport) as endpoint:
        descriptor = endpoint.register(source).descriptor
        connection = endpoint.connect(descriptor, endpoint.register(target))
        emulated.compute.queue.submit(lambda: go.wait(20) and target.get().fill(0))
        read = connection.read(WHOLE)
        time.sleep(0.2)
        assert not read.done()
        go.set()
        read.wait()
    assert np.array_equal(target.get(), pattern(SIZE))


def test_a_span_list_takes_one_launch(monkeypatch):
    with Peer("cuda", SIZE, device="emulated") as peer, Endpoint("cuda") as endpoint:
        region = endpoint.register(pool_of(pattern(SIZE), "emulated"))
        connection = endpoint.connect(peer.descriptor, region)
        launches, launch = [], emulated.RawKernel.__call__
        monkeypatch.setattr(emulated.RawKernel, "__call__", lambda *a: launches.append(launch(*a)))
        pages = np.arange(0, SIZE, 64)
        connection.read(Spans(pages, pages[::-1], 64)).wait()
    assert len(launches) == 1


@pytest.mark.parametrize("request_", [[SIZE - 1, 2], [-1, 1], [0, 0], [0, 5 << 20], [1 << 62] * 2])
def test_the_gatherer_refuses_a_bad_request_and_goes_on(request_):
    with Peer("tcp", SIZE, device="emulated") as peer:
        with dial(decode_descriptor(peer.descriptor).staging.address, 10) as gatherer:
            receive_frame(gatherer, 1 << 20)
            send_frame(gatherer, np.array(request_, np.int64).tobytes())
            assert gatherer.recv(1) == b""
        read_from(peer, "tcp")


def test_without_cupy_the_error_says_what_to_install(monkeypatch):
    def missing(name):
        raise ModuleNotFoundError(f"No module named {name!r}")

    pool = pool_of(pattern(64), "emulated")
    monkeypatch.setattr(device, "import_module", missing)
    device.device.cache_clear()
    with Endpoint() as endpoint, pytest.raises(LaneUnavailable, match="pip install cupy"):
        endpoint.register(pool)


def test_every_driver_call_in_the_source_was_checked_against_the_bindings():
    for kind in ("emulated", "emulated-file", "emulated-fabric"):
        with Peer("cuda", SIZE, device=kind) as peer:
            read_from(peer, "cuda")
        with Endpoint("cuda") as endpoint:
            endpoint.register(pool_of(pattern(SIZE), kind))
    nodes = ast.walk(ast.parse(inspect.getsource(ipc)))
    named = {n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr.startswith("cu")}
    assert len(named) > 10
    assert named <= emulated.calls


def test_the_nics_nearest_a_gpu_are_found_in_sysfs(tmp_path, monkeypatch):
    def plug(path, numa, link):
        place = tmp_path / "devices" / path
        place.mkdir(parents=True)
        (place / "numa_node").write_text(f"{numa}\n")
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(place)

    for name, path, numa in [
        ("mlx5_0", "pci0000:16/root/switch/port1/nic", 0),
        ("mlx5_1", "pci0000:16/root/switch/port2/nic", 0),
        ("mlx5_2", "pci0000:16/other/nic", 0),
        ("mlx5_3", "pci0000:97/root/nic", 1),
    ]:
        plug(path, numa, f"class/infiniband/{name}/device")
        (port := tmp_path / f"class/infiniband/{name}/ports/1").mkdir(parents=True)
        (port / "state").write_text("4: ACTIVE\n")
    plug("pci0000:16/root/switch/port0/gpu", 0, "bus/pci/devices/0000:1b:00.0")
    plug("pci0000:c0/root/gpu", 1, "bus/pci/devices/0000:c1:00.0")
    monkeypatch.setattr(nics, "SYSFS", tmp_path)
    emulated.install()

    def nearest(address):
        return [port.name for port in nics.nearest(nics.rdma_ports(), address)]

    assert nearest(device.device(0).pci_address()) == ["mlx5_0:1", "mlx5_1:1"]
    assert nearest("0000:c1:00.0") == ["mlx5_3:1"]
    assert len(nearest("0000:ff:00.0")) == 4
