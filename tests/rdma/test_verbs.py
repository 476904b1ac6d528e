"""What only real verbs can show. scripts/test-rdma runs this."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from kvfabric.transports import Endpoint, Spans, TransferError
from kvfabric.transports.lanes import nics
from tests.handoff.test_handoff import Case
from tests.support import eventually
from tests.transports.peer import Peer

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


def test_auto_reads_a_stopped_source_over_every_nic_and_soon_notices_a_dead_one(linked):
    peer, connection, pool = linked
    assert (connection.lane, connection.fallbacks) == ("rdma", [])
    peer.freeze()
    before = packets()
    read = connection.read(Spans(0, 0, SIZE), timeout=60)
    read.wait()
    assert read.lane == "rdma"
    assert np.array_equal(pool, peer.contents)
    received = packets_since(before)
    print("packets received:", received)
    assert sum(received.values()) >= SIZE // 4096
    if "UCX_NET_DEVICES" not in os.environ:
        assert min(received.values()) >= SIZE // 4096 // 8

    peer.kill()
    started, read = time.monotonic(), connection.read(Spans(0, 0, SIZE), timeout=15)
    eventually(lambda: read.done() or read.retried)
    print(f"the NIC gave up after {time.monotonic() - started:.1f} s")
    with pytest.raises(TransferError, match="UCX could not read from the peer"):
        read.wait()


async def test_a_leased_handoff_crosses_the_nic(monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", "an agent needs a secret to listen beyond loopback")
    case = Case(100)
    async with case.pair(transport="ucx:rdma", host=HOST) as pair:
        offer = case.offer(pair)
        before = packets()
        receipt = await pair.load(offer, case.ours, case.tokens)
    assert np.array_equal(case.received(), case.kv)
    assert (receipt.lane, receipt.bytes, offer.wait(0)) == ("rdma", case.kv.size, "read")
    assert sum(packets_since(before).values()) > 0
    assert "torch" not in sys.modules
