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
"""Reads run this far ahead of the layer in use, and always at least one layer."""
CHUNKS_A_READ = 4
READ_TIMEOUT_S = 5.0


class Hit(NamedTuple):
    """A chunk that was found, with the executor of the tier that holds it."""

    executor: TierExecutor
    entry: Entry


class _Batch(NamedTuple):
    """A few consecutive chunks of one tier, whose layers are each read in a single call."""

    executor: TierExecutor
    entries: list[Entry]


class Loading:
    """Reads the chunks for tokens `start` to `stop` from the tiers, one layer at a time.

    Later layers are read in the background while earlier ones are used. One thread uses it at a
    time: the event loop for `first_layer`, and then the thread that calls `take`.
    """

    def __init__(self, hits: list[Hit], start: int) -> None:
        self.hits = hits
        self.start = start
        self.stop = hits[-1].entry.header.label.end
        layer_bytes = hits[0].entry.header.layer_bytes
        self.layers = len(layer_bytes)
        self._layers_ahead = max(BYTES_AHEAD // (len(hits) * layer_bytes[0]), 1)
        self._batches = _batches_of(hits)
        self._reads: dict[int, list[Future[tuple[list[Bytes], float]]]] = {}
        self._seconds = {hit.executor: 0.0 for hit in hits}
        self._next_layer = 0

    def tokens_by_tier(self, have: int) -> Counter[str]:
        """Count the tokens that each tier supplies beyond the first `have`, which the pool held."""
        counts: Counter[str] = Counter()
        chunk_tokens = (self.stop - self.start) // len(self.hits)
        for executor, entry in self.hits:
            counts[executor.name] += min(max(entry.header.label.end - have, 0), chunk_tokens)
        return counts

    def _read_ahead_of(self, taken: int) -> None:
        for layer in range(self._next_layer, min(taken + 1 + self._layers_ahead, self.layers)):
            self._reads[layer] = [
                executor.submit(_timed_read, executor, entries, layer)
                for executor, entries in self._batches
            ]
            self._next_layer = layer + 1

    async def first_layer(self) -> None:
        """Start reading, and await the first layer. A fault is left for `take` to raise."""
        self._read_ahead_of(0)
        reads = [asyncio.wrap_future(read) for read in self._reads[0]]
        for read in reads:
            # Looking at the exception keeps asyncio from logging it as never retrieved.
            read.add_done_callback(lambda read: read.cancelled() or read.exception())
        await asyncio.wait(reads, timeout=READ_TIMEOUT_S)

    def take(self, layer: int) -> list[Bytes]:
        """Block until a layer has been read and authenticated, and return it for each chunk.

        Take the layers in order, each once. Raises TierFailed if any chunk's layer is not right.
        """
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
            self._record_success()
        return pieces

    def _record_success(self) -> None:
        tokens = self.tokens_by_tier(0)
        for executor, seconds in self._seconds.items():
            executor.rate.add(tokens[executor.name], seconds)
            executor.store.counters["hits"] += sum(hit.executor is executor for hit in self.hits)


def _batches_of(hits: list[Hit]) -> list[_Batch]:
    batches = []
    for executor, run in groupby(hits, lambda hit: hit.executor):
        entries = [hit.entry for hit in run]
        for first in range(0, len(entries), CHUNKS_A_READ):
            batches.append(_Batch(executor, entries[first : first + CHUNKS_A_READ]))
    return batches


def _timed_read(
    executor: TierExecutor, entries: list[Entry], layer: int
) -> tuple[list[Bytes], float]:
    started = time.perf_counter()
    pieces = []
    damage = None
    for entry in entries:
        try:
            pieces.append(executor.store.read(entry, layer))
        except Damaged as error:
            damage = error  # reading on removes the other damaged ones too
    if damage:
        raise damage
    return pieces, time.perf_counter() - started
