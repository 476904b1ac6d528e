"""The router's view of its workers, over real sockets."""

import asyncio
import contextlib
import time

import msgspec
import pytest

from kvfabric.control.channel import DealerSocket
from kvfabric.control.routing import (
    Cancel,
    Leaving,
    Prefill,
    Prompt,
    Rejected,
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


class Life:
    """One life of the worker `d`, whose reports arrive when the test says so."""

    def __init__(self, membership, name):
        self._membership, self._name = membership, name
        self._socket = DealerSocket(membership.address, name)
        self.rejections = []
        self._socket.serve(
            lambda _, heard: isinstance(heard, Rejected) and self.rejections.append(heard.reason)
        )

    def report(self):
        info = msgspec.structs.replace(PROFILE, incarnation=self._name)
        self._socket.send(msgspec.structs.replace(report(0, {}, True), info=info))

    def is_member(self):
        return [each.info.incarnation for each in self._membership.workers()] == [self._name]

    async def join(self):
        await until(lambda: self.report() or self.is_member())

    async def leave(self):
        self._socket.send(Leaving(None))
        await until(lambda: not self.is_member())


@pytest.fixture
async def lives(membership):
    lives = Life(membership, "older"), Life(membership, "newer")
    yield lives
    for life in lives:
        life._socket.close()


@pytest.mark.parametrize("had_departed", [False, True])
async def test_of_two_living_workers_with_one_id_the_older_is_turned_away(
    lives, monkeypatch, had_departed
):
    monkeypatch.setattr("kvfabric.router.workers.membership.PROOF_OF_LIFE_TICKS", 1)
    older, newer = lives
    await older.join()
    if had_departed:
        await older.leave()
    await newer.join()
    await until(lambda: older.report() or newer.report() or older.rejections)
    assert older.rejections[0].startswith("a newer worker took the id d.")
    assert newer.is_member() and not newer.rejections


async def test_a_dead_worker_that_was_heard_last_keeps_its_id_only_until_it_is_missed(lives):
    living, dead = lives
    await living.join()
    await dead.join()
    time.sleep(3)  # A stall of the router proves nobody alive.
    await living.join()
    assert not living.rejections


async def test_the_newer_worker_takes_its_id_back_when_it_returns(lives):
    older, newer = lives
    for life in lives:
        await life.join()
    await newer.leave()
    await older.join()
    await until(lambda: older.report() or newer.report() or newer.is_member())
    assert not newer.rejections
