"""The router's view of its workers, over real sockets."""

import asyncio
import contextlib

import msgspec
import pytest

from kvfabric.control.channel import DealerSocket
from kvfabric.control.routing import (
    Cancel,
    Leaving,
    Prefill,
    Prompt,
    Report,
    Resync,
    TierUse,
    Welcome,
    WorkerInfo,
)
from kvfabric.kv.keys import Scope, block_keys, hint_of
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import POOL, Hints, Load
from kvfabric.worker.prefixes import KVEventBuffer
from tests.router.workers import SECRET, scheduler_of
from tests.support import until

SCOPE = Scope(model="m", revision="r", dtype="float32")
PROFILE = WorkerInfo("d", "life", "decode", 1, "m", SCOPE, 1024, 257, "127.0.0.1:1", 16, 768, 256)
KEYS = block_keys(SCOPE.root(), range(64), 16)


def report(number, prefixes, complete, name="d"):
    info = msgspec.structs.replace(PROFILE, id=name)
    return Report(info, BlockCounts(9, 9, 0, 0), [], Load(), {}, number, prefixes, complete)


async def test_a_gap_in_the_reports_is_noticed_and_mended(membership, cluster):
    def held():
        hints = Hints({16: [hint_of(key) for key in KEYS]})
        return cluster.revisions and scheduler_of(cluster).survey(100, 1, hints).pooled.get("d")

    spoke, holdings = DealerSocket(membership.address, "life"), KVEventBuffer()
    for key in KEYS:
        holdings.note(POOL, key, True)
    spoke.send(report(0, holdings.everything(), True))
    await until(lambda: held() == 64)

    holdings.note(POOL, KEYS[3], False)
    holdings.changes()  # this report is lost
    spoke.send(report(2, {}, False))
    heard = aiter(spoke)
    assert [await anext(heard), await anext(heard)] == [Welcome(), Resync()]
    spoke.send(report(3, holdings.everything(), True))
    await until(lambda: held() == 48)
    spoke.close()


@pytest.mark.parametrize("client_left", [False, True])
async def test_a_lender_whose_client_left_is_cancelled_only_after_its_reader_had_time(
    membership, cluster, client_left
):
    async def keep_reporting():
        while True:
            spoke.send(msgspec.structs.replace(report(0, {}, True), jobs=jobs))
            await asyncio.sleep(0.05)

    spoke, jobs = DealerSocket(membership.address, "life"), []
    heard, reporter = aiter(spoke), asyncio.create_task(keep_reporting())
    await until(cluster.workers)
    prefill = Prefill("abandoned", PROFILE.ticket("abandoned"), Prompt([1, 2]))
    with contextlib.suppress(asyncio.CancelledError), cluster.worker("d").assign(prefill):
        if client_left:
            raise asyncio.CancelledError
    assert [await anext(heard), await anext(heard)] == [Welcome(), prefill]
    jobs += ["abandoned", "orphan"]  # an orphan is cancelled at the next tick
    cancelled = []
    while len(set(cancelled)) < 2:
        cancelled.append(await anext(heard))
    assert cancelled[0] == Cancel("orphan" if client_left else "abandoned")
    assert set(cancelled) == set(map(Cancel, jobs))
    reporter.cancel()
    spoke.close()


@pytest.mark.parametrize("secret", ["", "another secret, just as long"])
async def test_only_a_worker_with_the_secret_joins(membership, cluster, monkeypatch, secret):
    monkeypatch.setenv("KVFABRIC_SECRET", secret)
    stranger = DealerSocket(membership.address, "stranger")
    stranger.send(report(0, {}, True, "stranger"))
    await asyncio.sleep(0.3)
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    member = DealerSocket(membership.address, "member")
    member.send(report(0, {}, True))
    await until(cluster.workers)
    assert [worker.info.id for worker in cluster.workers()] == ["d"]
    stranger.close()
    member.close()


async def test_a_hosts_entries_count_once_and_for_each_of_its_workers(membership, cluster):
    def stored():
        hints = Hints({}, [hint_of(key) for key in KEYS], 16)
        return cluster.revisions and scheduler_of(cluster).survey(100, 1, hints).stored

    def send(name, owner, number, prefixes=None):
        tiers = {"host": TierUse(1, 0, 0, {}, owner)}
        one = report(number, prefixes or {}, complete=number == 0, name=name)
        info = msgspec.structs.replace(one.info, incarnation=name)
        spokes[name].send(msgspec.structs.replace(one, info=info, tiers=tiers))

    spokes, holdings = (
        {name: DealerSocket(membership.address, name) for name in "abc"},
        KVEventBuffer(),
    )
    for name, owner in zip("abc", ("one host", "one host", "another"), strict=True):
        send(name, owner, 0)
    await until(lambda: len(cluster.workers()) == 3)
    holdings.note_hints("host", [hint_of(key) for key in KEYS], [])
    send("a", "one host", 1, holdings.changes())
    await until(lambda: stored() == {"a": {"host": 64}, "b": {"host": 64}})
    assert len(scheduler_of(cluster).indexes["host"]) == len(KEYS)

    spokes["a"].send(Leaving())
    await until(lambda: stored() == {"b": {"host": 64}})
    send("b", "its next life", 1)
    await until(lambda: stored() == {})
    assert not len(scheduler_of(cluster).indexes["host"])
    for spoke in spokes.values():
        spoke.close()
