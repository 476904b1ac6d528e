"""A source with many readers, or with one that has frozen."""

import contextlib
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from kvfabric.transports import Endpoint, Spans
from tests.transports.peer import Peer, pattern

SIZE = 8 << 20


def test_a_source_started_with_few_descriptors_serves_200_readers():
    owner = """
import resource, sys, numpy as np
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
from kvfabric.transports import Endpoint
with Endpoint("tcp:tcp") as endpoint:
    print(endpoint.register(np.ones(1 << 20, np.uint8)).descriptor.hex(), flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", owner], **pipes) as source:
        descriptor, target = bytes.fromhex(source.stdout.readline()), np.zeros(1 << 20, np.uint8)
        with Endpoint("tcp:tcp") as endpoint:
            into = endpoint.register(target)
            for _ in range(200):
                target[:] = 0
                endpoint.connect(descriptor, into).read(Spans(0, 0, 1 << 20)).wait()
                assert target.all()


READER = """
import os, signal, sys, numpy as np
from kvfabric.transports import Endpoint, Spans, TransferError
from tests.transports.peer import pattern
route, descriptor, size = sys.argv[1], bytes.fromhex(sys.argv[2]), int(sys.argv[3])
target = np.zeros(size, np.uint8)
with Endpoint(route) as endpoint:
    connections = [endpoint.connect(descriptor, endpoint.register(target)) for _ in range(4)]
    if sys.argv[4] == "warm":
        for connection in connections:
            connection.read(Spans(0, 0, size)).wait()
    reads = [connection.read(Spans(0, 0, size)) for connection in connections]
    os.kill(os.getpid(), signal.SIGSTOP)
    for read in reads:
        try:
            read.wait()
        except TransferError:
            print("failed")
            break
    else:
        print("right" if np.array_equal(target, pattern(size)) else "wrong")
"""


@contextlib.contextmanager
def frozen_reader(route, peer, size, state):
    """It stops itself just after starting its reads: `cold` ones are still greeting the source."""
    command = [sys.executable, "-c", READER, route, peer.descriptor.hex(), str(size), state]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as reader:
        try:
            while psutil.Process(reader.pid).status() != psutil.STATUS_STOPPED:
                assert reader.poll() is None
                time.sleep(0.01)
            yield reader
        finally:
            reader.kill()


@pytest.mark.parametrize("state", ["cold", "warm"])
def test_ucx_sleeps_while_a_reader_is_frozen_and_serves_the_others(state):
    with Peer("ucx:tcp", SIZE) as peer, contextlib.ExitStack() as readers:
        for _ in range(4):
            readers.enter_context(frozen_reader("ucx:tcp", peer, SIZE, state))
        time.sleep(0.3)
        source = psutil.Process(peer.process.pid)
        before = sum(source.cpu_times()[:2])
        time.sleep(1)
        assert sum(source.cpu_times()[:2]) - before < 0.2  # a thread that spins takes 1
        with Endpoint("ucx:tcp") as endpoint:
            into = endpoint.register(np.zeros(SIZE, np.uint8))
            endpoint.connect(peer.descriptor, into).read(Spans(0, 0, SIZE)).wait()
            assert np.array_equal(into.memory.view(), pattern(SIZE))


@pytest.mark.parametrize("route", ["ucx:tcp", "tcp:tcp"])
def test_bytes_that_were_on_their_way_when_the_region_closed_are_not_trusted(route):
    size = 64 << 20
    with Peer(route, size) as peer, frozen_reader(route, peer, size, "warm") as reader:
        peer.close_region()
        reader.send_signal(signal.SIGCONT)
        assert reader.communicate()[0].split()[-1] in ("failed", "right")
