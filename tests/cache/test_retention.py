"""What is retained is evicted last, is never a reason to refuse a write, and starves nobody."""

import random
import sqlite3
import time
from contextlib import closing
from functools import partial

import pytest
from msgspec.structs import replace

from kvfabric.cache.format.chunks import Chain
from kvfabric.cache.store import retention
from kvfabric.cache.store.host_store import HostStore
from kvfabric.cache.store.retention import Effect, Wish
from kvfabric.cache.store.schema import RETAINED_RANK
from kvfabric.control.routing import Retention
from tests.cache.entries import ENTRY_BYTES, LAYOUT, branch, chain, disk, held, write

DAY = 24 * 3600


@pytest.fixture
def clock(monkeypatch):
    """Add to its one item to let that many seconds pass."""
    ahead, now = [0], time.time
    monkeypatch.setattr(time, "time", lambda: now() + ahead[0])
    return ahead


@pytest.fixture(params=["host", "disk"])
def open_store(request, tmp_path):
    def open_store(entries, quota=1.0):
        if request.param == "host":
            return HostStore(entries * ENTRY_BYTES, quota)
        return disk(tmp_path, disk_cache_size=entries * ENTRY_BYTES, tenant_quota=quota)

    return open_store


def retain(store, prefix, seconds, session=None, effect=Effect.OWN_TIME):
    wish = Wish.of(Retention(seconds, session), effect)
    store.retain(wish, prefix.scope, LAYOUT, store.names_of(prefix.keys[-1:]))


def turn(store, prefix, *wish):
    write(store, prefix)
    retain(store, prefix, *wish)
    return prefix


