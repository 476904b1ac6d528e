"""The HiCache backend under SGLang's own factory, page hashes and host pool.

scripts/test-vllm runs it, because vLLM's environment has what SGLang imports.
"""

import pytest
import torch
from sglang.srt.mem_cache.device_pool_info import KVBufferLayout, KVBuffers, MHABufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory
from sglang.srt.mem_cache.utils import get_hash_str

from kvfabric.base.errors import UsageError
from tests.cache.entries import disk, layouts_in
from tests.release.surface import recorded

PAGE, PAGES, LAYERS = 16, 4, 2
HASHES = get_hash_str(list(range(PAGE * PAGES)), None, PAGE)
RELEASED = recorded("names")["classes_named_in_configuration"]["sglang"]
DYNAMIC = {
    "backend_name": "kvfabric",
    "module_path": RELEASED["module"],
    "class_name": RELEASED["name"],
}


def host_pool(layout):
    k, v = (tuple(torch.zeros(LAYERS, 256, 2, 64, dtype=torch.bfloat16)) for _ in "kv")
    k_at, v_at = (torch.tensor([layer.data_ptr() for layer in part]) for part in (k, v))
    buffers = KVBuffers(k=k, v=v, k_data_ptrs=k_at, v_data_ptrs=v_at, layout=KVBufferLayout.NHD)
    shape = {"head_num": 2, "head_dim": 64, "v_head_dim": 64, "dtype": torch.bfloat16}
    device = MHABufferInfo(buffers=buffers, page_size=PAGE, device=k[0].device, **shape)
    sizes = {"device_capacity_tokens": 256, "start_layer": 0, "end_layer": LAYERS}
    return MHATokenToKVPoolHost(device, 2, 0, PAGE, layout, False, **sizes)


@pytest.fixture
def backend_for(tiny_model, tmp_path):
    def backend_for(layout="page_first", rank=0, **extra):
        settings = {**DYNAMIC, "disk_cache": str(tmp_path), **extra}
        config = HiCacheStorageConfig(
            rank, 2, 0, 1, 0, 1, False, False, True, tiny_model, extra_config=settings
        )
        backend = StorageBackendFactory.create_backend("dynamic", config, pool := host_pool(layout))
        backend.register_mem_pool_host(pool)
        return backend, pool

    return backend_for


def pages_of(pool):
    return [pool.get_data_page(at * PAGE) for at in range(PAGES)]


def back_up(backend, pool):
    pool.kv_buffer.normal_()
    assert backend.batch_set(HASHES, pages_of(pool))


def prefetch(backend, pool):
    return backend.batch_get(HASHES, [pool.get_dummy_flat_data_page() for _ in HASHES])


@pytest.mark.parametrize("layout", ["layer_first", "page_first"])
def test_another_instance_gets_the_same_pages(backend_for, layout):
    (writer, source), (reader, target) = backend_for(layout), backend_for(layout)
    assert reader.batch_exists(HASHES) == 0
    back_up(writer, source)
    assert reader.batch_exists([*HASHES, "0" * 64]) == PAGES
    for at, page in enumerate(prefetch(reader, target)):
        target.set_from_flat_data_page(at * PAGE, page)
    assert all(map(torch.equal, pages_of(source), pages_of(target)))
    reader.clear()
    assert writer.batch_exists(HASHES) == 0


@pytest.mark.parametrize("other", [{"rank": 1}, {"layout": "layer_first"}, {"tenant": "other"}])
def test_another_rank_layout_or_tenant_misses(backend_for, other):
    back_up(*backend_for())
    assert backend_for(**other)[0].batch_exists(HASHES) == 0


def test_a_damaged_page_is_a_miss(backend_for, tmp_path):
    back_up(*(ours := backend_for()))
    path = next(tmp_path.rglob("kv-*"))
    path.write_bytes(path.read_bytes()[:-50] + bytes(50))
    assert sum(page is None for page in prefetch(*ours)) == 1


def test_entries_name_their_form_as_the_release_did(backend_for, tmp_path):
    """That text is hashed into each key, so another wording would orphan every stored entry."""
    back_up(*backend_for())
    store = disk(tmp_path)
    assert layouts_in(store) == {
        "sglang: page_first, 16 tokens, 16384 bytes, rank 0/2, [(0, 1), (0, 1), (0, 1)]"
    }


def test_what_it_cannot_do_is_refused(backend_for):
    with pytest.raises(UsageError, match="interface_v1"):
        backend_for(interface_v1=1)
