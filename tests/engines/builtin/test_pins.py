"""Three workers share one small tier. No pin that was acknowledged may be lost."""

import asyncio
import contextlib
import random
import shutil
import time

import msgspec
import pytest

from kvfabric.base.errors import UsageError
from kvfabric.cache import TierFull
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.manage import pins
from kvfabric.cache.store import runner
from kvfabric.control.routing import Manage, Prompt
from kvfabric.kv.identity.weights import private_revision
from tests.cache.entries import SECRET
from tests.engines.builtin.harness import generate
from tests.engines.builtin.test_tiers import worker
from tests.models import random_prompt, reference_tokens
from tests.redis_server import RedisServer
from tests.support import until

CHUNK_BYTES = 64 * 768 + 1000
TOKENS = 128


class Cluster:
    def __init__(self, model, **tiers):
        self.model, self.tiers = model, tiers
        self.workers, self._lives = {}, {}

    async def start(self, name):
        await self.stop(name)
        life = self._lives[name] = contextlib.AsyncExitStack()
        options = {"host_cache": 12 * CHUNK_BYTES, "kv_memory": 2 << 20, **self.tiers}
        self.workers[name] = await life.enter_async_context(
            worker(self.model, name=name, **options)
        )

    async def stop(self, name):
        if name in self._lives:
            await self._lives.pop(name).aclose()

    async def aclose(self):
        for name in list(self._lives):
            await self.stop(name)

    async def ask(self, who, action, **fields):
        return await self.workers[who].worker.admin.handle(Manage("", action, **fields))

    async def held(self, who, tier, prompt):
        rows = await self.ask(who, "lookup", prompt=Prompt(prompt), tier=tier)
        return sum(row["tokens"] for row in rows)

    async def until_held(self, who, tier, prompt):
        deadline = time.monotonic() + 60
        while await self.held(who, tier, prompt) < len(prompt):
            assert time.monotonic() < deadline, f"{who} never got its pin in the {tier} back"
            await asyncio.sleep(0.05)


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(runner, "SYNC_S", 0.1)
    monkeypatch.setattr(pins, "TICK_S", 0.05)
    monkeypatch.setattr(pins, "CHECK_S", 0.1)
    monkeypatch.setattr(runner, "BACKOFF_S", 0.2)


@pytest.fixture(params=["disk", "redis"])
def shared(request, tmp_path, monkeypatch):
    """The tier's name, its options, and a function that empties it."""
    if request.param == "disk":
        folder = tmp_path / "cache"
        options = {"disk_cache": str(folder), "disk_cache_size": 16 * CHUNK_BYTES}
        yield "disk", options, lambda: shutil.rmtree(folder.rename(tmp_path / "removed"))
        return
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    with RedisServer() as server:
        options = {"redis": server.url, "redis_size": 16 * CHUNK_BYTES}
        yield "redis", options, lambda: (server.kill(), server.start())


