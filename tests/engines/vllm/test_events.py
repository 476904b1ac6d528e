"""The tiers as KV events, through vLLM's real scheduler and its real publisher."""

import contextlib
import itertools
import tempfile
import time
from unittest import mock

import psutil
import pytest
from vllm.distributed.kv_events import BlockStored, EventPublisherFactory
from vllm.v1.engine.core import EngineCore

from kvfabric.control.routing import Manage, Prompt
from kvfabric.engines.vllm.events import tiers
from kvfabric.engines.vllm.identity.tags import salted
from kvfabric.engines.vllm.identity.weights import EngineScope
from kvfabric.engines.vllm.patches import failure_policy
from tests.cache.engines import Service
from tests.engines.vllm.adapters import train
from tests.engines.vllm.hybrid import HybridEngine
from tests.engines.vllm.stepped import run
from tests.engines.vllm.subscribing import Subscriber, hashing_on_a_thread  # noqa: F401
from tests.engines.vllm.test_scheduler import prompt_of
from tests.engines.vllm.test_weights import PROMPT, added, reused, settle, update
from tests.support import comes_to, eventually

EVERYWHERE = {"GPU": 96, "CPU": 96}
quickly = pytest.mark.usefixtures("hashing_on_a_thread")


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def subscribe(stack):
    return lambda engine: stack.enter_context(contextlib.closing(Subscriber(engine.endpoint)))


@pytest.fixture
def start(model, stack, subscribe):
    """`heard` is a subscriber that has been there since the engine's start."""
    folder, numbers = stack.enter_context(tempfile.TemporaryDirectory()), itertools.count()

    def start(layers="ffff", *, is_heard=True, **settings):
        endpoint = f"ipc://{folder}/{next(numbers)}"
        settings = {"host_cache": "4MiB", "router": None, "events": endpoint} | settings
        engine = HybridEngine(model, "kv_both", layers, **settings)
        stack.callback(engine.close)
        engine.endpoint, engine.core = endpoint, EngineCore.__new__(EngineCore)
        engine.core.scheduler, engine.core.model_executor = engine.scheduler, mock.Mock()
        if is_heard:
            engine.heard = subscribe(engine)
            eventually(engine.heard.catch_up)
        return engine

    return start


def expect(subscriber, scores, prompt=PROMPT, **how):
    comes_to(lambda: subscriber.scores(prompt, **how), scores)


def clear(engine, tier, **more):
    engine.worker.loop.run(engine.worker.admin.handle(Manage("", "clear", tier=tier, **more)))


def blocks_in(events, medium):
    """Return all that the events say of each block, but its medium."""
    blocks = {}
    for event in events:
        if isinstance(event, BlockStored) and (event.medium, event.group_idx) == (medium, 0):
            parents, size = [event.parent_block_hash, *event.block_hashes], event.block_size
            for at, each in enumerate(event.block_hashes):
                blocks[each] = (
                    parents[at],
                    event.token_ids[at * size : (at + 1) * size],
                    event.extra_keys[at],
                    event.lookahead_token_ids and event.lookahead_token_ids[at],
                    (event.lora_name, event.lora_id, event.kv_cache_spec_kind),
                )
    return blocks


@quickly
@pytest.mark.parametrize("kind", ["plain", "salt", "lora", "drafter", "fwfw", "fsss"])
def test_a_tier_says_of_each_block_what_vllms_pool_says(start, model, tmp_path, kind):
    settings = {"lora": {"loras": 2}, "drafter": {"drafter": model}}.get(kind, {})
    engine = start(kind if kind[0] == "f" else "ffff", disk_cache=str(tmp_path / "kv"), **settings)
    lora = added(engine, train(tmp_path / "tuned", 1)) if kind == "lora" else None
    reused(engine, salt="pepper" if kind != "plain" else None, lora=lora)
    eventually(lambda: len(blocks_in(engine.heard.catch_up(), "STORAGE")) == 6)
    eventually(lambda: len(blocks_in(engine.heard.catch_up(), "CPU")) == 6)
    pool, host, disk = (blocks_in(engine.heard.events, each) for each in ("GPU", "CPU", "STORAGE"))
    assert pool == host == disk


@quickly
def test_each_medium_loses_its_blocks_by_itself_without_a_step(start, tmp_path):
    engine = start(disk_cache=str(tmp_path))
    reused(engine)
    expect(engine.heard, EVERYWHERE | {"STORAGE": 96})
    clear(engine, "host")
    expect(engine.heard, {"GPU": 96, "STORAGE": 96})
    assert engine.scheduler.reset_prefix_cache()
    expect(engine.heard, {"STORAGE": 96})
    reused(engine)  # The reset must not be published again by this step.
    clear(engine, "disk")
    expect(engine.heard, EVERYWHERE)


