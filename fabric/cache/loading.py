"""A prefix on its way up from the tiers, layer by layer."""

import asyncio
import time
from collections import Counter
from concurrent.futures import Future
from itertools import groupby
from typing import NamedTuple

from kvfabric.base.sizes import MIB
from kvfabric.cache.executor import TierExecutor
from kvfabric.cache.sealing import Damaged
from kvfabric.cache.store import Entry
from kvfabric.cache.tier import Bytes

BYTES_AHEAD = 8 * MIB
"""Or one layer, if that is more."""
CHUNKS_A_READ = 4
READ_TIMEOUT_S = 5.0


class Hit(NamedTuple):
    executor: TierExecutor
    entry: Entry


class Loading:
    """Consecutive chunks, from token `start`. Reads run ahead of their use."""

    def __init__(self, hits: list[Hit], start: int) -> None:
        self.hits, self.start, self.stop = hits, start, hits[-1].entry.header.label.end
        self.layers = len(hits[0].entry.header.layer_bytes)
        self._ahead = max(BYTES_AHEAD // (len(hits) * hits[0].entry.header.layer_bytes[0]), 1)
        self._batches = [
            (executor, entries[at : at + CHUNKS_A_READ])
            for executor, run in groupby(hits, lambda hit: hit.executor)
            for entries in [[hit.entry for hit in run]]
            for at in range(0, len(entries), CHUNKS_A_READ)
        ]
        self._reads: dict[int, list[Future[tuple[list[Bytes], float]]]] = {}
        self._seconds: dict[TierExecutor, float] = dict.fromkeys(
            (hit.executor for hit in hits), 0.0
        )
        self._begun = 0

    def tokens_by_tier(self, have: int) -> Counter[str]:
        """Leaving out the first `have` tokens, which the pool held."""
        counts, size = Counter[str](), (self.stop - self.start) // len(self.hits)
        for executor, entry in self.hits:
            counts[executor.name] += min(max(entry.header.label.end - have, 0), size)
        return counts

    def _read_ahead_of(self, taken: int) -> None:
        for layer in range(self._begun, min(taken + 1 + self._ahead, self.layers)):
            self._reads[layer] = [
                executor.submit(_timed_read, executor, entries, layer)
                for executor, entries in self._batches
            ]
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
        for (executor, _), read in zip(self._batches, self._reads.pop(layer), strict=True):
            try:
                batch, seconds = read.result(READ_TIMEOUT_S)
            except Exception as error:
                raise executor.failure(error) from error
            pieces += batch
            self._seconds[executor] += seconds
        if layer + 1 == self.layers:
            self._count()
        return pieces

    def _count(self) -> None:
        tokens = self.tokens_by_tier(0)
        for executor, seconds in self._seconds.items():
            executor.rate.add(tokens[executor.name], seconds)
            executor.store.counters["hits"] += sum(hit.executor is executor for hit in self.hits)


def _timed_read(
    executor: TierExecutor, entries: list[Entry], layer: int
) -> tuple[list[Bytes], float]:
    started, pieces, damage = time.perf_counter(), [], None
    for entry in entries:
        try:
            pieces.append(executor.store.read(entry, layer))
        except Damaged as error:
            damage = error  # reading on removes the other damaged ones too
    if damage:
        raise damage
    return pieces, time.perf_counter() - started
