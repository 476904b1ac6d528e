"""Noticing that a search of the tiers has gone stale, while its request waits in a queue."""

import asyncio
import contextlib
import weakref
from typing import NamedTuple

from kvfabric.base.event_loop import EventLoop
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.store.runner import TierRunner
from kvfabric.cache.store.store import Store

SHORTEST_PAUSE_S = 0.05
PAUSE_FOR_EACH_S = 0.0005
"""Each watch lengthens the pause between two looks, so that they take little of the loop's time."""
WATCHES_A_TURN = 256
TIMEOUT_S = 5.0


class Premise(NamedTuple):
    """A search's result rests on whether a tier has the entry of that name."""

    tier: TierRunner
    name: str
    is_held: bool


class Watch:
    """Tells any thread whether a search would now find something else."""

    def __init__(self, premises: list[Premise]) -> None:
        self.premises = premises
        self.is_stale = False


class Watcher:
    """Compares the watches with the tiers' indexes. It belongs to the cache's event loop.

    A watch ends when its holder drops it. The tiers themselves are not asked.
    """

    def __init__(self, tiers: list[TierRunner], loop: EventLoop) -> None:
        self._tiers = tiers
        self._loop = loop
        self._watches: list[weakref.ref[Watch]] = []

    def watch(self, premises: list[Premise]) -> Watch:
        """Return a watch that turns stale soon after one of the premises has become false."""
        watch = Watch(premises)
        if not self._watches:
            self._loop.spawn(self._keep_looking())
        self._watches.append(weakref.ref(watch))
        return watch

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(SHORTEST_PAUSE_S + PAUSE_FOR_EACH_S * len(self._watches))
            self._watches = list(filter(_is_fresh, self._watches))
            if not self._watches:
                return
            await self._look()

    async def _look(self) -> None:
        for start in range(0, len(self._watches), WATCHES_A_TURN):
            some = self._watches[start : start + WATCHES_A_TURN]
            watches = [watch for each in some if (watch := each())]
            for tier in self._tiers:
                if not tier.is_backing_off:
                    with contextlib.suppress(TierFailed):
                        await _look_at(tier, watches)
                await asyncio.sleep(0)


def _is_fresh(reference: "weakref.ref[Watch]") -> bool:
    watch = reference()
    return watch is not None and not watch.is_stale


async def _look_at(tier: TierRunner, watches: list[Watch]) -> None:
    asked = [(watch, each) for watch in watches for each in watch.premises if each.tier is tier]
    if not asked:
        return
    answers = await tier.look_up(TIMEOUT_S, _are_indexed, [premise.name for _, premise in asked])
    for (watch, premise), is_held in zip(asked, answers, strict=True):
        watch.is_stale |= is_held != premise.is_held


def _are_indexed(store: Store, names: list[str]) -> list[bool]:
    return list(map(store.index.entries(names).__contains__, names))
