"""vLLM's pools on two Ray nodes. It needs namespaces, so scripts/test-vllm runs it by itself."""

import pytest

from tests.chaos.network import GATEWAY, Network
from tests.chaos.ray_nodes import ENV, ON_RAY, head_node, node_for_prefill
from tests.e2e.processes import Up
from tests.engines.vllm.servers import SIZES, SMALL, START_S, counting
from tests.models import random_prompt, reference_tokens


@pytest.mark.timeout(900)
def test_the_kv_crosses_between_the_nodes_and_a_lost_one_costs_no_error(model):
    options = ["--engine=vllm", "--transport=ucx:tcp", *SIZES, "--kv-memory=64MiB", "--", *SMALL]
    first, second = random_prompt(300, 0), random_prompt(300, 1)
    with (
        Network() as network,
        head_node(),
        node_for_prefill(host := network.host()) as node,
        Up(model, *ON_RAY, *options, env=ENV, timeout=START_S) as cluster,
    ):
        workers = cluster.workers()
        assert host.address in workers["prefill-0"]["url"] and GATEWAY in workers["decode-0"]["url"]
        with counting(workers["decode-0"]["url"], transferred=300, computed=0):
            tokens, receipt, _ = cluster.complete(first)
        assert (tokens, receipt["lane"]) == (reference_tokens(model, first, 8), "tcp")
        node.lose()
        tokens, receipt, _ = cluster.complete(second)
        assert (tokens, receipt["recomputed_tokens"]) == (reference_tokens(model, second, 8), 300)
