"""What is moved, and the proof that it was."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.base.sizes import MIB

WORD = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it gives every word another value
_CHUNK = MIB

Pages = NDArray[np.int64]


class Workload(msgspec.Struct, frozen=True):
    page_bytes: int
    pages: int
    layers: int = 1
    """The pool has this many equal layers, and the same shuffled blocks are moved in each."""

    @classmethod
    def of(cls, page_bytes: int, pages: int, layers: int) -> "Workload":
        """Rounds the pages down, so that each layer has as many."""
        layers = min(layers, pages)
        return cls(page_bytes, pages // layers * layers, layers)

    @property
    def size(self) -> int:
        return self.page_bytes * self.pages

    def shuffle(self, pool_bytes: int, seed: int) -> tuple[Pages, Pages]:
        """Source and destination page numbers. Both sides work out the same from the seed."""
        rng, layer_pages = np.random.default_rng(seed), self.layer_pages(pool_bytes)
        starts, blocks = np.arange(self.layers) * layer_pages, self.pages // self.layers
        remote = np.add.outer(starts, rng.permutation(layer_pages)[:blocks])
        local = np.add.outer(starts, rng.permutation(layer_pages)[:blocks])
        return remote.ravel(), local.ravel()

    def layer_pages(self, pool_bytes: int) -> int:
        return pool_bytes // self.page_bytes // self.layers


def _array_module(pool: Any) -> Any:
    if not hasattr(pool, "__cuda_array_interface__"):
        return np
    import cupy

    return cupy


def fill(pool: Any) -> None:
    words, xp = pool.view(np.uint64), _array_module(pool)
    for start in range(0, len(words), _CHUNK):
        part = words[start : start + _CHUNK]
        part[:] = xp.arange(start + 1, start + 1 + len(part), dtype=np.uint64) * _ODD


def holds(pool: Any, page_bytes: int, remote: Pages, local: Pages) -> bool:
    """Whether every byte of each `local` page is that of the source's `remote` page."""
    xp, page_words = _array_module(pool), page_bytes // WORD
    pages = pool[: len(pool) // page_bytes * page_bytes].view(np.uint64).reshape(-1, page_words)
    firsts = xp.asarray(remote.astype(np.uint64) * np.uint64(page_words) * _ODD)
    ramp = xp.arange(1, page_words + 1, dtype=np.uint64) * _ODD
    targets, step = xp.asarray(local), max(_CHUNK // page_bytes, 1)
    return all(
        bool((pages[targets[at : at + step]] == firsts[at : at + step, None] + ramp).all())
        for at in range(0, len(local), step)
    )
