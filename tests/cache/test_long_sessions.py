"""A turn costs what it adds, and the routers follow the hot part of a tier of any size."""

import asyncio
import contextlib
import random
import sys
import threading
from array import array
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import kvfabric.cache
from kvfabric.cache import save
from kvfabric.cache.cache import Cache
from kvfabric.cache.format import recent
from kvfabric.cache.format.chunks import (
    Chain,
    Checkpoint,
    Checkpointed,
    Form,
    Window,
    last_piece_keys,
    piece_key,
)
from kvfabric.cache.format.sealing import Seal
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.save import Ending
from kvfabric.cache.store import hot, index
from kvfabric.cache.store.host_store import HostStore
from kvfabric.cache.store.retention import Wish
from kvfabric.cache.store.scan import scan
from kvfabric.control.routing import Retention
from kvfabric.kv import _hashing
from kvfabric.kv.keys import Scope, block_keys, bound_key, hint_of, hints_of
from kvfabric.kv.layout import dense_layout
from kvfabric.worker.prefixes import KVEventBuffer
from tests.cache.entries import ENTRY_BYTES, LAYOUT, SECRET, branch, chain, disk, write
from tests.support import until

PACKAGE = str(Path(kvfabric.cache.__file__).parents[1])
SCOPE = Scope(model="m", revision="r", dtype="bfloat16")
CHUNK = dense_layout(
    dtype="bfloat16", layers=1, heads=1, head_size=2, parts=1, blocks=1, block_tokens=16
)
FORM = Form(LAYOUT, 16, [CHUNK])


def tokens_of(chunks, seed=0):
    return list(random.Random(seed).randbytes(16 * chunks))


async def copy_nothing(part):
    await asyncio.sleep(0)


@contextlib.asynccontextmanager
async def cache_of(store, form=FORM):
    events = KVEventBuffer()
    cache = Cache(CacheOptions(), [store], form, events.note_hints)
    (tier,) = cache.tiers.values()

    async def reported():
        await tier.catch_up()
        changes = events.everything().values()
        return {hint for each in changes for hint in np.frombuffer(each.added, "<i8").tolist()}

    cache.reported = reported
    try:
        await tier.catch_up()
        yield cache
    finally:
        tier.close()


async def serve(cache, tokens, hit=0, step=8):
    """Save a retained request as an engine does, with steps of that many chunks."""
    saving, start = cache.begin_saving(SCOPE), hit
    for stop in range(hit + 16 * step, len(tokens), 16 * step):
        saving.extend(tokens, stop)
        await cache.save_more(saving, range(start, stop), copy_nothing)
        start = stop
    saving.extend(tokens, len(tokens))
    rest = range(min(start, saving.stored_tokens()), len(tokens))
    ending = Ending(len(tokens), [Wish.of(Retention(60, "session"))])
    await cache.save_more(saving, rest, copy_nothing, (), ending)
    await cache.flush()
    await cache.reported()
    _ = cache.slab.holes  # This merges its freed slots, which is this turn's work.


@pytest.fixture
def work(monkeypatch):
    """Counts our lines of Python on any later thread, the bytes hashed, and the rows changed."""
    counts, hash_chain = Counter(), _hashing.chain

    def trace(frame, event, _):
        counts["lines"] += event == "line"
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    def counted_chain(start, tokens, *more):
        counts["hashed"] += len(tokens)
        return hash_chain(start, tokens, *more)

    def connect(uri, connect=index.Index._connect):
        connections.append(db := connect(uri))
        return db

    async def of(awaitable):
        counts.clear()
        counts["rows"] -= sum(db.total_changes for db in connections)
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            await awaitable
        finally:
            sys.settrace(earlier)
        counts["rows"] += sum(db.total_changes for db in connections)
        return counts.copy()

    connections = []
    monkeypatch.setattr(index.Index, "_connect", staticmethod(connect))
    monkeypatch.setattr(_hashing, "chain", counted_chain)
    threading.settrace(trace)
    yield of
    threading.settrace(None)


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_turn_takes_no_more_work_after_a_longer_prefix(tier, tmp_path, work):
    costs = []
    for chunks in (40, 400):
        store = HostStore(1 << 24) if tier == "host" else disk(tmp_path / str(chunks))
        async with cache_of(store) as cache:
            history = tokens_of(chunks, chunks)
            await serve(cache, history, step=chunks)
            costs.append(await work(serve(cache, history + tokens_of(4), len(history), step=2)))
            assert store.index.retained.bytes_of(None) == store.index.state().used
            assert store.counters["writes"] == chunks + 4
    short, long = costs
    assert short["lines"] > 500 and all(long[kind] < 1.1 * short[kind] for kind in short), costs


