"""Agents in processes of their own: the example engine, and peers that exit or die."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kvfabric
from kvfabric import HandoffError, KVAgent
from tests.support import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "engine.py"
PRODUCER = """
import numpy as np
from kvfabric import KVAgent
agent = KVAgent(np.full((80, 4, 1024), 7, np.uint8), block_axis=0, transport={transport!r})
offer = agent.offer([2, 3])
for layer in range({layers}):
    offer.ready(layer)
print(offer.ticket.hex(), flush=True)
print(offer.wait())
"""
CONSUMER = """
import numpy as np
from kvfabric import KVAgent
load = KVAgent(np.zeros((80, 4, 1024), np.uint8), block_axis=0).load({ticket!r}, [0, 1])
print("asking", flush=True)
print(load.offered.result(), flush=True)
load.wait()
"""


def python(source):
    return subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE, text=True)


def test_the_example_streams_80_layers_and_frees_its_blocks_when_told():
    output = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True)
    assert "80 of 80 layers are right" in output.stdout
    assert f"{80 * 2 * 100 * 8 * 64 * 2} bytes came" in output.stdout
    assert int(re.search(r"began (-?\d+) ms before", output.stdout)[1]) > 0
    assert "the offer was read; 32 blocks are free" in output.stdout


def test_the_example_is_short_and_uses_public_names_only():
    source = EXAMPLE.read_text()
    nodes = list(ast.walk(ast.parse(source)))
    ours = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("kvfabric")]
    assert [node.module for node in ours] == ["kvfabric"]
    assert {name.name for name in ours[0].names} <= set(kvfabric.__all__)
    assert not [n.attr for n in nodes if isinstance(n, ast.Attribute) and n.attr.startswith("_")]
    assert len(source.splitlines()) < 100


@pytest.mark.parametrize("transport", ["auto", "tcp", "ucx"])
def test_a_killed_producer_raises_in_the_reader(transport):
    ours = np.zeros((80, 4, 1024), np.uint8)
    with (
        python(PRODUCER.format(transport=transport, layers=40)) as producer,
        KVAgent(ours, block_axis=0, transport=transport) as agent,
    ):
        try:
            load = agent.load(bytes.fromhex(producer.stdout.readline()), [0, 1])
            eventually(lambda: ours[:40, :2].all())
        finally:
            producer.kill()
        with pytest.raises(HandoffError, match="has not answered"):
            load.wait(timeout=30)
    assert not ours[40:].any()


def test_a_producer_that_exits_as_soon_as_it_is_told_still_confirms_the_read():
    ours = np.zeros((80, 4, 1024), np.uint8)
    with python(PRODUCER.format(transport="auto", layers=80)) as producer:
        with KVAgent(ours, block_axis=0) as agent:
            agent.load(bytes.fromhex(producer.stdout.readline()), [0, 1]).wait(timeout=30)
        assert (producer.stdout.read(), producer.wait(30)) == ("read\n", 0)
    assert ours[:, :2].all()


def test_a_killed_reader_costs_the_producer_only_its_lease():
    with KVAgent(np.ones((80, 4, 1024), np.uint8), block_axis=0, lease_duration=1) as agent:
        with python(CONSUMER.format(ticket=agent.ticket("t"))) as consumer:
            offer = agent.offer(name="t")
            consumer.stdout.readline()
            offer.update([2, 3])
            consumer.stdout.readline()
            consumer.kill()
        assert offer.wait(timeout=30) == "lapsed"
