"""Holding vLLM's blocks beyond the life of a request, for a peer, a save or a pin."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain, takewhile
from operator import attrgetter
from typing import Any, NamedTuple

from kvfabric.cache.format.chunks import Window
from kvfabric.engines.vllm.pool.groups import LayerGroup
from kvfabric.engines.vllm.pool.tables import BlockRun, EarlierTurns, GrowingTable, table_of
from kvfabric.kv.block_table import BlockIds
from kvfabric.kv.pool import BlockCounts
from kvfabric.worker.adapter import HeldBlocks

_RUNNING_STATES = 3
"""A running request has at most its last state, its next, and a checkpoint between them."""


class CachedBlock(NamedTuple):
    """One of vLLM's blocks, with the hash that it had when its KV had been written."""

    block: Any
    block_hash: bytes

    def is_intact(self) -> bool:
        """Tell whether it still has that KV. A block that is written anew gets a new object."""
        return all_intact([self])


Row = tuple[CachedBlock, ...]
"""The blocks of all full-attention groups that one of our keys names."""


def all_intact(blocks: Iterable[CachedBlock]) -> bool:
    """Tell whether vLLM's prefix cache still has each of the blocks."""
    for block, block_hash in blocks:  # This runs for each new row, so it makes no calls.
        if block_hash is None or block.block_hash is not block_hash:
            return False
    return True


class CachedCheckpoint(NamedTuple):
    """The blocks that each group with a window or a state needs to go on after `tokens`."""

    tokens: int
    by_group: list[list[CachedBlock]]

    def blocks(self) -> Iterator[CachedBlock]:
        """Yield the blocks of all the groups."""
        return chain.from_iterable(self.by_group)

    def is_intact(self) -> bool:
        """Tell whether vLLM's prefix cache has all of it."""
        return all_intact(self.blocks())


_NO_BLOCKS = BlockRun(0, [])
_hash_of = attrgetter("block_hash")


