"""What every tier must do, and what the shared ones must."""

import re
import time
from pathlib import Path

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.sealing import Damaged
from kvfabric.cache.store import Pin, TierFull
from kvfabric.control.messages import Prompt
from tests.cache.entries import ENTRY_BYTES, SECRET, chain, disk, held, layers_of, read, write
from tests.redis_server import RedisServer

SHARED = ["disk", "redis", "plugin"]
every_tier = pytest.mark.parametrize("open_store", ["host", *SHARED], indirect=True)
shared_tiers = pytest.mark.parametrize("open_store", SHARED, indirect=True)


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


def install_the_plug_in_from_the_docs(folder):
    page = (Path(__file__).parents[2] / "docs/cache.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (folder / "my_tier.py").write_text(next(code for code in blocks if "(Tier)" in code))
    (metadata := folder / "my_tier-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my-tier\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[kvfabric.tiers]\nsqlite = my_tier:SqliteTier\n")


@pytest.fixture
def open_store(request, tmp_path, monkeypatch, redis):
    monkeypatch.setenv("KVFABRIC_SECRET", f"{SECRET} {tmp_path.name}")  # a namespace of its own
    install_the_plug_in_from_the_docs(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def open_store(entries=100, quota=1.0):
        size = entries * ENTRY_BYTES
        options = {
            "host": {"host_cache": size},
            "disk": {"disk_cache": str(tmp_path / "cache"), "disk_cache_size": size},
            "redis": {"redis": redis.url, "redis_size": size},
            "plugin": {"plugin_cache": f"sqlite:{tmp_path}/db", "plugin_cache_size": size},
        }[request.param]
        return CacheOptions(**{"host_cache": 0} | options, tenant_quota=quota).stores()[0]

    return open_store


def pin(store, prefix, expires=None):
    store.add_pin(Pin("kept", store.name, "", "m", Prompt(prefix.tokens), prefix.keys, expires))


@every_tier
def test_what_was_written_is_read_back_and_nothing_else(open_store):
    write(store := open_store(), chain(1, 3))
    assert [held(store, each) for each in (chain(1, 4), chain(2), chain(1, 1, "a"))] == [3, 0, 0]
    assert store.delete(chain(1, 3).keys) == 3
    assert (held(store, chain(1, 3)), store.used.total()) == (0, 0)


@every_tier
def test_the_budget_takes_the_oldest_prefixs_tail_first(open_store):
    store, prefixes = open_store(6), [chain(1, 4), chain(2, 2), chain(3, 2)]
    for prefix in prefixes:
        write(store, prefix)
    assert [held(store, prefix) for prefix in prefixes] == [2, 2, 2]
    assert held(store, chain(1, 2)) == 2 and store.was_evicted(prefixes[0].keys[3])
    assert store.used.total() <= store.budget


@every_tier
def test_a_pin_is_spared_until_it_expires(open_store):
    write(store := open_store(3), kept := chain(1, 2))
    pin(store, kept)
    for name in range(2, 8):
        write(store, chain(name))
    with pytest.raises(TierFull):
        write(store, chain(8, 2))
    assert held(store, kept) == 2
    pin(store, kept, time.time() - 1)
    write(store, chain(9, 3))
    assert held(store, kept) == 0


@every_tier
def test_a_tenant_over_its_quota_evicts_only_its_own(open_store):
    write(store := open_store(8, quota=0.5), quiet := chain(1, 3, "quiet"))
    for name in range(20):
        write(store, chain(name, 1, "loud"))
    assert held(store, quiet) == 3
    assert sum(held(store, chain(name, 1, "loud")) for name in range(20)) == 4


@shared_tiers
def test_workers_share_entries_pins_and_the_budget(open_store):
    one, other = open_store(4), open_store(4)
    write(one, kept := chain(1, 2))
    pin(one, kept)
    write(one, chain(2, 2))
    assert held(other, kept) == 2
    other.refresh()
    write(other, chain(3, 2))
    one.refresh()
    assert set(one.entries) == {*kept.keys, *chain(3, 2).keys}


@shared_tiers
@pytest.mark.parametrize("harm", ["header", "layer", "cut", "swapped", "spliced", "reordered"])
def test_a_harmed_entry_is_a_counted_miss(open_store, harm):
    write(store := open_store(), prefix := chain(1, 2))
    entries = [store.open(key) for key in prefix.keys]
    ours, other = (bytes(store._tier.get(each.name, 0, each.size)) for each in entries)
    a, b, c, _ = entries[0].offsets
    harmed = {
        "header": ours[:40] + bytes([ours[40] ^ 1]) + ours[41:],
        "layer": ours[:-99] + bytes([ours[-99] ^ 1]) + ours[-98:],
        "cut": ours[:-1],
        "swapped": other,
        "spliced": ours[:a] + other[a:],
        "reordered": ours[:a] + ours[b:c] + ours[a:b] + ours[c:],
    }
    store._tier.put(entries[0].name, [harmed[harm]])
    try:
        assert read(store, prefix.keys[0]) is None
    except Damaged:
        assert store.open(prefix.keys[0]) is None
    assert store.counters["damaged"] == 1
    write(store, prefix)
    assert held(store, prefix) == 2


@shared_tiers
def test_the_storage_shows_nothing_and_another_secret_finds_nothing(open_store, monkeypatch):
    write(store := open_store(), prefix := chain(1, 1, "the tenant"))
    (name,) = store._tier.names()
    stored, key = name.encode() + bytes(store._tier.get(name, 0, ENTRY_BYTES)), prefix.keys[0]
    for secret in (b"the tenant", key, key.hex()[:16].encode(), layers_of(key)[0][:16]):
        assert secret not in stored
    monkeypatch.setenv("KVFABRIC_SECRET", "quite another secret")
    assert held(open_store(), prefix) == 0


def test_a_folder_without_a_secret_gets_a_key_that_only_its_owner_reads(tmp_path):
    write(disk(tmp_path), chain(1))
    assert held(disk(tmp_path), chain(1)) == 1
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    (tmp_path / "key").chmod(0o644)
    with pytest.raises(UsageError, match="chmod 600"):
        disk(tmp_path)


def test_redis_needs_a_secret(redis):
    with pytest.raises(UsageError, match="needs a cluster secret"):
        CacheOptions(redis=redis.url).stores()


def test_a_read_overtaken_by_the_removal_of_a_damaged_entry_names_the_damage(tmp_path):
    write(store := disk(tmp_path), prefix := chain(1))
    entry, path = store.open(prefix.keys[0]), next(tmp_path.rglob("kv-*"))
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    for layer in (2, 1):  # a load reads ahead on several threads, so they end in any order
        with pytest.raises(Damaged, match="layer 2 fails authentication"):
            store.read(entry, layer)
    assert store.counters["damaged"] == 1
