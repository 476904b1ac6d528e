"""Choosing among the GPU paths, on the stand-in. The conformance suite covers each path."""

import contextlib
import ctypes
import select
import socket
import struct
import threading
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from nacl.bindings import crypto_aead_aegis128l_encrypt

from kvfabric.transports import Endpoint, Memory, Spans, TransferError
from kvfabric.transports.gpu import device, driver
from kvfabric.transports.gpu.staging import dial_gatherer
from kvfabric.transports.lanes import nics
from kvfabric.transports.region import decode_descriptor
from tests.transports.gpu import emulated
from tests.transports.peer import Peer, contents_of, pattern, pool_of, pools_of
from tests.transports.test_endpoint import in_child

SIZE = 5 << 20
WHOLE = Spans(0, 0, SIZE)


def read_from(peer, transport="auto", into="emulated", buffers=1):
    pools = pools_of(np.zeros(peer.contents.size, np.uint8), into, buffers)
    with Endpoint(transport) as endpoint:
        connection = endpoint.connect(peer.descriptor, endpoint.register(pools))
        connection.read(Spans(0, 0, peer.contents.size)).wait()
    assert np.array_equal(contents_of(pools), peer.contents)
    return connection


@pytest.mark.parametrize("buffers", [1, 5])
@pytest.mark.parametrize(
    ("theirs", "ours", "route", "staged"),
    [
        ("emulated", "emulated", "cuda:cuda-ipc", False),
        ("emulated-file", "emulated", "cuda:cuda-ipc", False),
        ("emulated-fabric", "emulated", "cuda:cuda-ipc", False),
        ("emulated", "shared", "cuda:cuda-ipc", True),
        ("emulated", "private", "cuda:cuda-ipc", True),
        ("shared", "emulated", "shm:mapped", True),
        ("private", "emulated", "shm:cma", True),
    ],
)
def test_the_fastest_path_is_taken(probe, theirs, ours, route, staged, buffers):
    device.device(0)
    with Peer("cuda,shm,tcp", SIZE, device=theirs, buffers=buffers) as peer:
        connection = read_from(peer, "cuda,shm,tcp", ours, buffers)
    assert (f"{connection.transport}:{connection.lane}", connection.staged) == (route, staged)
    assert not connection.fallbacks


def test_a_process_without_a_gpu_reads_one_without_loading_cuda(probe):
    with Peer("cuda,shm", SIZE, device="emulated") as peer:
        output = in_child(
            """
with Endpoint("cuda,shm") as endpoint:
    into = endpoint.register(np.zeros(int(sys.argv[2]), np.uint8))
    connection = endpoint.connect(bytes.fromhex(sys.argv[1]), into)
    connection.read(Spans(0, 0, into.memory.size)).wait()
    assert np.array_equal(into.memory.view(), pattern(into.memory.size))
print(connection.lane, connection.fallbacks, "cuda.bindings" in sys.modules)
""",
            peer.descriptor.hex(),
            str(SIZE),
        )
    assert output == "mapped [] False\n"


def test_a_pool_on_this_host_is_pinned_once_and_read_with_one_launch(probe):
    with Peer("shm", 4 * SIZE) as peer, Endpoint("shm") as endpoint:
        targets = [emulated.Array(4 * SIZE) for _ in range(3)]
        regions = [endpoint.register(target) for target in targets]
        probe.pins_made = 0
        connections = [endpoint.connect(peer.descriptor, region) for region in regions]
        connections.pop().close()
        probe.launches = 0
        connections[0].read(Spans(0, 0, 4 * SIZE)).wait()
        assert (probe.pins_made, probe.launches) == (1, 1)
    assert np.array_equal(targets[0].get(), peer.contents)


def test_a_pool_that_cannot_be_pinned_goes_through_a_ring_and_says_so(probe):
    with Peer("shm", SIZE) as peer, emulated.setting("refuses_read_only_pins"):
        connection = read_from(peer, "shm")
    assert connection.lane == "mapped"
    assert "shm:mapped, pinned: cuMemHostRegister gave" in connection.fallbacks[0]


