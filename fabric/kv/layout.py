"""Where each byte of KV lies in a pool. Model families and axis orders differ only in this data."""

import math
from collections.abc import Sequence

import msgspec

from kvfabric.base.errors import HandoffError, UsageError

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
AXES = ("layer", "block", "part", "head", "token")


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """Describes one rank's share of the layers of a KV group. Offsets and strides are in bytes.

    A row is the contiguous run for one token of one head of one part. K and V are two parts, or
    one part whose rows hold both. MLA is one part with one head.
    """

    dtype: str
    row_bytes: int
    parts: int
    heads: int
    first_head: int
    total_heads: int
    block_tokens: int
    blocks: int
    layer_offsets: tuple[int, ...]
    block_stride: int
    part_stride: int
    head_stride: int
    token_stride: int
    packing: str = ""
    """This names a kernel's private arrangement of each head's block, which is then moved whole."""
    backend: str = ""
    """This names the attention kernel, where an engine has several that order a row differently."""
    has_token_axis: bool = True
    """If this is false, blocks are opaque, and a handoff moves all those of its table whole."""
    first_layer: int = 0
    """Earlier pipeline stages hold this many of the group's layers."""
    later_layers: int = 0
    """Later pipeline stages hold this many."""

    def __post_init__(self) -> None:
        counts = (self.row_bytes, self.parts, self.heads, self.block_tokens, self.blocks)
        strides = (self.block_stride, self.part_stride, self.head_stride, self.token_stride)
        if min(counts) < 1 or not self.layer_offsets or min(*strides, *self.layer_offsets) < 0:
            raise UsageError("a layout needs positive counts, and no negative stride or offset")
        if min(self.first_layer, self.later_layers) < 0:
            raise UsageError("a layout's layers must be among the model's")
        if not 0 <= self.first_head <= self.total_heads - self.heads:
            raise UsageError("a layout's heads must be among the model's")

    @property
    def layers(self) -> int:
        """This counts the group's layers on this rank."""
        return len(self.layer_offsets)

    @property
    def total_layers(self) -> int:
        """This counts the group's layers on all pipeline stages."""
        return self.first_layer + self.layers + self.later_layers

    @property
    def layer_range(self) -> range:
        """These are the group's layers that this rank holds."""
        return range(self.first_layer, self.first_layer + self.layers)

    @property
    def token_bytes(self) -> int:
        """This is the size of one token's KV on this rank, over all its layers of the group."""
        return self.layers * self.parts * self.heads * self.row_bytes

    @property
    def head_range(self) -> range:
        """These are the model's KV heads that this rank holds."""
        return range(self.first_head, self.first_head + self.heads)

    def blocks_for(self, tokens: int) -> int:
        """Return how many blocks that many tokens take."""
        return -(-tokens // self.block_tokens)


def dense_layout(
    *,
    dtype: str,
    layers: int,
    heads: int,
    head_size: int,
    blocks: int,
    block_tokens: int,
    parts: int = 2,
    order: Sequence[str] = AXES,
    first_head: int = 0,
    total_heads: int | None = None,
) -> Layout:
    """Return the layout of one gapless array whose axes come in `order`, with rows innermost."""
    if dtype not in DTYPE_BYTES:
        raise UsageError(f"unknown KV dtype {dtype!r}. Choose from: {', '.join(DTYPE_BYTES)}.")
    sizes = dict(zip(AXES, (layers, blocks, parts, heads, block_tokens), strict=True))
    row_bytes = head_size * DTYPE_BYTES[dtype]
    stride = {
        axis: row_bytes * math.prod(sizes[inner] for inner in order[place + 1 :])
        for place, axis in enumerate(order)
    }
    return Layout(
        dtype=dtype,
        row_bytes=row_bytes,
        parts=parts,
        heads=heads,
        first_head=first_head,
        total_heads=total_heads or heads,
        block_tokens=block_tokens,
        blocks=blocks,
        layer_offsets=tuple(layer * stride["layer"] for layer in range(layers)),
        block_stride=stride["block"],
        part_stride=stride["part"],
        head_stride=stride["head"],
        token_stride=stride["token"],
    )


def numbered_layers(layouts: Sequence[Layout]) -> list[slice]:
    """Return where a rank's layers of each group lie among the layers of all groups and stages."""
    places = []
    start = 0
    for layout in layouts:
        places.append(slice(start + layout.first_layer, start + layout.layer_range.stop))
        start += layout.total_layers
    return places


def check_compatible(theirs: Layout, ours: Layout) -> None:
    """Raise a HandoffError that names the first difference which a copy cannot convert.

    Axis order, the split of heads and layers over ranks, and the block size can be converted.
    """
    fields = {
        "dtype": ("KV dtype", "the same --dtype"),
        "total_layers": ("layer count", "the same model"),
        "backend": ("attention backend", "the same one"),
        "has_token_axis": ("token axis", "a token axis, or both without"),
        "packing": ("packing", "the same cache settings, on the same kind of processor"),
        "total_heads": ("KV head count", "the same model"),
        "parts": ("number of K and V parts", "the same attention backend"),
        "row_bytes": ("head size in bytes", "the same model and attention backend"),
    }
    if ours.packing:
        fields["block_tokens"] = ("block size", "the same block size")
    for field, (name, remedy) in fields.items():
        other, own = getattr(theirs, field), getattr(ours, field)
        if other != own:
            raise HandoffError(
                f"its {name} is {_shown(other)}, ours is {_shown(own)}. Start both with {remedy}."
            )


def _shown(value: object) -> object:
    return "named" if value is True else value or "none"
