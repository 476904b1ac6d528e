"""The disk tier's direct I/O, and its several drives."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvfabric.base import direct_io
from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.folders import folders_named, join_folders
from kvfabric.cache import Room
from kvfabric.cache.backends import disk as backend
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.format.sealing import Damaged
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.opening import open_stores
from kvfabric.cache.store.records import Pin
from kvfabric.cache.store.scan import scan
from kvfabric.control.routing import Prompt
from tests.cache.entries import ENTRY_BYTES, chain, disk, entry_of, held, layers_of, read, write
from tests.support import kvfabric

MIB = 1 << 20
LARGE_LAYER = 3 * MIB + 1
VALUE = np.random.default_rng(0).bytes(2 * direct_io.REQUEST_BYTES + 5)


def with_a_host_tier(folder):
    _, store = open_stores(CacheOptions(host_cache=MIB, disk_cache=str(folder)))
    scan(store)
    return store


def entries_in(folder):
    return list(folder.rglob("kv-*"))


def cached_bytes(folder):
    command = ["fincore", "--bytes", "--noheadings", "--output=RES", *entries_in(folder)]
    return sum(map(int, subprocess.check_output(command).split()))


def put_aligned(tier, name, value):
    with direct_io.aligned_buffer(len(value)) as buffer:
        buffer[:] = value
        tier.put(name, [buffer])


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


# ---- direct I/O ----


@pytest.fixture
def on_a_drive(tmp_path):
    kind = subprocess.check_output(["stat", "-f", "-c%T", tmp_path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs") or not shutil.which("fincore"):
        pytest.skip("needs fincore, and temporary files on ext4 or XFS")
    return tmp_path


def test_beside_a_host_tier_kv_stays_out_of_the_page_cache(on_a_drive):
    write(store := with_a_host_tier(on_a_drive), prefix := chain(1), LARGE_LAYER)
    assert cached_bytes(on_a_drive) <= os.sysconf("SC_PAGESIZE")  # The last, partial block.
    assert read(store, prefix.keys[0], LARGE_LAYER) == layers_of(prefix.keys[0], LARGE_LAYER)
    for path in on_a_drive.rglob("index*"):
        path.unlink()
    scan(store)
    assert store.index.state().entries == 1
    assert cached_bytes(on_a_drive) <= 2 * os.sysconf("SC_PAGESIZE")  # And the header.


def test_without_a_host_tier_the_page_cache_keeps_kv(on_a_drive):
    write(disk(on_a_drive), chain(1), LARGE_LAYER)
    assert cached_bytes(on_a_drive) > LARGE_LAYER


@pytest.mark.parametrize("openers", [(disk, with_a_host_tier), (with_a_host_tier, disk)])
def test_direct_and_buffered_workers_read_each_others_files(tmp_path, openers):
    writer, reader = (each(tmp_path) for each in openers)
    write(writer, prefix := chain(1), LARGE_LAYER)
    (key,), (path,) = prefix.keys, entries_in(tmp_path)
    assert path.stat().st_size == entry_of(writer, key).size
    assert read(reader, key, LARGE_LAYER) == layers_of(key, LARGE_LAYER)


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 4097, 4 * MIB, 4 * MIB + 1, len(VALUE)])
def test_a_value_of_any_size_is_stored_exactly_and_read_whole(tmp_path, size):
    put_aligned(tier := FolderTier(str(tmp_path), ""), "kv-a", VALUE[:size])
    assert (tmp_path / "kv-a").read_bytes() == VALUE[:size]
    with tier.reading("kv-a", 16 * MIB) as read_next:
        assert b"".join(bytes(read_next(MIB + 16)) for _ in range(10)) == VALUE[:size]


@pytest.mark.parametrize("refuses", ["the flag", "its use"])
def test_a_file_system_without_direct_io_is_used_through_the_page_cache(
    tmp_path, monkeypatch, refuses
):
    control, refusals = fcntl.fcntl, []

    def refusing(call, is_direct):
        def checked(*arguments):
            if is_direct(*arguments):
                refusals.append(call)
                failing_with(errno.EINVAL)()
            return call(*arguments)

        return checked

    def has_flag(file, *_):
        return control(file, fcntl.F_GETFL) & os.O_DIRECT

    if refuses == "the flag":
        sets_flag = lambda file, command, flags=0: flags & os.O_DIRECT  # noqa: E731
        monkeypatch.setattr(fcntl, "fcntl", refusing(control, sets_flag))
    else:
        for name in ("write", "writev", "preadv"):
            monkeypatch.setattr(os, name, refusing(getattr(os, name), has_flag))
    write(store := with_a_host_tier(tmp_path), prefix := chain(1), LARGE_LAYER)
    assert read(store, prefix.keys[0], LARGE_LAYER) == layers_of(prefix.keys[0], LARGE_LAYER)
    assert len(refusals) >= 2


def test_later_bytes_are_read_before_they_are_asked_for_and_hold_up_no_earlier_ones(
    tmp_path, monkeypatch
):
    put_aligned(tier := FolderTier(str(tmp_path), ""), "kv-a", VALUE)
    read_range, both_begun = direct_io.read_range, threading.Barrier(3, timeout=30)

    def held_up(file, into, start, size):
        if start:
            both_begun.wait()
        return read_range(file, into, start, size)

    monkeypatch.setattr(direct_io, "read_range", held_up)
    with tier.reading("kv-a", len(VALUE)) as read_next:
        assert read_next(MIB) == VALUE[:MIB]
        both_begun.wait()
        assert read_next(len(VALUE)) == VALUE[MIB:]


def test_a_file_that_is_cut_short_during_a_read_gives_no_stale_bytes(tmp_path):
    (tmp_path / "cut").write_bytes(VALUE[: 5 * MIB])
    with (
        open(tmp_path / "cut", "rb") as file,
        ThreadPoolExecutor(2) as threads,
        direct_io.ReadAhead(file.fileno(), len(VALUE), threads) as ahead,
    ):
        assert ahead.read_next(len(VALUE)) == VALUE[: 5 * MIB]


# ---- naming several folders ----


@pytest.mark.parametrize(
    ("text", "folders"),
    [
        ("/a,/b", ["/a", "/b"]),
        ("a, ./b,../c,~/d", ["a", "./b", "../c", "/home/ann/d"]),
        ("file:///a%2C/b,file:///c", ["/a,/b", "/c"]),
        ("/kv,old/a,b", ["/kv,old/a,b"]),
        ("/kv,", ["/kv,"]),
    ],
)
def test_a_comma_parts_folders_only_before_a_path(text, folders, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    assert folders_named(text) == folders


def test_a_folder_whose_name_looks_like_a_list_is_one_folder(tmp_path):
    (odd := tmp_path / "a,/b").mkdir(parents=True)
    write(disk(odd), chain(1))
    assert len(entries_in(odd)) == 1
    assert folders_named(join_folders(["/c", str(odd)])) == ["/c", str(odd)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{0}/a,,{0}/b", "comma too many"),
        ("{0}/a,{0}/b,", "comma too many"),
        (",{0}/a", "comma too many"),
        ("{0}/a,{0}/./a", "only once"),
        ("{0}/a,s3://bucket", "Use --s3"),
        ("{0}/file/a,{0}/file/b", "cannot use .*file/a"),
    ],
)
def test_a_wrong_list_is_refused(tmp_path, text, cause):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=cause):
        disk(text.format(tmp_path))


# ---- several drives ----

PREFIX = chain(1, 60)


@pytest.fixture
def drives(tmp_path, monkeypatch):
    """Opens the tier on the folders with those letters."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return lambda letters, **options: disk(
        ",".join(str(tmp_path / letter) for letter in letters), **options
    )


