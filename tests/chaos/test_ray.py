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


def running_on(node, word):
    """Lists the node's processes that have this argument."""
    return [each for each in node.family() if is_ours(each) and word in each.cmdline()]


@pytest.mark.timeout(600)
def test_pools_on_two_nodes_scale_and_outlive_the_loss_of_one(network, tiny_model):
    def ask(seed):
        tokens, receipt, _ = cluster.complete(prompt := random_prompt(100, seed))
        assert tokens == reference_tokens(tiny_model, prompt, 8)
        return receipt

    def owners():
        tiers = {name: worker["tiers"] for name, worker in cluster.workers().items()}
        return {name: each["host"]["owner"] for name, each in tiers.items() if "host" in each}

    with contextlib.ExitStack() as running:
        first = running.enter_context(head_node())
        second = running.enter_context(node_for_prefill(host := network.host()))
        flags = *ON_RAY, "--transport=ucx:tcp", "--host-cache=64MiB"
        cluster = running.enter_context(Up(tiny_model, *flags, env=ENV))
        nodes = {name: w["address"].partition(":")[0] for name, w in cluster.workers().items()}
        assert nodes == {"prefill-0": host.address, "decode-0": GATEWAY}
        assert (ask(0)["lane"], ask(1)["transferred_tokens"]) == ("tcp", 99)

        # Each node has a cache of its own, which outlives a worker and is itself restarted.
        before = owners()
        assert len(set(before.values()) - {""}) == 2
        cluster.complete(kept := random_prompt(300, 9))
        on_host = {"tokens": kept, "worker": "prefill-0", "tier": "host"}
        eventually(lambda: cluster.cache.lookup(**on_host)["cached_tokens"])
        (worker,), (cache,) = running_on(second, "worker"), running_on(first, "serve")
        worker.kill()
        cache.kill()
        cluster.wait_for("decode-0")
        eventually(lambda: len(owners()) == 2 and owners() != before, 120)
        assert owners()["prefill-0"] == before["prefill-0"]
        assert cluster.cache.lookup(**on_host)["cached_tokens"] == 256

        assert kvfabric("scale", "--url", cluster.url, "--decode", 2).returncode == 0
        assert set(cluster.workers()) == {"prefill-0", "decode-0", "decode-1"}
        eventually(lambda: owners().get("decode-1") == owners()["decode-0"])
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
        assert owners()["prefill-0"] not in ("", before["prefill-0"], owners()["decode-0"])

        ours = [p for p in first.family() + third.family() if is_ours(p)]
        assert len(ours) == 5 and SECRET not in cluster.output()
        cluster.process.kill()
        eventually(lambda: all(map(is_gone, ours)), 60)
