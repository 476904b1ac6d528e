"""Tiers and peers' prefixes with windows, recurrent state and a drafter, byte for byte."""

import asyncio
import contextlib
import random

import numpy as np
import pytest
import vllm

from kvfabric.base.errors import UsageError
from kvfabric.control.routing import Manage, Prompt
from kvfabric.kv.keys import block_keys, hint_of
from kvfabric.scheduler import Worker
from kvfabric.scheduler.policies import policy_named
from kvfabric.scheduler.scheduler import Hints, Scheduler
from tests.engines.vllm.hybrid import HybridEngine
from tests.engines.vllm.stepped import run
from tests.engines.vllm.test_scheduler import answer_to, fetching, finish, prompt_of, streamed
from tests.models import save_tiny_model
from tests.support import until

SHAPES = ["fwfw", "wwwf", "wwww", "fcfc", "fsss", "ssss", "fwsf"]
HOST = {"host_cache": "4MiB"}


@pytest.fixture
def make(model):
    with contextlib.ExitStack() as stack:

        def make(layers, role="kv_both", **options):
            engine = HybridEngine(model, role, layers, **options)
            return stack.enter_context(contextlib.closing(engine))

        yield make


def settle(engine):
    """Step until all is saved and listed."""
    run([engine], lambda: not engine.scheduler.has_requests())
    engine.worker.loop.run(engine.worker.cache.flush())
    assert not engine.blocks_in_use


def computed(engine, prompt, count=3, params=None, peers=()):
    """Run a prompt, whose answer must be right, and return how much of it was computed."""
    request = engine.add(prompt, count, params)
    run([*peers, engine], request.is_finished)
    settle(engine)
    assert list(request.output_token_ids) == answer_to(prompt, count)
    return engine.computed[request.request_id] - count + 1


def empty_pool(engine):
    assert engine.scheduler.reset_prefix_cache()
    for cache in (cache for rank in engine.caches for cache in rank.values()):
        cache.zero_()
    computed(engine, [1])  # The events come with a step.


def expected_by_router(engine, prompt):
    """Return the cached tokens that placement expects from the worker's own reports."""

    async def report():
        for tier in engine.worker.cache.tiers.values():
            await tier.catch_up()
        return engine.worker.events.everything()

    info, scheduler = engine.worker.info, Scheduler(policy_named("cost"))
    sizes = {"block_tokens": info.block_tokens, "has_checkpoints": info.has_checkpoints}
    scheduler.join(Worker(id="it", role="both", **sizes))
    for tier, change in engine.worker.loop.run(report()).items():
        scheduler.hold("it", tier, np.frombuffer(change.added, "<i8").tolist(), [])

    def hints(size):
        return [*map(hint_of, block_keys(info.scope.root(), prompt, size, info.scope.lookahead))]

    blocks, chunk = {info.block_tokens: hints(info.block_tokens)}, info.chunk_tokens
    decision = scheduler.place("job", len(prompt), 1, Hints(blocks, hints(chunk), chunk))
    return decision.estimate.cached_tokens


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layers", SHAPES)
def test_a_tier_serves_the_same_prompt_and_a_longer_one(make, layers, overlap):
    engine = make(layers, overlap=overlap, **HOST)
    prompt = prompt_of(200)
    assert computed(engine, prompt) == 200
    for again in (prompt, prompt + prompt_of(20, 1)):
        empty_pool(engine)
        assert expected_by_router(engine, again) == 192
        assert computed(engine, again) == len(again) - 192


@pytest.mark.parametrize("layers", SHAPES)
def test_a_prefix_that_two_prompts_share_is_saved_for_a_third(make, layers):
    engine = make(layers, step_tokens=200, **HOST)
    shared = prompt_of(165)
    for seed in (1, 2):
        computed(engine, shared + prompt_of(70, seed))
        empty_pool(engine)
    third = shared + prompt_of(70, 3)
    assert expected_by_router(engine, third) == 160
    assert computed(engine, third) == 235 - 160


def test_windows_are_saved_along_a_prompt_and_only_the_last_is_loaded(make):
    engine = make("fwfw", **HOST)
    counters = engine.worker.cache.tiers["host"].store.counters
    computed(engine, prompt := prompt_of(250))
    empty_pool(engine)
    assert computed(engine, prompt[:150] + prompt_of(10, 1)) == 160 - 128
    assert counters["hits"] == 4 + 2  # A window of 48 tokens has two pieces.


@pytest.mark.parametrize("layers", ["fwfw", "wwww", "fcfc"])
def test_a_folder_serves_windows_to_an_engine_with_other_ranks(make, layers, tmp_path):
    folder = {"disk_cache": str(tmp_path), "block": 32, "kernel_block": 16}
    first, second = make(layers, ranks=2, **folder), make(layers, **folder)
    computed(first, prompt := prompt_of(170))
    assert computed(second, prompt) == 10


