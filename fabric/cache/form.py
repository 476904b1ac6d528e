"""How a chunk's bytes are arranged in host memory, and so in every tier."""

from typing import NamedTuple

from msgspec.structs import replace

from kvfabric.handoff.agent import KVAgent
from kvfabric.kv.layout import Layout


class Form(NamedTuple):
    """The format of a worker's chunks. An entry in any other format is never served to it.

    `layout` is a text that names the arrangement. It is hashed into every stored key, so changing
    its wording makes all stored entries unreachable.
    """

    layout: str
    chunk_tokens: int
    groups: list[Layout]
    """Each describes one KV group's part of a chunk, with the heads of all ranks."""

    @property
    def dtype(self) -> str:
        """This is the dtype of the values, for the codecs."""
        dtypes = {group.dtype for group in self.groups}
        return dtypes.pop() if len(dtypes) == 1 else "mixed"

    @property
    def layer_bytes(self) -> list[int]:
        """These are the sizes of a chunk's layers, which lie end to end."""
        sizes = []
        for group in self.groups:
            sizes += [group.blocks * group.block_stride] * group.layers
        return sizes

    @property
    def chunk_bytes(self) -> int:
        """This is the size of one chunk."""
        return self.chunk_tokens * sum(group.token_bytes for group in self.groups)


def form_of_one_pool(engine: str, agent: KVAgent, chunk_tokens: int) -> Form:
    """Return the form for a gapless pool in one process. Its blocks are stored as they are."""
    (pool,) = agent._layouts
    text = (
        f"{engine}: {pool.layers} layers of {chunk_tokens} tokens x {pool.heads} x "
        f"{pool.row_bytes} bytes of {pool.dtype}"
    )
    return Form(text, chunk_tokens, [_in_a_chunk(pool, chunk_tokens, start=0)])


def form_of_ranks(engine: str, agent: KVAgent, chunk_tokens: int) -> Form:
    """Return a form that does not depend on how an engine's ranks split the heads and layers.

    Its order is layer, block, part, head, token.
    """
    of_a_rank = agent._layouts
    shapes = [
        f"{each.total_layers} layers of {chunk_tokens} tokens in blocks of "
        f"{each.parts * each.total_heads} x {each.block_tokens} x {each.row_bytes} bytes of "
        f"{each.dtype} ({each.backend}; {each.packing})"
        for each in of_a_rank
    ]
    groups = []
    start = 0
    for theirs in of_a_rank:
        head_stride = theirs.block_tokens * theirs.row_bytes
        part_stride = theirs.total_heads * head_stride
        with_all_heads = replace(
            theirs,
            heads=theirs.total_heads,
            first_head=0,
            block_stride=theirs.parts * part_stride,
            part_stride=part_stride,
            head_stride=head_stride,
            token_stride=theirs.row_bytes,
        )
        groups.append(_in_a_chunk(with_all_heads, chunk_tokens, start))
        start += chunk_tokens * groups[-1].token_bytes
    return Form(f"{engine}: {', '.join(shapes)}", chunk_tokens, groups)


def _in_a_chunk(layout: Layout, chunk_tokens: int, start: int) -> Layout:
    blocks = chunk_tokens // layout.block_tokens
    layer_bytes = blocks * layout.block_stride
    offsets = range(start, start + layout.total_layers * layer_bytes, layer_bytes)
    return replace(
        layout, blocks=blocks, layer_offsets=tuple(offsets), first_layer=0, later_layers=0
    )
