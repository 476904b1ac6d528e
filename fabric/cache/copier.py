"""Copying between one rank's pool and the slab. On a GPU a kernel does it, and the CPU nothing."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvfabric.cache.form import Form
from kvfabric.control.ranks import Part
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.pools import read_all
from kvfabric.kv.block_table import BlockIds, BlockTable
from kvfabric.kv.layout import Layout
from kvfabric.kv.mapping import Placed, spans_between
from kvfabric.transports import Spans
from kvfabric.transports.events import Fence, fence_now
from kvfabric.transports.gpu.numa import fault_in_near
from kvfabric.transports.memory import memory_of

_WRITTEN = fence_now(None, None)


def tables_for(part: Part, blocks: Sequence[BlockIds], form: Form) -> list[BlockTable]:
    """Cut a sequence's block ids in each KV group down to those of one part."""
    tables = [BlockTable(0, b"")] * len(blocks)
    for group, layout in _groups_in(part, form).items():
        first, stop = part.start // layout.block_tokens, part.stop // layout.block_tokens
        tables[group] = BlockTable(first, np.array(blocks[group][first:stop], "<u4").tobytes())
    return tables


def _groups_in(part: Part, form: Form) -> dict[int, Layout]:
    """Return how each KV group that a part has lies in one of its slots."""
    if part.piece is None:
        return dict(enumerate(form.groups))
    return {part.piece.group: form.layout_of(part.piece)}


class SlabCopier:
    """Moves its agent's heads of whole runs of chunks, each run as one grid of spans.

    For a pool on a GPU, making one blocks while the slab is faulted in and pinned. Any event loop
    may then use it, until the agent closes. No copy outlives the call that began it.
    """

    def __init__(self, agent: KVAgent, form: Form, slab: NDArray[np.uint8]) -> None:
        pool = agent._own_pool()
        self._layouts = pool.layouts
        self._form = form
        if pool.region.memory.gpu is not None:
            fault_in_near(slab, pool.region.memory.gpu)
        host = memory_of(slab)
        self._upwards = pool.endpoint._connect_within(host, pool.region.memory)
        self._downwards = pool.endpoint._connect_within(pool.region.memory, host)

    async def load(self, part: Part, tables: Sequence[BlockTable], after: Fence) -> None:
        """Fill a sequence's blocks with a part's tokens, once `after` has passed."""
        spans = self.spans(part, tables, to_pool=True)
        await read_all([(self._upwards, each) for each in spans], after)

    async def save(self, part: Part, tables: Sequence[BlockTable]) -> None:
        """Copy a part's tokens out of a sequence's blocks, whose KV has been written."""
        spans = self.spans(part, tables, to_pool=False)
        await read_all([(self._downwards, each) for each in spans], _WRITTEN)

    def spans(self, part: Part, tables: Sequence[BlockTable], *, to_pool: bool) -> list[Spans]:
        """Return the spans of each KV group."""
        spans = []
        for slab, pool in self._places(part, tables):
            source, target = (slab, pool) if to_pool else (pool, slab)
            layers, heads = pool.layout.layer_range, pool.layout.head_range
            spans.append(spans_between(source, target, layers, heads, part.tokens))
        return spans

    def _places(self, part: Part, tables: Sequence[BlockTable]) -> list[tuple[Placed, Placed]]:
        """Return where the part lies in the slab and in the pool, for each KV group."""
        first = (
            part.piece.start if part.piece else part.start - part.start % self._form.chunk_tokens
        )
        places = []
        for group, layout in _groups_in(part, self._form).items():
            # Slots lie anywhere, so the slab's "blocks" are named by their offsets in bytes.
            in_slot = np.arange(layout.blocks) * layout.block_stride
            offsets = np.add.outer(np.array(part.slots), in_slot).ravel()
            in_slab = Placed(replace(layout, block_stride=1), offsets, first // layout.block_tokens)
            table = tables[group]
            places.append((in_slab, Placed(self._layouts[group], table.ids, table.skipped)))
        return places
