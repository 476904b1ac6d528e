"""How the bytes of one of vLLM's layer groups lie in a rank's pool, in the terms of a `KVAgent`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform

from kvfabric.engines.vllm.pool.groups import LayerGroup, refusal
from kvfabric.engines.vllm.pool.modules import Modules
from kvfabric.handoff.groups import KVGroup
from kvfabric.kv.layout import Layout

# These backends write the same row for a token's head, unless its scales are in the block too.
_ROWS = {
    "key, then value": """FLASH_ATTN FLASH_ATTN_DIFFKV FLASHINFER FLASHINFER_TS FLEX_ATTENTION
        TRITON_ATTN TRITON_ATTN_DIFFKV""",
    "latent, then positional key": """CUTLASS_MLA FLASH_ATTN_MLA FLASH_ATTN_MLA_SPARSE
        FLASH_ATTN_MLA_SPARSE_FA4 FLASHINFER_MLA FLASHINFER_MLA_SPARSE FLASHINFER_MLA_SPARSE_SM90
        FLASHMLA FLASHMLA_SPARSE TOKENSPEED_MLA TRITON_MLA""",
}
_ROW_OF = {backend: row for row, backends in _ROWS.items() for backend in backends.split()}


class _Component(NamedTuple):
    """One of a recurrent state's tensors."""

    name: str
    view: Any
    """Its shape is (blocks, heads, rows, bytes)."""
    offset: int
    most_shards: int | None

    def within(self, state: Layout) -> Layout:
        """Describe it, given the layout of the whole state, which has a head for each rank."""
        rank, ranks = state.first_head, state.total_heads
        shards = min(self.most_shards or ranks, ranks)
        _, heads, rows, row_bytes = self.view.shape
        return replace(
            state,
            packing=f"the state's {self.name}",
            layer_offsets=tuple(each + self.offset for each in state.layer_offsets),
            heads=heads,
            first_head=rank * shards // ranks * heads,
            total_heads=shards * heads,
            head_stride=self.view.stride(1),
            parts=rows,
            part_stride=self.view.stride(2),
            row_bytes=row_bytes,
        )


def _components_of(spec: Any, view: Any, ranks: int) -> list[_Component]:
    """Return the tensors of a state whose layer has said how ranks split them. 0.36 lets it."""
    if not getattr(spec, "component_specs", None):
        return []
    views = spec.slice_for_tp_transfer(view).items()
    components = [
        _Component(name, each, each.data_ptr() - view.data_ptr(), leaf.max_tp_shards)
        for (name, each), leaf in zip(views, _leaves_of(spec), strict=True)
    ]
    counts = (each.most_shards or ranks for each in components)
    return components if all(max(n, ranks) % min(n, ranks) == 0 for n in counts) else []


def _leaves_of(spec: Any) -> list[Any]:
    parts = getattr(spec, "components", {}).values()
    return [leaf for part in parts for leaf in _leaves_of(part)] or [spec]


@dataclass(frozen=True, eq=False, kw_only=True)
class _VllmGroup(KVGroup):
    """A `KVGroup`, with the fields of its `Layout` that no array shows."""

    further: dict[str, Any]
    components: list[_Component]

    def _completed(self, layout: Layout) -> Layout:
        components = tuple(each.within(layout) for each in self.components)
        return replace(layout, components=components, **self.further)


def kernel_block_size(group: LayerGroup, view: Any) -> int:
    """Return the tokens in one of a view's blocks. A state has one, for the sake of its table."""
    return 1 if group.kind == "state" else int(view.shape[2] * group.spec.tokens_per_state)