def test_memory_that_its_owner_pinned_is_used_and_left_pinned(probe):
    source, target = pool_of(pattern(SIZE), "emulated"), np.zeros(SIZE, np.uint8)
    with emulated.on_gpu(0):
        driver.call(driver.driver().cuMemHostRegister, target.ctypes.data, SIZE, 3)
        with Endpoint("cuda,shm") as endpoint:
            descriptor = endpoint.register(source).descriptor
            connection = endpoint.connect(descriptor, endpoint.register(target))
            connection.read(WHOLE).wait()
        driver.call(driver.driver().cuMemHostUnregister, target.ctypes.data)
    assert (connection.lane, target.tobytes()) == ("cuda-ipc", pattern(SIZE).tobytes())


def test_layers_of_one_allocation_are_mapped_once(probe):
    whole = pool_of(pattern(SIZE), "emulated-file")
    layers = [Memory(whole.data.ptr + at, 4096, 0, owner=whole) for at in range(0, 1 << 20, 8192)]
    target = emulated.Array(SIZE, gpu=1)
    with Endpoint("cuda") as endpoint:
        before = probe.mappings
        descriptor = endpoint.register(layers).descriptor
        connection = endpoint.connect(descriptor, endpoint.register(target))
        connection.read(Spans(0, 0, 1 << 19)).wait()
        assert probe.mappings == before + 1
    assert np.array_equal(
        target.get()[: 1 << 19], pattern(1 << 20).reshape(-1, 2, 4096)[:, 0].ravel()
    )


def test_memory_that_cannot_be_shared_is_staged_and_says_so(probe):
    with Peer("cuda,shm", SIZE, device="emulated-private") as peer:
        connection = read_from(peer, "cuda,shm")
        assert connection.staged
        assert "unshareable" in connection.fallbacks[0]
        with Endpoint(require_lane="cuda-ipc") as strict:
            region = strict.register(pool_of(pattern(SIZE), "emulated"))
            with pytest.raises(TransferError, match="no lane as fast as cuda-ipc"):
                strict.connect(peer.descriptor, region)


@pytest.mark.parametrize("route", ["tcp:tcp", "tcp:tcp-encrypted", "ucx:tcp", "ucx:cma"])
def test_staging_goes_round_its_rings_while_no_python_can_run(probe, route):
    size = 100 << 20
    source, target = pool_of(pattern(size), "emulated"), emulated.Array(size)
    with Endpoint(route) as endpoint:
        descriptor = endpoint.register(source).descriptor
        read = endpoint.connect(descriptor, endpoint.register(target)).read(Spans(0, 0, size))
        finished = ctypes.create_string_buffer(struct.pack("ihh", read._transfer.fileno(), 1, 0))
        poll_holding_the_gil = ctypes.PyDLL(None).poll
        assert poll_holding_the_gil(finished, 1, 25_000) == 1
        read.wait()
    assert np.array_equal(target.get(), source.get())


class Between:
    """Stands between a reader and its gatherer, once. Whatever passes goes through `on_request` or
    `on_answer`, and None from either ends the connection."""

    def __init__(self, peer):
        self._gatherer, self._door = peer.staging.address, socket.create_server(("127.0.0.1", 0))
        address = replace(self._gatherer, port=self._door.getsockname()[1])
        staging = replace(peer.staging, address=address)
        self.descriptor = msgspec.msgpack.encode(replace(peer, staging=staging))
        self.on_request = self.on_answer = lambda data: data
        self._thread = threading.Thread(target=self._run)

    def _run(self):
        source = socket.create_connection((self._gatherer.host, self._gatherer.port))
        with source, self._door, self._door.accept()[0] as reader, contextlib.suppress(OSError):
            self._door.close()
            while True:
                is_request = reader in select.select([reader, source], [], [])[0]
                data = (reader if is_request else source).recv(1 << 16)
                data = data and (self.on_request if is_request else self.on_answer)(data)
                if not data:
                    return
                (source if is_request else reader).sendall(data)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._thread.join()


@contextlib.contextmanager
def read_through_a_ring():
    source, target = pool_of(pattern(SIZE), "emulated"), np.zeros(SIZE, np.uint8)
    with Endpoint("shm") as theirs, Endpoint("shm") as ours:
        peer = decode_descriptor(theirs.register(source).descriptor)
        with Between(peer) as between, ours.connect(between.descriptor, ours.register(target)) as c:
            yield between, lambda offset: c.read(Spans(offset, 0, 4096)).wait(), target[:4096]


