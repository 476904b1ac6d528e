"""Data, pipeline and tensor parallelism."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.vllm.conftest import SHAPE
from tests.engines.vllm.servers import counting, greedy, metric, vllm
from tests.engines.vllm.shapes.fleet import Fleet
from tests.models import random_prompt, save_tiny_model
from tests.support import eventually

pytestmark = pytest.mark.timeout(1200)


RANKS = ["-dp=2", "--worker-extension-cls=tests.engines.vllm.shapes.collectives.Extension"]
RANKS_ENV = {
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Once this is set at all, ranks may share a NUMA node.
    "PYTHONPATH": os.pathsep.join(sys.path),
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mixtral", EXPERTS)])
def test_each_data_parallel_rank_is_a_worker(tmp_path, kind, settings):
    model = save_tiny_model(tmp_path, kind, **SHAPE | settings)
    with vllm(model) as plain, Fleet(model) as fleet:
        fleet.add("p", "kv_producer", *RANKS, "--api-server-count=1", env=RANKS_ENV)
        decoders = fleet.add("d", "kv_consumer", *RANKS, env=RANKS_ENV)  # It has two API servers.
        fleet.wait_for("p-dp0", "p-dp1", "d-dp0", "d-dp1")
        plain.wait_until_healthy()
        prompts = [random_prompt(400, seed) for seed in range(8)]
        with counting(decoders.url, transferred=3200, computed=0), ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(fleet.complete, prompts))
        assert [tokens for tokens, _, _ in answers] == [greedy(plain, each) for each in prompts]
        receipts = [receipt for _, receipt, _ in answers]
        assert {receipt["prefill"] for receipt in receipts} == {"p-dp0", "p-dp1"}
        for rank in "01":
            served = sum(receipt["decode"] == f"d-dp{rank}" for receipt in receipts)
            assert 0 < served == metric(decoders.url, "vllm:request_success_total", engine=rank)

        # A pin is a request to the worker's own server, which must reach that very rank.
        for name in ("p-dp0", "p-dp1"):
            body = {"tokens": random_prompt(256, 9), "worker": name}
            (pin,) = fleet.http.post("/cache/pin", json=body).raise_for_status().json()["pins"]
            assert (pin["worker"], pin["held_tokens"]) == (name, 256)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("-pp=2", "-tp=2"), ("-tp=2", "-pp=2"), ("-pp=3", "-pp=2")],
)
def test_the_pools_may_be_split_differently(model, plain, tmp_path, theirs, ours):
    with Fleet(model) as fleet:
        fleet.add("p", "kv_producer", theirs, disk_cache=str(tmp_path), chunk_tokens=128)
        fleet.add("d", "kv_consumer", ours, disk_cache=str(tmp_path), chunk_tokens=128)
        fleet.wait_for("p", "d")
        receipt = fleet.check_handoff(plain, random_prompt(1000, 0))
        assert receipt["bytes"] == 1024 * 4 * 2 * 2 * 64 * 4

        # What one pool has stored, the other reads from the tier.
        prompt = random_prompt(520, 1)
        greedy(fleet.servers["p"], prompt)
        eventually(
            lambda: fleet.cache.lookup(tokens=prompt, tier="disk")["cached_tokens"] == 512, 30
        )
        with counting(fleet.servers["d"].url, transferred=512, computed=8):
            assert greedy(fleet.servers["d"], prompt) == greedy(plain, prompt)