def turn_over(store, tenant=None):
    for _ in range(store.budget // ENTRY_BYTES):
        write(store, chain(random.getrandbits(32), 2, tenant))


def seconds_left(store, prefix):
    left = store.index.retained.seconds_left(*store.names_of(prefix.keys[-1:]))
    return left and round(left, -1)


def test_a_retained_prefix_outlasts_all_others_until_its_time_is_up(open_store, clock):
    store = open_store(12)
    kept = turn(store, chain(1, 6), 300)
    write(store, plain := branch(chain(1, 3), 2, 2))
    turn_over(store)
    assert (held(store, kept), held(store, plain), seconds_left(store, kept)) == (6, 3, 300)
    clock[0] += 200
    retain(store, kept, 300)
    clock[0] += 200
    turn_over(store)
    assert held(store, kept) == 6
    clock[0] += 101
    assert seconds_left(store, kept) is None
    turn_over(store)
    assert (held(store, kept), store.counters["retained_evictions"]) == (0, 0)


def test_each_branch_of_a_session_has_its_own_time_and_no_shared_head_goes(open_store, clock):
    store, system = open_store(16), chain(1, 2)
    other = turn(store, branch(system, 2, 2), 900, "other")
    main = turn(store, branch(system, 3, 2), 600, "ours")
    subagent = turn(store, branch(system, 4, 2), 60, "ours")
    store.retain(Wish.of(Retention(60, "ours")), main.scope, LAYOUT, [])  # It has no whole chunk.
    turn_over(store)
    assert [seconds_left(store, each) for each in (system, main, subagent)] == [900, 600, 60]
    clock[0] += 100
    turn_over(store)
    assert [held(store, each) for each in (other, main, subagent)] == [4, 4, 2]
    retain(store, subagent, 0, "ours")
    turn_over(store)
    assert [held(store, each) for each in (other, main)] == [4, 2]


def test_a_turn_takes_the_place_of_the_wish_before_it_unless_that_lasts_longer():
    store, prefix = HostStore(1 << 20), chain(1, 2)
    first = turn(store, prefix, DAY, "s")
    for step in range(20):
        prefix = turn(store, branch(prefix, step, 2), 60, "s")
    assert store.index._run("SELECT COUNT(*) FROM wishes") == [(2,)]
    assert (seconds_left(store, first), seconds_left(store, prefix)) == (DAY, 60)


def test_a_prompt_is_released_with_its_later_turns_and_not_with_its_siblings():
    store, system = HostStore(1 << 20), chain(1, 2)
    sibling, first = (turn(store, branch(system, seed, 2), 60) for seed in (2, 3))
    second = turn(store, branch(first, 4, 2), 60)
    store.release_prompt(store.names_of(system.keys))
    assert [seconds_left(store, each) for each in (sibling, first, second)] == [60, 60, 60]
    store.release_prompt(store.names_of(first.keys))
    assert [seconds_left(store, each) for each in (sibling, first, second)] == [60, None, None]


def test_a_head_that_many_sessions_share_tells_its_time_without_walking_them_all(monkeypatch):
    monkeypatch.setattr(retention, "_SMALL_SUBTREE", 5)
    store, system, steps = HostStore(1 << 30), chain(1, 2), []
    turn(store, chain(2, 8), DAY, "elsewhere")
    for sessions in (range(3), range(3, 60)):
        for name in sessions:
            turn(store, branch(system, name, 4), 600 if name == 1 else 60, str(name))
        steps.append(counted := [])
        store.index._db.set_progress_handler(partial(counted.append, 1), 10)
        assert seconds_left(store, system) == 600
        store.index._db.set_progress_handler(None, 0)
    assert len(steps[1]) < 2 * len(steps[0])


@pytest.mark.parametrize("differs", ["tenant", "salt", "model"])
def test_sessions_of_one_name_are_apart(differs):
    store, ours = HostStore(1 << 20), chain(1, 2)
    theirs = Chain(replace(ours.scope, **{differs: "x"}), ours.tokens, 16, LAYOUT)
    turn(store, ours, 60, "s"), turn(store, theirs, 60, "s")
    retain(store, theirs, 0, "s")
    assert (seconds_left(store, ours), seconds_left(store, theirs)) == (60, None)


def test_a_wish_that_has_waited_for_its_writes_undoes_no_release():
    store, late = HostStore(1 << 20), Wish.of(Retention(300, "s"))
    write(store, earlier := chain(1, 2))
    turn(store, chain(2), 0, "s")
    store.retain(late, earlier.scope, LAYOUT, store.names_of(earlier.keys[-1:]))
    assert seconds_left(store, earlier) is None


def test_a_tier_of_retained_entries_gives_up_the_tail_that_was_renewed_longest_ago(open_store):
    store = open_store(12)
    old = [turn(store, chain(name, 4), 10 * DAY, str(name)) for name in range(3)]
    for prefix in old:
        store.touch(store.names_of(prefix.keys), ENTRY_BYTES, hit=True)
    retain(store, old[0], DAY, "0")
    new = [turn(store, chain(name, 3), 60, str(name)) for name in (3, 4)]
    assert [held(store, each) for each in old + new] == [4, 0, 2, 3, 3]
    assert (held(store, chain(2, 2)), seconds_left(store, chain(2, 2))) == (2, DAY)
    assert store.counters["retained_evictions"] == 6


def test_a_tenant_that_retains_everything_leaves_room_to_others_and_to_plain_traffic(open_store):
    store = open_store(48)
    quiet = turn(store, chain(0, 4, "quiet"), 300, "s")
    for name in range(40):
        turn(store, chain(name, 2, "loud"), DAY, str(name))
    for name in range(10):
        write(store, chain(name, 1))
        turn(store, chain(100 + name, 1, "loud"), DAY, f"more {name}")
    assert held(store, quiet) == 4
    assert all(held(store, chain(name, 1)) for name in range(5, 10))


def test_retention_is_a_priority_within_the_quota(open_store):
    store = open_store(16, quota=0.5)
    write(store, theirs := chain(0, 8, "other"))
    kept = turn(store, chain(1, 4, "ours"), 300)
    turn_over(store, "ours")
    assert held(store, kept) == 4
    for name in range(2, 10):
        turn(store, chain(name, 4, "ours"), DAY)
    assert (held(store, kept), held(store, theirs)) == (0, 8)


def test_a_lease_gathers_its_prompts_and_its_invalidation_deletes_what_is_only_its_own(open_store):
    store, system = open_store(16), chain(1, 2)
    first = turn(store, branch(system, 2, 2), 300, "lease", Effect.EXTEND)
    second = turn(store, chain(3, 2), 60, "lease", Effect.EXTEND)
    write(store, plain := branch(system, 4, 1))
    assert [seconds_left(store, each) for each in (first, second)] == [300, 300]
    retain(store, first, 0, "lease", Effect.DELETE)
    assert [held(store, each) for each in (first, second, plain)] == [2, 0, 3]


def test_wishes_are_bounded_at_the_cost_of_the_tenant_with_the_most(monkeypatch):
    monkeypatch.setattr(retention, "MOST_WISHES", 10)
    store = HostStore(1 << 20)
    quiet, loud = turn(store, chain(1, 1, "quiet"), 60, "s"), chain(1, 1, "loud")
    for name in range(30):
        turn(store, loud, DAY, str(name))
    assert store.index._run("SELECT COUNT(*) FROM wishes") == [(10,)]
    assert (seconds_left(store, quiet), seconds_left(store, loud)) == (60, DAY)


def test_workers_share_retention_in_an_index_from_before_it(tmp_path):
    write(disk(tmp_path, disk_cache_size=8 * ENTRY_BYTES), kept := chain(1, 4))
    (path,) = (each for each in tmp_path.rglob("index2-*") if each.name.count("-") == 1)
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        is_new = "sql LIKE '%retain%' OR name IN ('wishes', 'anchors')"
        for kind, name in db.execute(
            f"SELECT type, name FROM sqlite_master WHERE {is_new}"
        ).fetchall():
            db.execute(f"DROP {kind} IF EXISTS {name}")
        retain(one := disk(tmp_path), kept, 60, "s")
        turn_over(disk(tmp_path))
        assert held(one, kept) == 4
        evicted = []
        while tail := db.execute("SELECT name FROM tails ORDER BY rank, stop DESC").fetchone():
            db.execute("DELETE FROM entries WHERE name = ?", tail)  # as the last release evicts
            evicted += tail
    assert evicted[-4:] == one.names_of(kept.keys[::-1])
    assert one.index.retained.bytes_of(None) == 0


@pytest.mark.parametrize("seed", range(4))
def test_the_books_agree_with_the_wishes_whatever_happens(seed, clock):
    rng, store = random.Random(seed), HostStore(30 * ENTRY_BYTES, quota=0.8)
    prefixes, run = [chain(1, 1, tenant) for tenant in (None, "a", "b")], store.index._run
    for step in range(250):
        prefix, kind = rng.choice(prefixes), rng.random()
        if kind < 0.6 and len(prefix) < 10:
            prefixes.append(prefix := branch(prefix, step, rng.randint(1, 2)))
        write(store, prefix)
        if kind < 0.85:
            session = rng.choice([None, *"uvwxyz"])
            retain(store, prefix, rng.choice([0, 30, 300, DAY]), session, rng.choice([*Effect]))
        else:
            store.delete(store.names_of(rng.sample(prefix.keys, rng.randint(1, len(prefix)))))
        clock[0] += rng.choice([0, 10])
        parents, wanted = dict(run("SELECT name, parent FROM retained")), set()
        for (name,) in run("SELECT name FROM anchors"):
            assert name in parents
            while name in parents:
                wanted.add(name)
                name = parents[name]
        assert wanted == set(parents)
        sizes = [each.size for each in store.index.entries([*wanted]).values()]
        assert store.index.retained.bytes_of(None) == sum(sizes)
        for name, rank in run("SELECT name, rank FROM tails"):
            assert (rank >= RETAINED_RANK) == (name in wanted)
    assert store.counters["evictions"] > store.counters["retained_evictions"] > 0
