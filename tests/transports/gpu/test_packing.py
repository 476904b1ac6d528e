"""Small spans between two GPUs over RDMA. The kernel of `cuda` stands in for the NIC."""

import numpy as np
import pytest

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports import Endpoint, Spans, endpoint, registry
from kvfabric.transports.gpu.staging import StagedLink
from kvfabric.transports.interface import Transport
from kvfabric.transports.lanes.cuda import CudaTransport
from kvfabric.transports.lanes.tcp import TcpTransport
from tests.support import eventually
from tests.transports.peer import contents_of, pattern, pool_of
from tests.transports.writes.sides import Side, write_and_check

SIZE = 8 << 20


class Nic(Transport):
    """It reaches GPU memory and host memory, as GPUDirect does."""

    lanes = gpu_lanes = ("rdma",)
    reaches_rings = True

    def __init__(self, host):
        self._gpu, self._host = CudaTransport(host), TcpTransport(host)

    def register(self, memory, lane):
        if memory.gpu is None:
            return b"h" + self._host.register(memory, "tcp")
        return b"g" + self._gpu.register(memory, "cuda-ipc")

    def unregister(self, memory, lane):
        if memory.gpu is None:
            self._host.unregister(memory, "tcp")
        else:
            self._gpu.unregister(memory, "cuda-ipc")

    def connect(self, address, lane, timeout):
        if address.startswith(b"g"):
            return self._gpu.connect(address[1:], "cuda-ipc", timeout)
        if not self.reaches_rings:
            raise LaneUnavailable("no ring")
        return self._host.connect(address[1:], "tcp", timeout)

    def close(self):
        self._gpu.close()
        self._host.close()


@pytest.fixture
def is_packed(probe, monkeypatch):
    """A function that reads shuffled pages of a size, checks them, and tells how they came."""
    for module in (endpoint, registry):
        monkeypatch.setattr(module, "transport_class", lambda name: Nic)
    packed_bytes = []

    def counting(self, spans, *more, read=StagedLink.read):
        packed_bytes.append(spans.nbytes)
        return read(self, spans, *more)

    monkeypatch.setattr(StagedLink, "read", counting)
    source, target = pool_of(pattern(SIZE), "emulated"), pool_of(pattern(SIZE, 1), "emulated")
    with Endpoint("nic") as theirs, Endpoint("nic") as ours:
        connection = ours.connect(theirs.register(source).descriptor, ours.register(target))

        def is_packed(page, size=SIZE):
            order = np.random.default_rng().permutation(size // page)
            packed_bytes.clear()
            read = connection.read(Spans(order * page, np.arange(len(order)) * page, page))
            read.wait()
            expected = pattern(SIZE).reshape(-1, page)[order].ravel()
            assert np.array_equal(contents_of([target])[:size], expected) and read.lane == "rdma"
            return size in packed_bytes

        yield is_packed


def test_only_a_large_read_of_small_spans_is_packed(is_packed):
    eventually(lambda: is_packed(4096))
    assert not is_packed(32 * 1024)
    assert not is_packed(4096, size=256 * 1024)


def test_without_rings_small_spans_are_read_one_by_one(is_packed, monkeypatch, caplog):
    monkeypatch.setattr(Nic, "reaches_rings", False)
    assert not is_packed(4096)
    eventually(lambda: "stays a get of its own: no ring" in caplog.text)
    assert not is_packed(4096)


def test_a_write_of_small_spans_is_packed_too(probe, monkeypatch):
    for module in (endpoint, registry):
        monkeypatch.setattr(module, "transport_class", lambda name: Nic)
    leased = []

    def destination(self, into, destination=StagedLink.destination):
        leased.append(into.size)
        return destination(self, into)

    monkeypatch.setattr(StagedLink, "destination", destination)
    options = {"devices": ["emulated"], "size": SIZE, "transport": "nic"}
    with Side(seed=1, **options) as writer, Side(**options) as reader:
        write_and_check(writer, reader, [0], [0], SIZE)
        assert not leased
        pages = np.arange(0, SIZE, 2048)
        eventually(lambda: write_and_check(writer, reader, pages, pages, 1024) or SIZE in leased)
