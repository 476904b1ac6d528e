"""What a watcher of the network between two hosts sees. With `tcp` it must find what it seeks."""

import os
import subprocess
import sys

import pytest

from tests.cache.entries import SECRET
from tests.chaos import agent
from tests.chaos.checkable import expected_tokens, kv_of
from tests.chaos.network import Capture
from tests.chaos.rig import Rig
from tests.models import random_prompt
from tests.transports.gpu import emulated
from tests.transports.peer import listeners_in

ON_OTHER_HOSTS = {"KVFABRIC_SECRET": SECRET, "UCX_TLS": "^cma,cuda_ipc"}
"""The namespaces share a kernel, through which UCX could read without the network."""


def share_seen(kv, packets):
    """Samples of 16 bytes. A few may lie across two packets."""
    data = kv.tobytes()
    samples = [data[at : at + 16] for at in range(0, len(data), 4096)]
    return sum(sample in packets for sample in samples) / len(samples)


def start_agent(host, number, transport, *arguments):
    command = [sys.executable, "-m", agent.__name__, transport, host.address, *arguments]
    rack = (7, 1) if "emulated-fabric" in arguments else (0, 0)
    env = os.environ | ON_OTHER_HOSTS | emulated.host_variable(number, *rack)
    return subprocess.Popen(host.prefix + command, stdout=subprocess.PIPE, text=True, env=env)


@pytest.mark.parametrize(
    ("transport", "memory", "lane"),
    [
        ("auto", "private", "tcp-encrypted"),
        ("auto", "emulated", "tcp-encrypted"),
        ("auto", "emulated-fabric", "nvlink"),
        ("tcp", "private", "tcp"),
    ],
)
def test_with_a_secret_agents_show_no_kv_and_no_token_unless_tcp_is_named(
    network, transport, memory, lane
):
    if memory.startswith("emulated") and emulated.WHY_NOT:
        pytest.skip(emulated.WHY_NOT)
    one, other = network.host(), network.host()
    capture = Capture(one)
    with start_agent(one, 0, transport, memory) as source:
        descriptor, ticket = (source.stdout.readline().strip() for _ in range(2))
        with start_agent(other, 1, transport, memory, ticket) as reader:
            assert reader.stdout.read().split()[1:] == [lane]
    packets = capture.stop()
    assert len(packets) > (1000 if lane == "nvlink" else agent.KV.size)
    secrets = {
        (name, address[name])
        for address in listeners_in(bytes.fromhex(descriptor))
        for name in ("token", "hidden_token", "key")
        if address[name]
    }
    seen = {name for name, value in [*secrets, ("offer", agent.KEY)] if value in packets}
    if transport == "tcp":
        assert seen == {"token"} and share_seen(agent.KV, packets) > 0.9
    else:
        assert (seen, share_seen(agent.KV, packets)) == (set(), 0)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_with_a_secret_workers_show_no_kv_unless_tcp_is_named(network, tiny_model, transport):
    prompt = random_prompt(600, 0)
    with Rig(network, tiny_model, KVFABRIC_TRANSPORT=transport, **ON_OTHER_HOSTS) as rig:
        capture = Capture(rig.start("prefill-0", "decode-0").nodes["decode-0"].host)
        tokens, receipt, _ = rig.complete(prompt, 4)
        packets = capture.stop()
    assert tokens == expected_tokens(prompt, 4) and len(packets) > receipt["bytes"] > 100_000
    seen = share_seen(kv_of(prompt), packets)
    if transport == "tcp":
        assert receipt["lane"] == "tcp" and seen > 0.9
    else:
        assert (receipt["lane"], seen) == ("tcp-encrypted", 0)
