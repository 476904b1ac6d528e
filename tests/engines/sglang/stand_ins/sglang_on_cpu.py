"""Plain torch in place of pinning, and of the kernels between SGLang's device and host pools.

SGLang's scheduler, its radix tree and its cache controller stay as they are.
"""

from importlib import import_module

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

POOLS = "sglang.srt.mem_cache.pool_host"
MLA = "sglang.srt.models.deepseek_common.attention_backend_handler"


def place_of(pool, tokens, layer):
    """Index the tokens of one layer, in a host pool's K, V or latent buffer."""
    page, within = tokens // pool.page_size, tokens % pool.page_size
    return {
        "layer_first": (layer, tokens),
        "page_first": (tokens, layer),
        "page_first_direct": (page, layer, within),
        "page_head": (page, slice(None), within, layer),
    }[pool.layout]


def buffers_of(pool):
    """Pair each of the host's buffers with the device's, of which there is one for each layer."""
    if hasattr(pool, "device_kv_buffers"):
        return [(pool.kv_buffer, pool.device_kv_buffers)]
    return [(pool.kv_buffer[0], pool.device_k_buffers), (pool.kv_buffer[1], pool.device_v_buffers)]


def load(pool, device_pool, host_indices, device_indices, layer, io_backend, **more):
    for host, device in buffers_of(pool):
        device[layer][device_indices] = host[place_of(pool, host_indices, layer)]


def back_up(pool, device_pool, host_indices, device_indices, io_backend):
    for host, device in buffers_of(pool):
        for layer, buffer in enumerate(device):
            host[place_of(pool, host_indices, layer)] = buffer[device_indices]


def do_nothing(*arguments, **more):
    pass


def attend_to_latent_kv(*arguments):
    """SGLang would expand a first prefill's KV into heads, which `torch_native` cannot take."""
    return import_module(MLA).AttnForwardMethod.MLA


def register():
    stand_ins = {
        "common._cuda_host_register": do_nothing,
        "common._cuda_host_unregister": do_nothing,
    }
    for pool in ("mha.MHATokenToKVPoolHost", "mla.MLATokenToKVPoolHost"):
        stand_ins[f"{pool}.load_to_device_per_layer"] = load
        stand_ins[f"{pool}.backup_from_device_all_layer"] = back_up
    for name, stand_in in stand_ins.items():
        HookRegistry.register(f"{POOLS}.{name}", stand_in, HookType.REPLACE)
    choice = f"{MLA}.AttentionBackendRegistry.get_handler"
    HookRegistry.register(choice, lambda *_: attend_to_latent_kv, HookType.REPLACE)