@pytest.mark.parametrize("seed", range(2))
async def test_no_pin_is_lost_to_traffic_restarts_or_an_emptied_tier(tiny_model, shared, seed):
    (shared_tier, options, empty), rng = shared, random.Random(seed)
    acknowledged = {}
    steps = ["pin"] * 12 + ["traffic"] * 8 + ["restart"] * 3 + ["empty"] * 2 + ["unpin"] * 3
    rng.shuffle(steps)
    async with contextlib.aclosing(Cluster(tiny_model, **options)) as cluster:
        for who in "abc":
            await cluster.start(who)
        for number, step in enumerate(["pin", "pin", *steps]):
            who = rng.choice("abc")
            if step == "pin":
                tier = rng.choice(["pool", "host", shared_tier, shared_tier])
                prompt, name = random_prompt(TOKENS, number), f"pin {number}"
                with contextlib.suppress(UsageError):  # The tier has as many pins as it may.
                    await cluster.ask(who, "pin", prompt=Prompt(prompt), tier=tier, name=name)
                    acknowledged[name] = who, tier, prompt
            elif step == "traffic":
                prompts = [random_prompt(600, rng.randrange(10**6)) for _ in range(6)]
                engines = [*cluster.workers.values()] * 2
                await asyncio.gather(*map(generate, engines, prompts, [1] * 6))
                await asyncio.gather(*(engine.worker.cache.flush() for engine in engines))
            elif step == "unpin":
                del acknowledged[name := rng.choice(list(acknowledged))]
                for each in "abc":
                    await cluster.ask(each, "unpin", name=name)
            elif step == "restart":
                await cluster.start(who)
            else:
                empty()
                await asyncio.sleep(0.5)
            for owner, tier, prompt in acknowledged.values():
                is_shared = tier == shared_tier
                if (step, is_shared) == ("empty", True) or (step, owner) == ("restart", who):
                    await cluster.until_held(owner, tier, prompt)
                assert await cluster.held(owner, tier, prompt) == TOKENS, (number, step, tier)
            rows = [row for each in "abc" for row in await cluster.ask(each, "pins")]
            listed = {row["name"]: row["held_tokens"] for row in rows}
            assert listed == dict.fromkeys(acknowledged, TOKENS), (number, step)
        for owner, _, prompt in acknowledged.values():
            tokens, _, cached = await generate(cluster.workers[owner], [*prompt, 1], 4)
            assert (tokens, cached) == (reference_tokens(tiny_model, [*prompt, 1], 4), TOKENS)
        counters = [
            each.worker.cache.use()[shared_tier].counters for each in cluster.workers.values()
        ]
        assert any(each.get("evictions") for each in counters)


async def test_pins_of_earlier_weights_end_or_can_be_removed(tiny_model, tmp_path):
    async with contextlib.aclosing(Cluster(tiny_model, disk_cache=str(tmp_path))) as cluster:
        await cluster.start("a")
        engine, prompt = cluster.workers["a"], Prompt(random_prompt(TOKENS, 0))
        for tier in ("pool", "host", "disk"):
            await cluster.ask("a", "pin", prompt=prompt, tier=tier, name=tier)
        scope = msgspec.structs.replace(engine.worker.scope, revision=private_revision())
        engine.worker.set_scope(scope, scope)
        await until(lambda: len(engine.worker.admin.pins.all()) == 1)
        assert [row["name"] for row in await cluster.ask("a", "unpin")] == ["disk"]
        assert not any(row["pinned_tokens"] for row in await cluster.ask("a", "clear"))
        assert not engine.blocks().in_use
        with pytest.raises(UsageError, match="weights have no name"):
            await cluster.ask("a", "pin", prompt=prompt, tier="disk")


async def test_a_pin_that_its_tier_cannot_keep_is_reported_and_then_restored(
    tiny_model, tmp_path, monkeypatch, caplog
):
    def refuse(tier, name, parts):
        raise TierFull("No space left on device")

    async with contextlib.aclosing(Cluster(tiny_model, disk_cache=str(tmp_path))) as cluster:
        await cluster.start("a")
        pin = {"prompt": Prompt(prompt := random_prompt(TOKENS, 0)), "tier": "disk", "name": "doc"}
        rows = [*await cluster.ask("a", "pin", **pin), *await cluster.ask("a", "pin", **pin)]
        assert [row["replaced"] for row in rows] == [False, True]
        store = cluster.workers["a"].worker.cache.tiers["disk"].store
        with monkeypatch.context() as patch:
            patch.setattr(FolderTier, "put", refuse)
            store.tier.delete(*store.names_of(store.directory.live_pins()[0].keys[1:]))
            async with asyncio.timeout(30):
                while "cannot restore the pin 'doc'" not in caplog.text:
                    await asyncio.sleep(0.05)
            assert "has only 64 of the 128 tokens of the pin 'doc'" in caplog.text
            assert [row["held_tokens"] for row in await cluster.ask("a", "pins")] == [64]
        await cluster.until_held("a", "disk", prompt)
