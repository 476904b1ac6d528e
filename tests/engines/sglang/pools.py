"""SGLang's own host pools, and backends from its own factory, without a server."""

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, HiCacheStorageExtraInfo
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory
from sglang.srt.mem_cache.utils import get_hash_str

from tests.release.surface import recorded

RELEASED = recorded("names")["classes_named_in_configuration"]["sglang"]
DYNAMIC = {
    "backend_name": "kvfabric",
    "module_path": RELEASED["module"],
    "class_name": RELEASED["name"],
}
BATCH = 128  # SGLang's controller passes this many pages in a call.
CPU, DTYPE = torch.device("cpu"), torch.bfloat16


def _device_layers(layers, *shape):
    buffers = tuple(torch.zeros(layers, 1, *shape, dtype=DTYPE))
    return buffers, torch.tensor([layer.data_ptr() for layer in buffers])


def mha_pool(layout="page_first", page=16, tokens=4096, layers=2, heads=2, width=64):
    (k, k_at), (v, v_at) = (_device_layers(layers, heads, width) for _ in "kv")
    buffers = info.KVBuffers(
        k=k, v=v, k_data_ptrs=k_at, v_data_ptrs=v_at, layout=info.KVBufferLayout.NHD
    )
    shape = {"head_num": heads, "head_dim": width, "v_head_dim": width, "dtype": DTYPE}
    device = info.MHABufferInfo(buffers=buffers, page_size=page, device=CPU, **shape)
    sizes = {"device_capacity_tokens": tokens // 2, "start_layer": 0, "end_layer": layers}
    return MHATokenToKVPoolHost(device, 2, 0, page, layout, False, **sizes)


def mla_pool(layout="page_first", page=16, tokens=4096, layers=2):
    buffers, pointers = _device_layers(layers, 1, 576)
    shape = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "kv_cache_dim": 576, "dtype": DTYPE}
    stack = {"layer_indices": tuple(range(layers)), "device_layer_num": layers}
    device = info.MLABufferInfo(
        buffers=buffers, data_ptrs=pointers, page_size=page, device=CPU, **shape, **stack
    )
    sizes = {"device_capacity_tokens": tokens // 2, "start_layer": 0, "end_layer": layers}
    return MLATokenToKVPoolHost(device, 2, 0, page, layout, False, target_layer_num=layers, **sizes)


def backend_on(pool, model, settings, rank=0, ranks=2, kind="dynamic", stage=(0, 1)):
    """The model's name has the dtype added, as a server passes it."""
    is_mla, name = isinstance(pool, MLATokenToKVPoolHost), f"{model}-dtype_bfloat16"
    config = HiCacheStorageConfig(
        rank, ranks, *stage, 0, 1, is_mla, False, True, name, extra_config=DYNAMIC | settings
    )
    backend = StorageBackendFactory.create_backend(kind, config, pool)
    backend.register_mem_pool_host(pool)
    return backend


def hashes_of(tokens, page=16):
    return get_hash_str(list(tokens), None, page)


def indices_of(pool, slots):
    return (torch.as_tensor(slots)[:, None] * pool.page_size + torch.arange(pool.page_size)).ravel()


def pages_in(pool, slots):
    pages = [pool.get_data_page(int(slot) * pool.page_size) for slot in slots]
    return torch.stack(pages).view(torch.uint8)


def in_batches(call, pool, hashes, slots):
    """Call a zero-copy method as SGLang's controller does, and count the pages before a failure."""
    count = 0
    for at in range(0, len(hashes), BATCH):
        before = HiCacheStorageExtraInfo(prefix_keys=hashes[:at])
        done = call(hashes[at : at + BATCH], indices_of(pool, slots[at : at + BATCH]), before)
        count += sum(done)
        if not all(done):
            break
    return count
