"""Describing a layer to vLLM's planner, which takes a spec in 0.34 and a layer config since."""

import copy
import dataclasses

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning as planning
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


def plan_stages(config, stages, block):
    """Return the scheduler's KV cache config and each stage's, given each stage's layers."""
    groups = planning.get_global_kv_cache_groups(config, stages)
    arguments = config, stages, [1 << 30] * len(stages), groups
    if hasattr(planning, "plan_kv_cache"):
        for_scheduler, for_stages = planning.plan_kv_cache(*arguments)
    else:  # Before 0.36, the scheduler is shown only the first stage.
        for_stages = planning.get_kv_cache_configs(*arguments)
        for_scheduler = copy.copy(for_stages[0])
    for plan in (for_scheduler, *for_stages):
        plan.hash_block_size = plan.cache_hit_alignment_tokens = block
    return for_scheduler, for_stages
