"""Following a tier as other workers change it, for the reports to the router."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from kvfabric.base.errors import KVFabricError
from kvfabric.cache.executor import Threads, TierExecutor
from kvfabric.cache.host_store import HostStore
from kvfabric.cache.index import Index, State
from kvfabric.cache.scanning import scan

SYNC_S = 2.0
SYNC_TIMEOUT_S = 30.0
FIRST_HINTS = 20_000
"""The router is told of this many of the newest entries that a worker finds at its start."""
_STARTING_SYNC_S = 0.05

OnHints = Callable[[str, list[tuple[int, bool]], bool], None]
"""Gets a tier's name, hints with whether each is now held, and whether these replace all others."""


class _News(NamedTuple):
    followed: Index
    state: State
    last_change: int
    hints: list[tuple[int, bool]]
    starts_over: bool
    """This is true for a worker that has fallen too far behind the changes, or has just begun."""


class Follower:
    """Keeps one tier's totals, pins and hints up to date. It belongs to the cache's event loop."""

    def __init__(self, executor: TierExecutor, layout: str, on_hints: OnHints) -> None:
        self.state = State(0, 0, 0, 0.0, is_scanning=True, knows_pins=False)
        self.is_indexed = isinstance(executor.store, HostStore)
        """This turns true once the index has everything that the tier held at our start."""
        self._executor = executor
        self._store = executor.store
        self._layout = executor.store.number_of(layout)
        self._on_hints = on_hints
        self._followed: Index | None = None
        self._last_change = 0
        self._turn = asyncio.Lock()
        self._is_due = asyncio.Event()

    def wake(self) -> None:
        """Look for changes soon."""
        if isinstance(self._store, HostStore):
            self._publish(self._read_changes())
        else:
            self._is_due.set()

    async def run(self) -> None:
        """Follow a shared tier, scan it and trim it when that is due, until cancelled."""
        scanning: asyncio.Task[None] | None = None
        pause = _STARTING_SYNC_S
        with contextlib.closing(Threads(f"kvfabric-{self._store.name}-scan", 1)) as scanner:
            try:
                while True:
                    self._is_due.clear()
                    with contextlib.suppress(KVFabricError):
                        await self.catch_up()
                        is_due = self.state.next_scan <= time.time()
                        is_over = self.state.used > self._store.budget
                        if (is_due or is_over) and (not scanning or scanning.done()):
                            scanning = asyncio.create_task(self._scan(scanner, is_due=is_due))
                    await asyncio.sleep(_STARTING_SYNC_S)
                    pause = min(2 * pause, SYNC_S)  # Another worker's first scan may end soon.
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._is_due.wait(), pause)
            finally:
                if scanning is not None:
                    scanning.cancel()

    async def _scan(self, scanner: Threads, *, is_due: bool) -> None:
        with contextlib.suppress(KVFabricError):
            await self._executor.result_of(scanner.submit(scan, self._store), None)
        if is_due:  # Pins may keep a tier over its budget, and then each trim would call the next.
            self.wake()

    async def catch_up(self) -> None:
        """Read the tier's pins and the index's changes now. It raises TierFailed."""
        if isinstance(self._store, HostStore):
            return self.wake()
        async with self._turn:
            self._publish(await self._executor.call(SYNC_TIMEOUT_S, self._read_changes))

    async def until_indexed(self) -> None:
        """Wait for a scan that was due at our start, for as long as the tier answers."""
        while not self.is_indexed and not self._executor.is_resting:
            await asyncio.sleep(_STARTING_SYNC_S)

    def _read_changes(self) -> _News:
        index = self._store.sync()
        state = index.state()
        changes = index.changes_after(self._last_change, FIRST_HINTS)
        has_gap = bool(changes) and changes[0][0] != self._last_change + 1
        starts_over = index is not self._followed or has_gap or len(changes) == FIRST_HINTS
        if not starts_over:
            last = changes[-1][0] if changes else self._last_change
            ours = [(hint, held) for _, hint, layout, held in changes if layout == self._layout]
        else:
            last, newest = index.newest(self._layout, FIRST_HINTS)
            ours = [(hint, True) for hint in newest]
        hints = self._store.seal.reveal([hint for hint, _ in ours])
        are_held = (held for _, held in ours)
        return _News(index, state, last, list(zip(hints, are_held, strict=True)), starts_over)

    def _publish(self, news: _News) -> None:
        self._on_hints(self._store.name, news.hints, news.starts_over)
        self._followed = news.followed
        self._last_change = news.last_change
        self.state = news.state
        self.is_indexed |= not news.state.is_scanning and news.state.next_scan > time.time()
