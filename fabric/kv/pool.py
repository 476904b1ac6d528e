"""Who holds each block. Ids and keys only: the bytes live elsewhere. For use on one thread."""

from collections.abc import Callable, Sequence
from typing import Self

import msgspec

from kvfabric.kv.keys import Key
from kvfabric.scheduler.eviction import Eviction


class BlockCounts(msgspec.Struct, frozen=True):
    total: int
    free: int
    cached: int
    in_use: int


class BlockPool:
    """A block is free, in use, or cached: held by nobody, but findable until its room is needed."""

    def __init__(
        self,
        total: int,
        on_release: Callable[[], None] = lambda: None,
        on_findable: Callable[[Key, bool], None] = lambda key, is_findable: None,
    ) -> None:
        self.total = total
        self._on_release, self._on_findable = on_release, on_findable
        self._free = list(reversed(range(total)))
        self._holders: dict[int, int] = {}
        self._cached: Eviction[Key] = Eviction(total)
        self._block_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    def counts(self) -> BlockCounts:
        return BlockCounts(self.total, len(self._free), len(self._cached), len(self._holders))

    def match(self, keys: Sequence[Key]) -> list[int]:
        """The blocks of the longest prefix of `keys` that is here."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def reserve(self, count: int, keys: Sequence[Key] = ()) -> "Blocks | None":
        """`count` blocks or none. They begin with what is here of `keys`, which is read-only."""
        reused = self.match(keys[:count])
        spare = self.total - len(self._holders) - sum(b not in self._holders for b in reused)
        if count - len(reused) > spare:
            return None
        for key in keys[: len(reused)]:
            self._cached.hit(key)
        blocks = Blocks(self, reused)
        blocks.grow(count)
        return blocks

    def lend(self, keys: Sequence[Key]) -> "Blocks":
        """What is here of `keys`, for a peer to copy. That is no sign that it is wanted here."""
        found = self.match(keys)
        for key in keys[: len(found)]:
            self._cached.withdraw(key)
        return Blocks(self, found)

    def credit(self, keys: Sequence[Key]) -> None:
        """These blocks, which are in use, came from a peer or a tier: that is a hit too."""
        for key in keys:
            if self._block_of.get(key) in self._holders:
                self._cached.hit(key)

    def forget(self, key: Key) -> None:
        """Its block is free as soon as nobody holds it."""
        if key in self._block_of:
            self._cached.forget(key)
            if (block := self._unname(key)) not in self._holders:
                self._free.append(block)

    def was_evicted(self, key: Key) -> bool:
        return self._cached.was_evicted(key)

    def _hold(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1

    def _take(self, count: int) -> list[int] | None:
        if count > len(self._free) + len(self._cached):
            return None
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._hold(blocks)
        return blocks

    def _evict(self) -> int:
        return self._unname(self._cached.evict())

    def _unname(self, key: Key) -> int:
        del self._key_of[block := self._block_of.pop(key)]
        self._on_findable(key, False)
        return block

    def _name(self, block: int, key: Key) -> bool:
        if key in self._block_of or block in self._key_of:
            return False
        self._block_of[key], self._key_of[block] = block, key
        self._cached.stored(key)
        self._on_findable(key, True)
        return True

    def _release(self, blocks: Sequence[int]) -> None:
        # Last first, so that a prefix loses its tail before its head.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._cached.offer(self._key_of[block])
            else:
                self._free.append(block)
        self._on_release()


class Blocks:
    """One holder's references to a sequence's blocks, in order."""

    def __init__(self, pool: BlockPool, ids: Sequence[int]) -> None:
        pool._hold(ids)
        self._pool = pool
        self.ids = list(ids)
        self.reused = self._published = len(ids)

    def grow(self, count: int) -> bool:
        """Extends to `count` blocks, or leaves things as they are and returns False."""
        more = self._pool._take(max(count - len(self.ids), 0))
        self.ids += more or []
        return more is not None

    def share(self) -> "Blocks":
        """References of its own, for a holder that may outlive this one."""
        shared = Blocks(self._pool, self.ids)
        shared._published = self._published
        return shared

    def publish(self, keys: Sequence[Key]) -> list[int]:
        """Lets others reuse the first blocks, whose KV must be complete and known to be right.

        Returns the places of those that the pool did not have yet.
        """
        places = range(self._published, len(keys))
        self._published = max(self._published, len(keys))
        return [at for at in places if self._pool._name(self.ids[at], keys[at])]

    def release(self) -> None:
        ids, self.ids = self.ids, []
        self._pool._release(ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
