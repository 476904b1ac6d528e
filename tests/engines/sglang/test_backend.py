"""The HiCache backend under SGLang's own factory, page hashes and host pools."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer

from kvfabric.base.errors import UsageError
from kvfabric.cache import TierFull
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.format.chunks import Label
from kvfabric.engines.sglang import clearing
from kvfabric.engines.sglang.paged import cache as paged_cache
from kvfabric.kv.identity.weights import identity
from kvfabric.kv.keys import Scope, bound_key
from tests.cache.entries import SECRET, disk, layouts_in
from tests.engines.sglang.pools import (
    backend_on,
    hashes_of,
    in_batches,
    indices_of,
    mha_pool,
    mla_pool,
    pages_in,
)
from tests.redis_server import RedisServer
from tests.support import eventually

PAGES = 150
HASHES = hashes_of(range(16 * PAGES))
DENSE = torch.arange(PAGES)
SCATTERED = torch.randperm(256, generator=torch.Generator().manual_seed(0))[:PAGES]


@pytest.fixture
def backend_for(tiny_model, tmp_path):
    def backend_for(pool=None, rank=0, ranks=2, stage=(0, 1), model=tiny_model, **settings):
        pool = pool or mha_pool()
        pool.kv_buffer.normal_()
        settings = {"disk_cache": str(tmp_path / "tier"), **settings}
        opened.append(backend_on(pool, model, settings, rank, ranks, stage=stage))
        return opened[-1]

    opened = []
    yield backend_for
    for backend in opened:
        backend.close()


def save(backend, hashes=HASHES, slots=DENSE):
    pool, slots = backend.mem_pool_host, slots[: len(hashes)]
    assert in_batches(backend.batch_set_v1, pool, hashes, slots) == len(hashes)
    return pages_in(pool, slots)


def load(backend, hashes=HASHES, slots=DENSE):
    pool = backend.mem_pool_host
    count = in_batches(backend.batch_get_v1, pool, hashes, slots[: len(hashes)])
    return pages_in(pool, slots[: max(count, 1)])[:count]


def files_in(folder):
    return sorted(folder.rglob("kv-*"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("slots", [(DENSE, SCATTERED), (SCATTERED, DENSE + 3)])
@pytest.mark.parametrize(
    ("pool_of", "layout"),
    [
        *[(mha_pool, each) for each in ("layer_first", "page_first", "page_first_direct")],
        (mha_pool, "page_head"),
        *[(mla_pool, each) for each in ("layer_first", "page_first", "page_first_direct")],
    ],
)
def test_another_instance_gets_the_same_pages_and_no_others(backend_for, pool_of, layout, slots):
    writer, reader = backend_for(pool_of(layout)), backend_for(pool_of(layout))
    others = sorted(set(range(256)) - set(slots[1].tolist()))
    untouched = pages_in(reader.mem_pool_host, others)
    assert reader.batch_exists(HASHES) == 0
    saved = save(writer, slots=slots[0])
    assert reader.batch_exists([*HASHES, "0" * 64]) == PAGES
    assert torch.equal(load(reader, slots=slots[1]), saved)
    assert torch.equal(pages_in(reader.mem_pool_host, others), untouched)


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_head"])
def test_the_older_calls_share_entries_with_the_zero_copy_ones(backend_for, layout):
    old, new = backend_for(mha_pool(layout)), backend_for(mha_pool(layout))
    pool = old.mem_pool_host
    assert old.batch_set(HASHES[:8], [pool.get_data_page(16 * at) for at in range(8)])
    assert torch.equal(load(new, HASHES[:8]), pages_in(pool, range(8)))
    saved = save(new, other := hashes_of(range(1, 129)))
    found = old.batch_get(["none", *other], [pool.get_dummy_flat_data_page() for _ in range(9)])
    assert found[0] is None
    assert torch.equal(torch.stack(found[1:]).view(torch.uint8), saved)


def test_pages_of_one_token_share_files(backend_for, tmp_path):
    hashes, slots = hashes_of(range(1024), 1), torch.arange(1024)
    saved = save(backend_for(mha_pool(page=1)), hashes, slots)
    assert len(files_in(tmp_path)) == 1024 // 128
    assert torch.equal(load(backend_for(mha_pool(page=1)), hashes, slots), saved)


def test_prompts_that_part_within_an_entry_share_what_comes_before(backend_for):
    first, second = backend_for(), backend_for()
    saved = save(first)
    branch = hashes_of([*range(16 * 21), *[7] * 16 * 30])
    assert second.batch_exists(branch) == 21
    assert torch.equal(load(second, branch), saved[:21])
    whole = save(second, branch)
    assert torch.equal(load(first, branch, SCATTERED), whole)
    assert torch.equal(load(first, HASHES[5:40]), saved[5:40])


@pytest.mark.parametrize("other", [{"rank": 1}, {"ranks": 4}, {"tenant": "other"}])
def test_another_rank_or_tenant_misses(backend_for, other):
    save(backend_for())
    assert backend_for(**other).batch_exists(HASHES) == 0


def test_another_layout_misses(backend_for):
    save(backend_for())
    assert backend_for(mha_pool("layer_first")).batch_exists(HASHES) == 0


def test_a_pipeline_stage_with_other_layers_misses(backend_for, monkeypatch):
    def stage_from(layer):
        pool = mha_pool()
        pool.start_layer = layer
        return backend_for(pool, stage=(1, 3))

    save(stage_from(2))
    assert stage_from(2).batch_exists(HASHES) == PAGES
    assert stage_from(3).batch_exists(HASHES) == 0
    monkeypatch.setenv("SGLANG_PP_LAYER_PARTITION", "3,2,1")  # Not every pool knows its layers.
    assert stage_from(2).batch_exists(HASHES) == 0


@pytest.mark.parametrize("is_private", [False, True])
def test_every_rank_stores_latent_kv_only_in_a_private_scope(backend_for, tmp_path, is_private):
    without_weights = {"model": str(tmp_path)} if is_private else {}
    backend = backend_for(mla_pool(), rank=1, **without_weights)
    controller = SimpleNamespace(storage_backend=backend, storage_config=backend._config)
    assert HiCacheController.backup_skip.fget(controller) != is_private


def test_every_rank_loads_the_one_copy_of_latent_kv(backend_for):
    saved = save(backend_for(mla_pool()))
    assert torch.equal(load(backend_for(mla_pool(), rank=3, ranks=4)), saved)


def test_a_clear_leaves_other_tenants(backend_for):
    ours, theirs = backend_for(), backend_for(tenant="other")
    save(ours)
    saved = save(theirs)
    backend_for(rank=1).clear()
    assert ours.batch_exists(HASHES) == 0
    assert torch.equal(load(theirs), saved)


def test_a_slow_clear_goes_on_behind_a_server_that_misses_meanwhile(backend_for, monkeypatch):
    def slow(*arguments):
        woken.wait(60)
        remove_scope(*arguments)

    ours, theirs, woken = backend_for(), backend_for(), threading.Event()
    remove_scope = paged_cache.remove_scope
    monkeypatch.setattr(paged_cache, "remove_scope", slow)
    monkeypatch.setattr(clearing, "WAIT_S", 0.05)
    save(ours)
    ours.clear()
    assert (ours.batch_exists(HASHES), theirs.batch_exists(HASHES)) == (0, PAGES)
    woken.set()
    eventually(lambda: not ours.requires_rank_local_backup)
    assert theirs.batch_exists(HASHES) == 0
    assert torch.equal(save(ours), load(theirs))


def test_after_a_failed_clear_nothing_is_shared_until_one_works(backend_for, monkeypatch):
    def failing(*arguments):
        raise TierFull("No space left")  # After this fault we do not back off.

    ours, theirs = backend_for(), backend_for()
    save(ours)
    with monkeypatch.context() as patch:
        patch.setattr(paged_cache, "remove_scope", failing)
        ours.clear()
    assert (ours.batch_exists(HASHES), theirs.batch_exists(HASHES)) == (0, PAGES)
    ours.clear()
    assert torch.equal(save(theirs), load(ours))


def test_a_switch_of_roles_deletes_nothing(backend_for, hooks):
    from sglang.srt.disaggregation import role_switch

    backend, scheduler = backend_for(), Mock(disable_radix_cache=False)
    scheduler.tree_cache.clear_storage_backend.side_effect = backend.clear
    save(backend)
    role_switch._release_prefix_cache_for_role_switch(scheduler)
    scheduler.tree_cache.clear_storage_backend.assert_called_once()
    assert backend.batch_exists(HASHES) == PAGES
    backend.clear()
    assert backend.batch_exists(HASHES) == 0


def test_a_damaged_entry_ends_the_hit_and_is_stored_anew(backend_for, tmp_path):
    backend = backend_for()
    saved = save(backend, HASHES[:16])
    save(backend)
    path = files_in(tmp_path)[-1]
    path.write_bytes(path.read_bytes()[:-50] + bytes(50))
    found = load(backend_for(), slots=SCATTERED)
    assert 16 <= len(found) < PAGES
    assert torch.equal(found[:16], saved)
    assert torch.equal(save(backend), load(backend_for()))


def test_redis_serves_another_host_and_is_a_miss_once_stopped(backend_for, monkeypatch):
    monkeypatch.setenv("KVFABRIC_SECRET", SECRET)
    with RedisServer() as redis:
        hosts = [backend_for(disk_cache=None, redis=redis.url) for _ in range(2)]
        saved = save(hosts[0])
        assert torch.equal(load(hosts[1]), saved)
    assert hosts[1].batch_exists(HASHES) == len(load(hosts[1])) == 0
    assert in_batches(hosts[0].batch_set_v1, hosts[0].mem_pool_host, HASHES[::-1], DENSE) == 0


def test_a_read_that_hangs_is_a_miss_and_never_writes_later(backend_for, monkeypatch):
    def hanging(*arguments):
        woken.wait()
        return reading(*arguments)

    def counted(*arguments):
        try:
            return read_run(*arguments)
        finally:
            ended.set()

    save(backend_for(), HASHES[:16])
    reader, woken, ended = backend_for(), threading.Event(), threading.Event()
    assert reader.batch_exists(HASHES) == 16
    before = pages_in(reader.mem_pool_host, range(16))
    reading, read_run = FolderTier.reading, paged_cache.read_run
    monkeypatch.setattr(FolderTier, "reading", hanging)
    monkeypatch.setattr(paged_cache, "read_run", counted)
    monkeypatch.setattr(paged_cache, "READ_TIMEOUT_S", 0.1)
    assert len(load(reader, HASHES[:16])) == 0
    woken.set()
    eventually(ended.is_set)
    assert torch.equal(pages_in(reader.mem_pool_host, range(16)), before)


def test_a_prefix_ends_only_where_every_pool_has_its_part(backend_for):
    def transfer(name, pool, keys, policy):
        indices = indices_of(pool, range(len(keys)))
        return PoolTransfer(name, host_indices=indices, keys=keys, hit_policy=policy)

    def with_pools():
        backend, window, indexer = backend_for(), mha_pool(layers=3), mla_pool()
        for name, pool in ((PoolName.SWA, window), (PoolName.INDEXER, indexer)):
            pool.kv_buffer.normal_()
            backend.register_mem_host_pool_v2(pool, name)
        transfers = [
            transfer(PoolName.SWA, window, HASHES[36:40], PoolHitPolicy.TRAILING_PAGES),
            transfer(PoolName.INDEXER, indexer, HASHES[:60], PoolHitPolicy.ALL_PAGES),
        ]
        return backend, transfers, [window, indexer]

    (writer, saves, sources), (reader, loads, targets) = with_pools(), with_pools()
    save(writer)
    assert reader.batch_exists_v2(HASHES, loads).kv_hit_pages == 0
    everything = {PoolName.SWA: [True] * 4, PoolName.INDEXER: [True] * 60}
    assert writer.batch_set_v2(saves) == everything
    assert reader.batch_exists_v2(HASHES, loads).kv_hit_pages == 40
    assert reader.batch_exists_v2(HASHES[:39], loads).kv_hit_pages == 0
    assert reader.batch_exists_v2(HASHES, loads[1:]).kv_hit_pages == 60
    assert reader.batch_get_v2(loads) == everything
    for source, target, count in zip(sources, targets, (4, 60), strict=True):
        assert torch.equal(pages_in(source, range(count)), pages_in(target, range(count)))


def test_entries_name_their_form_as_the_release_did(backend_for, tmp_path):
    """That text is hashed into each key, so another wording would orphan every stored entry."""
    save(backend_for())
    assert layouts_in(disk(tmp_path / "tier")) == {
        "sglang: page_first, 16 tokens, 16384 bytes, rank 0/2, [(0, 1), (0, 1), (0, 1)]"
    }


@pytest.mark.parametrize("layout", ["layer_first", "page_first"])
def test_the_release_s_entries_of_one_page_load(backend_for, tiny_model, tmp_path, layout):
    source, store = mha_pool(layout), disk(tmp_path / "tier")
    source.kv_buffer.normal_()
    form = f"sglang: {layout}, 16 tokens, 16384 bytes, rank 0/2, [(0, 1), (0, 1), (0, 1)]"
    name, revision = identity(tiny_model)
    scope = Scope(model=name, revision=revision, dtype="bfloat16")
    pages, parent = pages_in(source, range(5)), scope.root()
    for at, page in enumerate(pages):
        key = bound_key(scope.root(), f"{form}\0{HASHES[at]}")
        label = Label(key, parent, key, scope, b"", 16 * (at + 1), 0.0)
        store.write(label, form, "bfloat16", [page.numpy().data])
        parent = key
    assert torch.equal(load(backend_for(mha_pool(layout)), slots=SCATTERED), pages)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"disk_cache": None}, "needs"),
        ({"should_split_heads": True}, "should_split_heads"),
        ({"unified_pool_plans": True}, "unified_pool_plans"),
        *(({name: "a"}, "mean 'tenant'") for name in ("tennant", "Tenant", "tenant_id", "tenent")),
        ({"weights-revision": "a"}, "mean 'weights_revision'"),
        ({"disk_cache_sise": "1GiB"}, "mean 'disk_cache_size'"),
        ({"tenant": ""}, "must be a name"),
    ],
)
def test_what_it_cannot_do_is_refused(backend_for, settings, cause):
    with pytest.raises(UsageError, match=cause):
        backend_for(**settings)
