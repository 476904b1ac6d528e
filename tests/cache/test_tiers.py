"""What every tier must do, and what the shared ones must."""

import contextlib
import multiprocessing
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvfabric.base.errors import UsageError
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.backends.tier import TierFailed, TierFull
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.format.sealing import Damaged
from kvfabric.cache.manage import copying
from kvfabric.cache.manage.views import TierView
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.opening import open_stores
from kvfabric.cache.store.records import Pin
from kvfabric.cache.store.runner import TierRunner
from kvfabric.cache.store.scan import scan
from kvfabric.cli.cache import commands
from kvfabric.control.routing import Manage, Prompt
from tests.cache.entries import (
    ENTRY_BYTES,
    LAYOUT,
    SECRET,
    branch,
    chain,
    disk,
    entry_of,
    held,
    indexed,
    layers_of,
    open_in_step,
    read,
    write,
)
from tests.redis_server import RedisServer
from tests.s3_server import S3Server
from tests.support import until

SHARED = ["disk", "redis", "s3", "plugin"]
every_tier = pytest.mark.parametrize("open_store", ["host", *SHARED], indirect=True)
shared_tiers = pytest.mark.parametrize("open_store", SHARED, indirect=True)

FORM = Form("", 16, [])


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def s3():
    with S3Server() as server:
        yield server


def install_the_plug_in_from_the_docs(folder):
    page = (Path(__file__).parents[2] / "docs/cache.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (folder / "my_tier.py").write_text(next(code for code in blocks if "(Tier)" in code))
    (metadata := folder / "my_tier-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my-tier\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[kvfabric.tiers]\nsqlite = my_tier:SqliteTier\n")


@pytest.fixture
def open_store(request, tmp_path, monkeypatch, redis, s3):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("KVFABRIC_SECRET", f"{SECRET} {tmp_path.name}")  # a namespace of its own
    install_the_plug_in_from_the_docs(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def open_store(entries=100, quota=1.0, host="one"):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / host))
        size = entries and entries * ENTRY_BYTES
        options = {
            "host": {"host_cache": size},
            "disk": {"disk_cache": str(tmp_path / "cache"), "disk_cache_size": size},
            "redis": {"redis": redis.url, "redis_size": size},
            "s3": {"s3": s3.url, "s3_size": size},
            "plugin": {"plugin_cache": f"sqlite:{tmp_path}/db", "plugin_cache_size": size},
        }[request.param]
        (store,) = open_stores(CacheOptions(**{"host_cache": 0} | options, tenant_quota=quota))
        scan(store)
        return store

    return open_store


def pin(store, prefix, expires=None):
    store.add_pin(Pin("kept", store.name, "", "m", Prompt(prefix.tokens), prefix.keys, expires))


@every_tier
def test_what_was_written_is_read_back_and_nothing_else(open_store):
    write(store := open_store(), chain(1, 3))
    assert [held(store, each) for each in (chain(1, 4), chain(2), chain(1, 1, "a"))] == [3, 0, 0]
    store.delete(store.names_of(chain(1, 3).keys))
    assert (held(store, chain(1, 3)), store.index.state().used) == (0, 0)


@every_tier
def test_the_budget_takes_the_oldest_prefixs_tail_first(open_store):
    store, prefixes = open_store(6), [chain(1, 4), chain(2, 2), chain(3, 2)]
    for prefix in prefixes:
        write(store, prefix)
    assert [held(store, prefix) for prefix in prefixes] == [2, 2, 2]
    assert held(store, chain(1, 2)) == 2
    assert store.index.state().used <= store.budget


@shared_tiers
def test_a_new_host_evicts_the_coldest_tail_and_not_what_shares_its_head(open_store):
    old = open_store(10)
    sessions = [branch(chain(1, 2), name, 2) for name in range(4)]
    for session in sessions:
        write(old, session)
    old.touch(old.names_of(sessions[0].keys), ENTRY_BYTES, hit=True)
    scan(old, even_if_early=True)
    old.directory.begin_new_epoch()  # Every index is lost.
    write(new := open_store(None, host="another"), chain(2))
    assert [held(new, session) for session in sessions] == [4, 3, 4, 4]


@shared_tiers
def test_a_tier_remembers_its_budget_until_a_size_is_given(open_store, caplog):
    write(first := open_store(6), prefix := chain(1, 6))
    write(other := open_store(None, host="another"), chain(2))
    assert (other.budget, held(other, prefix)) == (6 * ENTRY_BYTES, 5)
    assert "changes" not in caplog.text
    lowered = open_store(3, host="another")
    assert "budget changes from 75.5 KiB to 37.8 KiB" in caplog.text
    first.sync()
    assert (first.budget, held(lowered, prefix), held(lowered, chain(2))) == (3 * ENTRY_BYTES, 2, 1)
    for name in set(first.tier.names()):
        first.tier.delete(name)
    first.sync()
    assert open_store(None, host="a third").budget == 3 * ENTRY_BYTES


