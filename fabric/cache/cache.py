"""A worker's tiers together: finding a prefix in them, and writing one to them."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from kvfabric.base.sizes import GIB
from kvfabric.cache.catalog import Chain, Label
from kvfabric.cache.executor import TierExecutor, TierFailed
from kvfabric.cache.loading import Hit, Loading
from kvfabric.cache.options import HOST, CacheOptions
from kvfabric.cache.sealing import Header
from kvfabric.cache.store import Entry, Store
from kvfabric.cache.tier import Bytes
from kvfabric.control.messages import TierUse
from kvfabric.kv.keys import Key, Scope

OPEN_TIMEOUT_S = 2.0
WRITE_TIMEOUT_S = 30.0
REFRESH_S = 2.0
REFRESH_TIMEOUT_S = 600.0
REFRESH_SHARE = 0.005
"""Of the time, the most that goes on listing a shared tier."""
MAX_UNWRITTEN_BYTES = GIB

ReadChunk = Callable[[int], Awaitable[Sequence[Bytes]]]


class Form(NamedTuple):
    """Of this worker's chunks. Entries in any other form are never served to it."""

    layout: str
    dtype: str
    chunk_tokens: int
    chunk_bytes: int


class Cache:
    """For use on one event loop, where `run` must be running."""

    def __init__(
        self,
        options: CacheOptions,
        stores: list[Store],
        form: Form,
        on_change: Callable[[str, Key, bool], None],
    ) -> None:
        self.options, self.form = options, form
        self.executors = {store.name: TierExecutor(store) for store in stores}
        self.listed = asyncio.Event()
        """Set once each shared tier has been looked through."""
        self._loop, self._on_change = asyncio.get_running_loop(), on_change
        self._writes: dict[str, asyncio.Task[None]] = {}
        self._saves: set[asyncio.Task[None]] = set()
        self._saving: set[Key] = set()
        self._unwritten_bytes = 0
        for store in stores:
            store.on_change = partial(self._changed, store.name)

    def _changed(self, tier: str, header: Header, is_held: bool) -> None:
        if not is_held or (header.layout == self.form.layout and header.codec != "int8"):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._on_change, tier, header.label.hint, is_held)

    async def run(self) -> None:
        shared = [executor for name, executor in self.executors.items() if name != HOST]
        try:
            await asyncio.gather(*map(self.refresh, shared))
            self.listed.set()
            await asyncio.gather(*map(self._keep_refreshing, shared), asyncio.Future())
        finally:
            for executor in self.executors.values():
                executor.close()

    async def refresh(self, executor: TierExecutor) -> None:
        with contextlib.suppress(TierFailed):
            await executor.call(REFRESH_TIMEOUT_S, executor.store.refresh)

    async def _keep_refreshing(self, executor: TierExecutor) -> None:
        pause = REFRESH_S
        while True:
            await asyncio.sleep(pause)
            started = time.monotonic()
            await self.refresh(executor)
            pause = min(max((time.monotonic() - started) / REFRESH_SHARE, REFRESH_S), 60)

    def use(self) -> dict[str, TierUse]:
        return {
            name: TierUse(s.budget, sum(list(s.used.values())), len(s.entries), dict(s.counters))
            for name, s in ((name, executor.store) for name, executor in self.executors.items())
        }

    def rates(self) -> dict[str, float]:
        return {
            name: executor.rate.value
            for name, executor in self.executors.items()
            if executor.rate.value
        }

    def chain(self, scope: Scope, tokens: Sequence[int]) -> Chain:
        return Chain(scope, tokens, self.form.chunk_tokens, self.form.layout)

    def chains(self, scope: Scope, tokens: Sequence[int]) -> list[Chain]:
        """Whoever accepts lossy KV can use exact KV too."""
        exact = [msgspec.structs.replace(scope, lossy=False)] if scope.lossy else []
        return [self.chain(each, tokens) for each in (*exact, scope)]

    # ---- reading ----

    async def find(
        self, scope: Scope, tokens: Sequence[int], have: int, fallbacks: list[str]
    ) -> Loading | None:
        """The chunks that go on from the first `have` tokens, each from its fastest tier."""
        size = self.form.chunk_tokens
        if not self.executors or have // size >= len(tokens) // size:
            return None
        chains, first = self.chains(scope, tokens), have // size
        hits: list[Hit] = []
        while (at := first + len(hits)) < len(chains[0]):
            for executor in self.executors.values():
                if found := await self._open_run(executor, chains, at, fallbacks):
                    hits += (Hit(executor, entry) for entry in found)
                    break
            else:
                break
        return Loading(hits, first * size) if hits else None

    async def _open_run(
        self, executor: TierExecutor, chains: list[Chain], first: int, fallbacks: list[str]
    ) -> list[Entry]:
        store, takes_lossy = executor.store, len(chains) > 1

        def open_run() -> list[Entry]:
            entries: list[Entry] = []
            for index in range(first, len(chains[0])):
                opened = (store.open(chain.keys[index]) for chain in chains)
                usable = (e for e in opened if e and (takes_lossy or e.header.codec != "int8"))
                if (entry := next(usable, None)) is None:
                    store.counters["misses"] += 1
                    break
                entries.append(entry)
            if entries:
                store.touch(
                    [*chains[0].keys[:first], *(e.header.label.key for e in entries)], hit=True
                )
            return entries

        if executor.name == HOST:
            return open_run()
        damaged = store.counters["damaged"]
        try:
            if executor.is_resting:
                store.counters["misses"] += 1
                raise TierFailed(f"the {executor.name} tier has failed lately")
            entries = await executor.call(OPEN_TIMEOUT_S + (len(chains[0]) - first) / 100, open_run)
            if store.counters["damaged"] == damaged:
                return entries
            note = f"the {executor.name} tier had a damaged entry"
        except TierFailed as error:
            entries, note = [], str(error)
        if note not in fallbacks:
            fallbacks.append(note)
        return entries

    # ---- writing ----

    def save_behind(
        self, scope: Scope, tokens: Sequence[int], read_chunk: ReadChunk
    ) -> "asyncio.Task[None]":
        """The task ends once it has read what it needs from the pool. The writing goes on."""
        self._saves.add(task := asyncio.create_task(self._save(scope, tokens, read_chunk)))
        task.add_done_callback(self._saves.discard)
        return task

    async def _save(self, scope: Scope, tokens: Sequence[int], read_chunk: ReadChunk) -> None:
        chains = self.chains(scope, tokens)
        keys, parent = [], chains[0].root
        for index in range(len(chains[0])):
            exact = chains[0].keys[index]
            if scope.lossy and any(exact in g.store.entries for g in self.executors.values()):
                key = exact
            else:
                label = msgspec.structs.replace(chains[-1].label(index), parent=parent)
                await self._save_chunk(label, partial(read_chunk, index))
                key = label.key
            keys.append(parent := key)
        for executor in self.executors.values():
            self._behind(executor, partial(executor.store.touch, keys, hit=False))

    async def _save_chunk(
        self, label: Label, read: Callable[[], Awaitable[Sequence[Bytes]]]
    ) -> None:
        lacking = [g for g in self.executors.values() if label.key not in g.store.entries]
        lacking = [executor for executor in lacking if not executor.is_resting]
        if not lacking or label.key in self._saving:
            return
        if self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            for executor in lacking:
                executor.store.counters["dropped"] += 1
            return
        self._saving.add(label.key)
        try:
            layers = await read()
        except BaseException:
            self._saving.discard(label.key)
            raise
        self._unwritten_bytes += (size := sum(map(len, layers)))
        writes = [self._behind(g, partial(self._write, g.store, label, layers)) for g in lacking]

        def on_written(_: object) -> None:
            self._unwritten_bytes -= size
            self._saving.discard(label.key)

        asyncio.gather(*writes, return_exceptions=True).add_done_callback(on_written)

    def _write(self, store: Store, label: Label, layers: Sequence[Bytes]) -> None:
        is_first = label.end == self.form.chunk_tokens
        # Without the chunk before it, it could never be reached.
        is_reachable = is_first or label.scope.lossy or label.parent in store.entries
        if is_reachable and not store.open(label.key):
            store.write(label, self.form.layout, self.form.dtype, layers)

    def _behind(self, executor: TierExecutor, work: Callable[[], None]) -> "asyncio.Task[None]":
        """Each tier's writes go in order, and no tier waits for another."""
        before = self._writes.get(executor.name)

        async def write() -> None:
            if before:
                await asyncio.wait([before])
            if not executor.is_resting:
                with contextlib.suppress(TierFailed):
                    await executor.call(WRITE_TIMEOUT_S, work)

        self._writes[executor.name] = task = asyncio.create_task(write())
        return task

    async def flush(self) -> None:
        for tasks in (self._saves, self._writes.values()):
            if tasks:
                await asyncio.wait(tasks)
