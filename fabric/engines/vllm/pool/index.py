"""Which of our keys vLLM's prefix cache holds, learned from finished requests and KV events."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from kvfabric.cache.format.chunks import Chain
from kvfabric.engines.vllm.patches import kv_events
from kvfabric.engines.vllm.patches.install import is_on
from kvfabric.engines.vllm.pool.blocks import CachedBlock, CachedCheckpoint, Row, all_intact
from kvfabric.kv.keys import Key, Scope
from kvfabric.worker.kv_worker import KVWorker


class BlockIndex:
    """Keeps the worker's index in step with vLLM's KV events. It belongs to the worker's loop."""

    def __init__(self, worker: KVWorker) -> None:
        self._worker = worker
        self._rows: dict[Key, Row] = {}
        self._keys: dict[object, Key] = {}
        """Maps the hash by which vLLM's events name a block to our key."""
        self._checkpoints: dict[Key, CachedCheckpoint] = {}
        self._needed_by: dict[object, set[Key]] = {}
        """Maps such a hash to the checkpoints that have a block with it."""
        self._event_name: Callable[[bytes], object] | None = None

    def subscribe(self, block_pool: Any) -> None:
        """Follow the pool's evictions. An index that cannot follow them stays empty."""
        if is_on(kv_events.PATCH):
            post = self._worker.loop.post
            self._event_name = kv_events.watch_pool(
                block_pool, partial(post, self._forget), partial(post, self.forget_lost)
            )

    def add(
        self, scope: Scope, tokens: list[int], rows: list[Row], checkpoints: list[CachedCheckpoint]
    ) -> None:
        """List a finished request's blocks. vLLM's own event comes before they are written."""
        if self._event_name is None:
            return
        chain = Chain(scope, tokens, self._worker.block_tokens)
        checkpoints = [each for each in checkpoints if each.is_intact()]
        if not any(rows):  # Without full attention, only a checkpoint keeps a prefix listed.
            rows = rows[: checkpoints[-1].tokens // chain.size] if checkpoints else []
        for at, (key, row) in enumerate(zip(chain.keys, rows, strict=False)):
            if all_intact(row):
                if key not in self._rows:
                    self._worker.index.add(chain.label(at))
                self._rows[key] = row
                for cached in row:
                    self._keys[self._name_of(cached)] = key
        for checkpoint in checkpoints:
            key = chain.keys[checkpoint.tokens // chain.size - 1]
            if key in self._checkpoints:
                self._pop_checkpoint(key)
            self._checkpoints[key] = checkpoint
            self._worker.index.note_checkpoint(key, is_held=True)
            for name in set(map(self._name_of, checkpoint.blocks())):
                self._needed_by.setdefault(name, set()).add(key)
        self._worker.changed.set()

    def forget_lost(self) -> None:
        """Stop listing every block that the pool has lost. An idle engine sends no events."""
        self._forget([*self._keys, *self._needed_by])

    def _forget(self, hashes: list[object]) -> None:
        # vLLM may have removed another copy of a block, or one of another KV group.
        for each in hashes:
            key = self._keys.get(each)
            if key is not None and not (key in self._rows and all_intact(self._rows[key])):
                del self._keys[each]
                self._evict_row(key)
            for key in list(self._needed_by.get(each, ())):
                if not self._checkpoints[key].is_intact():
                    self._pop_checkpoint(key)
                    self._evict_empty_rows(key)

    def _evict_row(self, key: Key) -> None:
        self._rows.pop(key, None)
        self._worker.index.remove(key)
        if key in self._checkpoints:
            self._pop_checkpoint(key)

    def _evict_empty_rows(self, key: Key) -> None:
        """Forget the keys up to this one that have no blocks, and now lead to no checkpoint."""
        catalog = self._worker.catalog
        while self._rows.get(key) == () and key not in self._checkpoints:
            if catalog.children(key) or key not in catalog.labels:
                return
            parent = catalog.labels[key].parent
            self._evict_row(key)
            key = parent

    def _pop_checkpoint(self, key: Key) -> CachedCheckpoint:
        checkpoint = self._checkpoints.pop(key)
        self._worker.index.note_checkpoint(key, is_held=False)
        for name in set(map(self._name_of, checkpoint.blocks())):
            self._needed_by[name].remove(key)
            if not self._needed_by[name]:
                del self._needed_by[name]
        return checkpoint

    def find(self, keys: Sequence[Key]) -> tuple[list[Row], list[CachedCheckpoint]]:
        """Return the blocks of the longest prefix of `keys` that is listed, and its checkpoints."""
        listed = list(takewhile(self._rows.__contains__, keys))
        checkpoints = [self._checkpoints[key] for key in listed if key in self._checkpoints]
        return [self._rows[key] for key in listed], checkpoints

    def pop(self, keys: Sequence[Key]) -> list[CachedBlock]:
        """Stop listing those keys, and return the blocks that nothing else needs."""
        in_rows = [cached for key in keys for cached in self._rows.pop(key, ())]
        checkpoints = [self._pop_checkpoint(key) for key in keys if key in self._checkpoints]
        blocks = (cached for checkpoint in checkpoints for cached in checkpoint.blocks())
        return in_rows + [
            cached for cached in blocks if self._name_of(cached) not in self._needed_by
        ]

    def _name_of(self, cached: CachedBlock) -> object:
        assert self._event_name is not None
        return self._event_name(cached.block_hash)
