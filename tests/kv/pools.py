"""KV pools as NumPy arrays, indexed without the strides that are under test."""

import numpy as np

from kvfabric import KVGroup
from kvfabric.kv.layout import AXES, DTYPE_BYTES, dense_layout
from kvfabric.transports import allocate


class ArrayPool:
    def __init__(self, order=AXES, **geometry):
        defaults = {"dtype": "float16", "layers": 3, "heads": 2, "head_size": 8, "blocks": 40}
        self.layout = layout = dense_layout(
            order=order, **defaults | {"block_tokens": 16} | geometry
        )
        sizes = (layout.layers, layout.blocks, layout.parts, layout.heads, layout.block_tokens)
        shape = [sizes[AXES.index(axis)] for axis in order] + [layout.row_bytes]
        assert layout.row_bytes % DTYPE_BYTES[layout.dtype] == 0
        self.bytes = allocate(int(np.prod(shape)))
        wanted = ("block", "token", "layer", "part", "head")
        self._view = self.bytes.reshape(shape).transpose(*map(order.index, wanted), 5)

    def kv_group(self):
        layers = np.moveaxis(self._view, 2, 0)
        axes = {"block_axis": 0, "token_axis": 1, "head_axis": 3}
        return KVGroup(layers, **axes, total_heads=self.layout.total_heads, dtype=self.layout.dtype)

    def _slots(self, table, tokens):
        block, token = np.divmod(np.array(tokens, int), self.layout.block_tokens)
        return np.array(table, int)[block], token

    def get(self, table, tokens):
        """(token, layer, part, head, row)"""
        return self._view[self._slots(table, tokens)]

    def put(self, table, tokens, kv, layers=slice(None)):
        self._view[(*self._slots(table, tokens), layers)] = kv[:, layers]

    def random_kv(self, tokens, seed=0):
        shape = (tokens, *self._view.shape[2:])
        return np.random.default_rng(seed).integers(1, 256, shape, np.uint8)

    def random_table(self, tokens, seed=0):
        order = np.random.default_rng(seed).permutation(self.layout.blocks)
        return order[: self.layout.blocks_for(tokens)].tolist()
