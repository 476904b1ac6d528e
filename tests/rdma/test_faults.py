"""Links that go down, and peers that freeze and die, under real verbs."""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import psutil
import pytest

from kvfabric import KVAgent, KVFabricError
from kvfabric.transports import Endpoint, Spans
from kvfabric.transports.lanes import ucx
from tests.rdma import producer
from tests.rdma.test_verbs import HOST, SIZE, packets, packets_since
from tests.support import eventually
from tests.transports.peer import Peer

pytestmark = pytest.mark.skipif(
    "IN_GUEST" not in os.environ,
    reason="it takes links down, so only scripts/test-rdma's guest may",
)

BETWEEN_HOSTS = "ucx:rdma,tcp:tcp"
WIRES = ("wire0", "wire1")


@contextlib.contextmanager
def down(*wires):
    def turn(state):
        for wire in wires:
            subprocess.run(["ip", "link", "set", wire, state], check=True)

    turn("down")
    try:
        yield
    finally:
        turn("up")


@pytest.fixture(scope="module")
def peer():
    with Peer(BETWEEN_HOSTS, SIZE, device="private", host=HOST) as peer:
        yield peer


def test_reads_take_tcp_while_the_links_are_down_and_then_return_to_rdma(peer):
    def lane_of_a_read():
        pool[:] = 0
        read = connection.read(Spans(0, 0, SIZE))
        read.wait()
        assert np.array_equal(pool, peer.contents)
        return read.lane

    pool = np.zeros(SIZE, np.uint8)
    with Endpoint(BETWEEN_HOSTS, host=HOST) as endpoint:
        connection = endpoint.connect(peer.descriptor, endpoint.register(pool), timeout=5)
        assert lane_of_a_read() == "rdma"
        with down(*WIRES):
            started = time.monotonic()
            assert lane_of_a_read() == "tcp" and "ucx:rdma" in connection.fallbacks[0]
            print(f"TCP took over after {time.monotonic() - started:.1f} s")
        started = time.monotonic()
        eventually(lambda: lane_of_a_read() == "rdma", 120)
        print(f"RDMA was back after {time.monotonic() - started:.1f} s")
        before = packets()
        assert (lane_of_a_read(), connection.fallbacks) == ("rdma", [])
        assert min(packets_since(before).values()) >= SIZE // 4096 // 8


@pytest.mark.parametrize("has_events", [True, False])
def test_only_a_transport_without_events_is_polled_and_only_during_a_read(monkeypatch, has_events):
    def cpu_share():
        before = sum(psutil.Process().cpu_times()[:2])
        time.sleep(1)
        return sum(psutil.Process().cpu_times()[:2]) - before

    monkeypatch.setattr(ucx, "_EVENTLESS_TRANSPORT", "srd" if has_events else "rc_verbs")
    with Endpoint("ucx:rdma", host=HOST) as theirs, Endpoint("ucx:rdma", host=HOST) as ours:
        source = theirs.register(np.zeros(SIZE, np.uint8))
        connection = ours.connect(source.descriptor, ours.register(np.zeros(SIZE, np.uint8)))
        # The source's side of the wire-up outlasts `connect`, and is slow under emulation.
        eventually(lambda: cpu_share() < 0.3, 10)
        theirs.close()  # Gets then stay in flight, as the NIC tries again and again.
        connection.read(Spans(0, 0, SIZE))
        time.sleep(0.5)
        assert (cpu_share() < 0.3) == has_events


class Producer:
    """Soft-RoCE fails a datagram that is sent on a dead link, and UCX then aborts the process."""

    def __init__(self):
        self.start()

    def start(self):
        command = [sys.executable, "-m", producer.__name__, BETWEEN_HOSTS, HOST]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def offer(self, seed):
        with contextlib.suppress(BrokenPipeError):
            print(seed, file=self.process.stdin, flush=True)
            for line in self.process.stdout:
                if line.startswith("ticket"):
                    return bytes.fromhex(line.split()[1])
        assert self.has_aborted()
        self.kill()
        self.start()
        return self.offer(seed)

    def has_aborted(self):
        return self.process.wait(60) == -signal.SIGABRT

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.mark.timeout(600)
def test_a_storm_of_faults_brings_no_wrong_byte(monkeypatch):
    """UCX may abort the reader on a dead link as it does a producer. It then gets one more run."""
    monkeypatch.setenv("KVFABRIC_SECRET", "an agent needs a secret to listen beyond loopback")
    command = [sys.executable, "-m", __name__]
    status = subprocess.run(command).returncode
    links = psutil.net_if_stats()
    dead = [wire for wire in WIRES if not links[wire].isup]
    if status == -signal.SIGABRT and dead:
        for wire in dead:
            subprocess.run(["ip", "link", "set", wire, "up"], check=True)
        status = subprocess.run(command).returncode
    assert status == 0


def storm():
    rng, seeds, tally = random.Random(0), itertools.count(1), Counter()
    pool = np.zeros(producer.SHAPE, np.uint8)
    sources = [Producer(), Producer()]

    def strike(fault, load):
        if fault == "cancel":
            load.cancel()
        elif fault == "reuse":  # The producer takes its blocks back, and overwrites them.
            sources[0].offer(next(seeds))
        elif fault == "freeze":
            sources[0].process.send_signal(signal.SIGSTOP)
            time.sleep(rng.uniform(0.1, 1))
            sources[0].process.send_signal(signal.SIGCONT)
        elif fault == "flap":
            with down(rng.choice(WIRES)):
                time.sleep(rng.uniform(0.1, 1))
        elif fault == "kill":
            sources.pop(0).kill()

    def hand_off(fault=None):
        seed, blocks = next(seeds), rng.sample(range(len(pool)), producer.BLOCKS)
        pool[:] = 0
        load = agent.load(sources[0].offer(seed), blocks)
        if fault:
            time.sleep(rng.uniform(0, 0.05))
            strike(fault, load)
        try:
            lane = load.wait(120).lane
        except KVFabricError:
            assert load.done() and (fault or sources[0].has_aborted())
            tally["failed visibly"] += 1
            return None
        assert np.array_equal(pool[blocks], producer.contents(seed))
        assert not np.delete(pool, blocks, axis=0).any()
        tally[lane] += 1
        return lane

    faults = ["cancel", "reuse"] * 8 + ["freeze", "flap"] * 3 + ["kill"]
    rng.shuffle(faults)
    try:
        with KVAgent([pool], block_axis=0, transport=BETWEEN_HOSTS, host=HOST) as agent:
            for fault in faults:
                eventually(lambda: hand_off() == "rdma", 120)
                hand_off(fault)
                hand_off()
    finally:
        for source in sources:
            source.kill()
    print(f"{len(faults)} faults: {dict(tally)}")
    assert tally["failed visibly"] and tally["rdma"] > len(faults)


if __name__ == "__main__":
    storm()