def pin(name):
    return Pin(name, "disk", "", "m", Prompt([1]), chain(1).keys, None)


def pins_of(store):
    return sorted(each.name for each in store.directory.live_pins())


def on_drive(monkeypatch, letters, method, replacement):
    original = getattr(backend._Drive, method)

    def chosen(drive, *arguments, **more):
        return (replacement if drive.place[-1] in letters else original)(drive, *arguments, **more)

    monkeypatch.setattr(backend._Drive, method, chosen)


def break_drive(folder):
    folder.rename(folder.with_suffix(".away"))
    folder.touch()


def test_a_prompt_is_spread_over_all_drives_under_one_budget(drives, tmp_path):
    write(store := drives("abc", disk_cache_size=60 * ENTRY_BYTES), PREFIX)
    counts = [len(entries_in(tmp_path / letter)) for letter in "abc"]
    assert sum(counts) == held(store, PREFIX) == 60 and all(counts)
    write(store, chain(2, 30))
    assert sum(path.stat().st_size for path in entries_in(tmp_path)) <= store.budget


def test_adding_and_reordering_folders_loses_nothing(drives):
    write(store := drives("b", disk_cache_size=70 * ENTRY_BYTES), PREFIX)
    store.add_pin(pin("kept"))
    for letters in "ab", "cba", "bca":
        store = drives(letters)
        assert (held(store, PREFIX), pins_of(store)) == (60, ["kept"])
        assert store.budget == 70 * ENTRY_BYTES


@pytest.mark.parametrize("rest", ["bc", "ac", "c"])
def test_removing_folders_loses_only_their_entries(drives, tmp_path, rest):
    drives("a", disk_cache_size=70 * ENTRY_BYTES).add_pin(pin("from before the others"))
    write(drives("abc"), PREFIX)
    store, left = drives(rest), sum(len(entries_in(tmp_path / letter)) for letter in rest)
    assert held(store, PREFIX) == store.index.state().entries == left > 0
    assert (pins_of(store), store.budget) == (["from before the others"], 70 * ENTRY_BYTES)


