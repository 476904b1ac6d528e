"""An engine's tiers, each with its threads, kept in step with what other workers do to them."""

import asyncio

from kvfabric.base.event_loop import EventLoop
from kvfabric.base.lifecycle import until_cancelled
from kvfabric.cache.executor import TierExecutor
from kvfabric.cache.following import Follower, OnHints
from kvfabric.cache.host_store import HOST
from kvfabric.cache.store import Store
from kvfabric.control.routing import TierUse


class Tiers:
    """The tiers below one pool, fastest first. `on_hints` hears of the entries with that `layout`.

    It belongs to the event loop that made it, where `run` must be running. Whatever may block runs
    on the threads of a tier's `TierExecutor`.
    """

    def __init__(
        self, stores: list[Store], entry_bytes: int, layout: str, on_hints: OnHints
    ) -> None:
        self.executors = {store.name: TierExecutor(store, entry_bytes) for store in stores}
        self.followers = {
            name: Follower(executor, layout, on_hints) for name, executor in self.executors.items()
        }
        self._loop = EventLoop(asyncio.get_running_loop())

    async def run(self) -> None:
        """Keep up with other workers' changes to the shared tiers, until cancelled."""
        shared = [follower.run() for name, follower in self.followers.items() if name != HOST]
        try:
            await asyncio.gather(*shared, until_cancelled())
        finally:
            await self._loop.cancel_tasks()
            for executor in self.executors.values():
                executor.close()

    def use(self) -> dict[str, TierUse]:
        """Return each tier's budget, fill and counters."""
        uses = {}
        for name, executor in self.executors.items():
            store, state = executor.store, self.followers[name].state
            uses[name] = TierUse(store.budget, state.used, state.entries, dict(store.counters))
        return uses
