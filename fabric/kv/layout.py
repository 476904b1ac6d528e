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
    """Names a kernel's private arrangement of each head's block, which is then moved whole."""
    backend: str = ""
    """Names the attention kernel, where an engine has several that order a row differently."""
    has_token_axis: bool = True
    """If this is false, blocks are opaque, and a handoff moves all those of its table whole."""
    first_layer: int = 0
    """Earlier pipeline stages hold this many of the group's layers."""
    later_layers: int = 0
    """Later pipeline stages hold this many."""
    byte_format: str = ""
    """If both pools name one, it is compared in place of their `backend` and `packing`."""
    block_rows: int | None = None
    """If this is set, a block has that many rows and is never cut, as where KV is compressed."""
    engine_block_tokens: int | None = None
    """If only the engine's larger blocks must be filled whole, this is their size. The `packing`
    then says why, and the rows are not packed."""
    is_window: bool = False
    """A window's first block is cached whole, so all its tokens must be those of the sequence."""
    components: "tuple[Layout, ...]" = ()
    """A recurrent state may consist of these tensors, each of which ranks split by its heads."""

    def __post_init__(self) -> None:
        counts = (self.row_bytes, self.parts, self.heads, self.block_tokens, self.blocks)
        strides = (self.block_stride, self.part_stride, self.head_stride, self.token_stride)
        if min(counts) < 1 or not self.layer_offsets or min(*strides, *self.layer_offsets) < 0:
            raise UsageError("a layout needs positive counts, and no negative stride or offset")
        if min(self.first_layer, self.later_layers) < 0:
            raise UsageError("a layout's layers must be among the model's")
        if not 0 <= self.first_head <= self.total_heads - self.heads:
            raise UsageError("a layout's heads must be among the model's")
        if self.block_rows is not None and self.block_rows < 1:
            raise UsageError("a layout's block must have rows")
        if self.whole_tokens < 1 or (self.packing and self.whole_tokens % self.block_tokens):
            raise UsageError("an engine's block must consist of whole blocks of the layout")

    @property
    def layers(self) -> int:
        """The number of the group's layers on this rank."""
        return len(self.layer_offsets)

    @property
    def total_layers(self) -> int:
        """The number of the group's layers on all pipeline stages."""
        return self.first_layer + self.layers + self.later_layers

    @property
    def layer_range(self) -> range:
        """The group's layers that this rank holds."""
        return range(self.first_layer, self.first_layer + self.layers)

    @property
    def token_bytes(self) -> int:
        """The size of one token's KV on this rank, over all its layers of the group."""
        return self.block_bytes // self.block_tokens

    @property
    def block_bytes(self) -> int:
        """The size of one block's KV on this rank, over all its layers of the group."""
        rows = self.rows_for(self.block_tokens)
        return self.layers * self.parts * self.heads * rows * self.row_bytes

    @property
    def whole_tokens(self) -> int:
        """A copy into this pool begins and ends at a multiple of this many tokens."""
        if not (self.packing or self.block_rows):
            return 1
        return self.block_tokens if self.engine_block_tokens is None else self.engine_block_tokens

    def rows_for(self, tokens: int) -> int:
        """Return how many rows hold that many tokens of one block."""
        return self.block_rows or tokens

    @property
    def head_range(self) -> range:
        """The model's KV heads that this rank holds."""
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


def is_split_anew(theirs: Layout, ours: Layout) -> bool:
    """Tell whether a state moves component by component, since the ranks split it differently."""
    has_components = len(theirs.components) == len(ours.components) > 0
    return has_components and theirs.total_heads != ours.total_heads


def check_compatible(theirs: Layout, ours: Layout) -> None:
    """Raise a HandoffError that names the first difference which a copy cannot convert.

    Axis order, the split of heads and layers over ranks, and the block size can be converted.
    """
    if is_split_anew(theirs, ours):
        for pair in zip(theirs.components, ours.components, strict=True):
            check_compatible(*pair)
        return
    fields = {
        "dtype": ("KV dtype", "the same --dtype"),
        "total_layers": ("layer count", "the same model"),
        "byte_format": ("KV format", "the same attention backend and cache settings"),
        "backend": ("attention backend", "the same one"),
        "has_token_axis": ("token axis", "a token axis, or both without"),
        "packing": ("packing", "the same cache settings, on the same kind of processor"),
        "total_heads": ("KV head count", "the same model, or else with as many ranks"),
        "parts": ("number of K and V parts", "the same attention backend"),
        "row_bytes": ("head size in bytes", "the same model and attention backend"),
        "block_rows": ("number of rows in a block", "the same block size"),
    }
    if theirs.byte_format and ours.byte_format:
        del fields["backend"], fields["packing"]
        if not _fills_blocks(theirs, ours):
            fields["whole_tokens"] = ("block size", "the same block size")
    else:
        del fields["byte_format"]
        if ours.packing:
            fields["block_tokens"] = ("block size", "the same block size")
    for field, (name, remedy) in fields.items():
        other, own = getattr(theirs, field), getattr(ours, field)
        if other != own:
            raise HandoffError(
                f"its {name} is {_shown(other)}, ours is {_shown(own)}. Start both with {remedy}."
            )


def _fills_blocks(theirs: Layout, ours: Layout) -> bool:
    """Tell whether their blocks fill ours, even if the sizes differ. Packed rows cannot be cut."""
    is_packed = any(each.packing and not each.engine_block_tokens for each in (theirs, ours))
    return not is_packed and not (ours.is_window and theirs.whole_tokens % ours.whole_tokens)


def _shown(value: object) -> object:
    return "named" if value is True else value or "none"