def test_a_folder_that_comes_back_revives_no_pin(drives):
    drives("ab").add_pin(pin("old"))
    store = drives("b")
    store.remove_pin(pin("old"))
    store.add_pin(pin("new"))
    assert pins_of(drives("ab")) == pins_of(drives("a")) == ["new"]


def test_an_entry_that_is_written_again_lies_on_one_drive(drives, tmp_path):
    write(drives("a"), PREFIX)
    write(drives("abc"), PREFIX)
    assert len(entries_in(tmp_path)) == 60


def test_folders_with_different_keys_are_refused(drives):
    drives("a"), drives("b")
    with pytest.raises(UsageError, match="different keys"):
        drives("ab")


@pytest.mark.parametrize("how", ["says so", "refuses"])
def test_a_full_drive_passes_entries_on_and_is_still_read(drives, tmp_path, monkeypatch, how):
    write(store := drives("ab"), PREFIX)
    before = entries_in(tmp_path / "a")
    if how == "says so":
        on_drive(monkeypatch, "a", "free_room", lambda _: Room(MIB, MIB))
    else:
        on_drive(monkeypatch, "a", "put", failing_with(errno.ENOSPC))
    write(store, later := chain(2, 30))
    store.add_pin(pin("kept"))
    assert (held(store, PREFIX), held(store, later), pins_of(drives("ab"))) == (60, 30, ["kept"])
    assert entries_in(tmp_path / "a") == before and not store.counters["evictions"]


def test_when_all_drives_are_full_the_oldest_entries_make_room(drives, monkeypatch):
    def room(drive):
        return Room((20 - len(entries_in(drive.folder))) * ENTRY_BYTES, 0)

    on_drive(monkeypatch, "ab", "free_room", room)
    write(store := drives("ab"), old := chain(1, 38))
    write(store, new := chain(2, 20))
    assert held(store, new) == 20 and 10 < held(store, old) <= 20


@pytest.mark.parametrize("broken", "ab")
def test_a_failed_drive_costs_only_its_entries_until_it_is_back(
    drives, tmp_path, monkeypatch, caplog, broken
):
    write(store := drives("ab"), PREFIX)
    store.add_pin(pin("kept"))
    lost = len(entries_in(tmp_path / broken))
    break_drive(tmp_path / broken)
    for each in store, drives("ab"):
        write(each, later := chain(2, 20))
        assert (held(each, PREFIX), held(each, later), pins_of(each)) == (60 - lost, 20, ["kept"])
    assert f"goes on without {tmp_path / broken}" in caplog.text
    with pytest.raises(KVFabricError, match=f"may stay in {tmp_path / broken}"):
        store.delete(store.names_of(later.keys))
    (tmp_path / broken).unlink()
    (tmp_path / f"{broken}.away").rename(tmp_path / broken)
    now = backend.time.monotonic
    monkeypatch.setattr(backend.time, "monotonic", lambda: now() + backend.SET_ASIDE_S)
    assert held(store, PREFIX) == 60


def test_a_drive_that_fails_during_a_read_is_no_fault_of_the_tier(drives, tmp_path, monkeypatch):
    write(store := drives("ab"), PREFIX)
    entry = entry_of(store, PREFIX.keys[0])
    (path,) = tmp_path.rglob(entry.name)
    with monkeypatch.context() as patch, pytest.raises(Damaged, match="has gone"):
        patch.setattr(os, "readv", failing_with(errno.EIO))
        store.read(entry, memoryview(bytearray(ENTRY_BYTES)))
    assert held(store, PREFIX) == 60 - len(entries_in(path.parent))


def test_when_every_drive_fails_the_tier_does(drives, tmp_path):
    store = drives("ab")
    for letter in "ab":
        break_drive(tmp_path / letter)
    with pytest.raises(NotADirectoryError):
        store.tier.holds(["kv-a"])


def test_the_commands_list_and_clear_all_folders(drives, tmp_path):
    write(drives("ab"), PREFIX)
    flags = "--disk-cache", f"{tmp_path}/b,{tmp_path}/a"
    listed = json.loads(kvfabric("cache", "list", *flags, "--json").stdout)
    assert [entry["tokens"] for entry in listed["entries"]] == [len(PREFIX.tokens)]
    mistyped = kvfabric("cache", "list", "--disk-cache", f"{tmp_path}/a,{tmp_path}/typo")
    assert mistyped.returncode == 2 and "no folder" in mistyped.stderr
    assert kvfabric("cache", "clear", *flags, "--all").returncode == 0
    assert not entries_in(tmp_path)
