"""An engine's tiers, each with its threads, kept in step with what other workers do to them."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

import msgspec

from kvfabric.base.event_loop import EventLoop
from kvfabric.base.lifecycle import until_cancelled
from kvfabric.cache.format.chunks import Chain, Form
from kvfabric.cache.load import Loading, Run, read_for_nobody, stored_checkpoints
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.save import PATIENCE_S, CopyOut, Saver, slots_for_saves
from kvfabric.cache.slab import Slab
from kvfabric.cache.store.host_store import HOST
from kvfabric.cache.store.index import Entry
from kvfabric.cache.store.runner import (
    MARGIN_S,
    UNMEASURED,
    Follower,
    OnHints,
    Prefill,
    TierExecutor,
    TierFailed,
)
from kvfabric.cache.store.store import Store
from kvfabric.control.routing import TierUse
from kvfabric.kv.keys import Scope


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


SEARCH_TIMEOUT_S = 2.0
SHORTEST_SEARCH_TIMEOUT_S = 1.0
"""A search may take no longer than computing the prompt would, but always this long."""


@dataclass
class Found:
    """What a search of the tiers has come to."""

    loading: Loading | None = None
    faults: list[str] = field(default_factory=list)
    is_declined: bool = False
    """This is true if a tier has more of the prompt, but computing that is quicker."""
    shared_tokens: int = 0
    """The tiers' chunks reach this far. A model with checkpoints may have none that far on."""


