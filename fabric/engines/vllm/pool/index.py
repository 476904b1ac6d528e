"""Which of our keys vLLM's prefix cache holds, learned from finished requests and KV events."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from kvfabric.cache.format.chunks import Label
from kvfabric.engines.vllm.patches import kv_events
from kvfabric.engines.vllm.patches.install import is_on
from kvfabric.engines.vllm.pool.blocks import CachedBlock, CachedCheckpoint, Row, all_intact
from kvfabric.kv.keys import Key, Scope, block_keys, pack_tokens
from kvfabric.worker.kv_worker import KVWorker

ROWS_A_TURN = 512
"""The loop lists or forgets this many rows, which takes a few milliseconds, and then gives way."""


class Tail(NamedTuple):
    """What a finished request leaves in the pool after its `first` rows, which are listed."""

    scope: Scope
    first: int
    parent: Key
    """The key of the last of those, or the scope's root."""
    tokens: Sequence[int]
    rows: list[Row]
    checkpoints: list[CachedCheckpoint]


class _Gap(NamedTuple):
    """A row that has been lost, although some row after it is still listed."""

    scope: Scope
    number: int
    block_hash: bytes


class BlockIndex:
    """Keeps the worker's index in step with vLLM's KV events.

    It belongs to the worker's loop. vLLM's thread calls `listed_prefix`, which changes nothing.
    """

    def __init__(self, worker: KVWorker) -> None:
        self._worker = worker
        self._rows: dict[Key, Row] = {}
        self._keys: dict[object, tuple[Key, ...]] = {}
        """Maps the hash by which vLLM's events name a block to its key in each of our scopes."""
        self._gaps: dict[Key, _Gap] = {}
        """All other rows before a listed one are listed. The dict is replaced, never changed."""
        self._checkpoints: dict[Key, CachedCheckpoint] = {}
        self._needed_by: dict[object, set[Key]] = {}
        """Maps such a hash to the checkpoints that have a block with it."""
        self._event_name: Callable[[bytes], object] | None = None

    def subscribe(self, block_pool: Any) -> None:
        """Follow the pool's evictions. An index that cannot follow them stays empty."""
        if is_on(kv_events.LISTING):
            post = self._worker.loop.post
            self._event_name = kv_events.watch_pool(
                block_pool, partial(post, self._forget), partial(post, self.forget_lost)
            )

    def listed_prefix(
        self, scope: Scope, rows_of: Callable[[int, int], list[Row]], most: int
    ) -> tuple[int, Key]:
        """Count a request's leading rows that are listed, up to `most`, and return the last's key.

        It looks at only a few of them. `rows_of` returns the rows between two numbers.
        """
        keys = {-1: scope.root()}

        def is_unlisted(number: int) -> bool:
            key = self._key_of(scope, next(iter(rows_of(number, number + 1)), ()))
            if key is not None:
                keys[number] = key
            return key is None

        # Requests that ran side by side have a copy each of their common beginning. The one that
        # is listed may not be the one that vLLM finds, and would then be evicted for lack of use.
        # So if the first row is another copy, all are listed anew.
        if self._event_name is None or not most or is_unlisted(0):
            return 0, keys[-1]
        for gap in self._gaps.values():
            if gap.number < most and gap.scope == scope:
                rows = rows_of(gap.number, gap.number + 1)
                if rows and rows[0][0].block_hash == gap.block_hash:
                    most = gap.number
        count = bisect_left(range(most), True, key=is_unlisted)
        return count, keys[count - 1]

    def _key_of(self, scope: Scope, row: Row) -> Key | None:
        """Return the key under which these very blocks are listed, as they are now."""
        if not row or not all_intact(row):
            return None
        for key in self._keys.get(self._name_of(row[0]), ()):
            label, listed = self._worker.catalog.labels.get(key), self._rows.get(key, ())
            # Prompts that part within a row have its first blocks in common, but not its last.
            blocks = [cached.block.block_id for cached in listed]
            is_same = blocks == [cached.block.block_id for cached in row] and all_intact(listed)
            if is_same and label is not None and label.scope == scope:
                return key
        return None

    def add(self, tail: Tail) -> None:
        """List a finished request's blocks. vLLM's own event comes before they are written."""
        if self._event_name is not None:
            self._run_in_turns(self._add(tail))

    def _run_in_turns(self, work: Iterator[bool]) -> None:
        if next(work, False):
            self._worker.loop.loop.call_soon(self._run_in_turns, work)

    def _add(self, tail: Tail) -> Iterator[bool]:
        size, lookahead = self._worker.info.block_tokens, tail.scope.lookahead
        checkpoints = [each for each in tail.checkpoints if each.is_intact()]
        count = len(tail.rows)
        if not any(tail.rows):  # Without full attention, only a checkpoint keeps a prefix listed.
            count = checkpoints[-1].tokens // size - tail.first if checkpoints else 0
        keys = [tail.parent]
        for start in range(0, count, ROWS_A_TURN):
            if start:
                yield True
            stop = min(start + ROWS_A_TURN, count)
            tokens = tail.tokens[start * size : stop * size + lookahead]
            keys += block_keys(keys[-1], tokens, size, lookahead)
            self._add_rows(tail, start, keys[start:], pack_tokens(tokens))
        for checkpoint in checkpoints:
            key = keys[checkpoint.tokens // size - tail.first]
            if checkpoint.is_intact():
                self._add_checkpoint(key, checkpoint)
            else:
                self._evict_empty_rows(key)
        self._update_gaps([])
        self._worker.changed.set()

    def _add_rows(self, tail: Tail, start: int, keys: list[Key], packed: bytes) -> None:
        """List the tail's rows from number `start` on. `keys` begins with their parent's."""
        scope, size, now = tail.scope, self._worker.info.block_tokens, time.time()
        rows, name_of, labels = self._rows, self._event_name, []
        assert name_of is not None
        width, ahead = 4 * size, 4 * scope.lookahead
        end, at = (tail.first + start) * size, 0
        for parent, key, row in zip(
            keys, keys[1:], tail.rows[start : start + ROWS_A_TURN], strict=False
        ):
            end, at = end + size, at + width
            if not all_intact(row):
                continue
            if key not in rows:
                if end > size and parent not in rows:  # vLLM could not reach it either.
                    continue
                own, after = packed[at - width : at], packed[at : at + ahead]
                labels.append(Label(key, parent, key, scope, own, end, now, after))
            rows[key] = row
            for _, block_hash in row:
                known = self._keys.setdefault(name := name_of(block_hash), (key,))
                if key not in known:
                    self._keys[name] = *known, key
        self._worker.index.add_all(labels)

    def _add_checkpoint(self, key: Key, checkpoint: CachedCheckpoint) -> None:
        if key in self._checkpoints:
            self._pop_checkpoint(key)
        self._checkpoints[key] = checkpoint
        self._worker.index.note_checkpoint(key, is_held=True)
        for name in set(map(self._name_of, checkpoint.blocks())):
            self._needed_by.setdefault(name, set()).add(key)

    def forget_lost(self) -> None:
        """Stop listing every block that the pool has lost. An idle engine sends no events."""
        self._forget([*self._keys, *self._needed_by])

    def _forget(self, hashes: list[object]) -> None:
        def work() -> Iterator[bool]:
            for start in range(0, len(hashes), ROWS_A_TURN):
                if start:
                    yield True
                self._forget_now(hashes[start : start + ROWS_A_TURN])

        self._run_in_turns(work())

    def _forget_now(self, hashes: list[object]) -> None:
        # vLLM may have removed another copy of a block, or one of another KV group.
        lost = []
        for each in hashes:
            kept = []
            for key in self._keys.get(each, ()):
                row = self._rows.get(key)
                if row and all_intact(row):
                    kept.append(key)
                elif row:
                    lost.append((key, row))
                    self._evict_row(key)
            if kept:
                self._keys[each] = tuple(kept)
            else:
                self._keys.pop(each, None)
            for key in list(self._needed_by.get(each, ())):
                if not self._checkpoints[key].is_intact():
                    self._pop_checkpoint(key)
                    self._evict_empty_rows(key)
        self._update_gaps(lost)

    def _update_gaps(self, lost: list[tuple[Key, Row]]) -> None:
        """Record the rows that were just lost, and drop each gap that is filled or ends a path."""
        first_child = self._worker.catalog.first_child
        gaps = {
            key: gap
            for key, gap in self._gaps.items()
            if key not in self._rows and first_child(key)
        }
        for key, row in lost:
            child = first_child(key)
            if child is not None and row:
                number = child.end // self._worker.info.block_tokens - 2
                gaps[key] = _Gap(child.scope, number, row[0].block_hash)
        self._gaps = gaps

    def _evict_row(self, key: Key) -> None:
        self._rows.pop(key, None)
        self._worker.index.remove(key)
        if key in self._checkpoints:
            self._pop_checkpoint(key)

    def _evict_empty_rows(self, key: Key) -> None:
        """Forget the keys up to this one that have no blocks, and now lead to no checkpoint."""
        catalog = self._worker.catalog
        while self._rows.get(key) == () and key not in self._checkpoints:
            if catalog.first_child(key) or key not in catalog.labels:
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
        lost = [(key, self._rows.pop(key, ())) for key in keys]
        self._update_gaps(lost)
        in_rows = [cached for _, row in lost for cached in row]
        checkpoints = [self._pop_checkpoint(key) for key in keys if key in self._checkpoints]
        blocks = (cached for checkpoint in checkpoints for cached in checkpoint.blocks())
        return in_rows + [
            cached for cached in blocks if self._name_of(cached) not in self._needed_by
        ]

    def _name_of(self, cached: CachedBlock) -> object:
        assert self._event_name is not None
        return self._event_name(cached.block_hash)
