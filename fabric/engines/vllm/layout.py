"""vLLM's KV cache in the terms of a `KVAgent`: its KV groups, and their block tables."""

from typing import Any, Literal, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec

from kvfabric.base.errors import UsageError
from kvfabric.engines.vllm.versions import facts_of
from kvfabric.handoff.groups import KVGroup
from kvfabric.kv.block_table import BlockIds

Kind = Literal["full", "window", "state"]
_KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "window",
    "MambaManager": "state",
}
_UNSUPPORTED_PARALLELISM = "decode_context", "prefill_context"


class LayerGroup(NamedTuple):
    """The layers of one of vLLM's KV cache groups that have the same shape."""

    group_id: int
    kind: Kind
    layers: list[str]
    spec: Any

    def table(self, blocks: list[Any], tokens: int, kernel_block_size: int) -> BlockIds:
        """Return the kernel's blocks for a sequence's first `tokens`, given the scheduler's."""
        count = -(-tokens // self.spec.block_size)
        ids = [None if block.is_null else block.block_id for block in blocks[:count]]
        if self.kind == "state":  # Only the last block holds the state after those tokens.
            return ids[count - 1 :]
        # A kernel may take each of the scheduler's blocks as several smaller ones.
        parts = self.spec.block_size // kernel_block_size
        return [None if each is None else each * parts + at for each in ids for at in range(parts)]


def layer_groups_of(config: Any, cache_config: Any) -> list[LayerGroup]:
    """Return the groups to hand over, those of full attention first. Refuse what cannot move."""
    for field in (f"{kind}_parallel_size" for kind in _UNSUPPORTED_PARALLELISM):
        if getattr(config.parallel_config, field) != 1:
            raise _refusal(field, getattr(config.parallel_config, field))
    groups = []
    for group_id in cache_config.transfer_group_ids:
        group = cache_config.kv_cache_groups[group_id]
        if not group.layer_names:
            raise _uneven_stages()
        specs, manager, prefix_replay_tokens = facts_of(group)
        kind = _KINDS.get(manager)
        if kind is None:
            raise _refusal("manager", manager)
        if group.host_resident or prefix_replay_tokens:
            raise _refusal("host_resident or prefix_replay_tokens", "set")
        for spec in dict.fromkeys(specs.values()):
            if kind != "state" and spec.tokens_per_state != 1:
                raise _refusal("tokens_per_state", spec.tokens_per_state)
            layers = [name for name, each in specs.items() if each == spec]
            groups.append(LayerGroup(group_id, kind, layers, spec))
    return sorted(groups, key=lambda group: group.kind != "full")


def layers_of_all_stages(stages: list[list[LayerGroup]]) -> list[list[str]]:
    """Return the names of each group's layers, given the groups of each pipeline stage."""
    kinds = [[(group.group_id, group.spec) for group in stage] for stage in stages]
    if any(each != kinds[0] for each in kinds):
        raise _uneven_stages()
    groups = zip(*stages, strict=True)
    return [[name for part in parts for name in part.layers] for parts in groups]


def _uneven_stages() -> UsageError:
    return UsageError(
        "KVFabricConnector needs a layer of each KV cache group in each pipeline stage. "
        "Use a smaller pipeline_parallel_size, or another VLLM_PP_LAYER_PARTITION."
    )


def kv_group_of(
    group: LayerGroup, layers: list[str], caches: dict[str, Any], config: Any, cache_config: Any
) -> KVGroup:
    """Describe a group to a rank's agent. `layers` are the group's, on all pipeline stages.

    Each layer's view is (blocks, heads, tokens, content).
    """
    view = caches[group.layers[0]]
    if current_platform.is_rocm():
        raise _refusal("device", current_platform.device_name)
    if view.dim() != 4:
        raise _refusal("shape", tuple(view.shape))
    is_state = group.kind == "state"
    shards = _count_shards(group, view.shape[1], config)
    dtype = config.cache_config.cache_dtype
    backends = [] if is_state else get_current_attn_backends(config, group.layers)
    return KVGroup(
        dict.fromkeys(layers) | {name: caches[name] for name in group.layers},
        block_axis=0,
        head_axis=1,
        token_axis=None if is_state else 2,
        total_heads=shards * view.shape[1],
        dtype=_dtype_name(group.spec) if dtype == "auto" or is_state else dtype,
        kernel=",".join(backend.get_name() for backend in backends),
        packing=", ".join(_packing(group, shards, config, cache_config)),
    )


def _refusal(field: str, value: object) -> UsageError:
    return UsageError(f"KVFabricConnector cannot move KV whose {field} is {value}.")


def _dtype_name(spec: Any) -> str:
    dtypes = [spec.dtype] if isinstance(spec, AttentionSpec) else spec.dtypes
    return ",".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def _count_shards(group: LayerGroup, heads: int, config: Any) -> int:
    """Return into how many different pieces the ranks split a group. The others hold replicas."""
    ranks: int = config.parallel_config.tensor_parallel_size
    if group.kind == "state":
        return 1 if group.spec.tp_replicated else ranks
    if group.spec.max_tp_shards:
        return int(min(ranks, group.spec.max_tp_shards))
    total = config.model_config.get_total_num_kv_heads()
    is_uniform = getattr(config.model_config.hf_text_config, "num_key_value_heads", total) == total
    return int(total) if heads == 1 and total < ranks and is_uniform else ranks


def _packing(group: LayerGroup, shards: int, config: Any, cache_config: Any) -> list[str]:
    """Return each reason why blocks can only move whole, to a pool that has the same reasons."""
    spec = group.spec
    if group.kind == "state":
        return [f"recurrent state in {shards} pieces of the shapes {spec.shapes}"]
    reasons = []
    if group.kind == "window":
        reasons.append("a window")  # A larger block would reach back to tokens that are gone.
    if cache_config.needs_kv_cache_zeroing:
        reasons.append("zeroed blocks")  # The rest of a last block must not hold another type.
    if spec.kv_quant_mode.name not in ("NONE", "FP8_PER_TENSOR"):
        reasons.append(spec.kv_quant_mode.name)
    if spec.num_head_slots is not None:
        reasons.append(f"{spec.num_head_slots} head slots")
    if current_platform.is_cpu():
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        model_dtype, dtype = config.model_config.dtype, config.cache_config.cache_dtype
        reasons.append(f"cpu {_get_attn_isa(model_dtype, spec.block_size, spec.head_size, dtype)}")
    return reasons
