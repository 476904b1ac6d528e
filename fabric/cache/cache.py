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
LONGEST_REFRESH_PAUSE_S = 60.0
REFRESH_SHARE = 0.005
"""A worker spends at most this fraction of its time on listing a shared tier."""
MAX_UNWRITTEN_BYTES = GIB
"""While more than this waits to be written to the tiers, new chunks are not saved."""

ReadChunk = Callable[[int], Awaitable[Sequence[Bytes]]]
"""Copies the prompt's chunk with that index out of the pool, and returns each layer's bytes."""


class Form(NamedTuple):
    """The format of this worker's chunks. An entry in any other format is never served to it.

    `layout` is a text that says how a chunk's bytes are arranged. It is hashed into every stored
    key, so changing its wording makes all stored entries unreachable.
    """

    layout: str
    dtype: str
    chunk_tokens: int
    chunk_bytes: int


class Cache:
    """The tiers below one worker's KV pool, fastest first. They store prompts in whole chunks.

    It belongs to the event loop that made it, where `run` must be running. Whatever may block runs
    on the threads of a tier's `TierExecutor`. `on_change(tier, hint, is_held)` is called on the
    loop when a tier gains or loses a chunk.
    """

    def __init__(
        self,
        options: CacheOptions,
        stores: list[Store],
        form: Form,
        on_change: Callable[[str, Key, bool], None],
    ) -> None:
        self.options = options
        self.form = form
        self.executors = {store.name: TierExecutor(store) for store in stores}
        self.listed = asyncio.Event()
        """This is set once every shared tier has been listed for the first time."""
        self._loop = asyncio.get_running_loop()
        self._on_change = on_change
        self._last_writes: dict[str, asyncio.Task[None]] = {}
        self._saves: set[asyncio.Task[None]] = set()
        self._keys_being_saved: set[Key] = set()
        self._unwritten_bytes = 0
        for store in stores:
            store.on_change = partial(self._changed, store.name)

    def _changed(self, tier: str, header: Header, is_held: bool) -> None:
        """Pass a store's change on to the loop. Any thread may call this."""
        is_servable = header.layout == self.form.layout and header.codec != "int8"
        if is_servable or not is_held:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._on_change, tier, header.label.hint, is_held)

    async def run(self) -> None:
        """Keep up with other workers' changes to the shared tiers, until cancelled."""
        shared = [executor for name, executor in self.executors.items() if name != HOST]
        try:
            await asyncio.gather(*map(self.refresh, shared))
            self.listed.set()
            forever: asyncio.Future[None] = asyncio.Future()  # even if no tier is shared
            await asyncio.gather(*map(self._keep_refreshing, shared), forever)
        finally:
            for executor in self.executors.values():
                executor.close()

    async def refresh(self, executor: TierExecutor) -> None:
        """List one tier again. If it fails, what was known of it stays."""
        with contextlib.suppress(TierFailed):
            await executor.call(REFRESH_TIMEOUT_S, executor.store.refresh)

    async def _keep_refreshing(self, executor: TierExecutor) -> None:
        pause = REFRESH_S
        while True:
            await asyncio.sleep(pause)
            started = time.monotonic()
            await self.refresh(executor)
            seconds = time.monotonic() - started
            pause = min(max(seconds / REFRESH_SHARE, REFRESH_S), LONGEST_REFRESH_PAUSE_S)

    def use(self) -> dict[str, TierUse]:
        """Return each tier's budget, fill and counters, for the worker's report to the router."""
        uses = {}
        for name, executor in self.executors.items():
            store = executor.store
            used = sum(list(store.used.values()))  # a copy, since the tier's threads change it
            uses[name] = TierUse(store.budget, used, len(store.entries), dict(store.counters))
        return uses

    def rates(self) -> dict[str, float]:
        """Return how many tokens a second each tier loads, for those that have been measured."""
        return {
            name: executor.rate.value
            for name, executor in self.executors.items()
            if executor.rate.value
        }

    def chain(self, scope: Scope, tokens: Sequence[int]) -> Chain:
        """Cut a prompt into this worker's chunks, and compute the keys they are stored under."""
        return Chain(scope, tokens, self.form.chunk_tokens, self.form.layout)

    def chains(self, scope: Scope, tokens: Sequence[int]) -> list[Chain]:
        """Return the chains that can serve a prompt: the exact one, then a lossy one if allowed."""
        if not scope.lossy:
            return [self.chain(scope, tokens)]
        exact = msgspec.structs.replace(scope, lossy=False)
        return [self.chain(exact, tokens), self.chain(scope, tokens)]

    # ---- reading ----

    async def find(
        self, scope: Scope, tokens: Sequence[int], have: int, fallbacks: list[str]
    ) -> Loading | None:
        """Find the stored chunks that continue a prompt of which the pool has `have` tokens.

        Returns None if there are none. A tier that fails counts as a miss, and the reason is
        appended to `fallbacks`.
        """
        size = self.form.chunk_tokens
        first = have // size
        if not self.executors or first >= len(tokens) // size:
            return None
        chains = self.chains(scope, tokens)
        hits: list[Hit] = []
        while first + len(hits) < len(chains[0]):
            run = await self._fastest_run(chains, first + len(hits), fallbacks)
            if not run:
                break
            hits += run
        return Loading(hits, first * size) if hits else None

    async def _fastest_run(
        self, chains: list[Chain], first: int, fallbacks: list[str]
    ) -> list[Hit]:
        """Return consecutive chunks from the fastest tier that has chunk number `first`."""
        for executor in self.executors.values():
            entries = await self._try_tier(executor, chains, first, fallbacks)
            if entries:
                return [Hit(executor, entry) for entry in entries]
        return []

    async def _try_tier(
        self, executor: TierExecutor, chains: list[Chain], first: int, fallbacks: list[str]
    ) -> list[Entry]:
        store = executor.store
        if executor.name == HOST:  # it never blocks, so it needs no thread
            return _open_run(store, chains, first)
        damaged_before = store.counters["damaged"]
        try:
            if executor.is_resting:
                store.counters["misses"] += 1
                raise TierFailed(f"the {executor.name} tier has failed lately")
            timeout = OPEN_TIMEOUT_S + (len(chains[0]) - first) / 100  # 10 ms more for each chunk
            entries = await executor.call(timeout, _open_run, store, chains, first)
            if store.counters["damaged"] == damaged_before:
                return entries
            note = f"the {executor.name} tier had a damaged entry"
        except TierFailed as error:
            entries = []
            note = str(error)
        if note not in fallbacks:
            fallbacks.append(note)
        return entries

    # ---- writing ----

    def save_behind(
        self, scope: Scope, tokens: Sequence[int], read_chunk: ReadChunk
    ) -> "asyncio.Task[None]":
        """Save a prompt's whole chunks to every tier that lacks them, in the background.

        The caller must hold the prompt's blocks until the returned task ends, which it does once
        the chunks have been copied out of the pool. `flush` waits for the writes as well.
        """
        task = asyncio.create_task(self._save(scope, tokens, read_chunk))
        self._saves.add(task)
        task.add_done_callback(self._saves.discard)
        return task

    async def _save(self, scope: Scope, tokens: Sequence[int], read_chunk: ReadChunk) -> None:
        chains = self.chains(scope, tokens)
        exact, own = chains[0], chains[-1]  # the same chain, unless the scope is lossy
        keys = []
        parent = exact.root
        for index, key in enumerate(exact.keys):
            # A lossy prompt builds on the exact chunks that are stored already.
            if not (scope.lossy and self._is_stored(key)):
                label = msgspec.structs.replace(own.label(index), parent=parent)
                await self._save_chunk(label, partial(read_chunk, index))
                key = label.key
            keys.append(key)
            parent = key
        for executor in self.executors.values():
            self._enqueue_write(executor, partial(executor.store.touch, keys, hit=False))

    def _is_stored(self, key: Key) -> bool:
        return any(key in executor.store.entries for executor in self.executors.values())

    async def _save_chunk(
        self, label: Label, read: Callable[[], Awaitable[Sequence[Bytes]]]
    ) -> None:
        lacking = [
            executor
            for executor in self.executors.values()
            if label.key not in executor.store.entries and not executor.is_resting
        ]
        if not lacking or label.key in self._keys_being_saved:
            return
        if self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            for executor in lacking:
                executor.store.counters["dropped"] += 1
            return
        self._keys_being_saved.add(label.key)
        try:
            layers = await read()
        except BaseException:
            self._keys_being_saved.discard(label.key)
            raise
        size = sum(map(len, layers))
        self._unwritten_bytes += size
        writes = [
            self._enqueue_write(executor, partial(self._write, executor.store, label, layers))
            for executor in lacking
        ]

        def on_written(_: object) -> None:
            self._unwritten_bytes -= size
            self._keys_being_saved.discard(label.key)

        asyncio.gather(*writes, return_exceptions=True).add_done_callback(on_written)

    def _write(self, store: Store, label: Label, layers: Sequence[Bytes]) -> None:
        """Write one chunk, unless another worker has done so. This runs on a tier's thread."""
        is_first = label.end == self.form.chunk_tokens
        # Without the chunk before it, it could never be reached.
        is_reachable = is_first or label.scope.lossy or label.parent in store.entries
        if is_reachable and not store.open(label.key):
            store.write(label, self.form.layout, self.form.dtype, layers)

    def _enqueue_write(
        self, executor: TierExecutor, work: Callable[[], None]
    ) -> "asyncio.Task[None]":
        """Run `work` after the tier's earlier writes. No tier waits for another."""
        previous = self._last_writes.get(executor.name)

        async def write() -> None:
            if previous:
                await asyncio.wait([previous])
            if not executor.is_resting:
                with contextlib.suppress(TierFailed):
                    await executor.call(WRITE_TIMEOUT_S, work)

        task = asyncio.create_task(write())
        self._last_writes[executor.name] = task
        return task

    async def flush(self) -> None:
        """Wait until every save that has begun has been written, or has failed."""
        if self._saves:
            await asyncio.wait(self._saves)
        if self._last_writes:
            await asyncio.wait(self._last_writes.values())


def _open_run(store: Store, chains: list[Chain], first: int) -> list[Entry]:
    """Open a prompt's chunks in one store, from number `first` up to the first miss."""
    entries = []
    for index in range(first, len(chains[0])):
        entry = _open_chunk(store, chains, index)
        if entry is None:
            store.counters["misses"] += 1
            break
        entries.append(entry)
    if entries:
        opened = [entry.header.label.key for entry in entries]
        store.touch(chains[0].keys[:first] + opened, hit=True)
    return entries


def _open_chunk(store: Store, chains: list[Chain], index: int) -> Entry | None:
    accepts_lossy = len(chains) > 1
    for chain in chains:
        entry = store.open(chain.keys[index])
        if entry is not None and (accepts_lossy or entry.header.codec != "int8"):
            return entry
    return None