@pytest.mark.parametrize("layers", ["fwfw", "fsss"])
def test_any_one_entry_that_is_lost_is_computed_and_saved_again(make, layers, tmp_path):
    engine = make(layers, ranks=2, disk_cache=str(tmp_path))
    computed(engine, prompt := prompt_of(70))
    for path in sorted(tmp_path.rglob("kv-*")):
        empty_pool(engine)
        path.unlink()
        computed(engine, prompt)
        empty_pool(engine)
        assert computed(engine, prompt) == 6


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layers", SHAPES)
def test_a_peer_lends_up_to_its_last_checkpoint(make, layers, overlap):
    peer, engine = make(layers, overlap=overlap, id="peer"), make(layers, overlap=overlap)
    computed(peer, prompt := prompt_of(180))
    longer = prompt + prompt_of(50, 1)
    assert expected_by_router(peer, longer) == 176
    assert computed(engine, longer, params=fetching(peer, longer[:-1]), peers=[peer]) == 230 - 176
    settle(peer)


@pytest.mark.parametrize("layers", ["fwfw", "fsss"])
def test_a_prefill_worker_takes_no_prefix_that_leaves_it_nothing_to_run(make, layers):
    peer, prefiller = make(layers, id="peer"), make(layers, "kv_producer")
    computed(peer, prompt := prompt_of(97))
    request = prefiller.add(prompt, params={"do_remote_decode": True} | fetching(peer, prompt[:96]))
    run([peer, prefiller], request.is_finished)
    assert prefiller.computed[request.request_id] == 96
    settle(peer)


@pytest.mark.skipif(vllm.__version__ < "0.35", reason="0.34 keeps no state of a finished answer")
def test_a_state_that_decoding_has_reached_is_saved_and_lent(make):
    peer, engine = make("fsss", id="peer", **HOST), make("fsss")
    computed(peer, prompt := prompt_of(50), 40)
    turn = prompt + answer_to(prompt, 40) + prompt_of(10, 1)
    assert computed(engine, turn, params=fetching(peer, turn[:-1]), peers=[peer]) == 100 - 80
    settle(peer)
    empty_pool(peer)
    assert computed(peer, turn) == 100 - 80


@pytest.mark.parametrize("layers", ["fwfw", "fsss"])
def test_a_prefill_worker_hands_over_what_it_has_loaded_from_a_tier(make, layers):
    engines = prefiller, decoder = make(layers, "kv_producer", **HOST), make(layers, "kv_consumer")
    prompt = prompt_of(200)
    for job, expected in (("first", 199), ("second", 7)):
        theirs, ours = streamed(prefiller, decoder, prompt, job=job)
        finish(engines, ours, prompt, computed=1)
        assert prefiller.computed[theirs.request_id] == expected
        for engine in engines:
            settle(engine)
            empty_pool(engine)


@pytest.mark.parametrize("layers", SHAPES)
def test_a_crowded_pool_and_a_small_tier_stay_right_and_leak_nothing(make, layers):
    blocks = 16 if layers == "ssss" else 60  # A state takes one block, however long its prompt.
    engine = make(layers, blocks=blocks, overlap=True, host_cache="96KiB")
    rng, stems = random.Random(layers), [prompt_of(200, seed) for seed in range(3)]
    requests = {}
    for turn in range(30):
        prompt = rng.choice(stems)[: rng.randrange(1, 200)] + prompt_of(rng.randrange(20), turn)
        requests[engine.add(prompt, rng.randrange(1, 30))] = prompt
        for _ in range(rng.randrange(12)):
            run([engine], iter([False, True]).__next__)
    settle(engine)
    for request, prompt in requests.items():
        assert list(request.output_token_ids) == answer_to(prompt, request.max_tokens)
    assert engine.worker.cache.tiers["host"].store.counters["hits"]
    empty_pool(engine)
    engine.worker.loop.run(asyncio.sleep(0))
    assert not (engine.worker.catalog.labels or engine.worker.catalog.checkpoints)


@pytest.mark.parametrize("layers", ["ffff", "fwfw", "ssss"])
def test_the_disk_makes_up_for_any_entry_that_host_memory_loses_after_the_search(
    make, layers, tmp_path
):
    engine, prompt = make(layers, **HOST, disk_cache=str(tmp_path), recompute=False), prompt_of(129)
    computed(engine, prompt, 1)
    empty_pool(engine)
    expected, find = computed(engine, prompt, 1), engine.worker.cache.find

    async def find_and_lose(*arguments):
        found = await find(*arguments)
        found.watch = None
        runs = [*found.loading.runs, *filter(None, [found.loading._checkpoint])]
        names = [entry.name for run in runs for entry in run.entries]
        engine.worker.cache.tiers["host"].store.delete([names[lost]])
        return found

    engine.worker.cache.find = find_and_lose
    for lost in 0, 1, -1:  # noqa: B007
        empty_pool(engine)
        assert computed(engine, prompt, 1) == expected < 129
    assert engine.worker.cache.tiers["disk"].counters["hits"]


