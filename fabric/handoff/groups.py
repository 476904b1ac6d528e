"""From an engine's KV tensors to the memory to register, and a layout for each KV group."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from kvfabric.base.errors import UsageError
from kvfabric.kv.layout import Layout
from kvfabric.transports import Memory
from kvfabric.transports.memory import memory_of


@dataclass(frozen=True, eq=False)
class KVGroup:
    """Describes layers that have one shape and share one block table.

    `kv_caches` holds a torch, NumPy or CuPy array for each layer, as a list, a dict by layer name,
    or one array whose first axis is the layer. Views with any positive strides will do. The axes
    are counted within one layer's array. A layer that another pipeline stage holds is None.

    With `token_axis`, a handoff can move parts of blocks, and the two sides' block sizes may
    differ. With `head_axis`, their tensor-parallel sizes may differ. `total_heads` is the model's
    count of KV heads, which is needed only if several ranks hold the same heads. It is 1 if every
    rank holds all the KV, as with MLA.

    Both sides must agree on `dtype`, which is the arrays' own by default, and on `kernel`, a name
    for the order of the values within a head. `packing` names a private arrangement of a head's
    tokens within a block. Such blocks move only whole, and only to a pool with the same packing.
    """

    kv_caches: Any
    _: KW_ONLY
    block_axis: int
    token_axis: int | None = None
    head_axis: int | None = None
    total_heads: int | None = None
    dtype: str | None = None
    kernel: str = ""
    packing: str = ""

    def _completed(self, layout: Layout) -> Layout:
        """Our own engines add here what else they know of the group's layout."""
        return layout


class DescribedPool(NamedTuple):
    """One rank's KV cache, in the terms of the transports and of the handoff."""

    memory: Memory
    layouts: list[Layout]
    layer_names: list[str | None]
    """These run through all the groups in order. A layer that was given in a list has none."""


class _Axis(NamedTuple):
    size: int
    stride: int


_NO_AXIS = _Axis(1, 0)


class _LayerArray(NamedTuple):
    """One layer's array, whatever its library. Strides are in bytes."""

    array: Any
    allocation: int
    address: int
    axes: tuple[_Axis, ...]
    item_bytes: int
    dtype: str
    gpu: int | None
    writable: bool = True

    @property
    def end(self) -> int:
        last_item = sum((axis.size - 1) * axis.stride for axis in self.axes)
        return self.address + last_item + self.item_bytes


def describe_pool(
    groups: Sequence[KVGroup], rank: int, ranks: int, stages: int = 1
) -> DescribedPool:
    """Find where the groups' KV lies. Raise UsageError for arrays that cannot be handed over."""
    if not 0 <= rank < ranks:
        raise UsageError(f"the rank must be from 0 to {ranks - 1}, not {rank}")
    if not isinstance(stages, int) or stages < 1 or ranks % stages:
        raise UsageError(f"{ranks} ranks cannot form {stages!r} pipeline stages")
    layers = [_layers_of(group.kv_caches) for group in groups]
    held = [_held_among(group, stages) for group in layers]
    views = [[_view_of(array) for _, array in group if array is not None] for group in layers]
    memory, shifts = _memory_behind([view for group in views for view in group])
    stage_ranks = ranks // stages
    layouts = []
    for group, its_layers, its_held, its_views in zip(groups, layers, held, views, strict=True):
        layout = _layout_of(group, its_views, shifts, rank % stage_ranks, stage_ranks)
        later_layers = len(its_layers) - its_held.stop
        layout = replace(layout, first_layer=its_held.start, later_layers=later_layers)
        layouts.append(group._completed(layout))
    return DescribedPool(memory, layouts, [name for group in layers for name, _ in group])


def _layers_of(kv_caches: Any) -> list[tuple[str | None, Any]]:
    layers: list[tuple[str | None, Any]] = []
    if isinstance(kv_caches, Mapping):
        layers = [(str(name), array) for name, array in kv_caches.items()]
    elif isinstance(kv_caches, list | tuple) or getattr(kv_caches, "ndim", 0) > 1:
        layers = [(None, array) for array in kv_caches]
    if not layers:
        raise UsageError("`kv_caches` must be a list or a dict, with an array for each layer")
    return layers


def _held_among(layers: list[tuple[str | None, Any]], stages: int) -> range:
    """Return the numbers of the layers that this rank holds."""
    held = [number for number, (_, array) in enumerate(layers) if array is not None]
    if stages == 1 and len(held) < len(layers):
        raise UsageError("a layer must be an array of numbers. None needs several `stages`.")
    if not held or len(held) != held[-1] - held[0] + 1:
        raise UsageError(
            "a pipeline stage must hold one unbroken run of each KV group's layers, "
            f"and this one holds {held or 'none'} of {len(layers)}"
        )
    return range(held[0], held[-1] + 1)


def _view_of(array: Any) -> _LayerArray:
    if hasattr(array, "data_ptr"):  # It is a torch tensor.
        if array.device.type not in ("cpu", "cuda"):
            raise UsageError(f"cannot hand over KV on {array.device}: use the CPU or CUDA")
        item = array.element_size()
        axes = _axes_of(array.shape, [stride * item for stride in array.stride()])
        allocation = array.untyped_storage().data_ptr()
        dtype = str(array.dtype).removeprefix("torch.")
        gpu = array.device.index if array.is_cuda else None
        return _LayerArray(array, allocation, array.data_ptr(), axes, item, dtype, gpu)
    if hasattr(array, "__cuda_array_interface__"):  # It is a CuPy array.
        axes = _axes_of(array.shape, array.strides)
        address, gpu = array.data.ptr, array.device.id
        return _LayerArray(
            array, array.data.mem.ptr, address, axes, array.itemsize, str(array.dtype), gpu
        )
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        raise UsageError(f"a layer must be an array of numbers, not a {type(array).__name__}")
    axes = _axes_of(array.shape, array.strides)
    owner = id(array if array.base is None else array.base)
    address, writable = array.ctypes.data, array.flags.writeable
    return _LayerArray(
        array, owner, address, axes, array.itemsize, str(array.dtype), None, writable
    )


