"""vLLM's KV cache as layouts. A strand is the layers of one KV group that have the same shape."""

from dataclasses import dataclass
from typing import Any, Literal

from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec

from kvfabric.base.errors import UsageError
from kvfabric.control.messages import HOLE
from kvfabric.handoff.pull import Wanted
from kvfabric.kv.layout import Layout
from kvfabric.transports import Memory
from kvfabric.transports.memory import memory_of

Kind = Literal["full", "window", "state"]
_KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "window",
    "MambaManager": "state",
}


def refuse(field: str, value: object) -> UsageError:
    return UsageError(f"KVFabricConnector cannot move KV whose {field} is {value}.")


@dataclass(frozen=True)
class Strand:
    group: int
    kind: Kind
    layers: list[str]
    spec: Any

    def table(self, blocks: list[Any], tokens: int, layout: Layout) -> list[int]:
        """For the first `tokens`, in the layout's blocks. Recurrent state is one block of one."""
        count = -(-tokens // self.spec.block_size)
        ids = [HOLE if block.is_null else block.block_id for block in blocks[:count]]
        if self.kind == "state":
            return ids[count - 1 :]
        # A kernel may take each of the scheduler's blocks as several smaller ones.
        parts = self.spec.block_size // layout.block_tokens
        return [HOLE if each == HOLE else each * parts + at for each in ids for at in range(parts)]

    def wanted(self, blocks: list[Any], tokens: range, layout: Layout) -> Wanted:
        table = self.table(blocks, tokens.stop, layout)
        if self.kind == "state":
            return Wanted(table, range(1))
        kept = next((at for at, block in enumerate(table) if block != HOLE), len(table))
        start = min(max(tokens.start, kept * layout.block_tokens), tokens.stop)
        return Wanted(table, range(start, tokens.stop))


def strands_of(vllm_config: Any, cache_config: Any) -> list[Strand]:
    for field in ("pipeline_parallel_size", "decode_context_parallel_size"):
        if (value := getattr(vllm_config.parallel_config, field)) != 1:
            raise refuse(field, value)
    if (value := vllm_config.parallel_config.prefill_context_parallel_size) != 1:
        raise refuse("prefill_context_parallel_size", value)
    strands = []
    for index in cache_config.transfer_group_ids:
        group = cache_config.kv_cache_groups[index]
        if (kind := _KINDS.get(group.manager_cls.__name__)) is None:
            raise refuse("manager", group.manager_cls.__name__)
        if group.host_resident or group.prefix_replay_tokens:
            raise refuse("host_resident or prefix_replay_tokens", "set")
        for spec in dict.fromkeys(group.kv_cache_specs.values()):
            if kind != "state" and spec.tokens_per_state != 1:
                raise refuse("tokens_per_state", spec.tokens_per_state)
            layers = [name for name, each in group.kv_cache_specs.items() if each == spec]
            strands.append(Strand(index, kind, layers, spec))
    # Layers are announced for the first strand, so it should be one that streams.
    return sorted(strands, key=lambda strand: strand.kind != "full")


def memory_behind(tensors: list[Any]) -> Memory:
    """Returns the allocations that the layers are views of, each once, as one region."""
    device = tensors[0].device
    if device.type not in ("cpu", "cuda") or current_platform.is_rocm():
        raise refuse("device", current_platform.device_name)
    gpu = device.index if device.type == "cuda" else None
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
    return memory_of(
        [Memory(address, each.nbytes(), gpu, owner=each) for address, each in storages.items()]
    )


def _offset_in(memory: Memory, view: Any) -> int:
    start = 0
    for buffer in memory.buffers:
        if buffer.address == view.untyped_storage().data_ptr():
            break
        start += buffer.size
    return int(start + view.storage_offset() * view.element_size())


def layout_of(
    strand: Strand, views: list[Any], memory: Memory, vllm_config: Any, cache_config: Any, rank: int
) -> Layout:
    """Each view is one layer: (blocks, heads, tokens, content)."""
    view, item = views[0], views[0].element_size()
    if len({(each.shape, each.stride()) for each in views}) != 1 or view.stride()[3:] != (1,):
        raise refuse("shape", f"{tuple(view.shape)} with the strides {view.stride()}")
    blocks, heads, tokens, content = view.shape
    ranks = vllm_config.parallel_config.tensor_parallel_size
    shards = _shards(strand, heads, ranks, vllm_config.model_config)
    dtype = vllm_config.cache_config.cache_dtype
    backends = (
        get_current_attn_backends(vllm_config, strand.layers) if strand.kind != "state" else []
    )
    return Layout(
        dtype=_dtype_name(strand.spec) if dtype == "auto" or strand.kind == "state" else dtype,
        row_bytes=content * item,
        parts=1,
        heads=heads,
        first_head=rank // (ranks // shards) * heads,
        total_heads=shards * heads,
        block_tokens=tokens,
        blocks=blocks,
        layer_offsets=tuple(_offset_in(memory, each) for each in views),
        block_stride=view.stride(0) * item,
        part_stride=0,
        head_stride=view.stride(1) * item,
        token_stride=view.stride(2) * item,
        packing=", ".join(_packing(strand, shards, vllm_config, cache_config)),
        backend=",".join(backend.get_name() for backend in backends),
    )


def _dtype_name(spec: Any) -> str:
    dtypes = [spec.dtype] if isinstance(spec, AttentionSpec) else spec.dtypes
    return ",".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def _shards(strand: Strand, heads: int, ranks: int, model_config: Any) -> int:
    """Into how many different pieces the ranks split it. The other ranks hold replicas."""
    if strand.kind == "state":
        return 1 if strand.spec.tp_replicated else ranks
    if most := strand.spec.max_tp_shards:
        return int(min(ranks, most))
    total = model_config.get_total_num_kv_heads()
    is_uniform = getattr(model_config.hf_text_config, "num_key_value_heads", total) == total
    return int(total) if heads == 1 and total < ranks and is_uniform else ranks


def _packing(strand: Strand, shards: int, vllm_config: Any, cache_config: Any) -> list[str]:
    """Each reason why blocks can only be moved whole, to a pool with the same reasons."""
    spec = strand.spec
    if strand.kind == "state":
        return [f"recurrent state in {shards} pieces of the shapes {spec.shapes}"]
    reasons = []
    if strand.kind == "window":
        reasons.append("a window")  # a larger block would reach back to tokens that are gone
    if cache_config.needs_kv_cache_zeroing:
        reasons.append("zeroed blocks")  # the rest of a last block must not hold another type
    if spec.kv_quant_mode.name not in ("NONE", "FP8_PER_TENSOR"):
        reasons.append(spec.kv_quant_mode.name)
    if spec.num_head_slots is not None:
        reasons.append(f"{spec.num_head_slots} head slots")
    if current_platform.is_cpu():
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        model_dtype, dtype = vllm_config.model_config.dtype, vllm_config.cache_config.cache_dtype
        reasons.append(f"cpu {_get_attn_isa(model_dtype, spec.block_size, spec.head_size, dtype)}")
    return reasons