@quickly
def test_a_reset_that_leaves_the_tiers_behind_withdraws_them(start):
    engine = start()
    reused(engine)
    expect(engine.heard, EVERYWHERE)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    reused(engine, salt="later")
    expect(engine.heard, EVERYWHERE, salt="later")
    expect(engine.heard, {})


@quickly
def test_a_block_that_two_chunks_share_stays_until_both_have_gone(start):
    engine, sibling = start(), PROMPT[:48] + prompt_of(52, "sibling")
    reused(engine)
    settle(engine, engine.add(sibling))
    assert engine.scheduler.reset_prefix_cache()
    expect(engine.heard, {"CPU": 96}, sibling)
    expect(engine.heard, {"CPU": 96})
    assert set(engine.heard.stores.values()) == {1}, "Dynamo's indexer does not count"
    cache = engine.worker.cache
    cache.host.delete(cache.host.names_of(cache.form.chain(engine.worker.scope, PROMPT).keys[1:]))
    engine.worker.loop.run(cache.tiers["host"].catch_up())
    expect(engine.heard, {"CPU": 48})
    expect(engine.heard, {"CPU": 96}, sibling)
    assert set(engine.heard.stores.values()) == {1}


@quickly
def test_a_late_router_learns_of_the_tiers_and_an_earlier_one_counts_nothing_twice(
    start, subscribe
):
    engine = start()
    reused(engine)
    expect(engine.heard, EVERYWHERE)
    late = subscribe(engine)
    expect(late, {"CPU": 96})
    expect(engine.heard, EVERYWHERE)
    clear(engine, "host")
    expect(late, {})
    expect(engine.heard, {"GPU": 96})


@quickly
def test_a_hosts_cache_is_announced_whoever_has_filled_it_and_withdrawn_when_it_dies(start):
    with Service("--host-cache=64MiB") as service:
        first = start(cache_service=service.name, events=None, is_heard=False)
        reused(first)
        idle = start(cache_service=service.name)
        expect(idle.heard, {"CPU": 96})
        reused(first, salt="later")
        expect(idle.heard, {"CPU": 96}, salt="later")
        service.kill()
        expect(idle.heard, {})


@quickly
def test_a_tenants_tokens_are_not_published(start):
    engine = start(router="127.0.0.1:9")
    prompt = Prompt([], tenant="a tenant")
    ours = {"kvfabric": {"scope": prompt.folded_fields()}}
    settle(engine, engine.add(prompt_of(100, "theirs"), params=ours, salt=prompt.folded_salt()))
    reused(engine)
    expect(engine.heard, EVERYWHERE)
    assert len(blocks_in(engine.heard.events, "CPU")) == 6


@quickly
@pytest.mark.parametrize("salt", [None, "pepper"])
@pytest.mark.parametrize("layers", ["ffff", "fsss"])
def test_after_new_weights_a_prompt_matches_under_the_hashes_of_a_plain_vllm(start, layers, salt):
    engine, prompt = start(layers), PROMPT[:90]

    def announced():
        settle(engine, request := engine.add(prompt, 10, salt=salt))
        assert engine.computed[request.request_id] == 99
        expect(engine.heard, EVERYWHERE, request.all_token_ids[:], salt=salt)
        blocks = [blocks_in(engine.heard.events, medium) for medium in ("GPU", "CPU")]
        update(engine)
        expect(engine.heard, {}, salt=salt)
        engine.heard.events.clear()
        return blocks

    assert announced() == announced() == announced()


@quickly
@pytest.mark.parametrize("salt", [None, "pepper"])
@pytest.mark.parametrize("neighbour", ["another connector", "routed experts"])
def test_new_weights_have_a_new_salt_and_new_hashes_where_a_neighbour_goes_by_those(
    start, monkeypatch, neighbour, salt
):
    if neighbour == "another connector":
        monkeypatch.setattr(failure_policy, "outermost_transfer_config", lambda _: mock.Mock())
    else:
        begin = EngineScope.__init__

        def with_routed_experts(self, config, *more, **keywords):
            with mock.patch.object(config.aux_output_config, "enable_return_routed_experts", True):
                begin(self, config, *more, **keywords)

        monkeypatch.setattr(EngineScope, "__init__", with_routed_experts)
    engine = start()
    settle(engine, old := engine.add(PROMPT, salt=salt))
    update(engine)
    expect(engine.heard, {}, salt=salt)
    settle(engine, new := engine.add(PROMPT, salt=salt))
    assert new.cache_salt != old.cache_salt
    assert new.block_hashes[0][-8:] != old.block_hashes[0][-8:]
    assert len(new.block_hashes[0]) == len(old.block_hashes[0])
    expect(engine.heard, EVERYWHERE, salt=salt)
    pool, host = (blocks_in(engine.heard.events, medium) for medium in ("GPU", "CPU"))
    assert host.items() <= pool.items()


