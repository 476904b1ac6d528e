import contextlib

import psutil
import pytest

from tests.cache.entries import SECRET
from tests.chaos.network import GATEWAY
from tests.chaos.ray_nodes import ENV, ON_RAY, head_node, node_for_prefill
from tests.e2e.processes import Up, is_gone
from tests.models import random_prompt, reference_tokens
from tests.support import eventually, kvfabric


def is_ours(process):
    with contextlib.suppress(psutil.NoSuchProcess):  # Ray's idle workers come and go
        return "kvfabric" in process.cmdline()


@pytest.mark.timeout(600)
def test_pools_on_two_nodes_scale_and_outlive_the_loss_of_one(network, tiny_model):
    def ask(seed):
        tokens, receipt, _ = cluster.complete(prompt := random_prompt(100, seed))
        assert tokens == reference_tokens(tiny_model, prompt, 8)
        return receipt

    with contextlib.ExitStack() as running:
        first = running.enter_context(head_node())
        second = running.enter_context(node_for_prefill(host := network.host()))
        cluster = running.enter_context(Up(tiny_model, *ON_RAY, "--transport=ucx:tcp", env=ENV))
        nodes = {name: w["address"].partition(":")[0] for name, w in cluster.workers().items()}
        assert nodes == {"prefill-0": host.address, "decode-0": GATEWAY}
        assert (ask(0)["lane"], ask(1)["transferred_tokens"]) == ("tcp", 99)

        assert kvfabric("scale", "--url", cluster.url, "--decode", 2).returncode == 0
        assert set(cluster.workers()) == {"prefill-0", "decode-0", "decode-1"}
        assert kvfabric("drain", "decode-1", "--url", cluster.url).returncode == 0
        assert kvfabric("scale", "--url", cluster.url, "--decode", 2).returncode == 0
        assert set(cluster.workers()) == {"prefill-0", "decode-0", "decode-2"}
        assert kvfabric("scale", "--url", cluster.url, "--decode", 1).returncode == 0

        second.lose()
        assert ask(2)["recomputed_tokens"] == 100
        cluster.wait_for("decode-0")
        third = running.enter_context(node_for_prefill(host := network.host()))
        cluster.wait_for("prefill-0", "decode-0")
        assert cluster.workers()["prefill-0"]["address"].startswith(host.address)
        assert ask(3)["transferred_tokens"] == 99

        ours = [p for p in first.family() + third.family() if is_ours(p)]
        assert len(ours) == 3 and SECRET not in cluster.output()
        cluster.process.kill()
        eventually(lambda: all(map(is_gone, ours)), 60)
