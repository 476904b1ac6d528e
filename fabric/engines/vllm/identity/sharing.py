"""Whether the KV of one prompt's beginning is right for another prompt.

With vLLM's prefix cache on, it is. If that is off, the user may just prefer the tiers. But vLLM
also turns it off, as for a model whose prefill attends both ways, and does not record who did.
"""

import copy
import dataclasses
from typing import Any

from vllm import envs

from kvfabric.engines.vllm.metadata import RankHandshake
from kvfabric.engines.vllm.patches.versions import is_tested
from kvfabric.engines.vllm.pool.groups import LayerGroup


def why_not_shared(config: Any, ranks: list[RankHandshake]) -> str | None:
    """Say why the engine must use neither the tiers nor its peers' prefixes, if it must not."""
    groups = ranks[0].groups
    if not groups:
        return "the model keeps no KV"
    if config.cache_config.enable_prefix_caching and all(rank.caches_prefixes for rank in ranks):
        return None
    if any(group.kind == "state" for group in groups):
        return "vLLM keeps no recurrent state to save. Start it with --enable-prefix-caching"
    is_supported = config.model_config.is_prefix_caching_supported
    if not (is_supported and _would_cache(config, groups)):
        return "vLLM caches no prefixes for this model, since it cannot reuse their KV"
    # vLLM has its own reasons in each of these cases, and an untested release may have others.
    if not config.scheduler_config.enable_chunked_prefill:
        return "vLLM may be unable to resume a prefill. Start it with --enable-chunked-prefill"
    if envs.VLLM_BATCH_INVARIANT or not is_tested():
        return "vLLM's own prefix cache is off, and may have to be. Try --enable-prefix-caching"
    return None


def is_causal(config: Any, groups: list[LayerGroup]) -> bool:
    """Tell whether a token's KV is the same whatever follows it in the prompt."""
    return config.cache_config.enable_prefix_caching or _would_cache(config, groups) is not False


def _would_cache(config: Any, groups: list[LayerGroup]) -> bool | None:
    """Ask vLLM's rules for the model for prefix caching. None means that they refuse to start."""
    if any(getattr(group.spec, "non_causal", False) for group in groups):  # 0.34 says it there.
        return False
    trial = copy.copy(config)
    for field in dataclasses.fields(config):
        setattr(trial, field.name, copy.copy(getattr(config, field.name)))
    trial.model_config = copy.deepcopy(config.model_config)
    trial.model_config.config_updated = False
    trial.cache_config.enable_prefix_caching = True
    try:
        trial.try_verify_and_update_config()
    except Exception:
        return None
    return bool(trial.cache_config.enable_prefix_caching)
