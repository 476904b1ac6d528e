"""Two prefill and two decode workers behind a router."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.models import random_prompt, reference_tokens
from tests.support import eventually, kvfabric

TOKEN_BYTES = 768


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 18, 31, 32, 33, 34, 255, 256, 257, 258, 513])
def test_greedy_tokens_are_those_of_transformers_around_block_boundaries(cluster, length):
    prompt = random_prompt(length, length)
    tokens, receipt, _ = cluster.complete(prompt, 20)
    assert tokens == reference_tokens(cluster.model, prompt, 20)
    assert receipt["bytes"] == (length - 1) * TOKEN_BYTES
    assert (receipt["recomputed_tokens"], receipt["fallbacks"]) == (1, [])


def test_eight_requests_at_once_spread_over_the_pools(cluster):
    prompts = [random_prompt(600 + 7 * seed, 1000 + seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda prompt: cluster.complete(prompt, 40), prompts))
    for prompt, (tokens, receipt, _) in zip(prompts, results, strict=True):
        assert tokens == reference_tokens(cluster.model, prompt, 40)
        assert (receipt["transport"], receipt["lane"]) == ("ucx", "tcp")
        assert receipt["transferred_tokens"] == len(prompt) - 1
    assert {r[role] for _, r, _ in results for role in ("prefill", "decode")} == {
        *cluster.workers()
    }
    cluster.wait_until_idle()


def test_a_shared_prefix_is_computed_and_moved_once(cluster):
    prefix = random_prompt(480, 2000)
    assert cluster.complete([*prefix, 1, 2])[2] == 0
    cluster.wait_until_idle()
    _, receipt, cached = cluster.complete([*prefix, 3, 4, 5])
    assert (cached, receipt["bytes"]) == (480, 2 * TOKEN_BYTES)
    assert cluster.complete([*prefix, 3, 4, 5], cache_salt="mine")[2] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks(cluster, stream):
    def abandoned():
        lines = cluster.http.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith('kvfabric_responses_total{status="499')]

    before = abandoned()
    with cluster.unread_request(prompt="hi", max_tokens=1000, ignore_eos=True, stream=stream):
        eventually(lambda: any(worker["requests"] for worker in cluster.workers().values()))
    eventually(lambda: abandoned() != before)
    cluster.wait_until_idle()


def test_status_shows_blocks_that_add_up(cluster):
    workers = json.loads(kvfabric("status", "--url", cluster.url, "--json").stdout)["workers"]
    assert [worker["role"] for worker in workers] == ["decode", "decode", "prefill", "prefill"]
    for blocks in (worker["blocks"] for worker in workers):
        assert blocks["free"] + blocks["cached"] + blocks["in_use"] == blocks["total"]
    assert "prefill-1" in kvfabric("status", env={"KVFABRIC_URL": cluster.url}).stdout


def test_everything_listens_on_loopback(cluster):
    processes = psutil.Process(cluster.process.pid).children()
    sockets = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