def test_a_ring_that_was_taken_from_its_reader_gives_no_bytes(probe):
    """The source gathers, but has hung up by the time that the reader asks it to vouch."""
    with read_through_a_ring() as (between, read, target):
        passes = iter([True, False])
        between.on_request = lambda data: next(passes) and data
        with pytest.raises(TransferError, match="closed the connection"):
            read(0)
    assert target.any()


@pytest.mark.parametrize("change", ["a bit", "repeated"])
@pytest.mark.parametrize("way", ["on_request", "on_answer"])
def test_a_rings_request_or_answer_that_was_changed_on_the_way_fails_the_read(probe, way, change):
    with read_through_a_ring() as (between, read, target):
        earlier = []
        setattr(between, way, lambda data: earlier.append(data) or data)
        read(4096)
        assert np.array_equal(target, pattern(SIZE)[4096:8192])
        again = iter(earlier)

        def flip(data):
            return data[:5] + bytes([data[5] ^ 0x10]) + data[6:]

        setattr(between, way, flip if change == "a bit" else lambda _: next(again))
        with pytest.raises(TransferError, match=r"authentication|closed the connection|reset"):
            read(8192)


def request(*words, axis_words=0):
    shape = (len(words) - axis_words) // 2 | axis_words << 16
    return struct.pack(f"<I{len(words)}Q", shape, *words)


@pytest.mark.parametrize(
    "data",
    [
        request(SIZE - 1, 2),
        request(2**64 - 1, 1),
        request(0, 0),
        request(0, SIZE),
        request(1 << 62, 1 << 62),
        request(0, 8, 2, 0, SIZE - 7, axis_words=3),
        request(0, 8, 9, 0, 0, axis_words=3),
        struct.pack("<I", 2**32 - 1),
    ],
    ids=range(8),
)
def test_the_gatherer_refuses_a_bad_request_and_goes_on(probe, data):
    with Endpoint("tcp") as theirs:
        region = theirs.register(pool_of(pattern(SIZE), "emulated"))
        with contextlib.ExitStack() as resources:
            address = decode_descriptor(region.descriptor).staging.address
            gatherer, sealing, _ = dial_gatherer(address, 10, resources)

            def is_answered(number, data):
                nonce, key = struct.pack("<Q4s4x", number, data[:4]), sealing.keys[:16]
                gatherer.sendall(
                    data[:4] + crypto_aead_aegis128l_encrypt(data[4:], None, nonce, key)
                )
                with contextlib.suppress(ConnectionResetError):
                    return gatherer.recv(64)

            assert is_answered(1, request(0, 8)) and not is_answered(2, data)
        read_from(SimpleNamespace(descriptor=region.descriptor, contents=pattern(SIZE)), "tcp")


def test_without_cudas_bindings_the_error_says_what_to_install():
    assert "pip install" in in_child(
        """
from kvfabric.transports import Memory
sys.modules["cuda.bindings.driver"] = None
with Endpoint() as endpoint, pytest.raises(LaneUnavailable) as caught:
    endpoint.register(Memory(4096, 64, gpu=0))
print(caught.value)
"""
    )


def test_bindings_that_are_newer_than_the_driver_are_refused_with_the_way_out(probe):
    refused = pytest.raises(TransferError, match=r"only CUDA 12.*kvfabric\[cuda12\]")
    newer = mock.patch.object(driver.driver(), "CUDA_VERSION", 13000)
    with newer, emulated.setting("has_cuda_12"), refused:
        device.Device(0)


def test_the_extra_gpu_has_no_package_that_is_built_for_one_release_of_cuda():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert not [name for name in extras["gpu"] if "cuda" in name]
    assert not [name for name in extras["cuda12"] if "13" in name.replace("<13", "")]


def test_the_nics_nearest_a_gpu_are_found_in_sysfs(probe, tmp_path, monkeypatch):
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

    def nearest(address):
        return [port.name for port in nics.nearest(nics.rdma_ports(), address)]

    assert nearest(device.device(0).pci_address()) == ["mlx5_0:1", "mlx5_1:1"]
    assert nearest("0000:c1:00.0") == ["mlx5_3:1"]
    assert len(nearest("0000:ff:00.0")) == 4
