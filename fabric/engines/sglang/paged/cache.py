"""Finding, loading and saving an engine's pages in all its tiers. A tier that fails is a miss."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.cache import TierStack
from kvfabric.cache.format.sealing import Damaged
from kvfabric.cache.load import READ_TIMEOUT_S, SEARCH_TIMEOUT_S
from kvfabric.cache.manage.views import BATCH, SWEEP_TIMEOUT_S
from kvfabric.cache.store.index import Selection
from kvfabric.cache.store.runner import SLOWEST_BYTES_PER_S, TierRunner
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import Store
from kvfabric.engines.sglang.paged.planes import PagesLent, Slots
from kvfabric.engines.sglang.paged.runs import (
    PageRun,
    Pages,
    find_runs,
    plan_runs,
    read_run,
    write_run,
)
from kvfabric.kv.keys import Scope

Result = TypeVar("Result")


class _LastSave(NamedTuple):
    """The last page that one pool has saved to one tier, and the entries of its whole prefix."""

    page_id: bytes
    names: set[str]


class PagedCache(TierStack):
    """Tiers whose entries are runs of pages. It belongs to the event loop that made it."""

    def __init__(self, stores: list[Store]) -> None:
        super().__init__(stores, 1, "", lambda *hints: None)
        self._last_saves: dict[tuple[str, str], _LastSave] = {}

    def _working(self) -> list[TierRunner]:
        return [tier for tier in self.tiers.values() if not tier.is_backing_off]

    async def _search(
        self, tier: TierRunner, search: Callable[..., Result], pages: Pages, *more: Any
    ) -> Result:
        timeout = SEARCH_TIMEOUT_S + len(pages) / pages.form.entry_pages / 100
        return await tier.call(timeout, search, pages, *more)

    # ---- finding ----

    async def _fastest_runs(
        self, pages: Pages, start: int, tiers: list[TierRunner]
    ) -> tuple[TierRunner, list[PageRun]] | None:
        for tier in tiers if start < len(pages) else ():
            with contextlib.suppress(TierFailed):
                runs = await self._search(tier, find_runs, pages, start)
                if runs:
                    return tier, runs
            tier.counters["misses"] += 1
        return None

    async def count_held(self, pages: Pages) -> int:
        """Count the leading pages that the tiers hold."""
        count = 0
        while found := await self._fastest_runs(pages, count, self._working()):
            count = found[1][-1].shared.stop
        return count

    async def each_known(self, pages: Pages, asked: int) -> NDArray[np.bool_]:
        """Tell for each page whether an index has it. The tiers are asked for the last few."""

        def look(store: Store, pages: Pages) -> NDArray[np.bool_]:
            find_runs(store, pages, max(len(pages) - asked, 0))
            return store.knows_pages(pages.ids(0, len(pages)))

        is_known = np.zeros(len(pages), bool)
        for tier in self._working():
            with contextlib.suppress(TierFailed):
                is_known |= await self._search(tier, look, pages)
        return is_known

    # ---- loading ----

    async def load(self, pages: Pages, slots: Slots) -> int:
        """Fill the slots with the leading pages, and count them. The rest may hold anything."""
        count = 0
        tiers = self._working()
        while found := await self._fastest_runs(pages, count, tiers):
            tier, runs = found
            with PagesLent(pages.form.planes, slots) as lent:
                reads = [tier.begin_read(read_run, run, lent) for run in runs]
                loaded = runs[: await _count_successes(tier, reads, pages)]
            if loaded:
                count = loaded[-1].shared.stop
                tier.counters["hits"] += len(loaded)
                _touch(tier, [run.entry.name for run in loaded], pages, hit=True)
            if len(loaded) < len(runs):
                tiers.remove(tier)
        return count

    # ---- saving ----

    async def save(self, pages: Pages, slots: Slots) -> bool:
        """Store the pages in every tier that lacks them. Tell whether any tier has them all now."""
        with PagesLent(pages.form.planes, slots) as lent:
            saves = (self._save_to(tier, pages, lent) for tier in self._working())
            return any(await asyncio.gather(*saves))

    async def _save_to(self, tier: TierRunner, pages: Pages, lent: PagesLent) -> bool:
        place = tier.name, pages.form.layout
        last = self._last_saves.pop(place, None)
        # A long prompt comes in many calls, and only the first of them goes through its prefix.
        goes_on = last is not None and last.page_id == pages.previous_id
        try:
            lacking, names = await self._search(tier, plan_runs, pages)
            prefix = [] if goes_on else await self._search(tier, _entries_before, pages)
        except TierFailed:
            return False
        spared = last.names if last and goes_on else set(prefix)
        spared.update(names)
        writes = [
            tier.begin_write(write_run, pages.form, run, label, lent, spared)
            for run, label in lacking
        ]
        written = await _count_successes(tier, writes, pages)
        # The engine never loads a prefix that it holds itself, so only this keeps a busy one here.
        _touch(tier, prefix + names, pages, hit=False)
        self._last_saves[place] = _LastSave(pages.ids(len(pages) - 1, len(pages)), spared)
        tier.wake()
        return written == len(writes)

    async def clear(self, scope: Scope) -> bool:
        """Delete a scope's entries, and tell whether that has worked in every tier."""
        is_clear = True
        for tier in self.tiers.values():
            try:
                await tier.call(SWEEP_TIMEOUT_S, remove_scope, scope)
            except TierFailed:
                is_clear = False
            tier.wake()
        return is_clear


def remove_scope(store: Store, scope: Scope) -> None:
    """Remove the entries of exactly these weights and this tenant."""
    scan(store, even_if_early=True)
    for names in store.index.selected(Selection(model=store.number_of(scope.model)), BATCH):
        labels = filter(None, map(store.label_of, names))
        store.delete(store.names_of([label.key for label in labels if label.scope == scope]))


def _touch(tier: TierRunner, names: list[str], pages: Pages, *, hit: bool) -> None:
    """Rank each of a prefix's runs. They may overlap, so one need not be the next one's parent."""
    size = pages.form.entry_bytes
    tier.begin_ranking(lambda store: store.touch(names, size, hit=hit, is_chain=False))


def _entries_before(store: Store, pages: Pages) -> list[str]:
    last = store.entry_with_page(pages.previous_id) if pages.previous_id else None
    return [entry.name for entry in store.index.lineage(last.name)] if last else []


async def _count_successes(tier: TierRunner, calls: list["Future[None]"], pages: Pages) -> int:
    """Await the reads or writes of some entries, and count those before the first that fails."""
    timeout = READ_TIMEOUT_S + pages.form.entry_bytes / SLOWEST_BYTES_PER_S
    count = len(calls)
    for number, call in enumerate(calls):
        try:
            await tier.result_of(call, timeout)
        except TierFailed as error:
            count = min(count, number)
            # After damage the other reads go on, since they delete what they find damaged too.
            if not isinstance(error.__cause__, Damaged):
                break
    for call in calls:
        call.cancel()
    return count
