"""The tiers together, with the slab that joins them to a pool."""

import asyncio
import copy
from typing import NamedTuple, Self

import msgspec

from kvfabric.base.event_loop import EventLoop
from kvfabric.base.lifecycle import until_cancelled
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.format.chunks import Form
from kvfabric.cache.load import Finder
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.save import Saver, slots_for_saves
from kvfabric.cache.slab import Slab, room_for
from kvfabric.cache.store.host_store import HostRunner, HostStore
from kvfabric.cache.store.runner import SYNC_TIMEOUT_S, OnHints, TierRunner
from kvfabric.cache.store.store import Store
from kvfabric.control.routing import TierUse


class Labels(NamedTuple):
    """The labels of some entries, ready to be passed on."""

    hints: bytes
    """Those of the entries, packed."""
    labels: bytes
    """An encoded list of `Label`."""


class TierStack:
    """The tiers below one pool, fastest first. `on_hints` hears of the entries with that `layout`.

    It belongs to the event loop that made it, where `run` must be running.
    """

    def __init__(
        self, stores: list[Store], entry_bytes: int, layout: str, on_hints: OnHints
    ) -> None:
        self.host = next((store for store in stores if isinstance(store, HostStore)), None)
        """The one store that the loop may call itself."""
        self.tiers: dict[str, TierRunner] = {}
        for store in stores:
            runner = HostRunner if store is self.host else TierRunner
            self.tiers[store.name] = runner(store, entry_bytes, layout, on_hints)
        self._loop = EventLoop(asyncio.get_running_loop())

    async def run(self) -> None:
        """Keep up with other workers' changes to the shared tiers, until cancelled."""
        following = [tier.follow() for tier in self.tiers.values()]
        try:
            await asyncio.gather(*following, until_cancelled())
        finally:
            await self._loop.cancel_tasks()
            for tier in self.tiers.values():
                tier.close()

    def use(self) -> dict[str, TierUse]:
        """Return each tier's budget, fill and counters."""
        return {name: tier.use() for name, tier in self.tiers.items()}


class Cache(TierStack):
    """The tiers below the KV pools of one form. They store prompts in whole chunks.

    Requests use `find`, which is in load.py, and the `Saver`'s methods, which are in save.py.
    Unless it is given a `slab`, it makes one with room for all that its tiers may take.
    """

    def __init__(
        self,
        options: CacheOptions,
        stores: list[Store],
        form: Form,
        on_hints: OnHints,
        slab: Slab | None = None,
    ) -> None:
        super().__init__(stores, form.chunk_bytes, form.layout, on_hints)
        self.options = options
        self.form = form
        tiers = list(self.tiers.values())
        slots = sum(tier.slab_slots for tier in tiers) + slots_for_saves(form, tiers)
        self.slab = slab or Slab(slots * room_for(form.chunk_bytes) if tiers else 1)
        self.find = Finder(tiers, self.slab, form, self._loop).find
        self._make_saver()

    def _make_saver(self) -> None:
        saver = Saver(list(self.tiers.values()), self.slab, self.form)
        self.begin_saving = saver.begin_saving
        self.save_more = saver.save_more
        self.save_behind = saver.save_behind
        self.release = saver.release
        self.flush = saver.flush

    def for_another_engine(self) -> Self:
        """Return the same tiers with a saver of their own, which no frozen engine can hold up."""
        twin = copy.copy(self)
        twin._make_saver()
        return twin

    async def labels(self, tier: str, hints: bytes) -> Labels:
        """Return the labels that a tier has for some packed hints, or raise TierFailed."""
        runner = self.tiers.get(tier)
        if runner is None or runner.is_backing_off:
            raise TierFailed(f"the {tier} tier cannot be asked now")
        found = await runner.look_up(SYNC_TIMEOUT_S, Store.labels_of, hints, self.form.layout)
        return Labels(b"".join(label.hint[:8] for label in found), msgspec.msgpack.encode(found))

    def rates(self) -> dict[str, float]:
        """Return how many tokens a second each tier loads, for those that have been measured."""
        return {
            name: tier.speed.bytes_per_s / self.form.chunk_bytes * self.form.chunk_tokens
            for name, tier in self.tiers.items()
            if tier.speed.bytes_per_s
        }
