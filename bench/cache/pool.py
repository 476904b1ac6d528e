"""A stand-in for an engine's pool, which holds one prompt's KV in shuffled blocks."""

from typing import Any, NamedTuple

import numpy as np

from kvfabric.bench.transfer import workload
from kvfabric.transports import allocate
from kvfabric.transports.gpu.driver import gpu_package

BLOCK_TOKENS = 16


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
    """Each word depends on its place in the pool, so a misplaced block or an old prompt's shows."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape = shape
        self.table: list[int] = []
        """The prompt's blocks, in order."""
        self._is_on_gpu = device == "cuda"
        self.memory: Any = (
            gpu_package("cupy").empty(shape.size, np.uint8)
            if self._is_on_gpu
            else allocate(shape.size)
        )
        self._blocks = shape.tokens // BLOCK_TOKENS
        self.layers = self.memory.reshape(shape.layers, self._blocks, BLOCK_TOKENS, shape.row_bytes)
        self._rng = np.random.default_rng(0)

    def _shuffle(self) -> workload.Pages:
        """Give the prompt other blocks, and return its pages in all layers."""
        self.table = self._rng.permutation(self._blocks).tolist()
        starts = np.arange(self.shape.layers) * self._blocks
        pages: workload.Pages = np.add.outer(starts, self.table).ravel()
        return pages

    def fill(self) -> None:
        """Make a new prompt's KV, in newly shuffled blocks."""
        self._saved_from = self._shuffle()
        workload.fill(self.memory)
        self.synchronize()

    def wipe(self) -> None:
        """Zero the pool, and give the prompt other blocks."""
        self._loaded_to = self._shuffle()
        self.memory.fill(0)
        self.synchronize()

    def holds_prompt(self) -> bool:
        """Tell whether every byte of the prompt is what it was after `fill`."""
        page_bytes = BLOCK_TOKENS * self.shape.row_bytes
        return workload.holds(self.memory, page_bytes, self._saved_from, self._loaded_to)

    def synchronize(self) -> None:
        """Wait for the work that has been queued on the GPU."""
        if self._is_on_gpu:
            gpu_package("cupy").cuda.runtime.deviceSynchronize()