@pytest.mark.parametrize("room", [1 << 24, 100_000])
async def test_a_token_takes_no_more_work_in_a_longer_prefill(room, work):
    costs = []
    for chunks in (64, 640):
        async with cache_of(HostStore(room)) as cache:
            costs.append(await work(serve(cache, tokens_of(chunks, room + chunks))))
            kept = cache.tiers["host"].store.index.state().entries
            assert (kept == chunks) == (chunks == 64 or room > 100_000)
            assert await cache.reported() == set(
                hints_of(FORM.chain(SCOPE, tokens_of(chunks, room + chunks)).hints[:kept])
            )
    short, long = costs
    assert all(long[kind] < 11 * short[kind] for kind in short), costs


async def test_a_tier_that_was_behind_gets_its_chunks_later_and_retains_them(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "BATCH_BYTES", 1)
    store, may_write, tokens = disk(tmp_path), threading.Event(), tokens_of(12)
    put = store.tier.put
    async with cache_of(store) as cache:
        store.tier.put = lambda *value: may_write.wait(60) and put(*value)
        saving = cache.begin_saving(SCOPE)
        saving.extend(tokens, 16 * 8)
        await cache.save_more(saving, range(16 * 8), copy_nothing, patience_s=0.01)
        assert store.counters["dropped"] == 6
        may_write.set()
        await serve(cache, tokens, hit=16 * 8)
        assert store.index.state().entries == 12
        assert store.index.retained.bytes_of(None) == store.index.state().used


async def test_requests_that_end_in_a_burst_are_ranked_over_many_turns_of_the_loop():
    async with cache_of(store := HostStore(1 << 24)) as cache:
        await serve(cache, tokens := tokens_of(4))
        touches, most = [], 0
        store.touch = lambda *prefix, **how: touches.append(prefix)
        for _ in range(200):
            cache.save_behind(SCOPE, tokens, copy_nothing)
        while (before := len(touches)) < 200:
            await asyncio.sleep(0)
            most = max(most, len(touches) - before)
        assert most <= 20


@pytest.mark.parametrize("lookahead", [0, 1])
def test_keys_from_an_earlier_turn_are_reused_only_as_far_as_the_tokens_are_equal(
    lookahead, monkeypatch
):
    monkeypatch.setattr(recent, "MOST_BYTES", 100_000)
    rng, prompts = random.Random(lookahead), [tokens_of(40)]
    for _ in range(300):
        tokens = rng.choice(prompts)[: rng.choice([None, None, rng.randrange(500, 700)])]
        tokens += tokens_of(1, rng.random())[: rng.randrange(17)]
        if rng.random() < 0.5:
            tokens[rng.choice([0, 15, 16, 17, -1, rng.randrange(len(tokens))])] += 1
        prompts = [*prompts[-3:], tokens]
        salt, layout = rng.choice([None] * 5 + ["x"]), rng.choice("aaaaab")
        scope = Scope(model="m", revision="r", dtype="d", lookahead=lookahead, salt=salt)
        cut = Chain(scope, rng.choice([tokens, array("i", tokens)]), 16, layout)
        assert cut.hints == block_keys(scope.root(), tokens, 16, lookahead)
        assert cut.keys == [bound_key(hint, layout) for hint in cut.hints]
        assert sum(each.size for each in recent.RECENT._prompts.values()) <= 100_000


@pytest.mark.parametrize("secret", [None, SECRET])
def test_many_keys_are_named_as_each_alone_is(secret):
    seal, keys = Seal(secret), [*chain(1, 50).keys, bytes(32)]
    assert seal.names("kv", keys) == [seal.name("kv", key) for key in keys]
    assert (seal.names("kv", []), hints_of(keys)) == ([], list(map(hint_of, keys)))
    assert last_piece_keys(keys) == [piece_key(key, 0) for key in keys]


# ---- what the routers follow ----


def use(store, prefix):
    names = store.names_of(prefix.keys)
    for at in store.lacking(names):
        store.write(prefix.label(at), LAYOUT, "bfloat16", [b"KV"])
    store.touch(names, ENTRY_BYTES, hit=False)


def is_closed(reported, prefixes):
    flags = ([hint in reported for hint in hints_of(prefix.hints)] for prefix in prefixes)
    return all(each == sorted(each, reverse=True) for each in flags)


