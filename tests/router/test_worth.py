"""What the metrics, the dashboard and `kvfabric status` say that the cache is worth."""

import asyncio

import pytest

from kvfabric.cli import status
from kvfabric.cli.output import print_table
from kvfabric.control.records import Receipt
from kvfabric.control.routing import Change, Output, TierUse
from kvfabric.router.admin.dashboard import SHOWN_TENANTS, all_traffic
from kvfabric.router.misses import forecast
from kvfabric.router.telemetry import metrics
from tests.models import random_prompt
from tests.router.engines.answers import metric
from tests.support import until

CHUNK = 256
KEYS = {name: f"the key of the tenant {name}" for name in ("ann", "ben", "cy")}


async def complete(router, worker, prompt, tenant=None, **receipt):
    headers = {"x-api-key": KEYS[tenant]} if tenant else {}
    body = {"prompt": prompt, "max_tokens": 1}
    response = asyncio.create_task(router.post("/v1/completions", json=body, headers=headers))
    job = await worker.next_job()
    worker.send(Output(job.job, 0, 65, "length", Receipt(decode=worker.info.id, **receipt)))
    assert (await response).status_code == 200


async def report(cluster, worker, use):
    worker.tiers, worker.prefixes = {"host": use}, {"host": Change(bytes(8), b"")}
    await until(lambda: cluster.worker(worker.info.id).report.tiers == worker.tiers)


@pytest.fixture
async def worker(join):
    return (await join("both-0"))[0]


@pytest.fixture
async def with_tenants(router_with, tmp_path):
    admin = "the key of the admin"
    lines = [f'admin = "{admin}"', "[tenants]", *(f'{name} = "{KEYS[name]}"' for name in KEYS)]
    (tmp_path / "keys.toml").write_text("\n".join(lines))
    return await router_with({"x-api-key": admin}, api_keys=str(tmp_path / "keys.toml"))


async def test_hits_and_saved_time_are_told_by_tenant_and_tier(with_tenants, worker):
    router = with_tenants
    await complete(router, worker, random_prompt(600, 0), "ann", hits={"pool": 128, "host": 384})
    await complete(router, worker, random_prompt(700, 1), "ben", hits={"peer": 256})
    in_all = await metric(router, "prefill_saved_seconds_total")
    in_host = await metric(router, "tier_saved_seconds_total", tenant="ann", tier="host")
    assert in_host == pytest.approx(in_all / 2) and in_all > 0
    cache = (await router.get("/overview")).json()["cache"]
    assert cache["prompt_tokens"] == 1300
    assert cache["cached_tokens"] == {"pool": 128, "host": 384, "peer": 256}
    assert sum(cache["saved_seconds"].values()) == pytest.approx(in_all)
    ben, ann = cache["tenants"]
    assert (ben["tenant"], ben["cached_tokens"]) == ("ben", {"peer": 256})
    assert (ann["saved_seconds"]["host"], ann["missed_tokens"]) == (in_host, {"new": 88})
    for path in ("/overview", "/metrics"):
        assert (await router.get(path, headers={"x-api-key": KEYS["ann"]})).status_code == 403


