"""Real Dynamo workers with our connector: a prefill and a decode worker, and two with a cache."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.cache.engines import Service
from tests.engines.dynamo.cluster import Frontend, Router, Worker, on_one_machine
from tests.engines.vllm.servers import SPAWNING, counting, greedy, metric
from tests.models import random_prompt
from tests.support import comes_to, eventually, free_port

pytestmark = pytest.mark.timeout(900)

TOKEN_BYTES = 4096
PROMPTS = [random_prompt(length, seed=length) for length in (5, 100, 600, 1500)]


def from_peers(worker):
    return metric(worker.url, "vllm:kvfabric_transfer_bytes_total")


@pytest.fixture(scope="module")
def host_cache():
    with Service("--host-cache=20MiB") as service:
        yield service.name


@pytest.fixture(scope="module")
def disaggregated(model, plain, host_cache, tmp_path_factory):
    """What a prefill and a decode worker have done. They leave `host_cache` filled."""
    env = on_one_machine(tmp_path_factory.mktemp("discovery"))
    mode = "--disaggregation-mode"
    with (
        Frontend(env) as frontend,
        Worker(
            model, env | SPAWNING, "kv_producer", mode, "prefill", cache_service=host_cache
        ) as prefiller,
        Worker(model, env, "kv_consumer", mode, "decode", cache_service="off") as decoder,
        ThreadPoolExecutor() as threads,
    ):
        frontend.wait_for_workers(prefiller, decoder)
        plain.wait_until_healthy()
        with counting(decoder.url, transferred=sum(map(len, PROMPTS)), computed=0):
            answers = [tokens for tokens, _ in threads.map(frontend.greedy, PROMPTS)]
        return SimpleNamespace(
            answers=answers,
            bytes=from_peers(decoder),
            failures=metric(decoder.url, "vllm:kvfabric_failed_loads_total"),
        )


def test_the_tokens_are_plain_vllms_and_the_kv_has_moved(disaggregated, plain):
    assert disaggregated.answers == [greedy(plain, prompt) for prompt in PROMPTS]
    assert disaggregated.bytes >= TOKEN_BYTES * sum(map(len, PROMPTS))
    assert disaggregated.failures == 0


@pytest.fixture(scope="module")
def cached(model, host_cache, disaggregated, tmp_path_factory):
    """Two workers that do both jobs. The first has the `host_cache`, and the second its own."""
    env = on_one_machine(tmp_path_factory.mktemp("discovery"))
    tiers = {"cache_service": host_cache}, {"cache_service": "off", "host_cache": "20MiB"}
    with contextlib.ExitStack() as stack:
        frontend = stack.enter_context(Frontend(env))
        workers = [
            stack.enter_context(Worker(model, env, "kv_both", peer_port=free_port(), **each))
            for each in tiers
        ]
        frontend.wait_for_workers(*workers)
        stack.enter_context(mock.patch.dict(os.environ, env))
        router = stack.enter_context(contextlib.closing(Router("dynamo.backend.generate")))
        # Neither has run a step, and one's host held this before it started.
        comes_to(lambda: list(router.scores(PROMPTS[-1]).values()), [(0, 1280)], 180)
        (workers[0].id,) = router.scores(PROMPTS[-1])
        (workers[1].id,) = eventually(lambda: router.worker_ids() - {workers[0].id})
        yield SimpleNamespace(frontend=frontend, router=router, workers=workers)


def leave_in_host_tier(cached, worker, prefix, salt=None):
    """Take a prefix that has just run out of the worker's pool."""
    comes_to(lambda: cached.router.scores(prefix, salt), {worker.id: (1024, 1024)})

    next_reset = 0

    def scores_after_a_reset():
        # vLLM refuses one while a save holds blocks, and Dynamo does not say so. A needless
        # second one would hide the tiers from the routers for a moment.
        nonlocal next_reset
        scores = cached.router.scores(prefix, salt)
        if scores == {worker.id: (1024, 1024)} and time.monotonic() > next_reset:
            worker.empty_pool()
            next_reset = time.monotonic() + 10
        return scores

    comes_to(scores_after_a_reset, {worker.id: (0, 1024)}, 180)
    time.sleep(1.5)  # The frontend has a router of its own, which we cannot watch.


@pytest.mark.parametrize(("number", "salt"), [(0, {}), (1, {"cache_salt": "pepper"})])
def test_a_prefix_in_one_host_tier_is_scored_routed_and_hit_until_it_is_evicted(
    cached, plain, number, salt
):
    worker, prefix = cached.workers[number], random_prompt(1030, seed=number)
    cached.frontend.greedy(prefix, backend_instance_id=worker.id, **salt)
    leave_in_host_tier(cached, worker, prefix, *salt.values())
    assert not cached.router.scores(prefix, "another salt")
    before = from_peers(worker)
    for seed in range(4):  # A router that saw nothing would choose at random.
        prompt = prefix + random_prompt(50, seed)
        with counting(worker.url, transferred=1024, computed=56):
            assert cached.frontend.greedy(prompt, **salt) == (greedy(plain, prompt), worker.id)
        leave_in_host_tier(cached, worker, prefix, *salt.values())
    assert from_peers(worker) == before

    for seed in range(12):  # These overfill the pool, and the tier four times.
        other = random_prompt(2000, 100 * (number + 1) + seed)
        cached.frontend.greedy(other, 1, backend_instance_id=worker.id)
    comes_to(lambda: cached.router.scores(prefix, *salt.values()), {})
    with counting(worker.url, transferred=0, computed=1030):
        cached.frontend.greedy(prefix, backend_instance_id=worker.id, **salt)


@pytest.mark.parametrize("number", [0, 1])
def test_a_worker_loads_the_prefix_from_the_peer_that_dynamo_names(cached, plain, number):
    lender, borrower = cached.workers[number], cached.workers[1 - number]
    prompt = random_prompt(1030, seed=10 + number)
    cached.frontend.greedy(prompt, backend_instance_id=lender.id)
    leave_in_host_tier(cached, lender, prompt)
    before = from_peers(borrower)
    with counting(borrower.url, transferred=1024, computed=6):
        tokens, _ = cached.frontend.greedy(prompt, backend_instance_id=borrower.id)
    assert tokens == greedy(plain, prompt)
    assert from_peers(borrower) - before == 1024 * TOKEN_BYTES
