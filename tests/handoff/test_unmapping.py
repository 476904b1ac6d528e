"""An idle reader lets go of a rank's pool as soon as the rank's agent closes, or it dies."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kvfabric import HandoffError, KVAgent
from kvfabric.transports import allocate
from tests.handoff.test_on_gpu import BLOCK_BYTES, BLOCKS, gpu_layer
from tests.support import eventually
from tests.transports.gpu import emulated

OPTIONS = {"block_axis": 0, "transport": "cuda,shm"}


def layer_in(memory, gpu=0):
    if memory == "host":
        return allocate(BLOCKS * BLOCK_BYTES).reshape(BLOCKS, BLOCK_BYTES)
    return gpu_layer(memory, gpu)


def serve_as_a_rank(memory):
    with KVAgent([layer_in(memory)], **OPTIONS) as rank:
        print(rank.handshake.hex(), flush=True)
        sys.stdin.readline()
    sys.stdin.read()


@contextlib.contextmanager
def rank_and_leader(memory):
    """The leader outlives its rank, as a sleeping vLLM's scheduler does, and goes on answering."""
    command = [sys.executable, "-m", __name__, memory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        try:
            with KVAgent.for_ranks([bytes.fromhex(rank.stdout.readline().decode())]) as leader:
                yield rank, leader
        finally:
            rank.kill()


def hand_over(leader, reader):
    offer = leader.offer([1, 2])
    offer.ready()
    return reader.load(offer.ticket, [0, 3]).wait(timeout=30)


def mappings():
    files = Path("/proc/self/maps").read_text().splitlines()
    return emulated.probe().mappings + sum(" r--s " in line and "memfd" in line for line in files)


@pytest.mark.parametrize(
    ("theirs", "ours", "lane", "end"),
    [
        ("file", "legacy", "cuda-ipc", "closes"),
        ("legacy", "legacy", "cuda-ipc", "dies"),
        ("host", "legacy", "mapped", "dies"),
        ("host", "private host", "mapped", "closes"),
    ],
)
def test_an_idle_reader_unmaps_the_pool_of_a_rank_that_has_gone(theirs, ours, lane, end):
    is_on_host = ours == "private host"
    layer = np.zeros((BLOCKS, BLOCK_BYTES), np.uint8) if is_on_host else layer_in(ours, gpu=1)
    with rank_and_leader(theirs) as (rank, leader), KVAgent([layer], **OPTIONS) as reader:
        before = mappings()
        assert hand_over(leader, reader).lane == lane
        assert mappings() > before
        if end == "closes":
            rank.stdin.write(b"close\n")
            rank.stdin.flush()
        else:
            rank.kill()
        eventually(lambda: mappings() <= before, timeout=5)
        with pytest.raises(HandoffError, match="the peer has gone"):
            hand_over(leader, reader)


if __name__ == "__main__":
    serve_as_a_rank(sys.argv[1])