def test_a_tier_that_remembers_no_budget_is_not_cut_to_the_default(tmp_path, monkeypatch):
    write(disk(tmp_path, disk_cache_size=1 << 30), prefix := chain(1, 8))
    for path in [*tmp_path.rglob("budget-*"), *tmp_path.rglob("index*")]:
        path.unlink()
    monkeypatch.setenv("KVFABRIC_DISK_CACHE_DEFAULT_SIZE", str(2 * ENTRY_BYTES))
    store = disk(tmp_path)
    assert held(store, prefix) == 8
    assert not list(tmp_path.rglob("budget-*"))  # Only looking settles nothing.
    write(store, chain(2))
    scan(store)
    assert len(indexed(store)) >= 7 and disk(tmp_path).budget == store.budget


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
    one, other = open_store(4), open_store(4, host="another")
    write(one, kept := chain(1, 2))
    pin(one, kept)
    write(one, chain(2, 2))
    assert held(other, kept) == 2
    scan(other, even_if_early=True)
    write(other, chain(3, 2))
    scan(one, even_if_early=True)
    assert indexed(one) == {*kept.keys, *chain(3, 2).keys}


@shared_tiers
@pytest.mark.parametrize("harm", ["header", "layer", "cut", "swapped", "spliced", "reordered"])
def test_a_harmed_entry_is_a_counted_miss(open_store, harm):
    write(store := open_store(), prefix := chain(1, 2))
    entries = [entry_of(store, key) for key in prefix.keys]
    ours, other = (bytes(store.tier.get(each.name, 0, each.size)) for each in entries)
    a, b, c = (len(ours) - layers * (4096 + 16) for layers in (3, 2, 1))
    harmed = {
        "header": ours[:40] + bytes([ours[40] ^ 1]) + ours[41:],
        "layer": ours[:-99] + bytes([ours[-99] ^ 1]) + ours[-98:],
        "cut": ours[:-1],
        "swapped": other,
        "spliced": ours[:a] + other[a:],
        "reordered": ours[:a] + ours[b:c] + ours[a:b] + ours[c:],
    }
    store.tier.put(entries[0].name, [harmed[harm]])
    with pytest.raises(Damaged):
        read(store, prefix.keys[0])
    assert entry_of(store, prefix.keys[0]) is None
    assert store.counters["damaged"] == 1
    write(store, prefix)
    assert held(store, prefix) == 2


@shared_tiers
def test_the_storage_shows_nothing_and_another_secret_finds_nothing(open_store, monkeypatch):
    write(store := open_store(), prefix := chain(1, 1, "the tenant"))
    (name,) = store.names_of(prefix.keys)
    stored, key = name.encode() + bytes(store.tier.get(name, 0, ENTRY_BYTES)), prefix.keys[0]
    for secret in (b"the tenant", key, key.hex()[:16].encode(), layers_of(key)[0][:16]):
        assert secret not in stored
    monkeypatch.setenv("KVFABRIC_SECRET", "quite another secret")
    assert held(open_store(), prefix) == 0


@pytest.mark.parametrize("open_store", ["disk", "redis", "s3"], indirect=True)
def test_an_old_secrets_entries_are_counted_and_removed(open_store, monkeypatch):
    write(old := open_store(), chain(1, 3))
    pin(old, chain(1, 3))
    old.tier.put("notes.txt", [b"somebody's"])
    foreign = type(old.tier)(old.tier.place, "v1-backup")
    foreign.put(f"kv-{'0' * 40}", [b"another program's"])
    monkeypatch.setenv("KVFABRIC_SECRET", "the secret that replaces it")
    write(new := open_store(), chain(2))
    command = ["--json", f"--{new.name.replace('disk', 'disk-cache')}", new.tier.place]
    monkeypatch.setattr(commands, "print_json", (printed := []).append)

    def others(*words):
        commands.app([*words, *command], standalone_mode=False)
        rows = printed.pop()["other_secrets"]
        return [row for row in rows if row["namespace"] == old.seal.namespace]

    (listed,) = others("list")
    assert listed["entries"] == 3 and listed["bytes"] > 3 * 3 * 4096
    assert [row["entries"] for row in others("clear", "--other-secrets")] == [3]
    assert (others("list"), set(old.tier.names())) == ([], {"notes.txt"})
    assert len(set(foreign.names())) == 1
    assert held(new, chain(2)) == 1


def test_a_folder_without_a_secret_gets_a_key_that_only_its_owner_reads(tmp_path):
    write(disk(tmp_path), chain(1))
    assert held(disk(tmp_path), chain(1)) == 1
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    (tmp_path / "key").chmod(0o644)
    with pytest.raises(UsageError, match="chmod 600"):
        disk(tmp_path)


