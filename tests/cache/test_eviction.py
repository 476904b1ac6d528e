"""Eviction frees what is needed and no more, whatever the ranks say and whatever is full."""

import errno
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from msgspec.structs import replace

from kvfabric.cache import TierFull
from kvfabric.cache.backends.host import HostTier
from kvfabric.cache.backends.tier import Room
from kvfabric.cache.format.sealing import Seal
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store import scan as scanning
from kvfabric.cache.store.index import Index, NewEntry, Spared
from kvfabric.cache.store.opening import open_stores
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import Store
from tests.cache import three_hosts
from tests.cache.entries import (
    ENTRY_BYTES,
    LAYERS,
    LAYOUT,
    SECRET,
    chain,
    disk,
    entry_of,
    held,
    indexed,
    layers_of,
    write,
)
from tests.redis_server import RedisServer

BIG_LAYER = 100_000


def test_three_hosts_with_faults_evict_what_they_need_and_hit_as_often_as_one(tmp_path):
    one, three = (three_hosts.run(tmp_path, seed=0, scale=1, hosts=hosts) for hosts in (1, 3))
    assert 0 < three.worst_ratio <= 2
    assert three.hit_rate >= one.hit_rate - 0.02
    assert three.fill < 1.05  # It has not bought its hits with room.


def test_a_save_does_not_pay_for_what_other_hosts_have_put_over_the_budget():
    tier = HostTier()
    one, other = (Store("shared", tier, Seal(SECRET), 8 * ENTRY_BYTES) for _ in range(2))
    scan(one), scan(other)
    write(one, chain(1, 8))
    write(other, chain(2, 8))
    assert held(one, chain(2, 8)) == 8
    write(one, chain(3))
    assert len(indexed(one)) >= 15
    scan(one)
    assert (len(indexed(one)), held(one, chain(3))) == (8, 1)


def test_a_save_during_the_scan_that_finds_the_budget_cuts_no_prefix(monkeypatch):
    """Until the scan has found what follows an entry, that entry looks like a tail."""
    tier = HostTier()
    scan(old := Store("shared", tier, Seal(SECRET), 1 << 30))
    write(old, prefix := chain(1, 40))
    tier.delete(old.seal.name("budget"))  # An earlier release stored none.
    new = Store("shared", tier, Seal(SECRET), None, default_budget=4 * ENTRY_BYTES)
    add = new.adopt

    def add_and_save(*arguments, **options):
        add(*arguments, **options)
        new.sync()
        with suppress(TierFull):
            write(new, chain(100 + new.index.state().clock))

    monkeypatch.setattr(scanning, "_HEADERS_A_BATCH", 8)
    with monkeypatch.context() as patch:
        patch.setattr(new, "adopt", add_and_save)
        scan(new)
    assert held(new, prefix) == 40
    write(new, chain(2))
    assert len(new.held(new.names_of(prefix.keys))) >= 38 and held(new, chain(2)) == 1


def test_an_entry_larger_than_the_budget_evicts_nothing(tmp_path):
    write(store := disk(tmp_path, disk_cache_size=4 * ENTRY_BYTES), chain(1, 4))
    with pytest.raises(TierFull):
        write(store, chain(2), BIG_LAYER)
    assert held(store, chain(1, 4)) == 4


def test_what_hangs_off_a_chain_goes_before_it_wherever_it_ends(tmp_path):
    """A checkpoint's pieces end with their chunk, and a run of pages may end before its parent."""
    store, prefix, pieces = disk(tmp_path), chain(1, 3), chain(2, 2)
    write(store, prefix)
    for at, parent in enumerate([prefix.keys[1], pieces.keys[0]]):
        label = replace(pieces.label(at), parent=parent, end=16)
        store.write(label, LAYOUT, "bfloat16", layers_of(label.key))
    victims = store.index.evict(5 * ENTRY_BYTES, None, Spared(set()), 5)
    expected = [prefix.keys[2], *pieces.keys[::-1], prefix.keys[1], prefix.keys[0]]
    assert list(victims) == store.names_of(expected)


def index_of_chains(path, chains, length=586):
    """Each chain has 150,000 tokens, and the ranks of a scan: heads are colder than any tail."""
    index = Index(path)
    for at in range(length):
        rows = [
            NewEntry(f"{n}-{at}", 1, at, "none", f"{n}-{at - 1}", at, None, 0, 0, 0, b"", 1, b"")
            for n in range(chains)
        ]
        index.add(rows, 1000, by_age=True)
    return index


def test_an_eviction_takes_no_more_steps_in_a_larger_index():
    def steps_for(index):
        steps = []
        index._db.set_progress_handler(lambda: steps.append(1), 10)
        assert len(index.evict(2, None, Spared(set()), 1000)) == 2
        return len(steps)

    assert steps_for(index_of_chains(None, 10)) < 1.5 * steps_for(index_of_chains(None, 2, 2))