@pytest.mark.parametrize("entries", [10_000, 150])
async def test_the_routers_follow_the_prefixes_that_any_worker_has_used_last(
    entries, tmp_path, monkeypatch
):
    monkeypatch.setattr(hot, "MOST_HINTS", 60)
    monkeypatch.setattr(hot, "_ROWS_A_QUERY", 7)
    rng, system = random.Random(entries), chain(1, 6)
    theirs = disk(tmp_path, disk_cache_size=entries * 450)
    sessions, last_used = [], []

    async def check(cache):
        reported = await cache.reported()
        assert len(reported) <= 60 and is_closed(reported, sessions)
        assert all(reported >= set(hints_of(each.hints)) for each in last_used[-2:])
        for each in sessions:
            lacking = theirs.lacking(theirs.names_of(each.keys))
            assert reported.isdisjoint(hint_of(each.hints[at]) for at in lacking)

    async with cache_of(disk(tmp_path)) as cache:
        for number in range(60):
            if number % 3 < 2:
                sessions.append(branch(system, number, rng.randint(2, 16)))
            last_used.append(sessions[-1] if number % 3 < 2 else rng.choice(sessions))
            use(theirs, last_used[-1])
            await check(cache)
        monkeypatch.setattr(index, "_KEPT_CHANGES", 3)  # It falls too far behind.
        last_used.append(sessions[0])
        use(theirs, sessions[1]), use(theirs, sessions[0])
        last_used[-2] = sessions[1]
        await check(cache)
    async with cache_of(disk(tmp_path)) as just_started:
        await check(just_started)
        scan(theirs, even_if_early=True)
        theirs.directory.begin_new_epoch()  # Every index is lost.
        await just_started.reported()
        scan(theirs)
        await check(just_started)
    assert bool(theirs.counters["evictions"]) == (entries == 150)


async def test_many_changes_of_the_host_tier_are_followed_off_the_loop(monkeypatch, work):
    monkeypatch.setattr(hot, "_ROWS_A_QUERY", 10)
    async with cache_of(store := HostStore(1 << 24)) as cache:
        write(store, prefix := chain(1, 200), size=16)

        async def wake():
            cache.tiers["host"].wake()

        assert (await work(wake()))["lines"] < 100
        assert await cache.reported() == set(hints_of(prefix.hints))


@pytest.fixture(params=["host", "disk"])
def small_store(request, tmp_path):
    """It has room for less than 32 chunks. One writer makes its order certain."""
    if request.param == "host":
        return HostStore(10_000)
    store = disk(tmp_path, disk_cache_size=10_000)
    store.tier.parallel_calls = 1
    return store


def holds_only_the_beginning(store, tokens):
    kept, keys = store.index.state().entries, FORM.chain(SCOPE, tokens).keys
    return 8 < kept < 32 and store.lacking(store.names_of(keys)) == [*range(kept, len(keys))]


@pytest.mark.parametrize("requests", [1, 2])
@pytest.mark.parametrize("slow", [range(32), range(4, 32)])
async def test_a_full_tier_keeps_a_prompts_first_chunks_although_their_copy_is_slower(
    small_store, requests, slow
):
    async def copy_slowly(part):
        has_begun.set()
        await may_copy.wait()

    has_begun, may_copy, tokens = asyncio.Event(), asyncio.Event(), tokens_of(64)
    async with cache_of(small_store) as cache:
        savings = [cache.begin_saving(SCOPE) for _ in range(requests)]
        for saving in savings:
            saving.extend(tokens, len(tokens))
        cache.save_more(savings[0], range(16 * slow.start, 16 * slow.stop), copy_slowly)
        await has_begun.wait()
        await cache.save_more(savings[-1], range(len(tokens)), copy_nothing)
        await until(lambda: small_store.counters["full"])
        may_copy.set()
        await cache.flush()
        assert holds_only_the_beginning(small_store, tokens)


@pytest.mark.parametrize("gap", [range(32), range(3, 5), range(2, 20)])
async def test_the_next_request_fills_a_gap_in_a_full_tier(small_store, gap):
    async with cache_of(small_store) as cache:
        saving = cache.begin_saving(SCOPE)
        saving.extend(tokens := tokens_of(64), len(tokens))
        for some in (range(16 * gap.start), range(16 * gap.stop, len(tokens))):
            await cache.save_more(saving, some, copy_nothing)
            await cache.flush()
        await cache.reported()
        assert not holds_only_the_beginning(small_store, tokens)
        await serve(cache, tokens, hit=len(tokens))
        assert holds_only_the_beginning(small_store, tokens)


@pytest.mark.parametrize(("first", "kept"), [([128], [8]), ([], [4])])
async def test_a_checkpoint_takes_the_room_of_later_chunks_but_of_no_later_checkpoint(
    small_store, first, kept
):
    form = Form(LAYOUT, 16, [CHUNK], [Checkpointed(CHUNK, Window(48, 16))])
    tokens = tokens_of(8)
    async with cache_of(small_store, form) as cache:
        for ends in (first, [64, *first]):
            saving = cache.begin_saving(SCOPE)
            saving.extend(tokens, len(tokens))
            await cache.save_more(saving, range(len(tokens)), copy_nothing, ends)
            await cache.flush()
            full = small_store.index.state().used + 50
            small_store._limit = lambda tenant, full=full: full
        pieces = {count: Checkpoint(form, saving.chains[0], count).keys for count in (4, 8)}
        lacking = {n: small_store.lacking(small_store.names_of(it)) for n, it in pieces.items()}
        assert [count for count in lacking if not lacking[count]] == kept
