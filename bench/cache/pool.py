"""A stand-in for an engine's pool, which holds one prompt's KV in shuffled blocks."""

from typing import Any, NamedTuple

import numpy as np

from kvfabric.transports import allocate

BLOCK_TOKENS = 16
_ODD = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by it gives every word a different value.


class Shape(NamedTuple):
    """The KV of one prompt."""

    layers: int
    row_bytes: int
    """One token takes this many bytes in one layer."""
    tokens: int

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return self.layers * self.row_bytes * self.tokens


class BenchPool:
    """Its words depend on their place in the prompt, so a misplaced block shows."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        self.table: list[int] = []
        """The prompt's blocks, in order."""
        self._arrays: Any = np
        self.memory: Any
        if device == "cuda":
            import cupy

            self._arrays = cupy
            self.memory = cupy.empty(shape.size, np.uint8)
        else:
            self.memory = allocate(shape.size)
        self._blocks = shape.tokens // BLOCK_TOKENS
        self.layers = self.memory.reshape(shape.layers, self._blocks, BLOCK_TOKENS, shape.row_bytes)
        self._words = self.memory.view(np.uint64).reshape(shape.layers, self._blocks, -1)
        self._pattern = self._arrays.arange(self._words[0].size, dtype=np.uint64) * _ODD
        self._rng = np.random.default_rng(0)

    def _expected(self, layer: int, seed: int) -> Any:
        offset = np.uint64(seed * self.shape.layers + layer + 1)
        return (self._pattern + offset).reshape(self._blocks, -1)

    def _shuffle(self) -> None:
        self.table = self._rng.permutation(self._blocks).tolist()

    def fill(self, seed: int) -> None:
        """Write a prompt's KV to newly shuffled blocks."""
        self._shuffle()
        for layer, words in enumerate(self._words):
            words[self._arrays.asarray(self.table)] = self._expected(layer, seed)
        self.synchronize()

    def wipe(self) -> None:
        """Zero the pool, and give the prompt other blocks."""
        self._shuffle()
        self.memory.fill(0)
        self.synchronize()

    def holds(self, seed: int) -> bool:
        """Tell whether every byte is what `fill` has written with that seed."""
        table = self._arrays.asarray(self.table)
        layers = enumerate(self._words)
        return all((words[table] == self._expected(layer, seed)).all() for layer, words in layers)

    def synchronize(self) -> None:
        """Wait for the work that has been queued on the GPU."""
        if self._arrays is not np:
            self._arrays.cuda.runtime.deviceSynchronize()