async def test_tenants_beyond_a_bound_share_a_label(with_tenants, worker, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_TENANTS", 1)
    for tenant in ("ann", "ben", "cy", "ann"):
        await complete(with_tenants, worker, [1, 2, 3], tenant)
    assert await metric(with_tenants, "prompt_tokens_total", tenant="ann") == 6
    assert await metric(with_tenants, "prompt_tokens_total", tenant="(others)") == 6
    assert '"ben"' not in (await with_tenants.get("/metrics")).text


@pytest.mark.parametrize(("said", "cause"), [(None, "evicted"), ("declined", "declined")])
async def test_a_cause_counts_only_the_tokens_that_were_seen_before(router, worker, said, cause):
    first = random_prompt(513, 0)
    await complete(router, worker, first)
    await complete(router, worker, first + random_prompt(300, 1), hits={"pool": 128}, miss=said)
    assert await metric(router, "missed_tokens_total", cause=cause) == 512 - 128
    assert await metric(router, "missed_tokens_total", cause="new") == 513 + 301


async def test_a_prompt_under_another_salt_counts_as_new(router, worker):
    for salt in "ab":
        body = {"prompt": random_prompt(100, 0), "max_tokens": 1, "cache_salt": salt}
        response = asyncio.create_task(router.post("/v1/completions", json=body))
        job = await worker.next_job()
        worker.send(Output(job.job, 0, 65, "length", Receipt(decode="both-0")))
        await response
    assert await metric(router, "missed_tokens_total", cause="new") == 200


def test_the_dashboard_adds_up_routers_and_bears_one_of_an_earlier_release():
    tenants = [f"tenant {number}" for number in range(SHOWN_TENANTS + 1)]
    totals = {
        "prompt_tokens": [([name], 10 + at) for at, name in enumerate(tenants)],
        "cached_tokens": [([name, "host"], 1) for name in tenants],
        "saved_seconds": [],
        "missed_tokens": [],
        "forecast_tokens": [(["2x"], 30), (["4x"], 1e9)],
    }
    earlier = {"links": [], "requests": []}
    cache = all_traffic([earlier, *[earlier | {"cache": totals}] * 2], [])["cache"]
    assert cache["cached_tokens"] == {"host": 2 * len(tenants)}
    assert cache["forecast_tokens"] == {"2x": 60, "4x": cache["prompt_tokens"]}
    assert [each["tenant"] for each in cache["tenants"]] == tenants[:0:-1]


class TestForecast:
    """The tier has room for 4 chunks, and each prompt has 3."""

    PROMPTS = tuple(random_prompt(3 * CHUNK + 1, seed) for seed in range(2))

    @pytest.fixture(autouse=True)
    async def small_tier(self, cluster, worker, monkeypatch):
        monkeypatch.setattr(forecast, "HIGHEST_RATE", 1)
        await report(cluster, worker, TierUse(4000, 1000, 1, {}))

    @pytest.mark.parametrize(("said", "gained"), [(None, 2 * CHUNK), ("declined", 0)])
    async def test_what_was_missed_for_want_of_room_is_gained(self, router, worker, said, gained):
        for prompt in self.PROMPTS:
            await complete(router, worker, prompt)
        await complete(router, worker, self.PROMPTS[0], hits={"host": CHUNK}, miss=said)
        for memory in ("2x", "4x"):
            tokens = await metric(router, "forecast_cached_tokens_total", memory=memory)
            assert tokens == CHUNK + gained

    async def test_a_router_learns_of_the_turns_that_another_has_served(
        self, router_with, worker, membership
    ):
        def told():
            return [each for each in worker.questions if each.topic == "sampled"]

        first = await router_with()
        for count, prompt in enumerate(self.PROMPTS, 1):
            await complete(first, worker, prompt)
            await until(lambda count=count: len(told()) == count)
        second = await router_with()  # From now on it is the one that answers questions.
        for question in told():
            membership.on_question(question)
        assert await metric(second, "forecast_cached_tokens_total") == 0
        await complete(second, worker, self.PROMPTS[0])
        assert await metric(second, "forecast_cached_tokens_total", memory="2x") == 3 * CHUNK


async def test_a_hosts_cache_counts_once_for_all_its_workers(router, join, cluster, capsys):
    uses = [
        TierUse(4096, 1024, 1, {"writes": 1}, "cache-a"),
        TierUse(4096, 2048, 2, {"writes": 2}, "cache-a"),
        TierUse(100, 10, 1, {"writes": 7}),
        TierUse(100, 10, 1, {"writes": 7}),
    ]
    for worker, use in zip(await join(*(f"both-{at}" for at in range(4))), uses, strict=True):
        await report(cluster, worker, use)
    assert await metric(router, "tier_budget_bytes") == 4096 + 200
    assert await metric(router, "tier_used_bytes", worker="cache-a") == 2048
    assert await metric(router, "tier_events_total") == 2 + 14
    print_table(status._workers((await router.get("/status")).json()))
    shown = capsys.readouterr().out
    assert [shown.count(text) for text in ("host in cache-a", "4 KiB", "host 10 B")] == [2, 1, 2]
