"""A source with many readers, or with one that has frozen."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from kvfabric.transports import Endpoint, Spans
from tests.transports.peer import Peer

SIZE = 1 << 20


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
        descriptor, target = bytes.fromhex(source.stdout.readline()), np.zeros(SIZE, np.uint8)
        with Endpoint("tcp:tcp") as endpoint:
            into = endpoint.register(target)
            for _ in range(200):
                target[:] = 0
                endpoint.connect(descriptor, into).read(Spans(0, 0, SIZE)).wait()
                assert target.all()


READER = """
import sys, numpy as np
from kvfabric.transports import Endpoint, Spans, TransferError
from tests.transports.peer import pattern
route, descriptor, size = sys.argv[1], bytes.fromhex(sys.argv[2]), int(sys.argv[3])
target = np.zeros(size, np.uint8)
with Endpoint(route) as endpoint:
    connection = endpoint.connect(descriptor, endpoint.register(target))
    print("connected", flush=True)
    for _ in sys.stdin:
        try:
            connection.read(Spans(0, 0, size)).wait()
            print("right" if np.array_equal(target, pattern(size)) else "wrong", flush=True)
        except TransferError:
            print("failed", flush=True)
"""


class Reader:
    """A process that makes a read when it is told to."""

    def __init__(self, route, peer, env=None):
        command = [sys.executable, "-c", READER, route, peer.descriptor.hex(), str(SIZE)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | (env or {}), **pipes)
        assert self.answer() == "connected"

    freeze, thaw, kill = Peer.freeze, Peer.thaw, Peer.kill
    __enter__, __exit__ = Peer.__enter__, Peer.__exit__

    def start_read(self):
        print(file=self.process.stdin, flush=True)

    def answer(self):
        lines = map(str.strip, self.process.stdout)
        return next(line for line in lines if line.isalpha())  # UCX logs there too


def share_of_a_core(side, seconds=0.4):
    process = psutil.Process(side.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


def test_ucx_sleeps_at_whichever_step_of_a_read_its_peer_freezes():
    """The two sides run in turn, so each meets a frozen peer at every step of UCX's greeting."""
    with Peer("ucx:tcp", SIZE) as source, Reader("ucx:tcp", source) as reader:
        source.freeze()
        reader.start_read()
        running, frozen = reader, source
        for _ in range(8):
            time.sleep(0.1)
            assert share_of_a_core(running) < 0.25
            running.freeze()
            frozen.thaw()
            running, frozen = frozen, running
        frozen.thaw()
        assert reader.answer() == "right"


@pytest.mark.parametrize("route", ["ucx:tcp", "tcp:tcp"])
def test_bytes_that_were_on_their_way_when_the_region_closed_are_not_trusted(route):
    narrow = {"UCX_TCP_SNDBUF": "32K", "UCX_TCP_RCVBUF": "32K"}  # so that replies wait in UCX
    with Peer(route, SIZE, env=narrow) as source, Reader(route, source, narrow) as reader:
        for _ in range(20):  # until every stream has been used
            reader.start_read()
            assert reader.answer() == "right"
        source.freeze()
        reader.start_read()
        time.sleep(0.3)
        reader.freeze()
        source.thaw()
        time.sleep(0.3)
        source.close_region()
        reader.thaw()
        assert reader.answer() == "failed"
