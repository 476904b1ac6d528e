"""Clears and pins through a whole router, with two folders' workers on one disk, in one process."""

import asyncio
import contextlib
import shutil

import pytest

from kvfabric.base.errors import KVFabricError
from kvfabric.cache.manage import pins
from kvfabric.cli.cache.direct import ask_tiers
from kvfabric.router.admin import pins as router_pins
from kvfabric.router.admin.worker_caches import WorkerCaches
from kvfabric.worker.routers import Routers
from tests.engines.builtin.harness import generate
from tests.engines.builtin.test_tiers import worker
from tests.models import random_prompt, save_tiny_model
from tests.router.conftest import membership, router, router_with, tokenizer  # noqa: F401
from tests.support import until

PROMPT = random_prompt(128, 0)


@pytest.fixture(scope="module")
def model_names(tiny_model, tmp_path_factory):
    return [tiny_model, save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)]


class Site:
    def __init__(self, members, http, disk):
        self.members, self.http, self.disk, self._lives = members, http, disk, {}

    async def start(self, name, model, role="both", has_disk=True):
        life = self._lives[name] = contextlib.AsyncExitStack()
        tiers = {"host_cache": 1 << 20, "disk_cache": self.disk if has_disk else None}
        engine = await life.enter_async_context(worker(model, role, name, 2 << 20, **tiers))
        joined = asyncio.create_task(Routers(self.members.address, engine.worker).run())
        life.push_async_callback(asyncio.wait, [joined])
        life.callback(joined.cancel)
        await until(lambda: name in [each.info.id for each in self.members.workers()])
        return engine

    async def stop(self, *names):
        for name in names or list(self._lives):
            await self._lives.pop(name).aclose()
        await until(lambda: len(self.members.workers()) == len(self._lives))

    async def ask(self, action, status=200, **fields):
        response = await self.http.post(f"/cache/{action}", json=fields)
        assert response.status_code == status, response.text
        return response.json()

    async def directly(self, action, **fields):
        return await asyncio.to_thread(ask_tiers, {"disk_cache": self.disk}, action, fields)

    async def places(self, model):
        found = await self.ask("lookup", tokens=PROMPT, model=model)
        return {place["tier"] for place in found["locations"]}

    async def until_pins_are(self, *expected):
        """Each is a worker, a name and the tokens that are held."""
        async with asyncio.timeout(30):
            while True:
                listed = (await self.ask("list"))["pins"]
                found = [(pin["worker"], pin["name"], pin["held_tokens"]) for pin in listed]
                if sorted(found, key=str) == sorted(expected, key=str):
                    return listed
                await asyncio.sleep(0.05)


