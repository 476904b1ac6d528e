"""`kvfabric cache serve`, with engines that share it, and with faults on either side."""

import asyncio
import contextlib
import socket
from unittest.mock import Mock

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.cache import ranks
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.options import CacheOptions, Lanes
from kvfabric.cache.service import attached, fit, meeting
from kvfabric.cache.service.attached import AttachedCache
from kvfabric.cache.service.embedded import EmbeddedCache
from kvfabric.control.routing import Fetch, Manage, Prompt
from kvfabric.worker.request import KVRequest
from tests.cache.engines import Engine, FarEngine, Service, prompt_of
from tests.cache.entries import SECRET
from tests.support import kvfabric, until

PROMPT = prompt_of(8)


@pytest.fixture(scope="module")
def shared():
    with Service("--host-cache=1MiB", "--workers=2", "--tenant-quota=0.25") as service:
        yield service


@pytest.fixture
def service(shared):
    """Whatever a test does to it, it must be left with no engine and no slot in use."""
    yield shared
    shared.thaw()
    asyncio.run(is_idle(shared))


async def is_idle(service):
    await until(lambda: not (service.look().engines or service.look().busy_bytes))


def engine_of(service, name="engine", kind=Engine, **more):
    return kind(name, cache_service=service.name, **more)


def reported(engine):
    return {tier: len(each.added) // 8 for tier, each in engine.worker.events.everything().items()}


async def test_engines_share_one_copy_which_outlives_them(service):
    prompt = prompt_of(8, "shared")
    async with engine_of(service, "a") as a, engine_of(service, "b") as b:
        before = a.cache.use()["host"]
        assert (before.budget, before.owner) == (2 << 20, b.cache.use()["host"].owner)
        await asyncio.gather(a.save(prompt), b.save(prompt[:128]))
        assert await b.load(prompt) == {"host": 8}
        await b.save(prompt, before_copy=pytest.fail)
        assert b.cache.use()["host"].entries == before.entries + 8
        count = reported(b)["host"]
    await is_idle(service)
    async with engine_of(service) as later:
        assert reported(later)["host"] == count >= 8
        assert await later.load(prompt) == {"host": 8}


async def test_layouts_share_the_budget_and_never_each_others_entries(service):
    async with engine_of(service, "a") as small, engine_of(service, "b", words=120) as large:
        await small.cache.admin.handle(Manage("", "clear"))
        await small.save(PROMPT)
        assert reported(small)["host"] == 8
        assert await large.load(PROMPT) == {}
        for seed in range(8):
            await large.save(prompt_of(8, seed))
        assert await large.load(prompt_of(8, 7)) == {"host": 8}
        assert await small.load(PROMPT) == {}
        await until(lambda: not reported(small)["host"])
        assert large.cache.use()["host"].used <= 2 << 20


async def test_a_tenant_has_its_quota_of_the_whole_host(service):
    options = {"words": 120, "tenant": "t"}
    async with engine_of(service, "a", **options) as a, engine_of(service, "b", **options) as b:
        await a.save(prompt_of(8, "first"))
        await b.save(prompt_of(8, "second"))
        assert (await a.load(prompt_of(8, "first")), await a.load(prompt_of(8, "second"))) == (
            {},
            {"host": 8},
        )


@pytest.mark.parametrize(("transport", "lane"), [("tcp", "tcp"), ("shm", "cma"), ("ucx", "cma")])
async def test_another_host_reads_the_slab_itself(service, transport, lane):
    borrower = Engine("far", transport=transport, host_cache=0)
    async with engine_of(service) as lender, borrower:
        await lender.save(PROMPT)
        lender.pool[:] = 0
        assert await borrower.load(PROMPT, lender) == {"peer": 8}
        assert (borrower.receipt.lane, borrower.receipt.bytes) == (lane, 8 * lender.chunk_bytes)
        assert await borrower.load(prompt_of(8, "never saved"), lender) == {}


async def test_a_lender_of_another_layout_is_refused_by_name(service):
    async with engine_of(service) as lender, Engine(words=16, host_cache=0) as borrower:
        await lender.save(PROMPT)
        found = await borrower.find(PROMPT, lender)
        assert found.loading is None and "its head size in bytes is 64" in found.faults[0]


@pytest.mark.parametrize("is_embedded", [False, True])
async def test_a_rank_on_another_host_saves_and_loads_over_a_lane(service, is_embedded):
    prompt, name = prompt_of(8, "far"), "off" if is_embedded else service.name
    async with FarEngine(cache_service=name, transport="tcp") as engine:
        await engine.save(prompt)
        assert await engine.load(prompt) == {"host": 8}
        assert engine.receipt.lane == "tcp" and engine.rank._copier is None


# ---- faults ----


def interrupted(loading, interrupt):
    """Have `interrupt` run when the first part has been handed out, and before it is copied."""
    parts = loading.parts

    async def with_a_pause(start):
        async with contextlib.aclosing(parts(start)) as real:
            async for part in real:
                await interrupt()
                yield part

    loading.parts = with_a_pause
    return loading


@pytest.mark.parametrize("is_lent", [False, True])
async def test_a_reader_that_froze_loses_its_slots_and_never_believes_them(service, is_lent):
    prompt = prompt_of(8, "frozen")
    async with engine_of(service, "a", words=120) as other:
        name = "off" if is_lent else service.name
        async with Engine(words=120, cache_service=name) as reader:
            await other.save(prompt)
            loading = (await reader.find(prompt, other if is_lent else None)).loading

            async def freeze_while_others_save():
                calls = loading._calls
                calls.tick, tick = lambda: None, calls.tick
                await other.cache.admin.handle(Manage("", "clear"))
                assert service.look().busy_bytes == 8 * other.chunk_bytes
                await until(lambda: not service.look().busy_bytes)
                await other.save(prompt_of(8, "in its slots"))
                calls.tick = tick

            with pytest.raises(TierFailed, match="given the load up"):
                await reader.load(prompt, loading=interrupted(loading, freeze_while_others_save))


async def test_a_rank_that_outlives_its_engine_keeps_the_slots_that_it_may_still_write(service):
    async with engine_of(service, "other") as other:
        async with engine_of(service, "dying") as dying:
            parts = asyncio.Queue()

            async def hang(part):
                parts.put_nowait(part)
                await asyncio.Future()

            saving = asyncio.create_task(dying.save(prompt_of(8, "unsaved"), hang))
            part = await parts.get()
            await dying.end(dying.running)
            await dying.end(saving)
            await until(lambda: service.look().engines == ["other"])
            await asyncio.sleep(1.5)
            assert service.look().busy_bytes == 8 * dying.chunk_bytes
            await other.save(prompt := prompt_of(8, "meanwhile"))
            await dying.ranks.copy_out([list(range(16))], part)
            assert await other.load(prompt) == {"host": 8}
        await until(lambda: not service.look().busy_bytes)
        assert await other.load(prompt_of(8, "unsaved")) == {}


async def test_a_frozen_service_is_a_miss_and_stores_nothing_from_blocks_that_were_reused(service):
    prompt, unsaved = prompt_of(8, "before"), prompt_of(8, "during")
    async with engine_of(service) as engine:
        await engine.save(prompt)
        loading, has_given_up = (await engine.find(prompt)).loading, asyncio.Event()

        async def freeze(part):
            service.freeze()
            await has_given_up.wait()
            engine.pool[:] = 1

        async with asyncio.timeout(20):
            await engine.save(unsaved, freeze)
            assert (await engine.find(prompt)).faults == ["the host's cache does not answer"]
            with pytest.raises(TierFailed, match="does not answer"):
                await engine.load(prompt, loading=loading)
            assert await engine.cache.admin.handle(Manage("", "lookup", Prompt(prompt))) == []
            with pytest.raises(TierFailed, match="does not answer"):
                await engine.cache.admin.handle(Manage("", "clear"))
        has_given_up.set()
        service.thaw()
        await until(lambda: not service.look().busy_bytes)
        await until(lambda: not engine.cache._attachment.calls.is_silent)
        assert (await engine.load(prompt), await engine.load(unsaved)) == ({"host": 8}, {})


async def test_its_death_is_a_miss_and_engines_attach_to_the_next(tmp_path):
    with Service("--host-cache=1MiB", f"--disk-cache={tmp_path}") as service:
        async with engine_of(service) as engine, Engine("far", host_cache=0) as borrower:
            await engine.save(PROMPT)
            pin = Manage("", "pin", Prompt(PROMPT), tier="host", name="kept")
            await engine.cache.admin.handle(pin)
            keeping = asyncio.create_task(engine.cache.admin.keep_pins())
            found, first = await engine.find(PROMPT), engine.cache.use()["host"].owner
            lent = (await borrower.find(PROMPT, engine)).loading

            async def kill():
                service.kill()

            with pytest.raises(TierFailed):
                await engine.load(PROMPT, loading=interrupted(found.loading, kill))
            with pytest.raises(TierFailed):
                await borrower.load(PROMPT, loading=lent)
            await until(lambda: engine.rank._copier is None)
            assert found.is_stale and not engine.cache.tiers and not reported(engine)
            await engine.save(prompt_of(8, "lost"))
            assert await engine.load(PROMPT) == {}
            (row,) = await engine.cache.admin.handle(Manage("", "clear", tier="pool"))
            assert row["tier"] == "pool"

            await asyncio.to_thread(service.start)
            await until(lambda: reported(engine) == {"disk": 8, "host": 8})
            assert engine.cache.use()["host"].owner != first
            assert await engine.load(PROMPT) == {"host": 8}
            assert await borrower.load(PROMPT, engine) == {"peer": 8}
            await engine.end(keeping)


async def test_a_pin_in_host_memory_is_its_engines_and_pins_together_leave_room(service):
    def pin(seed, name):
        return Manage("", "pin", Prompt(prompt_of(12, seed)), tier="host", name=name)

    async with engine_of(service, "b", words=120) as b:
        async with engine_of(service, "a", words=120) as a:
            await a.save(prompt_of(12, "a"))
            await b.save(prompt_of(12, "b"))
            await a.cache.admin.handle(pin("a", "of a"))
            with pytest.raises(UsageError, match="would starve the host"):
                await b.cache.admin.handle(pin("b", "of b"))
            (row,) = await b.cache.admin.handle(Manage("", "clear", tier="host"))
            assert row["pinned_tokens"] == 12 * 32
        await until(lambda: service.look().engines == ["b"])
        (row,) = await b.cache.admin.handle(Manage("", "clear", tier="host"))
        assert (row["tokens"], row["pinned_tokens"]) == (12 * 32, 0)


async def test_pins_of_two_layouts_count_at_their_own_sizes(service):
    async def pin(engine, chunks):
        await engine.save(prompt := prompt_of(chunks, "sized"))
        job = Manage("", "pin", Prompt(prompt), tier="host", name=engine.worker.info.id)
        await engine.cache.admin.handle(job)

    large, small = engine_of(service, "a", words=256), engine_of(service, "b", words=32)
    async with large, small:
        await pin(large, 6)  # This is 768 of the 1,024 KiB that pins may have.
        with pytest.raises(UsageError, match=r"pins would hold 1\.2 MiB"):
            await pin(small, 30)
        await pin(small, 8)
        await pin(large, 7)


async def test_ranks_that_slept_through_its_death_wake_and_attach_to_the_next(monkeypatch):
    monkeypatch.setattr(ranks, "DIAL_TIMEOUT_S", 0.5)
    with Service("--host-cache=1MiB") as service:
        async with engine_of(service) as engine, Engine("woken", host_cache=0) as woken:
            await engine.agent.__aexit__(None, None, None)
            service.kill()
            await asyncio.to_thread(service.start)
            assert not service.look().engines
            engine.rank, engine.pool = woken.rank, woken.pool
            await asyncio.wait_for(engine.ranks.renew([woken.address()]), 10)
            await until(lambda: engine.cache.tiers)
            await engine.save(PROMPT)
            assert await engine.load(PROMPT) == {"host": 8}


@pytest.mark.parametrize("chunk_tokens", [16, 32, 64])
async def test_a_loan_leaves_the_last_token_to_compute_whatever_the_chunks(service, chunk_tokens):
    prompt = prompt_of(3, "cut")
    async with engine_of(service) as lender, Engine(host_cache=0, chunk_tokens=chunk_tokens) as far:
        await lender.save(prompt)
        peer = Fetch(lender.cache.ticket(), 95)
        request = KVRequest(far.worker.services, "r", far.scope, prompt, 95, peer=peer)
        assert (await request.wait_for_source(0)).tokens == range(64)
        request.give_up_on_peer("of no reason")
        assert request.next_source(0) is None
        request.stop_loading()


# ---- finding it ----


async def test_an_engine_says_which_of_its_settings_the_service_lacks(service, tmp_path, caplog):
    async with engine_of(service, disk_cache=str(tmp_path), tenant_quota=0.1) as engine:
        assert "it has no disk tier, and its --tenant-quota is 0.25" in caplog.text
        assert engine.cache.ticket() is not None


def test_a_folder_is_the_same_however_it_is_spelt(tmp_path):
    def unmet(folder):
        settings = fit.settings_of(CacheOptions(disk_cache=f"{tmp_path}/kv"), Lanes())
        return fit.unmet_options(Mock(settings=settings), CacheOptions(disk_cache=folder))

    assert unmet(f"{tmp_path}/./kv/") == ""
    assert unmet(f"{tmp_path}/other") == "its disk tier is elsewhere"


async def test_a_service_that_peers_could_not_read_is_not_offered(service, monkeypatch, caplog):
    assert "--host" in fit.obstacle_to_lending(service.look(), Lanes(host="192.0.2.1"))
    assert "--verify" in fit.obstacle_to_lending(service.look(), Lanes(verify=True))
    monkeypatch.setenv("KVFABRIC_LAUNCH_SECRET", SECRET)
    async with engine_of(service) as engine:
        assert engine.cache.ticket() is None and "Give both a secret" in caplog.text


async def test_an_engine_finds_the_hosts_cache_if_it_has_the_secret(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KVFABRIC_SOCKET_FOLDER", str(tmp_path))
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)

    async def kind_with(**options):
        async with Engine(**options) as engine:
            return type(engine.cache)

    assert await kind_with() is EmbeddedCache
    with Service("--host-cache=1MiB", name="auto") as service:
        assert await kind_with() is AttachedCache
        assert await kind_with(cache_service="off") is EmbeddedCache
        assert await kind_with(host_cache=0) is EmbeddedCache
        assert await kind_with(disk_cache=str(tmp_path / "kv")) is EmbeddedCache
        assert await kind_with(tenant_quota=0.5) is EmbeddedCache
        assert await kind_with(encrypt=True) is EmbeddedCache
        assert "has no disk tier" in caplog.text and "would lend KV unencrypted" in caplog.text
        second = kvfabric("cache", "serve")
        assert second.returncode == 2 and "has a cache of the name 'auto' already" in second.stderr

        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.connect(meeting.address_of("auto"))
            stranger.sendall(bytes(16 + 32))
            received = stranger.makefile("rb").read()
        assert len(received) == 16 + 32  # It was shown the challenge and the proof, and no more.
        monkeypatch.setenv("KVFABRIC_SECRET", "another " * 4)
        assert await kind_with() is EmbeddedCache
        monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
        service.kill()  # This leaves its socket's file behind.
        assert await kind_with() is EmbeddedCache
        service.start()
        assert await kind_with() is AttachedCache


async def test_an_engine_starts_without_the_service_that_it_names(monkeypatch):
    monkeypatch.setattr(attached, "START_TIMEOUT_S", 0.1)
    service = Service("--host-cache=1MiB")
    async with engine_of(service) as engine:
        assert not engine.cache.tiers
        with service:
            await until(lambda: engine.cache.tiers)
            await engine.save(PROMPT)
            assert await engine.load(PROMPT) == {"host": 8}


async def test_a_named_service_that_does_not_fit_stops_the_start(service):
    with pytest.raises(UsageError, match="Start it with --encrypt too"):
        async with engine_of(service, encrypt=True):
            pass


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--host-cache=0", "nothing to serve"),
        ("--cache-service=off", "--cache-service off is for engines"),
        ("--chunk-tokens=64", "chunk-tokens"),
        ("--cache-service=a/b", "--cache-service takes auto, off, or a name"),
        ("--workers=1000000", "--host-cache for 1000000 workers is"),
        ("--transport=pigeon", "pigeon"),
    ],
)
def test_wrong_flags_are_refused_by_name(flag, message):
    done = kvfabric("cache", "serve", flag, env={"KVFABRIC_CACHE_SERVICE": "wrong-flags"})
    assert done.returncode == 2 and message in done.stderr
