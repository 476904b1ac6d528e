"""A session's turn costs what it adds, and what is skipped of its prefix is right all the same."""

import contextlib
import dataclasses
import random
import sys
import threading
from collections import Counter
from functools import partial
from unittest import mock

import pytest

from kvfabric.engines.vllm.pool import index, tables
from kvfabric.kv import _hashing
from kvfabric.kv.keys import block_keys
from tests.engines.vllm import stepped
from tests.engines.vllm.conftest import SHAPE
from tests.engines.vllm.full_size import FullSizeEngine, complete, to_decode, to_prefill, tokens_of
from tests.engines.vllm.hybrid import WINDOW, HybridEngine
from tests.engines.vllm.layers import attention_layer
from tests.engines.vllm.stepped import run
from tests.engines.vllm.test_deployment import start  # noqa: F401
from tests.engines.vllm.test_hybrid import computed, settle
from tests.engines.vllm.test_scheduler import fetching, finish, prefilled, prompt_of, streamed
from tests.models import save_tiny_model

# ruff: noqa: F811


@contextlib.contextmanager
def counting_work(engines, monkeypatch):
    """Counts the lines that our code runs, and what C or vLLM goes through for it."""
    work = Counter()

    def trace(frame, event, _):
        path = frame.f_code.co_filename
        if event == "call" and frame.f_back and "block_pool" in path:
            return trace if "kvfabric/engines" in frame.f_back.f_code.co_filename else None
        if "/kvfabric/engines" in path or "/kvfabric/cache" in path or "block_pool" in path:
            work["lines"] += 1
            return trace

    def chain(start, packed, *more):
        work["hashed tokens"] += len(packed) // 4
        return real_chain(start, packed, *more)

    real_chain, id_of = _hashing.chain, tables._id_of
    with monkeypatch.context() as patch:
        patch.setattr(_hashing, "chain", chain)
        patch.setattr(tables, "_id_of", lambda block: work.update(["ids"]) or id_of(block))
        for engine in engines:
            engine.worker.loop.post(sys.settrace, trace)
        sys.settrace(trace)
        try:
            yield work
        finally:
            sys.settrace(None)
            for engine in engines:
                engine.settle()
                engine.worker.loop.post(sys.settrace, None)


@pytest.mark.parametrize("roles", [("kv_both",), ("kv_producer", "kv_consumer")])
def test_a_turn_does_no_work_for_each_block_of_its_prefix(tmp_path, monkeypatch, roles):
    model = save_tiny_model(tmp_path, **SHAPE | {"max_position_embeddings": 1 << 21})
    with contextlib.ExitStack() as stack:
        made = (
            FullSizeEngine(
                model, role, pool_tokens=140_000, step_tokens=1 << 17, host_cache="32MiB"
            )
            for role in roles
        )
        engines = [stack.enter_context(contextlib.closing(each)) for each in made]

        def turn(prompt):
            job = str(len(prompt))
            sides = to_prefill(job), to_decode(engines[0], job)
            sides = sides if len(engines) > 1 else [None]
            pairs = zip(engines, sides, strict=True)
            complete(engines, *(engine.add(prompt, params=params) for engine, params in pairs))
            for engine in engines:
                engine.settle()

        prompt = tokens_of(131_000)
        for length in 130_000, 130_400:
            turn(prompt[:length])
        with counting_work(engines, monkeypatch) as work:
            turn(prompt[:130_800])
        blocks = 130_800 // 16
        assert [len(engine.worker.catalog.labels) for engine in engines] == [blocks] * len(engines)
    assert 0 < work["lines"] < blocks * len(engines)
    assert work["ids"] < blocks / 20 and work["hashed tokens"] < blocks


def listed(engine):
    async def copy():
        return dict(engine.worker.catalog.labels)

    for _ in range(20):  # It lists a few rows in each turn of the loop.
        labels = engine.worker.loop.run(copy())
    return labels


@pytest.mark.parametrize("seed", range(4))
def test_whatever_was_lost_before_a_finished_prompt_is_listed_whole(start, monkeypatch, seed):
    monkeypatch.setattr(index, "ROWS_A_TURN", 3)
    rng, engine = random.Random(seed), start("kv_both", blocks=40, overlap=seed % 2)
    prompts = [prompt_of(20)]
    for _ in range(25):
        base = rng.choice(prompts)
        prompt = (base[: rng.choice([len(base), 200, 50])] + prompt_of(45, rng.random()))[:250]
        prompts.append(prompt)
        cached = [block.block_id for block in engine.pool.blocks if block.block_hash]
        engine.pool.evict_blocks(set(rng.sample(cached, min(len(cached), rng.choice([0, 1, 3])))))
        run([engine], engine.add([1]).is_finished)  # A step reports the evictions.
        listed(engine)
        request = engine.add(prompt)
        run([engine], lambda request=request: request.is_finished() and not engine.blocks_in_use)
        labels, parent = listed(engine), engine.worker.scope.root()
        for number, key in enumerate(block_keys(parent, prompt, 16)):
            label, tokens = labels[key], prompt[16 * number : 16 * number + 16]
            assert (label.parent, label.end, label.token_list()) == (
                parent,
                16 * number + 16,
                tokens,
            )
            parent = key
    assert engine.scheduler.reset_prefix_cache()
    run([engine], engine.add([1]).is_finished)
    assert not listed(engine) and not engine.side.adapter.index._gaps


def test_a_block_that_two_scopes_share_is_listed_and_forgotten_in_both(start):
    engine, prompt = start("kv_both"), prompt_of(100)
    for media in (), ("an image after these tokens",):
        engine.side.weights.media.names = lambda request, media=media: media
        run([engine], engine.add(prompt).is_finished)
    assert sorted(Counter(label.scope for label in listed(engine).values()).values()) == [6, 6]
    assert engine.scheduler.reset_prefix_cache()
    run([engine], engine.add([1]).is_finished)
    assert not listed(engine)