def manage(engine, action, tier=None, prompt=None, **more):
    """Run one of the controller's jobs, and the prefills that the worker posts to its server."""
    posted = []

    async def complete(body):
        posted.append(body)
        await until(lambda: body.get("name") in engine.replies)

    def has_ended():
        while posted:
            body = posted.pop()
            body["name"] = engine.add(body["prompt"], 1, body["kv_transfer_params"]).request_id
        return job.done()

    engine.side.adapter.server.complete = complete
    fields = {"tier": tier, "prompt": prompt and Prompt(prompt)} | more
    job = engine.worker.loop.submit(engine.worker.admin.handle(Manage("", action, **fields)))
    run([engine], has_ended)
    return job.result()


@pytest.mark.parametrize(("layers", "drafts"), [("fwfw", 0), ("wwww", 0), ("fsss", 0), ("ffff", 1)])
def test_the_controller_pins_lists_compresses_and_clears(make, model, layers, drafts, tmp_path):
    def places():
        return {row["tier"]: row["tokens"] for row in manage(engine, "lookup", None, prompt)}

    engine = make(layers, disk_cache=str(tmp_path), drafter=drafts and model, **HOST)
    prompt = prompt_of(96 + drafts)
    for tier in ("disk", "pool"):
        (pin,) = manage(engine, "pin", tier, prompt, name="kept")
        assert pin["tokens"] == 96
    for seed in range(1, 12):
        run([engine], engine.add(prompt_of(250, seed)).is_finished)
    assert [pin["held_tokens"] for pin in manage(engine, "pins")] == [96, 96]
    manage(engine, "clear")
    assert places() == {"pool": 96, "disk": 96}
    (listed,) = manage(engine, "list", "disk")
    assert manage(engine, "resolve", "disk", key=listed["key"])[0]["prompt"].tokens == prompt

    assert len(manage(engine, "unpin", None, prompt)) == 2
    manage(engine, "compress", "disk", prompt, codec="lossless")
    manage(engine, "copy", "host", prompt)
    for tier in ("pool", "disk"):
        assert manage(engine, "clear", tier, prompt)[0]["tokens"] == 96
    assert places() == {"host": 96} and not list(tmp_path.rglob("kv-*"))
    assert computed(engine, prompt + prompt_of(5, 1)) == 5 + drafts
    assert engine.worker.cache.tiers["host"].store.counters["hits"]


def test_recurrent_state_without_prefix_caching_is_refused_a_shared_tier(make, tmp_path):
    with pytest.raises(UsageError, match=r"disk tier.*--enable-prefix-caching"):
        make("fsss", caches_prefixes=False, disk_cache=str(tmp_path))


@pytest.mark.parametrize("layers", ["ffff", "fwfw", "sssf"])
def test_a_drafters_kv_serves_only_prompts_that_go_on_with_the_same_token(make, model, layers):
    peer = make(layers, drafter=model, id="peer", ranks=2, **HOST)
    engine = make(layers, drafter=model, ranks=2)
    computed(peer, prompt := prompt_of(70))
    same, other = [*prompt[:65], 1, 2], [*prompt[:64], prompt[64] + 1, 1, 2]
    assert computed(engine, same, params=fetching(peer, same[:65]), peers=[peer]) == 3
    settle(peer)
    empty_pool(peer)
    assert expected_by_router(peer, same) == 64
    assert computed(peer, same) == 3
    empty_pool(peer)
    expected = expected_by_router(peer, other)
    assert computed(peer, other) == 67 - expected > 3


def test_nothing_is_saved_or_lent_before_the_drafter_has_run(make, model):
    engine = make("ffff", drafter=model, step_tokens=200, **HOST)
    store = engine.worker.cache.tiers["host"].store
    engine.is_drafter_stuck = True
    run([engine], engine.add(prompt := prompt_of(100)).is_finished)
    for _ in range(50):
        run([engine], iter([False, True]).__next__)
    assert (store.index.state().entries, engine.worker.catalog.labels) == (0, {})
    engine.is_drafter_stuck = False
    settle(engine)
    assert expected_by_router(engine, prompt) == 96
    empty_pool(engine)
    assert computed(engine, prompt) == 4


def test_another_drafter_does_not_take_the_entries(make, model, tmp_path):
    other = save_tiny_model(tmp_path / "drafter", seed=1)
    prompt, folder = prompt_of(100), str(tmp_path / "kv")
    engines = [make("ffff", drafter=each, disk_cache=folder) for each in (model, other, model)]
    assert [computed(engine, prompt) for engine in engines] == [100, 100, 4]