class BlockHolder:
    """Takes and gives back references on vLLM's blocks. It belongs to vLLM's scheduler thread.

    The worker's loop may call `hold_cached`, `evict` and `counts`, and release what is held. That
    queues a chore, which vLLM's thread does in `catch_up`, before it next allocates a block.
    """

    def __init__(self, manager: Any, groups: list[LayerGroup], kernel_sizes: list[int]) -> None:
        self._manager = manager
        self._pool = manager.block_pool
        self._groups = list(zip(groups, kernel_sizes, strict=True))
        self._full = [group for group in groups if group.kind == "full"]
        self._checkpointed = [group for group in groups if group.kind in ("window", "state")]
        self._uncached = [group for group in groups if group.kind == "uncached"]
        self._managers = manager.coordinator.single_type_managers
        self.windows = [self._window_of(group) for group in self._checkpointed]
        cached = *self._full, *self._checkpointed
        self.block_tokens: int = math.lcm(*(group.spec.block_size for group in cached))
        """A prefix that is cached in every group has a multiple of this many tokens."""
        self._earlier_turns = EarlierTurns(len(self._pool.blocks) * max(len(self._full), 1))
        self._holds: set[HeldBlocks] = set()
        self._chores: deque[Callable[[], None]] = deque()
        self._is_idle = True
        self._lock = threading.Lock()

    def _window_of(self, group: LayerGroup) -> Window | None:
        if group.kind == "state":
            return None
        manager, far = self._managers[group.group_id], 1 << 40
        if hasattr(manager, "attention_chunk_size"):
            return Window(manager.attention_chunk_size, group.spec.block_size, is_chunked=True)
        return Window(far - manager.get_num_skipped_tokens(far), group.spec.block_size)

    def catch_up(self, *, is_idle: bool) -> None:
        """Do the queued chores. An engine that `is_idle` allocates nothing until the next call."""
        with self._lock:
            self._is_idle = is_idle
            while self._chores:
                self._chores.popleft()()

    @property
    def expects_release(self) -> bool:
        """True if vLLM must keep stepping, since only its thread can free blocks."""
        return any(not held.is_pinned for held in self._holds)

    @property
    def usage(self) -> float:
        """The share of the pool's blocks that are in use."""
        return float(self._manager.usage)

    def blocks_of(self, request: Any, *, with_uncached: bool = False) -> list[list[Any]]:
        """Return a request's blocks in each layer group. Only a handoff has the uncached ones."""
        by_group_id = self._manager.get_blocks(request.request_id).blocks
        return [
            by_group_id[group.group_id] if with_uncached or group.kind != "uncached" else []
            for group, _ in self._groups
        ]

    def tables(self, blocks: list[list[Any]], tokens: range) -> list[BlockIds]:
        """Return an agent's block tables for loading those tokens into a request's blocks."""
        tables = []
        for (group, kernel_size), each in zip(self._groups, blocks, strict=True):
            first = tokens.start // group.spec.block_size if group.kind == "full" else 0
            tables.append(table_of(group, BlockRun(first, each[first:]), tokens.stop, kernel_size))
        return tables

    def growing_tables(self) -> list[GrowingTable]:
        """Return an empty table for each full-attention group. Those are the first groups."""
        full = self._groups[: len(self._full)]
        return [
            GrowingTable(group, size, self._pool.null_block, self._earlier_turns)
            for group, size in full
        ]

    def last_tables(self, request: Any, tokens: int, growing: list[GrowingTable]) -> list[BlockIds]:
        """Return an agent's block tables for the first `tokens` of a prefill that has ended."""
        by_group = self.blocks_of(request, with_uncached=True)
        tables = [table.of(each, tokens) for table, each in zip(growing, by_group, strict=False)]
        for table in growing:
            table.leave_to_next_turn()
        for (group, size), blocks in list(zip(self._groups, by_group, strict=True))[len(tables) :]:
            tables.append(table_of(group, BlockRun(0, blocks), tokens, size))
        return tables

    # ---- what the prefix cache has ----

    def rows_of(self, blocks: list[list[Any]], start: int, stop: int) -> list[Row]:
        """Return the rows with those numbers, given the `blocks_of` a request."""
        columns = []
        for group, of_group in zip(self._full, blocks, strict=False):
            width = self.block_tokens // group.spec.block_size
            wanted = of_group[start * width : stop * width]
            cached = list(map(CachedBlock, wanted, map(_hash_of, wanted)))
            columns += [cached[at::width] for at in range(width)]
        return list(zip(*columns, strict=False)) if columns else [()] * (stop - start)

    def _runs_in(self, rows: list[Row]) -> list[BlockRun]:
        runs = []
        start = 0
        for group in self._full:
            stop = start + self.block_tokens // group.spec.block_size
            runs.append(BlockRun(0, [each.block for row in rows for each in row[start:stop]]))
            start = stop
        return runs

    def exported_states(self, output: Any, request_id: str) -> dict[int, Any]:
        """Return, by KV cache group, the block in which a step leaves a state from its midst.

        A GPU's kernel writes it to a block outside the request's table. Before 0.36 none does.
        """
        by_group = getattr(output, "mamba_prefill_checkpoints", None) or {}
        return {
            group_id: self._pool.blocks[by_request[request_id][1]]
            for group_id, by_request in by_group.items()
            if request_id in by_request
        }

    def checkpoint_of(
        self, request: Any, tokens: int, exported: dict[int, Any]
    ) -> CachedCheckpoint | None:
        """Return the request's checkpoint after that many tokens, if it has all of its blocks."""
        by_group = []
        tables = self.blocks_of(request)[len(self._full) :]
        for group, window, table in zip(self._checkpointed, self.windows, tables, strict=False):
            stop = tokens // group.spec.block_size
            first = window.start(tokens) // group.spec.block_size if window else stop - 1
            blocks = table[first:stop]
            apart = exported.get(group.group_id)
            if apart is not None and apart.block_hash_num_tokens == tokens:
                blocks = [apart]
            if len(table) < stop or any(block.is_null for block in blocks):
                return None
            # A state is overwritten in place, unless vLLM has cached it as the one after `tokens`.
            if window is None and blocks[0].block_hash_num_tokens != tokens:
                return None
            by_group.append([CachedBlock(block, block.block_hash) for block in blocks])
        return CachedCheckpoint(tokens, by_group)

    def _runs_of(self, checkpoint: CachedCheckpoint) -> list[BlockRun]:
        return [
            BlockRun(
                checkpoint.tokens // group.spec.block_size - len(cached), [b.block for b in cached]
            )
            for group, cached in zip(self._checkpointed, checkpoint.by_group, strict=True)
        ]

    def cache_last_state(self, request: Any) -> None:
        """Have vLLM cache an ended request's last state now, as it would in freeing its blocks."""
        for group in self._checkpointed:
            manager = self._managers[group.group_id]
            if manager.enable_caching and hasattr(manager, "cache_blocks_on_free"):
                manager.cache_blocks_on_free(request)

    # ---- holding ----

    def free(self, request: Any) -> None:
        """Free an ended request's blocks. vLLM finds none when it does that itself."""
        self._manager.free(request)

    def hold_chunks(self, request: Any, start: int, stop: int) -> HeldBlocks:
        """Keep a request's full-attention blocks between those tokens."""
        runs = [_NO_BLOCKS] * len(self._groups)
        for number, blocks in enumerate(self.blocks_of(request)[: len(self._full)]):
            first = start // self._full[number].spec.block_size
            runs[number] = BlockRun(first, blocks[first:])
        return self._hold(runs, stop)

    def hold_checkpoint(self, checkpoint: CachedCheckpoint) -> HeldBlocks:
        """Keep the blocks of a checkpoint that a request still has."""
        runs = [_NO_BLOCKS] * len(self._full) + self._runs_of(checkpoint)
        return self._hold(runs, checkpoint.tokens)

    def hold_prefix(self, rows: list[Row], checkpoints: list[CachedCheckpoint]) -> HeldBlocks:
        """Hold the longest intact prefix of the rows, with its checkpoint if it needs one."""
        return self._hold(*self._intact_prefix(rows, checkpoints))

    def hold_cached(
        self, rows: list[Row], checkpoints: list[CachedCheckpoint], result: "Future[HeldBlocks]"
    ) -> None:
        """Do what `hold_prefix` does for the worker's loop, without waking an idle engine."""

        def hold(run: Callable[[Callable[[], None]], None]) -> None:
            if result.set_running_or_notify_cancel():
                held, touch = self._prepare(*self._intact_prefix(rows, checkpoints))
                run(touch)
                result.set_result(held)

        with self._lock:
            if self._is_idle:  # The blocks cannot change before the chore has touched them.
                hold(self._chores.append)
            else:
                self._chores.append(partial(hold, lambda touch: touch()))

    def _intact_prefix(
        self, rows: list[Row], checkpoints: list[CachedCheckpoint]
    ) -> tuple[list[BlockRun], int]:
        rows = list(takewhile(all_intact, rows))
        tokens = len(rows) * self.block_tokens
        if not self._checkpointed:
            return self._runs_in(rows), tokens
        for last in reversed(checkpoints):
            if last.tokens <= tokens and last.is_intact():
                return self._runs_in(rows) + self._runs_of(last), last.tokens
        return [_NO_BLOCKS] * len(self._groups), 0

    def _hold(self, runs: list[BlockRun], tokens: int) -> HeldBlocks:
        held, touch = self._prepare(runs, tokens)
        touch()
        return held

    def _prepare(self, runs: list[BlockRun], tokens: int) -> tuple[HeldBlocks, Callable[[], None]]:
        """Return a hold on the runs up to that token, and the function that makes it count."""
        runs = runs + [_NO_BLOCKS] * (len(self._groups) - len(runs))  # A prefix has no uncached.
        tables = []
        needed: dict[int, tuple[int, BlockRun]] = {}  # Layer groups may share a KV cache group.
        for (group, kernel_size), run in zip(self._groups, runs, strict=True):
            size = group.spec.block_size
            blocks = run.blocks[: max(-(-tokens // size) - run.first, 0)]
            if blocks:
                needed[group.group_id] = size, BlockRun(run.first, blocks)
            tables.append(table_of(group, run, tokens, kernel_size))

        def touch() -> None:
            for _, run in needed.values():
                self._pool.touch(run.blocks)
            self._holds.add(held)

        def free() -> None:
            kept: list[Any] = []
            spare: list[Any] = []
            for size, (first, blocks) in needed.values():
                count = len(blocks)
                if held.spare_from is not None:
                    count = max(-(-held.spare_from // size) - first, 0)
                kept += blocks[:count]
                spare += blocks[count:]
            if spare:
                self._pool.free_blocks(reversed(spare), evict_first=True)
            self._pool.free_blocks(reversed(kept))
            self._holds.remove(held)

        held = HeldBlocks(tables, tokens, partial(self._chores.append, free))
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

    def room_for_pins(self, context: int) -> tuple[int, int, int]:
        """Return the `total_tokens`, `spare_tokens` and `checkpoint_tokens` of `PoolFacts`."""
        sizes = {group.group_id: group.spec.block_size for group in self._full}
        blocks_a_token = sum(1 / size for size in sizes.values()) or 1 / self.block_tokens
        pairs = zip(self._checkpointed, self.windows, strict=True)
        in_checkpoint = running = 0
        for group_id, window in {group.group_id: window for group, window in pairs}.items():
            manager = self._managers[group_id]
            if window is None:
                in_checkpoint += 1
                running += _RUNNING_STATES + manager.num_speculative_blocks
            else:
                in_checkpoint += -(-window.tokens // window.block_tokens)
                running += manager.max_admission_blocks_per_request
        for group_id in {group.group_id for group in self._uncached}:  # A ring has one block.
            running += self._managers[group_id].max_admission_blocks_per_request or 1
        total = round(self.counts().total / blocks_a_token)
        spare = total - (context if sizes else 0) - math.ceil(running / blocks_a_token)
        return total, spare, math.ceil(in_checkpoint / blocks_a_token)