@pytest.mark.parametrize("kernel_block", [16, 32])
def test_a_turn_whose_blocks_are_not_the_last_turns_offers_its_own(
    start, monkeypatch, kernel_block
):
    monkeypatch.setattr(tables, "STRIDE_BLOCKS", 2)
    prefiller = start("kv_producer", block=32, kernel_block=kernel_block, step_tokens=256)
    prompt, theirs = prompt_of(250), None
    for length, lost in (140, None), (180, None), (220, 1), (250, 0):
        if lost is not None:
            hit = prefiller.scheduler.kv_cache_manager.get_computed_blocks(theirs)[0]
            prefiller.pool.evict_blocks({hit.blocks[0][lost].block_id})
        decoder = start("kv_consumer")
        theirs, ours = streamed(prefiller, decoder, prompt[:length], job=str(length))
        finish([prefiller, decoder], ours, prompt[:length], computed=1)


def test_a_forced_reset_waits_for_a_finished_prefill_to_be_read(start):
    engines = prefiller, decoder = start("kv_producer"), start("kv_consumer")
    prompt = prompt_of(100)
    request = decoder.add(prompt, 4, prefilled(prefiller, prompt))
    reading = threading.Thread(target=run, args=([decoder], request.is_finished))
    reading.start()
    assert prefiller.scheduler.reset_prefix_cache(reset_running_requests=True)
    reading.join()
    finish(engines, request, prompt, computed=1)
    other = prompt_of(100, 1)
    finish(engines, decoder.add(other, 4, prefilled(prefiller, other)), other, computed=1)
    assert not (prefiller.scheduler.requests or prefiller.side.offers._unfreed)


@pytest.mark.parametrize("seen_in_time", [True, False])
def test_a_queued_request_whose_tier_lost_its_prefix_loads_from_the_next(
    start, tmp_path, seen_in_time
):
    tiers = {"host_cache": "1MiB", "disk_cache": str(tmp_path), "chunk_tokens": 32}
    engine, prompt = start("kv_both", **tiers, most_requests=1), prompt_of(200)
    finish([engine], engine.add(prompt), prompt, computed=200)
    engine.worker.loop.run(engine.worker.cache.flush())
    assert engine.scheduler.reset_prefix_cache()
    request = engine.add(prompt, 4)
    kv = engine.side._tracked[request.request_id].kv
    engine.step()
    found = kv._search.result.result(30)
    if not seen_in_time:
        found.watch = None
    ((host, entries),) = found.loading.runs

    async def lose():
        host.store.delete([entry.name for entry in entries])

    engine.worker.loop.run(lose())
    run([], lambda: found.is_stale == seen_in_time)
    finish([engine], request, prompt, computed=8)
    assert kv.receipt.hits == {"disk": 192}
    assert kv.receipt.fallback_causes == ([] if seen_in_time else ["tier_failed"])
    assert "recomputed" not in str(kv.receipt.fallbacks)


def test_a_queued_request_finds_what_another_worker_has_saved_meanwhile(start, tmp_path):
    tiers = {"disk_cache": str(tmp_path), "chunk_tokens": 32}
    other, engine, prompt = start("kv_producer", **tiers), start("kv_both", **tiers), prompt_of(200)
    request = engine.add(prompt, 4)
    engine.step()
    found = engine.side._tracked[request.request_id].kv._search.result.result(30)
    assert found.loading is None
    finish([other], other.add(prompt), prompt, computed=200)
    other.worker.loop.run(other.worker.cache.flush())
    run([], lambda: found.is_stale)
    finish([engine], request, prompt, computed=8)


class WideRowEngine(HybridEngine):
    """Its window layers have half the page, so vLLM gives them blocks of 32 tokens, and not 16."""

    def _layers(self, spec):
        small = dataclasses.replace(spec, head_size=2, head_size_v=2)
        window = partial(attention_layer, "SlidingWindow", small, sliding_window=WINDOW)
        windows = {name: window() for name, kind in self.kinds.items() if kind == "w"}
        return super()._layers(spec) | windows

    def _start(self, order, overlap):
        for plan in (self.cache_config, *self._plans):
            plan.cache_hit_alignment_tokens = 32
        scheduler = stepped.Scheduler
        with mock.patch.object(stepped, "Scheduler", lambda *given: scheduler(*given[:3], 32, 16)):
            super()._start(order, overlap)

    def _attend(self, rank, layer, tokens, new, tables):
        in_sixteens = []
        for group, table in zip(self.cache_config.kv_cache_groups, tables, strict=True):
            parts = 2 if self.kinds[group.layer_names[0]] == "w" else 1
            in_sixteens.append([block * parts + at for block in table for at in range(parts)])
        super()._attend(rank, layer, tokens, new, in_sixteens)


def test_prompts_that_part_within_a_row_of_several_blocks_are_never_lent_for_each_other(model):
    make = partial(WideRowEngine, model, "kv_both", "fwfw", step_tokens=256)
    with contextlib.closing(make()) as peer, contextlib.closing(make()) as reader:
        head, tail = prompt_of(80), prompt_of(70, 9)
        one, other = (head + prompt_of(16, seed) + tail for seed in (1, 2))
        for prompt in (head[:70], one, other[:100], other):
            computed(peer, prompt)
        settle(peer)
        # This also checks each of the reader's blocks against what it would have computed.
        assert computed(reader, one, params=fetching(peer, one), peers=[peer]) < 32
