"""What only real verbs can show. scripts/test-rdma runs this."""

import ctypes
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from kvfabric.transports import Endpoint, Spans, TransferCancelled
from kvfabric.transports.lanes import nics
from tests.handoff.test_handoff import Case
from tests.transports.peer import Peer, own_ports
from tests.transports.writes.sides import FarSide, Side, sglang_calls, write_and_check

pytestmark = pytest.mark.skipif(
    os.environ.get("CONFORMANCE_ROUTES") != "ucx:rdma", reason="scripts/test-rdma runs it"
)

HOST = os.environ.get("CONFORMANCE_HOST", "127.0.0.1")
SIZE = 2 << 20


def packets():
    """By port. Soft-RoCE and hardware name the counter differently."""
    counts = {}
    for port in nics.rdma_ports():
        folder = Path("/sys/class/infiniband", port.name.replace(":", "/ports/"))
        files = [folder / "hw_counters/rcvd_pkts", folder / "counters/port_rcv_packets"]
        counts[port.name] = int(next(file for file in files if file.exists()).read_text())
    return counts


def packets_since(before):
    return {port: count - before[port] for port, count in packets().items()}


@pytest.fixture
def linked():
    pool = np.zeros(SIZE, np.uint8)
    with Peer("auto", SIZE, device="private", host=HOST) as peer, Endpoint(host=HOST) as endpoint:
        yield peer, endpoint.connect(peer.descriptor, endpoint.register(pool), timeout=60), pool


def assert_shared_by_the_nics(before):
    received = packets_since(before)
    print("packets received:", received)
    assert sum(received.values()) >= SIZE // 4096
    if "UCX_NET_DEVICES" not in os.environ:
        assert min(received.values()) >= SIZE // 4096 // 8


def test_auto_reads_a_stopped_source_over_every_nic_whatever_the_spans(linked):
    peer, connection, pool = linked
    assert (connection.lane, connection.fallbacks) == ("rdma", [])
    # UCX has opened no TCP port or connection, not for its wire-up or its keep-alives either.
    sockets = psutil.Process(peer.process.pid).net_connections("tcp")
    ours = {(port, "LISTEN") for port in own_ports(peer.descriptor)}
    assert {(each.laddr.port, each.status) for each in sockets} == ours
    peer.freeze()
    backwards = np.arange(0, SIZE, 4096)[::-1]  # So that no two spans merge.
    for reads in (
        [Spans(0, 0, SIZE)],
        [Spans(backwards, backwards, 4096)],
        [Spans(start, start, SIZE // 32) for start in range(0, SIZE, SIZE // 32)],
    ):
        pool[:] = 0
        before = packets()
        for spans in reads:
            read = connection.read(spans, timeout=60)
            read.wait()
            assert read.lane == "rdma"
        assert np.array_equal(pool, peer.contents)
        assert_shared_by_the_nics(before)


def test_the_nic_writes_pages_straight_into_the_pool(monkeypatch, capfd):
    monkeypatch.setenv("UCX_PROTO_INFO", "y")  # UCX then prints its protocol for each size of get.
    with Endpoint("ucx:rdma", host=HOST) as theirs, Endpoint("ucx:rdma", host=HOST) as ours:
        source = theirs.register(np.zeros(SIZE, np.uint8))
        ours.connect(source.descriptor, ours.register(np.zeros(SIZE, np.uint8)), timeout=60)
    ctypes.CDLL(None).fflush(None)
    printed = capfd.readouterr().out
    ranges = re.findall(r"by ucp_get.*?(\w+)\.\.inf *\| ([\w-]+)", printed, re.DOTALL)
    assert ranges, printed
    for smallest, protocol in ranges:
        assert protocol == "zero-copy" and int(smallest) <= 256


def test_a_read_from_a_dead_peer_ends_soon_after_it_is_cancelled(linked):
    peer, connection, _ = linked
    peer.kill()
    read = connection.read(Spans(0, 0, SIZE), timeout=600)
    time.sleep(0.5)
    read.cancel()
    started = time.monotonic()
    with pytest.raises(TransferCancelled):
        read.wait(5)  # The NIC itself would go on trying for longer.
    print(f"it ended {time.monotonic() - started:.1f} s after it was cancelled")


async def test_a_leased_handoff_on_auto_crosses_the_nic(monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", "an agent needs a secret to listen beyond loopback")
    # On one host, a pool from `allocate` would be mapped. An engine's own memory cannot be.
    monkeypatch.setattr("tests.kv.pools.allocate", lambda size: np.zeros(size, np.uint8))
    case = Case(100)
    async with case.pair(transport="auto", host=HOST) as pair:
        offer = case.offer(pair)
        before = packets()
        receipt = await pair.load(offer, case.ours, case.tokens)
    assert np.array_equal(case.received(), case.kv)
    assert (receipt.transport, receipt.lane, offer.wait(0)) == ("ucx", "rdma", "read")
    assert sum(packets_since(before).values()) >= receipt.bytes / 4096 == case.kv.size / 4096
    assert "torch" not in sys.modules


def test_writes_by_address(monkeypatch):
    monkeypatch.setenv("KVFABRIC_INSECURE", "1")
    options = {"transport": "ucx:rdma", "host": HOST}
    with Side(seed=1, **options) as writer, FarSide(**options) as reader:
        for call in sglang_calls(3).values():
            write_and_check(writer, reader, *call)
        assert list(reader.totals()) == [("received", "rdma")]
