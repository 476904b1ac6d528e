"""The built-in engine over its tiers and its peers. A hit must spare the computing."""

import asyncio
import errno
import signal
import threading
import time

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.cache import load, save
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store import runner
from kvfabric.cache.store.index import Spared
from kvfabric.control.routing import Decode, Lend, Manage, Output, Prompt, Retention, Sampling
from tests.cache.entries import SECRET
from tests.engines.builtin.harness import generate, service
from tests.models import random_prompt, reference_tokens, save_tiny_model
from tests.redis_server import RedisServer
from tests.support import until

PROMPT = random_prompt(200, 0)


@pytest.fixture
def redis(monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    with RedisServer() as server:
        yield server


def worker(model, role="both", name=None, kv_memory=None, **tiers):
    cache = CacheOptions(**{"host_cache": 0} | tiers, chunk_tokens=64)
    return service(model, role, name=name, kv_memory=kv_memory, cache=cache)


async def empty_pool(engine):
    await engine.worker.cache.flush()
    await until(lambda: not engine.blocks().in_use)
    for key in list(engine.worker.catalog.labels):
        engine.engine.pool.forget(key)


async def ask(model, engine, prompt=PROMPT, prefiller=None, **more):
    tokens, receipt, _ = await generate(engine, prompt, 6, prefiller, **more)
    assert tokens == reference_tokens(model, prompt, 6)
    await empty_pool(prefiller or engine)
    return receipt


@pytest.mark.parametrize("length", [64, 65, 128, 129, 130, 600])
async def test_host_memory_outlives_the_pool(tiny_model, length):
    prompt, hit = random_prompt(length, length), (length - 1) // 64 * 64
    async with worker(tiny_model, host_cache=1 << 24) as engine:
        await ask(tiny_model, engine, prompt)
        receipt = await ask(tiny_model, engine, prompt)
        assert (receipt.hits.get("host", 0), receipt.recomputed_tokens) == (hit, length - hit)
        assert (await ask(tiny_model, engine, prompt, salt="another")).hits == {}


@pytest.mark.parametrize("tier", ["disk", "redis"])
async def test_a_shared_tier_outlives_the_worker(tiny_model, tmp_path, redis, tier):
    tiers = {"disk_cache": str(tmp_path)} if tier == "disk" else {"redis": redis.url}
    async with worker(tiny_model, **tiers) as first:
        await ask(tiny_model, first)
    async with worker(tiny_model, "prefill", **tiers) as second, worker(tiny_model) as decoder:
        for prompt in (PROMPT, PROMPT[:193]):
            await empty_pool(decoder)
            receipt = await ask(tiny_model, decoder, prompt, second)
            assert (receipt.hits, receipt.recomputed_tokens) == ({tier: 192}, 1)
    other = save_tiny_model(tmp_path / "other weights", seed=1)
    async with worker(other, **tiers) as third:
        assert (await ask(other, third)).hits == {}


async def test_a_load_that_overlaps_a_hit_in_the_pool_leaves_those_blocks_alone(tiny_model):
    async with worker(tiny_model, host_cache=1 << 24) as engine:
        await ask(tiny_model, engine)
        await generate(engine, PROMPT[:40], 1)
        shared = engine.engine.pool.match(list(engine.worker.catalog.labels))
        pool = engine.engine.runner.kv_group().kv_caches
        pool[:, shared, 0, 0, 0] ^= 1  # the lowest bit of one value in each layer of each block
        marked = pool[:, shared].clone()
        assert (await ask(tiny_model, engine)).hits == {"pool": 32, "host": 160}
        assert len(shared) == 2 and pool[:, shared].equal(marked)


async def test_what_the_decoder_generated_serves_the_next_turn(tiny_model):
    async with worker(tiny_model, host_cache=1 << 24) as engine:
        answer, _, _ = await generate(engine, PROMPT[:30], 100, ignore_eos=True)
        await empty_pool(engine)
        assert (await ask(tiny_model, engine, [*PROMPT[:30], *answer, 7])).hits == {"host": 128}


async def test_a_prefix_that_has_moved_is_the_first_that_its_source_evicts(tiny_model):
    async with worker(tiny_model) as peer, worker(tiny_model) as engine:
        await generate(peer, PROMPT[::-1], 1)
        await generate(peer, PROMPT, 1)
        ticket = peer.worker.info.ticket("prefix")
        await asyncio.gather(
            peer.worker.lend(Lend("prefix", ticket, Prompt(PROMPT[:-1]), spare_from=64)),
            engine.serve(Decode("j", None, Prompt(PROMPT), Sampling(1), [], ticket), [].append),
        )
        await until(lambda: not peer.blocks().in_use)
        peer.engine.pool.reserve(peer.blocks().free + 8).release()
        assert (await ask(tiny_model, peer)).hits == {"pool": 64}


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_peer_lends_from_its_tiers_and_takes_no_block_for_that(tiny_model, tmp_path, tier):
    tiers = {"host_cache": 1 << 24} if tier == "host" else {"disk_cache": str(tmp_path)}
    async with worker(tiny_model, **tiers) as peer, worker(tiny_model) as engine:
        await ask(tiny_model, peer)
        ticket, sent = peer.worker.cache.ticket(), []
        with peer.engine.pool.reserve(peer.blocks().total):
            job = Decode("j", None, Prompt(PROMPT), Sampling(6), [], ticket)
            await engine.serve(job, sent.append)
    outputs = [each for each in sent if isinstance(each, Output)]
    assert [each.token for each in outputs] == reference_tokens(tiny_model, PROMPT, 6)
    assert (outputs[0].receipt.hits, outputs[0].receipt.recomputed_tokens) == ({"peer": 192}, 8)


@pytest.mark.parametrize("handed_over", [False, True])
async def test_damage_in_the_last_layer_is_recomputed_and_never_cached(
    tiny_model, tmp_path, handed_over
):
    async with worker(tiny_model, disk_cache=str(tmp_path)) as engine, worker(tiny_model) as other:
        await ask(tiny_model, engine)
        for path in tmp_path.rglob("kv-*"):
            path.write_bytes(path.read_bytes()[:-100] + bytes(100))
        workers = (other, PROMPT, engine) if handed_over else (engine,)
        receipt = await ask(tiny_model, *workers)
        assert (receipt.hits, receipt.recomputed_tokens) == ({}, 1 if handed_over else 200)
        assert "fails authentication" in receipt.fallbacks[0]
        assert receipt.fallback_causes == ["tier_failed"]
        assert engine.worker.cache.use()["disk"].counters["damaged"] >= 1
        await ask(tiny_model, engine)
        assert (await ask(tiny_model, engine)).hits == {"disk": 192}


async def test_a_disk_that_stays_full_costs_no_request(tiny_model, tmp_path, monkeypatch):
    def parts_until_full(parts):
        yield parts[0]
        raise OSError(errno.ENOSPC, "No space left on device")

    async with worker(tiny_model, disk_cache=str(tmp_path)) as engine:
        await ask(tiny_model, engine, random_prompt(500, 2))  # The refusals evict from this one.
        await ask(tiny_model, engine)
        put = FolderTier.put
        monkeypatch.setattr(FolderTier, "put", lambda *a: put(*a[:2], parts_until_full(a[2])))
        await ask(tiny_model, engine, random_prompt(200, 1))
        assert engine.worker.cache.use()["disk"].counters["full"] >= 1
        assert (await ask(tiny_model, engine)).hits == {"disk": 192}
    assert not list(tmp_path.rglob(".unfinished*"))


@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_a_dead_or_slow_redis_is_a_counted_miss_until_it_is_back(
    tiny_model, redis, monkeypatch, fault
):
    monkeypatch.setattr(load, "SEARCH_TIMEOUT_S", 0.5)
    monkeypatch.setattr(runner, "BACKOFF_S", 0.5)
    async with worker(tiny_model, redis=redis.url) as engine:
        await ask(tiny_model, engine)
        redis.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        receipt = await ask(tiny_model, engine)
        assert receipt.hits == {} and "the redis tier" in receipt.fallbacks[0]
        assert receipt.fallback_causes == ["tier_failed"]
        assert engine.worker.cache.use()["redis"].counters["errors"] >= 1
        redis.kill()
        redis.start()
        await until(lambda: not engine.worker.cache.tiers["redis"].is_backing_off)
        await ask(tiny_model, engine)
        assert (await ask(tiny_model, engine)).hits == {"redis": 192}


async def test_a_request_that_ends_keeps_its_blocks_until_they_are_saved(tiny_model):
    async with worker(tiny_model, host_cache=1 << 24) as engine:
        may_save, copy_out = asyncio.Event(), engine.copy_out

        async def copy_late(*arguments):
            await may_save.wait()
            await copy_out(*arguments)

        engine.copy_out = copy_late
        await generate(engine, PROMPT, 1)
        with engine.engine.pool.reserve(engine.blocks().total - engine.blocks().in_use) as others:
            engine.engine.runner.kv_group().kv_caches[:, others.ids] = 0
        may_save.set()
        await empty_pool(engine)
        assert (await ask(tiny_model, engine)).hits == {"host": 192}


def hold_up(monkeypatch, method, wait):
    """Has each call of a folder's method for an entry call `wait` first."""
    original = getattr(FolderTier, method)

    def late(tier, name, *more):
        if name.startswith("kv-"):
            wait()
        return original(tier, name, *more)

    monkeypatch.setattr(FolderTier, method, late)


@pytest.mark.parametrize("handed_over", [False, True])
async def test_a_tier_that_is_slower_than_computing_is_declined_until_it_is_quick_again(
    tiny_model, tmp_path, monkeypatch, handed_over
):
    async with worker(tiny_model, disk_cache=str(tmp_path)) as engine, worker(tiny_model) as other:
        delay = [0.6]
        hold_up(monkeypatch, "reading", lambda: time.sleep(delay[0]))

        async def receipt():
            await empty_pool(other)
            engine.engine.prefill_rate.add(10**6, 200)  # so the prompt takes 40 ms
            return await ask(tiny_model, *((other, PROMPT, engine) if handed_over else (engine,)))

        assert (await receipt()).miss is None
        assert (await receipt()).hits == {"disk": 192}
        declined = await receipt()
        assert (declined.hits, declined.miss, declined.fallbacks) == ({}, "declined", [])
        delay[0] = 0
        monkeypatch.setattr(runner, "STALE_S", 0)
        assert "declined" in engine.worker.cache.use()["disk"].counters
        assert {"disk": 192} in [(await receipt()).hits for _ in range(5)]


async def test_other_requests_go_on_while_a_read_hangs(tiny_model, tmp_path, monkeypatch):
    async with worker(tiny_model, disk_cache=str(tmp_path)) as engine:
        await ask(tiny_model, engine)
        is_reading, may_read = threading.Event(), threading.Event()
        hold_up(monkeypatch, "reading", lambda: (is_reading.set(), may_read.wait(60)))
        loading = asyncio.create_task(generate(engine, PROMPT, 1))
        await until(is_reading.is_set)
        tokens, _, _ = await generate(engine, random_prompt(100, 1), 20, ignore_eos=True)
        assert len(tokens) == 20 and not loading.done()
        may_read.set()
        assert (await loading)[1].hits == {"disk": 192}


async def test_reads_that_hang_again_and_again_leave_the_slab_to_the_other_tiers(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(save, "BATCH_BYTES", 1)
    monkeypatch.setattr(load, "READ_TIMEOUT_S", 0.1)
    monkeypatch.setattr(runner, "BACKOFF_S", 0)
    may_read, prompt = threading.Event(), random_prompt(600, 1)
    async with worker(tiny_model, disk_cache=str(tmp_path)) as engine:
        await ask(tiny_model, engine, prompt)
        hold_up(monkeypatch, "reading", lambda: may_read.wait(60))
        for _ in range(8):
            assert "did not answer" in (await ask(tiny_model, engine, prompt)).fallbacks[0]
        await ask(tiny_model, engine)
        assert len(list(tmp_path.rglob("kv-*"))) == 9 + 3
        may_read.set()


async def test_a_tier_that_is_behind_keeps_no_blocks_and_no_other_tier_waiting(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(save, "BATCH_BYTES", 1)
    may_write, prompt = threading.Event(), random_prompt(600, 1)
    hold_up(monkeypatch, "put", lambda: may_write.wait(60))
    async with worker(tiny_model, host_cache=1 << 24, disk_cache=str(tmp_path)) as engine:
        await generate(engine, prompt, 1)
        await until(lambda: not engine.blocks().in_use, 30)
        await until(lambda: engine.worker.cache.use()["host"].entries == 9)
        assert engine.worker.cache.use()["disk"].counters["dropped"] >= 7
        may_write.set()


async def test_a_save_begins_while_the_prefill_goes_on(tiny_model):
    async with worker(tiny_model, host_cache=1 << 24) as engine:
        runner, may_go_on = engine.engine.runner, threading.Event()
        run = runner.run
        runner.run = lambda inputs, *rest: (
            inputs[0].start and may_go_on.wait(60),
            run(inputs, *rest),
        )[1]
        answer = asyncio.create_task(generate(engine, random_prompt(600, 1), 1))
        await until(lambda: engine.worker.cache.use()["host"].entries == 4)
        assert not answer.done()
        may_go_on.set()
        await answer


async def test_a_small_host_tier_serves_right_while_its_slots_are_reused(tiny_model):
    prompts = [random_prompt(200, seed) for seed in range(4)]
    async with worker(tiny_model, host_cache=400_000, kv_memory=1 << 19) as engine:
        hits = 0
        for _ in range(4):
            answers = await asyncio.gather(*(generate(engine, each, 3) for each in prompts * 2))
            assert [a[0] for a in answers] == [
                reference_tokens(tiny_model, p, 3) for p in prompts
            ] * 2
            hits += sum(receipt.hits.get("host", 0) for _, receipt, _ in answers)
        assert hits and engine.worker.cache.use()["host"].counters["evictions"]


async def test_a_pin_comes_back_without_any_lasting_tier(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    async with worker(tiny_model) as first:
        await first.worker.admin.handle(Manage("", "pin", Prompt(PROMPT), tier="pool"))
    async with worker(tiny_model) as second:
        await until(lambda: len(second.worker.catalog.labels) == second.blocks().in_use == 12)
        assert (await generate(second, PROMPT, 1))[1].hits == {"pool": 192}


@pytest.mark.parametrize("handed_over", [False, True])
async def test_a_retained_turn_outlasts_other_traffic_until_it_is_released(
    tiny_model, tmp_path, handed_over
):
    tiers = {"disk_cache": str(tmp_path), "disk_cache_size": 1 << 24}
    async with (
        worker(tiny_model, **tiers) as engine,
        worker(tiny_model, "prefill", **tiers) as prefiller,
    ):
        store = engine.worker.cache.tiers["disk"].store

        async def manage(action, tokens, retention=None):
            job = Manage("", action, tokens and Prompt(tokens), tier="disk", retention=retention)
            return [
                (row["tokens"], row["retained_s"] and round(row["retained_s"], -2))
                for row in await engine.worker.admin.handle(job)
            ]

        def evict_all_that_is_not_retained():
            size = store.index.state().used - store.index.retained.bytes_of(None)
            store._free(size, Spared(set()))

        hinted = {"retention": Retention(600, "s"), "ignore_eos": True}
        answer, _, _ = await generate(engine, PROMPT, 60, handed_over and prefiller, **hinted)
        await prefiller.worker.cache.flush()
        await ask(tiny_model, engine, other := random_prompt(200, 1))
        assert await manage("lookup", other) == [(192, None)]
        evict_all_that_is_not_retained()
        assert await manage("lookup", other) == []
        assert await manage("lookup", PROMPT + answer) == [(256, 600)]
        assert await manage("retain", PROMPT, Retention(10**9, "s")) == [(192, 86_400)]
        assert await manage("lookup", PROMPT + answer) == [(256, 600)]
        assert await manage("retain", None, Retention(0, "s")) == []
        assert await manage("retain", PROMPT + answer, Retention(300)) == [(256, 300)]
        assert await manage("retain", PROMPT, Retention(0)) == [(192, None)]
        with pytest.raises(UsageError, match="a session to release"):
            await manage("retain", None, Retention(60, "s"))