def test_a_tenant_with_nothing_to_evict_is_refused_in_no_more_steps_in_a_larger_index():
    def steps_for(index):
        steps = []
        index._db.set_progress_handler(lambda: steps.append(1), 10)
        assert not index.evict(2, 12345, Spared(set(), chain(1).label(0)), 1000)
        return len(steps)

    assert steps_for(index_of_chains(None, 500, 2)) < 1.5 * steps_for(index_of_chains(None, 2, 2))


def test_an_index_that_has_no_table_of_tails_gets_one(tmp_path):
    (tmp_path / "index").touch()
    index_of_chains(tmp_path / "index", 2, 3)
    with closing(sqlite3.connect(tmp_path / "index")) as db:
        db.execute("DROP TABLE tails")
    victims = Index(tmp_path / "index").evict(3, None, Spared({"1-2"}), 10)
    assert list(victims) == ["0-2", "0-1", "0-0"]


# ---- storage that is full below the budget ----


def keeps_the_newest(store, saves=60):
    for name in range(saves):
        before = store.counters["evictions"]
        write(store, chain(name), BIG_LAYER)
        assert store.counters["evictions"] - before <= 2
    kept = [name for name in range(saves) if entry_of(store, chain(name).keys[0])]
    assert 10 < len(kept) < saves and kept == list(range(saves - len(kept), saves))


@pytest.fixture(scope="module")
def small_redis():
    with RedisServer("--maxmemory", "12mb") as server:
        yield server


@pytest.fixture
def open_redis(small_redis, monkeypatch, tmp_path):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    small_redis.command("FLUSHALL")

    def open_redis(policy, user=""):
        small_redis.command("CONFIG", "SET", "maxmemory-policy", policy)
        url = small_redis.url.replace("//", f"//{user}")
        (store,) = open_stores(CacheOptions(host_cache=0, redis=url))
        scan(store)
        return store

    return open_redis


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru", "allkeys-random"])
def test_a_small_redis_keeps_our_newest_and_all_of_other_programs(small_redis, open_redis, policy):
    for number in range(20):
        small_redis.command("SET", f"session:{number}", "x", "EX", 3600)
    keeps_the_newest(store := open_redis(policy))
    for number in range(20, 30):  # The other program grows, and we give way.
        small_redis.command("SET", f"session:{number}", bytes(200_000), "EX", 3600)
        write(store, chain(100 + number), BIG_LAYER)
    assert len(small_redis.command("KEYS", "session:*")) == 30
    assert small_redis.command("INFO", "stats")["evicted_keys"] == 0


def test_a_redis_that_hides_its_memory_is_evicted_from_when_it_refuses(small_redis, open_redis):
    rules = "on >secret ~kvfabric:* +set +getrange +exists +unlink +scan"
    small_redis.command("ACL", "SETUSER", "kv", *rules.split())
    keeps_the_newest(open_redis("noeviction", "kv:secret@"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_tier_that_lets_a_full_file_systems_error_out_is_evicted_from(tmp_path, code):
    store = disk(tmp_path)
    put = store.tier.put

    def put_up_to_four(name, parts):
        if name.startswith("kv-") and len(indexed(store)) >= 4:
            raise OSError(code, "no room")
        put(name, parts)

    store.tier.put = put_up_to_four
    for name in range(10):
        write(store, chain(name, 1))
    assert (store.counters["writes"], store.counters["evictions"]) == (10, 6)


def test_refusals_that_eviction_does_not_cure_do_not_drain_a_tier(tmp_path, monkeypatch):
    def refuse(name, parts):
        raise TierFull("over a quota that is counted once an hour")

    write(store := disk(tmp_path), chain(1, 20))
    monkeypatch.setattr(store.tier, "put", refuse)
    with pytest.raises(TierFull, match=r"no room for \d.*: over a quota that is counted"):
        write(store, chain(12))
    for name in range(2, 12):
        with pytest.raises(TierFull):
            write(store, chain(name))
    assert held(store, chain(1, 20)) >= 17


def test_a_full_disk_whose_snapshots_keep_the_victims_does_not_drain_a_tier(tmp_path, monkeypatch):
    write(store := disk(tmp_path), chain(1, 20), BIG_LAYER)
    monkeypatch.setattr(store.tier, "free_room", lambda name: Room(free=0, reserve=1 << 30))
    for name in range(2, 12):
        with pytest.raises(TierFull):
            write(store, chain(name), BIG_LAYER)
    assert len(indexed(store)) >= 17


def fill_a_disk(folder):
    keeps_the_newest(store := disk(folder))
    with pytest.raises(OSError), open(f"{folder}/theirs", "wb", buffering=0) as theirs:
        while True:
            theirs.write(bytes(LAYERS * 4096))
    write(store, chain(100), BIG_LAYER)
    assert entry_of(disk(folder), chain(100).keys[0])


def test_a_full_disk_is_evicted_from_and_goes_on_working(tmp_path):
    code = f"from {__name__} import fill_a_disk; fill_a_disk({str(tmp_path)!r})"
    script = 'mount -t tmpfs -o size=16m small "$0" && exec "$@"'
    in_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    subprocess.run([*in_namespace, sys.executable, "-c", code], check=True)