def test_redis_needs_a_secret(redis):
    with pytest.raises(UsageError, match="needs a cluster secret"):
        open_stores(CacheOptions(redis=redis.url))


def test_an_entry_that_is_compressed_after_it_was_found_is_read_and_not_deleted(tmp_path):
    write(store := disk(tmp_path), prefix := chain(1))
    key, into = prefix.keys[0], memoryview(bytearray(3 * 4096))
    found = entry_of(store, key)
    disk(tmp_path).write(prefix.label(0), LAYOUT, "bfloat16", layers_of(key), "lossless")
    assert store.read(found, into).codec == "lossless"
    assert (bytes(into), store.counters["damaged"]) == (b"".join(layers_of(key)), 0)
    store.write(prefix.label(0), LAYOUT, "bfloat16", [bytes(4096)] * 3, "int8")
    with pytest.raises(Damaged, match="lossy"):
        store.read(found, into)
    assert entry_of(store, key).codec == "int8"


@shared_tiers
def test_a_pin_holds_at_once_against_a_worker_on_another_host(open_store):
    one, other = open_store(4), open_store(4, host="another")
    write(other, kept := chain(1, 2))
    write(other, chain(2, 2))
    pin(one, kept)
    for name in range(3, 8):
        write(other, chain(name, 2))
    assert held(one, kept) == 2
    one.remove_pin(*one.directory.live_pins())
    write(other, chain(9, 4))
    assert (held(one, kept), other.directory.live_pins()) == (0, [])


@shared_tiers
def test_nothing_but_a_scan_lists_a_tier(open_store, monkeypatch):
    write(open_store(), earlier := chain(1, 2))
    store = open_store(4, host="another")
    monkeypatch.setattr(store.tier, "names", None)
    pin(store, earlier)
    for name in range(2, 6):
        write(store, chain(name, 2))
    view, job = TierView(store, FORM), Manage("", "list")
    assert view.longest_prefix(earlier).last.end == 32
    assert len(view.prefixes(job, 10)) == 2
    assert len(next(view.lineages(earlier.hints[1].hex()[:9], job))) == 2
    assert view.remove(job, None, with_longer=True) == (32, 32)  # in tokens


@shared_tiers
def test_an_emptied_tier_gets_its_pins_back_and_its_budget(open_store):
    write(store := open_store(4), kept := chain(1, 4))
    pin(store, kept)
    for name in set(store.tier.names()):
        store.tier.delete(name)
    assert store.sync().state().used == 0
    assert [each.keys for each in open_store(host="another").directory.live_pins()] == [kept.keys]


def test_a_pin_survives_a_listing_that_another_worker_wrote_at_the_same_moment(tmp_path):
    one, other = disk(tmp_path), disk(tmp_path)
    listing = next(tmp_path.rglob("directory-*"))
    without_the_pin = listing.read_bytes()
    pin(one, kept := chain(1))
    listing.write_bytes(without_the_pin)
    one.sync(), other.sync()
    assert [each.keys for each in other.directory.live_pins()] == [kept.keys]


def names_of_pins(store):
    store.sync()
    return sorted(each.name for each in store.directory.live_pins())


def named_pin(name):
    return Pin(name, "disk", "", "m", Prompt([1]), chain(1).keys, None)


def test_a_tier_that_goes_back_to_a_snapshot_neither_loses_nor_revives_a_pin(tmp_path):
    store = disk(tmp_path)
    store.add_pin(named_pin("old"))
    records = [*tmp_path.rglob("pin-*"), *tmp_path.rglob("directory-*")]
    snapshot = {path: path.read_bytes() for path in records}
    store.remove_pin(named_pin("old"))
    store.add_pin(named_pin("new"))
    next(tmp_path.rglob("pin-*")).unlink()
    for path, content in snapshot.items():
        path.write_bytes(content)
    assert names_of_pins(store) == names_of_pins(disk(tmp_path)) == ["new"]
    store.add_pin(named_pin("old"))
    assert names_of_pins(disk(tmp_path)) == ["new", "old"]


def test_a_lost_record_is_written_again_and_a_removed_one_is_not(tmp_path, caplog):
    one, other = disk(tmp_path), disk(tmp_path)
    one.add_pin(named_pin("lost"))
    next(tmp_path.rglob("pin-*")).unlink()
    one.check_pin(named_pin("lost"))
    assert names_of_pins(other) == ["lost"] and "has lost the record" in caplog.text
    one.remove_pin(named_pin("lost"))
    one.directory.begin_new_epoch()
    assert names_of_pins(other) == names_of_pins(one) == []


