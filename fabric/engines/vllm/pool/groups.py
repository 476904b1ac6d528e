"""vLLM's KV cache groups: which can move, and how their layers are grouped."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec

from kvfabric.base.errors import UsageError
from kvfabric.engines.vllm.patches.versions import facts_of

Kind = Literal["full", "window", "state", "uncached"]
"""vLLM's prefix cache leaves an `uncached` group out, and so do the tiers and peers' prefixes.

That is a ring with the tokens that wait to be compressed, which is empty at a block's end, or a
window that vLLM computes again after a hit. Only a handoff moves it.
"""
_KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "DFlashSlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "window",
    "MambaManager": "state",
    "CircularBufferManager": "uncached",
}
_UNSUPPORTED_PARALLELISM = "decode_context", "prefill_context"

# These are all the fields of the KV specs and of the managers' parameters in the tested releases.
_KNOWN_FIELDS = """
    alignment attention_chunk_size block_size block_stride_alignment bounded_replay cache_dtype_str
    cache_role component_specs dcp_sharded dtype dtypes enable_prefix_caching extra_retained_tokens
    head_size head_size_v is_draft is_index_group_leader kv_head_major_slots kv_quant_mode
    mamba_cache_mode mamba_type max_in_flight_steps max_tp_shards model_version non_causal
    non_causal_multi_token_decode num_head_slots num_heads num_kv_heads num_lookahead_tokens
    num_prefill_checkpoint_blocks num_speculative_blocks num_speculative_tokens page_size_padded
    prefill_checkpoint_alignment prefill_chunk_alignment rebuilt_by_replay same_step_hits shapes
    sliding_window state_alignment state_content_bytes tokens_per_state topk_buffer_width
    tp_replicated
"""


class LayerGroup(NamedTuple):
    """The layers of one of vLLM's KV cache groups that have the same shape and the same heads."""

    group_id: int
    kind: Kind
    layers: list[str]
    spec: Any
    shards: int | None
    """The ranks split it into this many shards, and the others hold replicas. None: unknown."""


def layer_groups_of(
    config: Any,
    cache_config: Any,
    shards_of: Callable[[str], int | None] = lambda layer: None,
) -> list[LayerGroup]:
    """Return the groups to hand over, or refuse them. Only a rank knows the `shards_of` a layer.

    Those of full attention come first, and the uncached ones last.
    """
    groups = []
    for group_id in cache_config.transfer_group_ids:
        group = cache_config.kv_cache_groups[group_id]
        if not group.layer_names:
            raise _uneven_stages()
        kind, specs = _kind_and_specs(config, group)
        alike: dict[tuple[Any, int | None], list[str]] = {}
        for layer, spec in specs.items():
            alike.setdefault((spec, shards_of(layer)), []).append(layer)
        groups += [LayerGroup(group_id, kind, layers, *key) for key, layers in alike.items()]
    return sorted(groups, key=lambda group: (group.kind != "full", group.kind == "uncached"))


def _kind_and_specs(config: Any, group: Any) -> tuple[Kind, dict[str, Any]]:
    for field in (f"{kind}_parallel_size" for kind in _UNSUPPORTED_PARALLELISM):
        if getattr(config.parallel_config, field) != 1:
            raise refusal(field, getattr(config.parallel_config, field))
    facts = facts_of(group)
    kind = _KINDS.get(facts.manager)
    if kind is None:
        raise refusal("manager", facts.manager)
    if group.host_resident:
        raise refusal("host_resident", True)
    specs = set(facts.specs.values())
    for spec in specs:
        if not isinstance(spec, MambaSpec if kind == "state" else AttentionSpec):
            raise refusal("spec", f"a {type(spec).__name__} under a {facts.manager}")
    for described in (*specs, *facts.parameters):
        _check_fields(described)
    return "uncached" if kind == "window" and not facts.is_cached else kind, facts.specs


def _check_fields(described: Any) -> None:
    """A new field at its default leaves all as it was. Any other value may mean anything."""
    known = _KNOWN_FIELDS.split()
    for field in dataclasses.fields(described):
        value, factory = getattr(described, field.name), field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if field.name not in known and value != default:
            raise UsageError(
                f"KVFabricConnector cannot tell how to move KV whose {type(described).__qualname__}"
                f" has {field.name}={value!r}, since it does not know that field. Upgrade kvfabric."
            )


def layers_of_all_stages(stages: list[list[LayerGroup]]) -> list[list[str]]:
    """Return the names of each group's layers, given the groups of each pipeline stage."""
    kinds = [[(group.group_id, group.spec, group.shards) for group in stage] for stage in stages]
    if any(each != kinds[0] for each in kinds):
        raise _uneven_stages()
    groups = zip(*stages, strict=True)
    return [[name for part in parts for name in part.layers] for parts in groups]


def _uneven_stages() -> UsageError:
    return UsageError(
        "KVFabricConnector needs a layer of each KV cache group in each pipeline stage. "
        "Use a smaller pipeline_parallel_size, or another VLLM_PP_LAYER_PARTITION."
    )


def refusal(field: str, value: object) -> UsageError:
    """Return the error for a KV cache that cannot be moved."""
    return UsageError(f"KVFabricConnector cannot move KV whose {field} is {value}.")