@quickly
def test_a_salt_that_looks_tagged_is_published_as_it_is(start, monkeypatch):
    monkeypatch.setattr(failure_policy, "outermost_transfer_config", lambda _: mock.Mock())
    engine, salt = start(), salted("pepper", b"tag")
    for _ in range(2):
        reused(engine, salt=salt)
        expect(engine.heard, EVERYWHERE, salt=salt)
        expect(engine.heard, {}, salt="pepper")
        update(engine)
        expect(engine.heard, {}, salt=salt)


@quickly
def test_a_request_that_waits_through_two_updates_hits_neithers_blocks(start):
    engine = start(most_requests=1)
    update(engine)
    running, waiting = engine.add(PROMPT, 20), engine.add(PROMPT, 40)
    run([engine], lambda: running.num_output_tokens)
    update(engine)
    settle(engine, waiting)
    assert engine.computed[waiting.request_id] == 100 + 39
    settle(engine, turn := engine.add(waiting.all_token_ids[:]))
    assert engine.computed[turn.request_id] == 140 - 128


@quickly
def test_labels_that_are_amiss_hold_no_others_up(start):
    engine = start()
    engine.worker.loop.post(engine.worker.on_hints, "host", range(2 * tiers.LABELS_AT_ONCE), ())
    reused(engine)
    expect(engine.heard, EVERYWHERE)


@quickly
def test_whole_hashes_are_the_same_in_each_medium_too(start, monkeypatch):
    monkeypatch.setenv("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", "0")
    engine = start()
    update(engine)
    reused(engine)
    expect(engine.heard, EVERYWHERE)
    pool, host = (blocks_in(engine.heard.events, medium) for medium in ("GPU", "CPU"))
    assert pool == host and all(isinstance(each, bytes) for each in pool)


@quickly
def test_a_retrained_adapter_withdraws_its_old_blocks_and_then_matches_again(start, tmp_path):
    engine, how = start(loras=2), {"salt": "pepper", "lora": "tuned"}
    lora = added(engine, train(tmp_path / "tuned", 1))
    reused(engine)
    reused(engine, salt="pepper", lora=lora)
    expect(engine.heard, EVERYWHERE, **how)
    added(engine, train(tmp_path / "tuned", 2), load_inplace=True)
    expect(engine.heard, {}, **how)
    assert reused(engine, salt="pepper", lora=lora) == 0
    expect(engine.heard, EVERYWHERE, **how)
    expect(engine.heard, EVERYWHERE)


@quickly
def test_an_adapters_entries_are_announced_once_it_is_loaded(start, tmp_path):
    path = train(tmp_path / "tuned", 1)
    first, second = (start(loras=2, disk_cache=str(tmp_path / "kv")) for _ in range(2))
    reused(first, lora=added(first, path))
    reused(first)
    expect(second.heard, {"STORAGE": 96})
    expect(second.heard, {}, lora="tuned")
    added(second, path)
    expect(second.heard, {"STORAGE": 96}, lora="tuned")


@quickly
def test_a_users_own_publisher_gets_vllms_own_classes(start, monkeypatch):
    publisher = mock.Mock()
    monkeypatch.setitem(EventPublisherFactory._registry, "zmq", lambda **_: publisher)
    reused(start(is_heard=False))

    def published():
        return [event for call in publisher.publish.call_args_list for event in call.args[0].events]

    eventually(lambda: blocks_in(published(), "CPU") == blocks_in(published(), "GPU"))


def hashing_processes():
    def is_hashing(process):
        with contextlib.suppress(psutil.NoSuchProcess):  # Which a zombie raises too.
            return f"{tiers.__package__}.process" in process.cmdline()

    return list(filter(is_hashing, psutil.Process().children()))


def test_a_hashing_process_that_dies_is_replaced_and_none_outlives_its_engine(start, stack):
    engine = start()
    reused(engine)
    eventually(lambda: engine.heard.scores(PROMPT) == EVERYWHERE, 120)
    (process,) = hashing_processes()
    reused(engine, salt="goes")
    expect(engine.heard, EVERYWHERE, salt="goes")
    process.kill()
    clear(engine, "host", salt="goes")
    reused(engine, salt="comes")
    eventually(lambda: engine.heard.scores(PROMPT, "comes") == EVERYWHERE, 120)
    expect(engine.heard, {"GPU": 96}, salt="goes")
    expect(engine.heard, EVERYWHERE)
    clear(engine, "host")
    expect(engine.heard, {"GPU": 96})
    stack.close()
    eventually(lambda: not hashing_processes())


def test_with_events_off_nothing_is_wrapped_started_or_collected(start):
    engine = start(events=None, is_heard=False)
    reused(engine)
    time.sleep(3 * tiers.TICK_S)
    assert "take_events" not in vars(engine.scheduler.kv_cache_manager)
    assert not engine.pool.enable_kv_cache_events
    assert not hashing_processes()
    assert engine.worker._tier_followers == [engine.worker.events]
    assert not engine.worker.events._changed, "no router would ever take these"
