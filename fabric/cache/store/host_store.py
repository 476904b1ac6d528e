"""The host tier, whose entries are slots of the slab. Its bookkeeping runs on the event loop."""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import accumulate, compress, count
from operator import not_
from typing import Any

import numpy as np

from kvfabric.base.event_loop import in_new_thread
from kvfabric.cache.backends.host import HostTier
from kvfabric.cache.backends.tier import TierFailed, TierFull
from kvfabric.cache.format.codecs import Codec
from kvfabric.cache.format.sealing import Header, Seal
from kvfabric.cache.slab import Slab, Slot
from kvfabric.cache.store.index import Entry, Spared
from kvfabric.cache.store.runner import OnHints, Result, TierRunner
from kvfabric.cache.store.store import Filled, Store
from kvfabric.kv.keys import Key

HOST = "host"
_HOLES_TRIED = 8


class HostStore(Store):
    """A store that never blocks for long, so an event loop may call it too. It encrypts nothing."""

    tier: HostTier

    def __init__(self, budget: int, quota: float = 1.0) -> None:
        super().__init__(HOST, HostTier(), Seal(None), budget, quota)
        self.index.set_knows_pins()
        self.sees_all_writers = True
        self.runners: list[HostRunner] = []
        """There is one for each layout. An entry of any may evict those of the others."""
        self._slot_bytes: dict[str, int] = {}

    def room_for(self, header: Header) -> int:
        """Count a whole slot for an entry that lies in one, although a piece may not fill it."""
        size = super().room_for(header)
        is_in_a_slot = size and header.codec == "none"
        return max(size, self._slot_bytes.get(header.layout, 0)) if is_in_a_slot else size

    def lacking(self, names: Sequence[str]) -> list[int]:
        """The tier's own dictionary answers ten times as fast as the index."""
        return list(compress(count(), map(not_, self.tier.holds(names))))

    def write_slot(
        self, chunk: Filled, layout: str, codec: Codec = "none", spared: Spared | None = None
    ) -> Entry:
        """Keep the slot itself, unless its bytes are to be encoded."""
        if codec != "none":
            return super().write_slot(chunk, layout, codec, spared)
        return self.keep([chunk], layout, spared or self._prefix_of(chunk.label))[0]

    def keep(self, chunks: Sequence[Filled], layout: str, spared: Spared) -> list[Entry]:
        """Make slots into entries, without copying them. If not all fit, it raises TierFull."""
        rows = []
        values = []
        for label, (dtype, sizes), slot in chunks:
            self._slot_bytes[layout] = len(slot.data)
            name = self.seal.name("kv", label.key)
            header = Header(label, layout, dtype, "none", sizes, sizes, salt=b"")
            record = self.seal.pack_record(name, header)
            rows.append(self.describe(name, header, len(record)))
            values.append((name, record, slot if sizes else None))
        tenant = rows[0].tenant
        totals = list(accumulate((row.size for row in rows), initial=0))
        wanted = totals[bisect_right(totals, self._limit(tenant)) - 1]
        with self._making_room:
            fitting = bisect_right(totals, self.make_room(tenant, wanted, spared)) - 1
            for value in values[:fitting]:
                self.tier.keep(*value)
            self.index.add(rows[:fitting], self.capacity_for(rows[0].size))
        self.counters["writes"] += fitting
        if fitting < len(rows):
            raise self.full()
        return [row.as_entry() for row in rows]

    async def make_room_in(self, slab: Slab, size: int, spared: set[str]) -> bool:
        """Take one step towards a hole of that size, in a slab that several engines share.

        The budget leaves some of it for copies that are under way. If those take more, entries are
        evicted early. If the room is there but lies scattered between slots of other sizes, they
        are moved together.
        """
        if slab.holes.total >= size and await self._widen_a_hole(slab):
            return True
        has_evicted = self._free(size, Spared(spared)) > 0
        for runner in self.runners[:1]:
            runner.wake()
        return has_evicted

    async def _widen_a_hole(self, slab: Slab) -> bool:
        """Move the entry behind a large hole into a smaller one. Its readers keep the old slot."""
        for hole in slab.holes.largest(_HOLES_TRIED):
            old = self.tier.slot_at(hole.stop)
            new = old and slab.take_now(len(old.data), beside=hole)
            if old and new:
                await in_new_thread(np.copyto, np.asarray(new.data), np.asarray(old.data))
                self.tier.move(old, new)
                return True
        return False


class HostRunner(TierRunner):
    """Runs lookups, saves and following inline. Codecs and the controller's work use threads."""

    store: HostStore
    is_shared = False
    is_indexed = True

    def __init__(self, store: Store, chunk_bytes: int, layout: str, on_hints: OnHints) -> None:
        super().__init__(store, chunk_bytes, layout, on_hints)
        self._hot.follow(store.index)
        self.store.runners.append(self)

    @property
    def slab_slots(self) -> int:
        return super().slab_slots + self.budget // self._chunk_bytes

    def slot_of(self, entry: Entry) -> Slot | None:
        return self.store.tier.slot_of(entry.name)

    async def look_up(self, timeout: float, function: Callable[..., Result], *more: Any) -> Result:
        return function(self.store, *more)

    def begin_ranking(self, function: Callable[..., None], *more: Any) -> "Future[None]":
        function(self.store, *more)
        self.wake()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def begin_save(
        self,
        chunks: list[Filled],
        layout: str,
        spared: set[str],
        is_wanted: Callable[[], bool],
        on_done: Callable[[list[Key]], None],
    ) -> list["Future[None]"]:
        keys = [chunk.label.key for chunk in chunks]
        on_done(keys)
        lacking = self.store.lacking(self.names_of(keys))  # Another request may be quicker.
        try:
            for run in _runs_of([chunks[at] for at in lacking]):
                self.store.keep(run, layout, Spared(spared, run[0].label))
        except TierFull as error:
            raise self.failure(error) from None
        return []

    async def follow(self) -> None:
        """No other worker changes this tier. Only what is too much for `wake` is left to this."""
        while True:
            await self._has_changed.wait()
            self._has_changed.clear()
            with contextlib.suppress(TierFailed):
                await self.catch_up()

    def wake(self) -> None:
        for runner in self.store.runners:
            runner._follow_soon()

    def _follow_soon(self) -> None:
        if self._hot.follow_if_brief(self.store.index):
            self._publish(self.store.index.state())
        else:
            super().wake()

    async def catch_up(self) -> None:
        self.store.sync()
        if not self._hot.follow_if_brief(self.store.index):
            await super().catch_up()
        self._publish(self.store.index.state())
        for runner in self.store.runners:
            if runner is not self and runner._hot.is_behind(self.store.index):
                runner._follow_soon()


def _runs_of(chunks: list[Filled]) -> list[list[Filled]]:
    """Cut the chunks wherever one does not follow the one before."""
    runs: list[list[Filled]] = []
    for chunk in chunks:
        if not runs or chunk.label.parent != runs[-1][-1].label.key:
            runs.append([])
        runs[-1].append(chunk)
    return runs