def kv_group_of(
    group: LayerGroup,
    layers: list[str],
    caches: dict[str, Any],
    modules: Modules,
    config: Any,
    cache_config: Any,
) -> KVGroup:
    """Describe a group to a rank's agent. `layers` are the group's, on all pipeline stages.

    Each layer's view is (blocks, heads, rows, content). The dtype, kernel and packing name the
    stored form, so new wording for them would make stored entries unreachable.
    """
    view, spec = caches[group.layers[0]], group.spec
    if current_platform.is_rocm():
        raise refusal("device", current_platform.device_name)
    if view.dim() != 4:
        raise refusal("shape", tuple(view.shape))
    # If ranks are wrongly taken to differ, no pool of another size has as many heads as this one.
    shards = group.shards or config.parallel_config.tensor_parallel_size
    dtype, kernel, further = config.cache_config.cache_dtype, "", dict[str, Any]()
    if group.kind == "state":
        dtype = ",".join(map(_name_of, spec.dtypes))
        packing = [f"recurrent state in {shards} pieces of the shapes {spec.shapes}"]
    else:
        dtype = _name_of(spec.dtype) if dtype == "auto" else dtype
        backends = [each.get_name() for each in get_current_attn_backends(config, group.layers)]
        kernel = ",".join(backends)
        packing, further = _arrangement(group, view, backends, modules, config, cache_config)
    return _VllmGroup(
        dict.fromkeys(layers) | {name: caches[name] for name in group.layers},
        block_axis=0,
        head_axis=1,
        token_axis=None if group.kind in ("state", "uncached") else 2,
        total_heads=shards * view.shape[1],
        dtype=dtype,
        kernel=kernel,
        packing=", ".join(packing),
        further=further,
        components=_components_of(spec, view, shards) if group.kind == "state" else [],
    )


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _arrangement(
    group: LayerGroup,
    view: Any,
    backends: list[str],
    modules: Modules,
    config: Any,
    cache_config: Any,
) -> tuple[list[str], dict[str, Any]]:
    """Return each reason why an attention group's blocks move whole, and more of its layout."""
    spec = group.spec
    filled = []
    if group.kind == "window":
        filled.append("a window")  # Its first block is cached whole, even the tokens that it left.
    if cache_config.needs_kv_cache_zeroing:
        filled.append("zeroed blocks")  # The rest of a last block must not hold another type.
    packed = _packing_of(spec, config)
    rows = {_ROW_OF.get(backend) for backend in backends}
    # Any other cache may keep scales at its blocks' ends, as an indexer does, and says so nowhere.
    has_rows = None not in rows or all(map(modules.is_generic, group.layers))
    is_plain = has_rows and not packed and spec.state_content_bytes is None
    is_plain = is_plain and spec.tokens_per_state == 1

    names = sorted(map(str, rows)) if is_plain and None not in rows else backends
    byte_format = [f"{_name_of(spec.dtype)} as {' and '.join(names) or 'rows'}", *packed]
    further: dict[str, Any] = {}
    if group.kind == "uncached":
        byte_format.append(f"in uncached blocks of {view.shape[2]} rows")
    elif spec.tokens_per_state != 1 or not (is_plain or filled or packed):
        further = {"block_tokens": kernel_block_size(group, view), "block_rows": view.shape[2]}
    elif is_plain and filled:
        further = {"engine_block_tokens": spec.block_size, "is_window": group.kind == "window"}
    further["byte_format"] = ", ".join(byte_format)
    return [*filled, *packed], further


def _packing_of(spec: Any, config: Any) -> list[str]:
    """Return the ways in which the spec, or the CPU's kernel, departs from a row for each token."""
    ways = []
    if spec.kv_quant_mode.name not in ("NONE", "FP8_PER_TENSOR"):
        ways.append(spec.kv_quant_mode.name)
    if spec.num_head_slots is not None:
        ways.append(f"{spec.num_head_slots} head slots")
    if current_platform.is_cpu():
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        model_dtype, dtype = config.model_config.dtype, config.cache_config.cache_dtype
        ways.append(f"cpu {_get_attn_isa(model_dtype, spec.block_size, spec.head_size, dtype)}")
    if spec.tokens_per_state != 1:
        ways.append(f"{spec.tokens_per_state} tokens a row")
    return ways
