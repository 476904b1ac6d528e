"""Allocating KV blocks, with prefix caching. It keeps ids and keys: the bytes live elsewhere."""

from collections.abc import Callable, Sequence
from typing import Self

import msgspec

from kvfabric.kv.keys import Key
from kvfabric.scheduler.eviction import Eviction


class BlockCounts(msgspec.Struct, frozen=True):
    """The number of a pool's blocks in each state. The three states add up to `total`."""

    total: int
    free: int
    cached: int
    in_use: int


class BlockPool:
    """Hands out reference-counted blocks, and finds them again by key.

    A block is free, in use, or cached: held by nobody, but findable until its room is needed. The
    pool and its `Blocks` belong to one thread, on which the callbacks run too. `on_findable` is
    called when a key appears or goes, and `on_release` when there may be room again.
    """

    def __init__(
        self,
        total: int,
        on_release: Callable[[], None] = lambda: None,
        on_findable: Callable[[Key, bool], None] = lambda key, is_findable: None,
    ) -> None:
        self.total = total
        self._on_release = on_release
        self._on_findable = on_findable
        self._free = list(reversed(range(total)))
        self._ref_counts: dict[int, int] = {}
        self._cached: Eviction[Key] = Eviction(total)
        self._block_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    def counts(self) -> BlockCounts:
        """Count the blocks in each state."""
        return BlockCounts(self.total, len(self._free), len(self._cached), len(self._ref_counts))

    def match(self, keys: Sequence[Key]) -> list[int]:
        """Return the blocks of the longest prefix of `keys` that is here, without holding them."""
        blocks = []
        for key in keys:
            block = self._block_of.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def reserve(self, count: int, keys: Sequence[Key] = ()) -> "Blocks | None":
        """Hold `count` blocks, or return None and change nothing if there is no room for all.

        They begin with the longest prefix of `keys` that is here, whose blocks are read-only.
        """
        reused = self.match(keys[:count])
        reused_from_cache = sum(block not in self._ref_counts for block in reused)
        spare = self.total - len(self._ref_counts) - reused_from_cache
        if count - len(reused) > spare:
            return None
        for key in keys[: len(reused)]:
            self._cached.hit(key)
        blocks = Blocks(self, reused)
        blocks.grow(count)
        return blocks

    def lend(self, keys: Sequence[Key]) -> "Blocks":
        """Hold the longest prefix of `keys` that is here for a peer to copy. It is not a hit."""
        found = self.match(keys)
        for key in keys[: len(found)]:
            self._cached.withdraw(key)
        return Blocks(self, found)

    def credit(self, keys: Sequence[Key]) -> None:
        """Count a hit for blocks in use whose KV has just come from a peer or a tier."""
        for key in keys:
            if self._block_of.get(key) in self._ref_counts:
                self._cached.hit(key)

    def forget(self, key: Key) -> None:
        """Make a key unfindable. Its block is free as soon as nobody holds it."""
        if key in self._block_of:
            self._cached.forget(key)
            block = self._remove_key(key)
            if block not in self._ref_counts:
                self._free.append(block)

    def _hold(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def _take(self, count: int) -> list[int] | None:
        if count > len(self._free) + len(self._cached):
            return None
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._hold(blocks)
        return blocks

    def _evict(self) -> int:
        return self._remove_key(self._cached.evict())

    def _remove_key(self, key: Key) -> int:
        block = self._block_of.pop(key)
        del self._key_of[block]
        self._on_findable(key, False)
        return block

    def _add_key(self, block: int, key: Key) -> bool:
        if key in self._block_of or block in self._key_of:
            return False
        self._block_of[key] = block
        self._key_of[block] = key
        self._cached.stored(key)
        self._on_findable(key, True)
        return True

    def _release(self, blocks: Sequence[int], spare: Sequence[int]) -> None:
        # Last first, so that a prefix loses its tail before its head.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._key_of:
                self._cached.offer(self._key_of[block])
            else:
                self._free.append(block)
        for block in spare:
            if block in self._key_of and block not in self._ref_counts:
                self._cached.offer_first(self._key_of[block])
        self._on_release()


class Blocks:
    """One holder's references to a sequence's blocks, in order. Leaving `with` releases them."""

    def __init__(self, pool: BlockPool, ids: Sequence[int]) -> None:
        pool._hold(ids)
        self._pool = pool
        self.ids = list(ids)
        self.reused = len(ids)
        """The number of leading blocks that held their KV already, and must not be written."""
        self._published = len(ids)

    def grow(self, count: int) -> bool:
        """Extend to `count` blocks, or change nothing and return False if there is no room."""
        more = self._pool._take(max(count - len(self.ids), 0))
        if more is None:
            return False
        self.ids += more
        return True

    def share(self) -> "Blocks":
        """Take new references to the same blocks, for a holder that may outlive this one."""
        shared = Blocks(self._pool, self.ids)
        shared._published = self._published
        return shared

    def publish(self, keys: Sequence[Key]) -> list[int]:
        """Let others reuse the first blocks, whose KV must be complete and known to be right.

        Returns the indices, in `keys`, of those that the pool did not have yet.
        """
        indices = range(self._published, len(keys))
        self._published = max(self._published, len(keys))
        return [index for index in indices if self._pool._add_key(self.ids[index], keys[index])]

    def release(self, spare_from: int | None = None) -> None:
        """Give the blocks back to the pool. Calling it again does no harm.

        Those from number `spare_from` on are cached elsewhere too, and so are evicted first.
        """
        ids = self.ids
        self.ids = []
        self._pool._release(ids, [] if spare_from is None else ids[spare_from:])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