class Cache(Tiers):
    """The tiers below one worker's KV pool. They store prompts in whole chunks."""

    def __init__(
        self, options: CacheOptions, stores: list[Store], form: Form, on_hints: OnHints
    ) -> None:
        super().__init__(stores, form.chunk_bytes, form.layout, on_hints)
        self.options = options
        self.form = form
        self.slab = Slab(self._count_slots(), form.chunk_bytes) if stores else Slab(1, 1)
        self._saver = Saver(list(self.executors.values()), self.slab, form, self._on_change)

    def _count_slots(self) -> int:
        host = self.executors.get(HOST)
        resident = host.store.budget // self.form.chunk_bytes if host else 0
        reading = sum(executor.read_slots for executor in self.executors.values())
        return resident + reading + slots_for_saves(self.form, len(self.executors.keys() - {HOST}))

    def _on_change(self, executor: TierExecutor) -> None:
        self.followers[executor.name].wake()

    def rates(self) -> dict[str, float]:
        """Return how many tokens a second each tier loads, for those that have been measured."""
        return {
            name: executor.speed.bytes_per_s / self.form.chunk_bytes * self.form.chunk_tokens
            for name, executor in self.executors.items()
            if executor.speed.bytes_per_s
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
        self, scope: Scope, tokens: Sequence[int], have: int, prefill: Prefill = UNMEASURED
    ) -> Found:
        """Find the stored chunks that are worth loading after the pool's `have` tokens.

        A tier that fails counts as a miss.
        """
        found = Found()
        size = self.form.chunk_tokens
        if not self.executors or have >= scope.named_tokens(len(tokens), size):
            return found
        chains = self.chains(scope, tokens)
        timeout = SEARCH_TIMEOUT_S + len(chains[0]) / 100  # 10 ms more for each chunk
        computing = prefill.seconds_for(len(tokens) - have)
        timeout = min(timeout, max(computing or timeout, SHORTEST_SEARCH_TIMEOUT_S))
        runs: list[Run] = []
        first = have // size
        while first < len(chains[0]):
            run = await self._fastest_run(chains, first, timeout, found, prefill)
            if run is None:
                break
            runs.append(run)
            first += len(run.entries)
        if not runs:
            return found
        found.shared_tokens = first * size
        if not self.form.checkpointed:
            found.loading = Loading(runs, self.slab, self.form)
            return found
        checkpoint = await self._last_checkpoint(
            chains, have // size, first, timeout, found, prefill
        )
        if checkpoint is not None:
            runs = _cut_to(runs, checkpoint.entries[-1].stop)
            found.loading = Loading(runs, self.slab, self.form, checkpoint)
        return found

    async def _last_checkpoint(
        self,
        chains: list[Chain],
        after: int,
        chunks: int,
        timeout: float,
        found: Found,
        prefill: Prefill,
    ) -> Run | None:
        """Return the last checkpoint that is worth loading, beyond `after` and up to `chunks`."""
        best = None
        reached = after
        for executor in self.executors.values():
            if reached == chunks:
                break
            search = partial(_last_stored, self.form, chains, reached, chunks)
            run = Run(executor, await self._search(executor, search, timeout, found.faults))
            if not run.entries:
                continue
            count = run.entries[-1].stop // self.form.chunk_tokens
            self._count_hit(executor, chains[0], count, run.entries)
            if self._is_worth_loading(run, count - after, found, prefill):
                best, reached = run, count
        return best

    async def _fastest_run(
        self, chains: list[Chain], first: int, timeout: float, found: Found, prefill: Prefill
    ) -> Run | None:
        """Return consecutive chunks from the first tier that has number `first`, and is quick."""
        found.is_declined = False
        for executor in self.executors.values():
            search = partial(_held_run, chains, first)
            run = Run(executor, await self._search(executor, search, timeout, found.faults))
            if not run.entries:
                continue
            self._count_hit(executor, chains[0], first, run.entries)
            are_empty = not self.form.groups
            if are_empty or self._is_worth_loading(run, len(run.entries), found, prefill):
                return run
        return None

    async def _search(
        self,
        executor: TierExecutor,
        search: Callable[[Store], list[Entry]],
        timeout: float,
        faults: list[str],
    ) -> list[Entry]:
        store = executor.store
        if executor.name == HOST:
            return search(store)
        damaged_before = store.counters["damaged"]
        try:
            if executor.is_resting:
                store.counters["misses"] += 1
                raise TierFailed(f"the {executor.name} tier has failed lately")
            entries = await executor.call(timeout, search, store)
            if store.counters["damaged"] == damaged_before:
                return entries
            note = f"the {executor.name} tier had a damaged entry"
        except TierFailed as error:
            entries = []
            note = str(error)
        if note not in faults:
            faults.append(note)
        return entries

    def _count_hit(
        self, executor: TierExecutor, chain: Chain, first: int, entries: list[Entry]
    ) -> None:
        def touch() -> None:
            names = executor.store.names_of(chain.keys[:first]) + [each.name for each in entries]
            executor.store.touch(names, self.form.chunk_bytes, hit=True)

        if executor.name == HOST:
            touch()
        else:
            executor.writers.submit(touch)  # No request waits for it, and its failure is harmless.

    def _is_worth_loading(self, run: Run, chunks: int, found: Found, prefill: Prefill) -> bool:
        """Tell whether loading a run is quicker than computing that many chunks, and record it."""
        speed, size = run.executor.speed, len(run.entries) * self.form.chunk_bytes
        computing = prefill.seconds_for(chunks * self.form.chunk_tokens)
        found.is_declined = (
            computing is not None and speed.seconds_for(size) >= computing + MARGIN_S
        )
        if found.is_declined:
            run.executor.store.counters["declined"] += 1
            if speed.claim_measurement(size):
                self._loop.spawn(self._measure(run))
        return not found.is_declined

    async def _measure(self, run: Run) -> None:
        """Read a run's first chunks for nobody, to learn whether its tier has become quicker."""
        sample = Run(run.executor, run.entries[: run.executor.read_slots])
        with contextlib.suppress(TierFailed):
            await read_for_nobody(sample, self.slab, self.form)

    # ---- writing ----

    def save_behind(
        self,
        scope: Scope,
        tokens: Sequence[int],
        copy_out: CopyOut,
        start: int = 0,
        *,
        checkpoints: Sequence[int] = (),
        is_patient: bool = False,
    ) -> "asyncio.Task[None]":
        """Save a prompt's whole chunks from token `start` on, to every tier that lacks them.

        The caller must hold the prompt's blocks until the returned task ends, which it does once
        the chunks have been copied out of the pool. `flush` waits for the writes as well. Unless it
        `is_patient`, it skips a tier that is far behind. It also saves the `checkpoints` after
        those counts of tokens, which are whole chunks.
        """
        size = self.form.chunk_tokens
        counts = [tokens // size for tokens in checkpoints]
        patience_s = math.inf if is_patient else PATIENCE_S
        chains = self.chains(scope, tokens)
        return self._saver.save(chains, start // size, counts, copy_out, patience_s)

    async def flush(self) -> None:
        """Wait until every save that has begun has been written, or has failed."""
        await self._saver.flush()


def _cut_to(runs: list[Run], stop: int) -> list[Run]:
    """Return the runs without their chunks beyond the token `stop`."""
    cut = (Run(run.executor, [each for each in run.entries if each.stop <= stop]) for run in runs)
    return [run for run in cut if run.entries]


def _last_stored(
    form: Form, chains: list[Chain], after: int, chunks: int, store: Store
) -> list[Entry]:
    """Return the pieces of a prompt's last checkpoint in one store, if it has any in that range."""
    pieces: list[Entry] = []
    for chain in chains:
        last = next(stored_checkpoints(store, form, chain, after, chunks), None)
        if last is not None:
            checkpoint, pieces = last
            after = checkpoint.chunks
    return pieces


def _held_run(chains: list[Chain], first: int, store: Store) -> list[Entry]:
    """Return a prompt's chunks in one store, from number `first` up to the first miss."""
    accepts_lossy = len(chains) > 1
    for chain in chains:
        entries = store.held(store.names_of(chain.keys[first:]))
        entries = list(takewhile(lambda entry: accepts_lossy or entry.codec != "int8", entries))
        if entries:
            return entries
    store.counters["misses"] += 1
    return []