@shared_tiers
def test_a_clear_reaches_what_a_host_that_has_gone_had_stored(open_store):
    ours, theirs = open_store(), open_store(host="another")
    write(theirs, cleared := chain(1, 3, "acme"))
    write(theirs, kept := chain(1, 3, "other"))
    TierView(ours, FORM).remove(Manage("", "clear", tenant="acme"), None, with_longer=True)
    assert (held(ours, cleared), held(ours, kept)) == (0, 3)
    write(ours, cleared)
    assert held(open_store(host="a third"), cleared) == 3


@shared_tiers
def test_what_a_pin_kept_from_a_clear_outlasts_the_pin_on_every_host(open_store):
    ours, theirs = open_store(), open_store(host="another")
    write(theirs, kept := chain(1, 3))
    pin(theirs, kept)
    for store in (theirs, ours):
        TierView(store, FORM).remove(Manage("", "clear"), None, with_longer=True)
    theirs.remove_pin(*theirs.directory.live_pins())
    ours.sync()
    assert (held(ours, kept), held(theirs, kept)) == (3, 3)


@shared_tiers
def test_a_copy_made_after_a_clear_is_kept_on_every_host(open_store):
    ours, theirs = open_store(), open_store(host="another")
    write(theirs, prefix := chain(1))
    slot = SimpleNamespace(data=memoryview(bytearray(ENTRY_BYTES)))
    header = theirs.read(entry_of(theirs, prefix.keys[0]), slot.data)
    TierView(theirs, FORM).remove(Manage("", "clear"), None, with_longer=True)
    copying._write(theirs, header, slot, "lossless")
    ours.sync()
    assert held(ours, prefix) == 1


def test_a_tier_of_version_1_that_refuses_writes_can_be_read(tmp_path, monkeypatch):
    write(disk(tmp_path), prefix := chain(1, 2))
    for path in [*tmp_path.rglob("index*"), *tmp_path.rglob("directory-*")]:
        path.unlink()
    monkeypatch.setattr(FolderTier, "put", None)
    assert held(disk(tmp_path), prefix) == 2


def test_a_removed_folder_gets_its_key_back(tmp_path):
    store = disk(tmp_path / "cache")
    pin(store, chain(1))
    shutil.rmtree(tmp_path / "cache")
    store.sync()
    assert len(disk(tmp_path / "cache").directory.live_pins()) == 1


async def test_a_lost_or_corrupt_index_is_made_anew(tmp_path):
    script = "import sys; from tests.cache.entries import *; write(disk(sys.argv[1]), chain(1, 3))"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    for path in tmp_path.rglob("index*"):
        path.write_bytes(b"no database" * 1000)
    (store,) = open_stores(CacheOptions(host_cache=0, disk_cache=str(tmp_path)))
    epoch = store.directory.read()
    with contextlib.closing(TierRunner(store)) as runner:
        with pytest.raises(TierFailed, match="not a database"):
            await runner.catch_up()
        await until(lambda: store.directory.read() != epoch)
    scan(store)
    assert indexed(store) == set(chain(1, 3).keys)
    for path in tmp_path.rglob("index*"):
        path.unlink()
    scan(store)
    assert indexed(store) == indexed(disk(tmp_path)) == set(chain(1, 3).keys)


def test_the_index_shows_no_prompt_key_or_tenant(tmp_path):
    write(disk(tmp_path), prefix := chain(0x41414141, 1, "the tenant"))
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("index*"))
    assert b"kv-" in stored
    for secret in (b"the tenant", b"AAAA", prefix.keys[0][:8], prefix.hints[0][:8]):
        assert secret not in stored


def test_workers_that_start_together_all_get_the_shared_index(tmp_path):
    processes = multiprocessing.get_context("spawn")
    barrier, with_a_file = processes.Barrier(4), processes.Queue()
    arguments = barrier, tmp_path, 60, with_a_file
    workers = [processes.Process(target=open_in_step, args=arguments) for _ in range(4)]
    for worker in workers:
        worker.start()
    assert [with_a_file.get(timeout=60) for _ in range(240)].count(False) == 0
    for worker in workers:
        worker.join()


def test_an_index_that_a_frozen_worker_has_locked_refuses_writes_as_full(tmp_path, monkeypatch):
    monkeypatch.setattr("kvfabric.cache.store.index.LOCK_TIMEOUT_S", 0.01)
    write(ours := disk(tmp_path), prefix := chain(1))
    with disk(tmp_path).index.transaction():
        with pytest.raises(TierFull, match="locked"):
            write(ours, chain(2))
        assert held(ours, prefix) == 1


def test_a_plug_in_that_cannot_be_made_is_refused_by_name(tmp_path, monkeypatch):
    install_the_plug_in_from_the_docs(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    monkeypatch.setattr("my_tier.SqliteTier.__init__", lambda self, place, namespace: int(place))
    with pytest.raises(UsageError, match=r"the sqlite tier cannot be opened: ValueError.*'lots'"):
        open_stores(CacheOptions(plugin_cache="sqlite:lots"))