@pytest.fixture
async def site(membership, router, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(pins, "TICK_S", 0.05)
    monkeypatch.setattr(pins, "CHECK_S", 0.1)
    monkeypatch.setattr(router_pins, "SETTLE_S", 0.05)
    site = Site(membership, router, str(tmp_path / "disk"))
    finding = asyncio.create_task(router_pins.find_stand_ins(WorkerCaches(membership.workers)))
    yield site
    finding.cancel()
    await site.stop()


async def fill(*engines):
    for engine in engines:
        await generate(engine, [*PROMPT, 1], 1)
        await engine.worker.cache.flush()


async def test_a_clear_removes_only_the_folder_or_the_worker_that_it_names(site, model_names):
    one, other = model_names
    engines = await site.start("a", one), await site.start("b", other)
    everywhere = {"pool", "host", "disk"}
    await fill(*engines)
    listed = (await site.ask("list", tier="disk", model=other))["entries"]
    assert [entry["model"] for entry in listed] == [engines[1].worker.scope.model_name]

    await site.ask("clear", model=one)
    assert (await site.places(one), await site.places(other)) == (set(), everywhere)
    await fill(engines[0])
    await site.ask("clear", key=listed[0]["key"])
    assert (await site.places(one), await site.places(other)) == (everywhere, set())
    await fill(engines[1])
    await site.ask("clear", model=listed[0]["model"])
    assert (await site.places(one), await site.places(other)) == (everywhere, set())
    await site.ask("clear", worker="a", all=True)
    assert await site.places(one) == {"disk"}
    await site.ask("clear", 404, model="/models/retired")

    await fill(engines[1])
    await site.directly("clear", model=other)
    assert (await site.places(one), await site.places(other)) == ({"disk"}, {"pool", "host"})
    await site.ask("clear", worker="a", tier="disk", all=True)
    assert await site.places(one) == set()


@pytest.mark.parametrize("has_disk", [True, False])
async def test_pins_outlive_restarts_under_ids_that_change(site, tiny_model, has_disk):
    for name in ("pid-1", "pid-2"):
        await site.start(name, tiny_model, has_disk=has_disk)
        await site.ask("pin", tokens=PROMPT, name="system", worker=name)
    await site.ask("pin", tokens=random_prompt(64, 1), name="doc", tier="host", worker="pid-1")
    await site.stop()
    for name in ("pid-3", "pid-4"):
        await site.start(name, tiny_model, has_disk=has_disk)
    await site.start("other role", tiny_model, "prefill", has_disk)
    await site.stop("pid-3")
    await site.start("pid-5", tiny_model, has_disk=has_disk)
    systems = ("pid-4", "system", 128), ("pid-5", "system", 128)
    await site.until_pins_are(*systems, ("pid-4", "doc", 64))

    await site.start("pid-1", tiny_model, has_disk=has_disk)
    await site.stop("pid-5")
    own = ("pid-1", "system", 128), ("pid-1", "doc", 64)
    await site.until_pins_are(*own, ("pid-4", "system", 128))
    assert len((await site.ask("unpin", name="system"))["pins"]) == 2
    await site.stop()
    await site.start("pid-6", tiny_model, has_disk=has_disk)
    await site.until_pins_are(("pid-6", "doc", 64))


async def test_an_older_worker_stands_in_if_no_successor_comes(site, tiny_model, monkeypatch):
    monkeypatch.setattr(router_pins, "ROUND_S", 0.5)
    await site.start("stays", tiny_model)
    await site.start("goes", tiny_model)
    await site.ask("pin", tokens=PROMPT, name="doc", worker="goes")
    await site.stop("goes")
    await site.until_pins_are(("stays", "doc", 128))


async def test_pins_that_no_worker_can_keep_are_listed_and_removed(site, model_names, tmp_path):
    old, new = model_names
    await site.start("a", old)
    for tier in ("pool", "disk"):
        await site.ask("pin", tokens=PROMPT, name=tier, tier=tier)
    await site.stop()
    await site.start("a", new)
    listed = await site.until_pins_are(("a", "pool", None), (None, "disk", None))
    assert all(pin["idle"] and pin["model"].startswith("folder:") for pin in listed)
    await site.ask("unpin", 404, tokens=PROMPT, model=new)
    assert (await site.ask("clear", all=True))["cleared"][-1]["pinned_tokens"] == 128
    assert len((await site.ask("unpin", all=True))["pins"]) == 2
    await site.ask("clear", all=True)
    assert await site.ask("list") == {"entries": [], "pins": []}


async def test_a_shared_pin_is_listed_once_and_is_no_one_workers(site, tiny_model):
    await site.start("earlier", tiny_model)
    for tier in ("pool", "disk"):
        await site.ask("pin", tokens=PROMPT, name="doc", tier=tier)
    await site.start("later", tiny_model)
    assert [pin["tier"] for pin in (await site.ask("list"))["pins"]] == ["pool", "disk"]
    unpinned = (await site.ask("unpin", worker="earlier", all=True))["pins"]
    assert [pin["tier"] for pin in unpinned] == ["pool"]
    assert len((await site.ask("unpin", worker="later", tier="disk", all=True))["pins"]) == 1


async def test_a_model_selects_only_its_own_pins(site, model_names):
    old, new = model_names
    await site.start("a", old)
    (retired,) = (await site.ask("pin", tokens=PROMPT, name="old"))["pins"]
    await site.stop()
    await site.start("b", new)
    await site.ask("pin", tokens=PROMPT, name="new", model=new)
    assert (await site.ask("unpin", all=True, model="org/mistyped"))["pins"] == []
    for action, fields in (("list", {}), ("unpin", {"all": True})):
        found = await site.ask(action, model=retired["model"], **fields)
        assert [pin["name"] for pin in found["pins"]] == ["old"]
    assert [pin["name"] for pin in (await site.ask("unpin", all=True, model=new))["pins"]] == [
        "new"
    ]


@pytest.mark.parametrize("action", ["pin", "ingest"])
async def test_pinning_again_at_each_start_leaves_one_pin(site, tiny_model, monkeypatch, action):
    monkeypatch.setattr(router_pins, "_deal", lambda seen, only_newer: {})  # We are quicker.
    for life in range(2):
        await site.start(f"pid-{life}", tiny_model)
        pinning = {"tier": "pool", "pin": action == "ingest"}
        await site.ask(action, tokens=random_prompt(64, life), name="system", **pinning)
        (unnamed,) = (await site.ask(action, tokens=PROMPT, **pinning))["pins"]
        listed = [(pin["worker"], pin["name"]) for pin in (await site.ask("list"))["pins"]]
        assert listed == [(f"pid-{life}", "system"), (f"pid-{life}", unnamed["name"])]
        await site.stop()


async def test_a_pin_is_removed_without_a_router(site, tiny_model):
    engine = await site.start("a", tiny_model)
    await site.ask("pin", tokens=PROMPT, name="doc")
    assert [pin["name"] for pin in (await site.directly("list"))["pins"]] == ["doc"]
    with pytest.raises(KVFabricError, match="no pin 'dog'"):
        await site.directly("unpin", name="dog")
    await site.directly("unpin", name="doc")
    await until(lambda: not engine.blocks().in_use)


async def test_a_clear_without_a_router_fails_unless_it_sees_the_cache(
    site, tiny_model, tmp_path, monkeypatch
):
    await fill(await site.start("a", tiny_model))
    await site.stop()
    with pytest.raises(KVFabricError, match="no folder /models/typo"):
        await site.directly("clear", model="/models/typo")
    with pytest.raises(KVFabricError, match="no folder"):
        ask_tiers({"disk_cache": str(tmp_path / "typo")}, "clear", {"all": True})
    assert not (tmp_path / "typo").exists()
    for secret, cause in (("another secret than the servers'", "this secret"), ("", "no key")):
        with monkeypatch.context() as patch, pytest.raises(KVFabricError, match=cause):
            patch.setenv("KVFABRIC_SECRET", secret)
            await site.directly("clear", all=True)
    (namespace,) = (tmp_path / "disk").iterdir()

    saved = shutil.copytree(namespace, tmp_path / "saved")
    for _ in range(2):  # The second time, the index knows nothing of the restored files.
        assert (await site.directly("clear", all=True))["cleared"][0]["tokens"] == 128
        assert not list(namespace.glob("kv-*"))
        for entry in saved.glob("kv-*"):
            shutil.copy(entry, namespace)
