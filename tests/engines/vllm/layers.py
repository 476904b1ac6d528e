"""Describing a layer to vLLM's planner, which takes a spec in 0.34 and a layer config in 0.35."""

import dataclasses

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

_HAS_LAYER_CONFIGS = hasattr(managers.FullAttentionManager, "layer_config")


def attention_layer(kind, spec, **options):
    """`kind` is how the names of its manager and its spec begin, such as `SlidingWindow`."""
    if _HAS_LAYER_CONFIGS:
        return getattr(managers, f"{kind}Manager").layer_config(spec, **options)
    if isinstance(spec, specs.MLAAttentionSpec):
        return spec
    return getattr(specs, f"{kind}Spec")(**dataclasses.asdict(spec), **options)


def state_layer(spec, cache_config):
    caches_prefixes = cache_config.enable_prefix_caching
    if _HAS_LAYER_CONFIGS:
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=caches_prefixes)
    cache_config.mamba_cache_mode = "align" if caches_prefixes else "none"
    return dataclasses.replace(spec, mamba_cache_mode=cache_config.mamba_cache_mode)
