"""A prefix on its way up from the tiers, layer by layer."""

import asyncio
import time
from collections import Counter
from concurrent.futures import Future
from typing import NamedTuple

from kvfabric.cache.guard import Guard
from kvfabric.cache.store import Entry
from kvfabric.cache.tier import Bytes

LAYERS_AHEAD = 4
READ_TIMEOUT_S = 5.0


class Hit(NamedTuple):
    guard: Guard
    entry: Entry


class Loading:
    """Consecutive chunks, from token `start`. Reads run a few layers ahead of their use."""

    def __init__(self, hits: list[Hit], start: int) -> None:
        self.hits, self.start, self.stop = hits, start, hits[-1].entry.header.label.end
        self.layers = len(hits[0].entry.header.layer_bytes)
        self._reads: dict[int, list[Future[tuple[Bytes, float]]]] = {}
        self._seconds: dict[Guard, float] = dict.fromkeys((hit.guard for hit in hits), 0.0)
        self._begun = 0

    def tokens_by_tier(self, have: int) -> Counter[str]:
        """Leaving out the first `have` tokens, which the pool held."""
        counts, size = Counter[str](), (self.stop - self.start) // len(self.hits)
        for guard, entry in self.hits:
            counts[guard.name] += min(max(entry.header.label.end - have, 0), size)
        return counts

    def _read_ahead_of(self, taken: int) -> None:
        for layer in range(self._begun, min(taken + 1 + LAYERS_AHEAD, self.layers)):
            self._reads[layer] = [hit.guard.submit(_timed_read, hit, layer) for hit in self.hits]
            self._begun = layer + 1

    async def first_layer(self) -> None:
        """Waits without holding up a thread. `take` raises whatever went wrong."""
        self._read_ahead_of(0)
        reads = [asyncio.wrap_future(read) for read in self._reads[0]]
        for read in reads:
            read.add_done_callback(lambda read: read.cancelled() or read.exception())
        await asyncio.wait(reads, timeout=READ_TIMEOUT_S)

    def take(self, layer: int) -> list[Bytes]:
        """That layer of each chunk, authenticated, or TierFailed. Take them in order. It blocks."""
        self._read_ahead_of(layer)
        pieces = []
        for hit, read in zip(self.hits, self._reads.pop(layer), strict=True):
            try:
                piece, seconds = read.result(READ_TIMEOUT_S)
            except Exception as error:
                raise hit.guard.failure(error) from error
            pieces.append(piece)
            self._seconds[hit.guard] += seconds
        if layer + 1 == self.layers:
            self._count()
        return pieces

    def _count(self) -> None:
        tokens = self.tokens_by_tier(0)
        for guard, seconds in self._seconds.items():
            guard.rate.add(tokens[guard.name], seconds)
            guard.store.counters["hits"] += sum(hit.guard is guard for hit in self.hits)


def _timed_read(hit: Hit, layer: int) -> tuple[Bytes, float]:
    started = time.perf_counter()
    return hit.guard.store.read(hit.entry, layer), time.perf_counter() - started
