"""Says which pages the benchmark moves, and checks that they arrived."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.base.sizes import MIB

WORD = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)  # Multiplying by it gives every word a different value.
_CHUNK = MIB

Pages = NDArray[np.int64]


class PageWorkload(msgspec.Struct, frozen=True):
    """A workload is the number and the size of the pages that one transfer moves."""

    page_bytes: int
    pages: int
    layers: int = 1
    """The pool has this many equal layers, and the same shuffled blocks are moved in each."""

    @classmethod
    def of(cls, page_bytes: int, pages: int, layers: int) -> "PageWorkload":
        """Make a workload, with the pages rounded down so that each layer has as many."""
        layers = min(layers, pages)
        return cls(page_bytes, pages // layers * layers, layers)

    @property
    def size(self) -> int:
        """The number of bytes that one transfer moves."""
        return self.page_bytes * self.pages

    def shuffle(self, pool_bytes: int, seed: int) -> tuple[Pages, Pages]:
        """Return the source and destination page numbers. The same seed gives the same pages."""
        rng = np.random.default_rng(seed)
        layer_pages = self.layer_pages(pool_bytes)
        starts = np.arange(self.layers) * layer_pages
        blocks = self.pages // self.layers
        remote = np.add.outer(starts, rng.permutation(layer_pages)[:blocks])
        local = np.add.outer(starts, rng.permutation(layer_pages)[:blocks])
        return remote.ravel(), local.ravel()

    def layer_pages(self, pool_bytes: int) -> int:
        """Return how many pages one layer of the pool has."""
        return pool_bytes // self.page_bytes // self.layers


def _array_module(pool: Any) -> Any:
    if not hasattr(pool, "__cuda_array_interface__"):
        return np
    import cupy

    return cupy


def fill(pool: Any) -> None:
    """Fill a pool so that each word's value depends on its position."""
    xp = _array_module(pool)
    words = pool.view(np.uint64)
    for start in range(0, len(words), _CHUNK):
        part = words[start : start + _CHUNK]
        part[:] = xp.arange(start + 1, start + 1 + len(part), dtype=np.uint64) * _ODD


def holds(pool: Any, page_bytes: int, remote: Pages, local: Pages) -> bool:
    """Tell whether each `local` page holds what `fill` wrote to the source's `remote` page."""
    xp = _array_module(pool)
    page_words = page_bytes // WORD
    pages = pool[: len(pool) // page_bytes * page_bytes].view(np.uint64).reshape(-1, page_words)
    firsts = xp.asarray(remote.astype(np.uint64) * np.uint64(page_words) * _ODD)
    ramp = xp.arange(1, page_words + 1, dtype=np.uint64) * _ODD
    targets = xp.asarray(local)
    step = max(_CHUNK // page_bytes, 1)
    for at in range(0, len(local), step):
        arrived = pages[targets[at : at + step]]
        expected = firsts[at : at + step, None] + ramp
        if not (arrived == expected).all():
            return False
    return True
