"""Which of our keys vLLM's prefix cache holds, learned from finished requests and KV events."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved
from vllm.v1.core.kv_cache_utils import get_block_hash, maybe_convert_block_hash

from kvfabric.cache.catalog import Chain
from kvfabric.engines.vllm.blocks import CachedBlock
from kvfabric.kv.keys import Key, Scope
from kvfabric.worker.kv_worker import KVWorker


class PrefixIndex:
    """Keeps the worker's index in step with vLLM's KV events. It belongs to the worker's loop."""

    def __init__(self, worker: KVWorker) -> None:
        self._worker = worker
        self._blocks: dict[Key, CachedBlock] = {}
        self._keys: dict[object, Key] = {}
        """This maps the hash by which vLLM's events name a block to our key."""

    def subscribe(self, block_pool: Any) -> None:
        """Have vLLM's thread pass us the pool's events. They are still published, if they were."""
        take_events, is_published = block_pool.take_events, block_pool.enable_kv_cache_events

        def share_events() -> Any:
            events = take_events()
            if events:
                self._worker.loop.post(self._on_events, events)
            return list(events) if is_published else []

        block_pool.enable_kv_cache_events = True
        block_pool.take_events = share_events

    def add(self, scope: Scope, tokens: list[int], blocks: list[CachedBlock]) -> None:
        """List a finished request's blocks. vLLM's own event comes before they are written."""
        chain = Chain(scope, tokens, self._worker.block_tokens)
        for at, (key, cached) in enumerate(zip(chain.keys, blocks, strict=False)):
            if cached.block_hash is not None and cached.is_intact():
                if key not in self._blocks:
                    self._worker.index.add(chain.label(at))
                self._blocks[key] = cached
                self._keys[maybe_convert_block_hash(get_block_hash(cached.block_hash))] = key
        self._worker.changed.set()

    def _on_events(self, events: list[Any]) -> None:
        for event in events:
            if isinstance(event, BlockRemoved):
                self._forget(event.block_hashes)
            elif isinstance(event, AllBlocksCleared):
                self.forget_lost()

    def forget_lost(self) -> None:
        """Stop listing every block that the pool has lost. An idle engine sends no events."""
        self._forget(list(self._keys))

    def _forget(self, hashes: list[object]) -> None:
        for each in hashes:
            key = self._keys.get(each)
            # vLLM may have removed another copy of the block, or one of another KV group.
            if key is not None and not (key in self._blocks and self._blocks[key].is_intact()):
                del self._keys[each]
                self._blocks.pop(key, None)
                self._worker.index.note_eviction(key)

    def find(self, keys: Sequence[Key]) -> list[CachedBlock]:
        """Return the blocks of the longest prefix of `keys` that is listed."""
        return [self._blocks[key] for key in takewhile(self._blocks.__contains__, keys)]

    def pop(self, keys: Sequence[Key]) -> list[CachedBlock]:
        """Stop listing those blocks, and return them."""
        return [self._blocks.pop(key) for key in keys if key in self._blocks]