def _axes_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[_Axis, ...]:
    axes = tuple(
        _Axis(size, stride if size > 1 else 0) for size, stride in zip(shape, strides, strict=True)
    )
    if any(axis.size == 0 or (axis.size > 1 and axis.stride <= 0) for axis in axes):
        raise UsageError(f"a layer of the shape {tuple(shape)} is empty, reversed or broadcast")
    return axes


def _memory_behind(views: list[_LayerArray]) -> tuple[Memory, dict[int, int]]:
    """Return a buffer for each allocation, and what to add to an address there to get an offset."""
    by_allocation: dict[int, list[_LayerArray]] = {}
    for view in views:
        by_allocation.setdefault(view.allocation, []).append(view)
    buffers = []
    shifts = {}
    offset = 0
    for allocation, its_views in by_allocation.items():
        start = min(view.address for view in its_views)
        size = max(view.end for view in its_views) - start
        writable = all(view.writable for view in its_views)
        buffers.append(Memory(start, size, its_views[0].gpu, writable, owner=its_views))
        shifts[allocation] = offset - start
        offset += size
    return memory_of(buffers), shifts


def _layout_of(
    group: KVGroup, views: list[_LayerArray], shifts: dict[int, int], rank: int, ranks: int
) -> Layout:
    view = views[0]
    for number, other in enumerate(views):
        if (other.axes, other.dtype) != (view.axes, view.dtype):
            raise UsageError(
                f"layer {number} differs from layer 0 in its shape, strides or dtype. "
                "Put layers that differ in a KVGroup each."
            )
    named = _named_axes(group, view)
    unnamed = [axis for place, axis in enumerate(view.axes) if place not in named.values()]
    # A layout has these three axes besides blocks and rows. The array's unnamed axes take the
    # places that are free, in their own order, so both sides agree whatever their strides are.
    free = [name for name in ("part", "head", "token") if name not in named]
    has_row = len(view.axes) - 1 not in named.values()
    row_bytes, outer = _split_row(view, unnamed, len(free), has_row)
    axes = {name: view.axes[place] for name, place in named.items()}
    axes |= dict(zip(free, [*outer, *[_NO_AXIS] * len(free)], strict=False))
    heads = axes["head"].size
    shards = _count_shards(group, heads, ranks)
    packing = [group.packing] if group.packing else []
    if group.token_axis is None:
        packing.append(f"whole blocks of the shape {tuple(axis.size for axis in unnamed)}")
    return Layout(
        dtype=group.dtype or view.dtype,
        row_bytes=row_bytes,
        parts=axes["part"].size,
        heads=heads,
        first_head=rank // (ranks // shards) * heads,
        total_heads=shards * heads,
        block_tokens=axes["token"].size,
        blocks=axes["block"].size,
        layer_offsets=tuple(each.address + shifts[each.allocation] for each in views),
        block_stride=axes["block"].stride,
        part_stride=axes["part"].stride,
        head_stride=axes["head"].stride,
        token_stride=axes["token"].stride,
        packing=", ".join(packing),
        backend=group.kernel,
        has_token_axis=group.token_axis is not None,
    )


def _named_axes(group: KVGroup, view: _LayerArray) -> dict[str, int]:
    count = len(view.axes)
    given = {"block": group.block_axis, "token": group.token_axis, "head": group.head_axis}
    named: dict[str, int] = {}
    for name, axis in given.items():
        if axis is None and name != "block":
            continue
        if not isinstance(axis, int) or not -count <= axis < count:
            raise UsageError(f"`{name}_axis` is {axis!r}, but a layer has {count} axes")
        if axis % count in named.values():
            raise UsageError(f"`{name}_axis` is {axis}, which is another named axis too")
        named[name] = axis % count
    return named


def _split_row(
    view: _LayerArray, unnamed: list[_Axis], most_outer: int, has_row: bool
) -> tuple[int, list[_Axis]]:
    """Return a row's size, and the unnamed axes outside it. A row takes as few as it can."""
    outer = list(unnamed)
    row = [outer.pop()] if has_row else []
    outer = [axis for axis in outer if axis.size > 1]
    while len(outer) > most_outer:
        row.insert(0, outer.pop())
    row_bytes = view.item_bytes
    for axis in reversed(row):
        if axis.size > 1 and axis.stride != row_bytes:
            shape = tuple(axis.size for axis in view.axes)
            raise UsageError(f"the last axes of a layer of the shape {shape} must be contiguous")
        row_bytes *= axis.size
    return row_bytes, outer


def _count_shards(group: KVGroup, heads: int, ranks: int) -> int:
    """Return into how many different shards the ranks split the KV. The others hold replicas."""
    if group.total_heads is None:
        return ranks
    if group.head_axis is None:
        if group.total_heads != 1:
            raise UsageError("`total_heads` needs a `head_axis`, unless it is 1")
        return 1
    shards, remainder = divmod(group.total_heads, heads)
    if remainder or shards < 1 or ranks % shards:
        raise UsageError(
            f"{ranks} ranks of {heads} KV heads each cannot hold {group.total_heads} heads in all"
        )
    return shards
