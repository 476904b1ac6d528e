"""The cache's tiers and its controller, in real vLLM."""

import pytest

from tests.e2e.processes import Up
from tests.engines.vllm.servers import SIZES, SMALL, SPAWNING, START_S, counting, greedy, vllm
from tests.models import random_prompt
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)

PROMPT = random_prompt(800, 0)


def test_a_lone_vllm_reuses_a_prefix_after_a_restart_and_so_does_a_second(model, tmp_path):
    def lone(*more):
        return vllm(model, "kv_both", *more, disk_cache=str(tmp_path))

    with lone() as first:
        with counting(first.wait_until_healthy().url, transferred=0, computed=800):
            expected = greedy(first, PROMPT)
        eventually(lambda: len(list(tmp_path.rglob("kv-*"))) == 3)
        first.process.terminate()
    with lone() as restarted, lone("--tensor-parallel-size", 2) as second:
        with counting(restarted.wait_until_healthy().url, transferred=768, computed=32):
            assert greedy(restarted, PROMPT) == expected
        with counting(second.wait_until_healthy().url, transferred=768, computed=32):
            assert greedy(second, PROMPT) == expected

        for path in tmp_path.rglob("kv-*"):
            path.unlink()
        expected = greedy(second, other := random_prompt(800, 1))
        eventually(lambda: len(list(tmp_path.rglob("kv-*"))) == 3)
        for path in tmp_path.rglob("kv-*"):
            path.write_bytes(path.read_bytes()[:-100] + bytes(100))
        assert greedy(restarted, other) == expected
        assert "fails authentication" in restarted.output()
        assert "failed, because" not in restarted.output()


def test_the_controller_pins_compresses_moves_and_clears(model, tmp_path):
    def places():
        found = cluster.cache.lookup(tokens=PROMPT)["locations"]
        return {(place["worker"], place["tier"]): place["tokens"] for place in found}

    options = ["--engine", "vllm", *SIZES, "--kv-memory", "64MiB", "--disk-cache", tmp_path]
    with Up(model, *options, "--", *SMALL, env=SPAWNING, timeout=START_S) as cluster:
        expected = cluster.complete(PROMPT, cache_salt="afresh")[0]
        cluster.cache.pin(tokens=PROMPT, name="kept")
        for seed in range(10):
            cluster.complete(random_prompt(2000, 10 + seed), 1)
        assert places()["prefill-0", "pool"] == 768
        cluster.cache.unpin(name="kept")
        cluster.cache.compress(tokens=PROMPT, tier="disk")
        for tier in ("pool", "host"):
            cluster.cache.clear(tier=tier, all=True)
        assert places() == {(None, "disk"): 768}

        tokens, receipt, _ = cluster.complete(PROMPT)
        assert (tokens, receipt["hits"], receipt["fallbacks"]) == (expected, {"disk": 768}, [])
        cluster.wait_until_idle()
        decoder = cluster.workers()["decode-0"]["url"]
        for worker, tier in ((None, "disk"), ("decode-0", "pool"), (None, "host")):
            cluster.cache.clear(worker=worker, tier=tier, all=True)
        with counting(decoder, transferred=768, computed=0):
            cluster.cache.move(
                tokens=PROMPT, worker="prefill-0", to_worker="decode-0", to_tier="host"
            )
        assert ("prefill-0", "pool") not in places() and places()["decode-0", "host"] == 768
        cluster.cache.clear(all=True)
        assert cluster.complete(PROMPT)[2] == 0
