"""Holding vLLM's blocks beyond the life of a request, for an offer, a save or a pin."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from kvfabric.engines.vllm.layout import LayerGroup
from kvfabric.kv.block_table import BlockIds
from kvfabric.kv.pool import BlockCounts
from kvfabric.worker.adapter import HeldBlocks


class CachedBlock(NamedTuple):
    """One of vLLM's blocks, with the hash that it had when its KV had been written."""

    block: Any
    block_hash: bytes

    def is_intact(self) -> bool:
        """Tell whether it still has that KV. A block that is written anew gets a new object."""
        return self.block.block_hash is self.block_hash


class BlockHolder:
    """Takes and gives back references on vLLM's blocks. It belongs to vLLM's scheduler thread.

    The worker's loop may call `hold_cached`, `evict` and `counts`, and release what is held. That
    queues a chore, which vLLM's thread does in `catch_up`, before it next allocates a block.
    """

    def __init__(self, manager: Any, groups: list[LayerGroup], kernel_sizes: list[int]) -> None:
        self._manager = manager
        self._pool = manager.block_pool
        self._groups = list(zip(groups, kernel_sizes, strict=True))
        self._holds: set[HeldBlocks] = set()
        self._chores: deque[Callable[[], None]] = deque()
        self._is_idle = True
        self._lock = threading.Lock()

    def catch_up(self, *, is_idle: bool) -> None:
        """Do the queued chores. An engine that `is_idle` allocates nothing until the next call."""
        with self._lock:
            self._is_idle = is_idle
            while self._chores:
                self._chores.popleft()()

    @property
    def expects_release(self) -> bool:
        """This is true if vLLM must keep stepping, since only its thread can free blocks."""
        return any(not held.is_pinned for held in self._holds)

    def blocks_of(self, request: Any) -> list[list[Any]]:
        """Return a request's blocks in each layer group."""
        by_group_id = self._manager.get_blocks(request.request_id).blocks
        return [by_group_id[group.group_id] for group, _ in self._groups]

    def tables(self, blocks: list[list[Any]], tokens: int) -> list[BlockIds]:
        """Return an agent's block tables for the first `tokens` in those blocks."""
        pairs = zip(self._groups, blocks, strict=True)
        return [group.table(each, tokens, kernel_size) for (group, kernel_size), each in pairs]

    def hold(self, request: Any, tokens: int, start: int = 0) -> HeldBlocks:
        """Keep a request's blocks from token `start` to `tokens`, even after it has freed them."""
        held, touch = self._prepare(self.blocks_of(request), tokens, start)
        touch()
        return held

    def hold_cached(self, cached: list[CachedBlock], result: "Future[HeldBlocks]") -> None:
        """Hold as many of those blocks as are intact, without waking an engine that is idle."""

        def hold(run: Callable[[Callable[[], None]], None]) -> None:
            if result.set_running_or_notify_cancel():
                blocks = [each.block for each in takewhile(CachedBlock.is_intact, cached)]
                tokens = len(blocks) * self._groups[0][0].spec.block_size
                held, touch = self._prepare([blocks] * len(self._groups), tokens)
                run(touch)
                result.set_result(held)

        with self._lock:
            if self._is_idle:  # The blocks cannot change before the chore has touched them.
                hold(self._chores.append)
            else:
                self._chores.append(partial(hold, lambda touch: touch()))

    def _prepare(
        self, blocks: list[list[Any]], tokens: int, start: int = 0
    ) -> tuple[HeldBlocks, Callable[[], None]]:
        """Return a hold, and the function that makes it take effect."""
        needed = {
            block.block_id: block
            for (group, _), each in zip(self._groups, blocks, strict=True)
            for block in each[start // group.spec.block_size : -(-tokens // group.spec.block_size)]
            if not block.is_null
        }

        def touch() -> None:
            self._pool.touch(list(needed.values()))
            self._holds.add(held)

        def free() -> None:
            self._pool.free_blocks(reversed(needed.values()))
            self._holds.remove(held)

        held = HeldBlocks(self.tables(blocks, tokens), tokens, partial(self._chores.append, free))
        return held, touch

    def evict(self, cached: list[CachedBlock]) -> None:
        """Take those blocks out of vLLM's prefix cache."""
        self._chores.append(
            lambda: self._pool.evict_blocks({b.block.block_id for b in cached if b.is_intact()})
        )

    def counts(self) -> BlockCounts:
        """Count the blocks. While requests run, `cached` is too low by their last blocks."""
        total = len(self._pool.blocks) - 1  # One is vLLM's null block.
        spare = self._pool.get_num_free_blocks()
        in_use = total - spare
        cached = min(max(len(self._pool.cached_block_hash_to_block) - in_use, 0), spare)
        return BlockCounts(total, spare - cached, cached, in_use)
