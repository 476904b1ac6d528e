"""How a worker answers the router's cache requests: lookup, pin, move, clear and the rest."""

import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvfabric.cache.cache import REFRESH_TIMEOUT_S, Cache
from kvfabric.cache.catalog import Catalog, Chain, Label
from kvfabric.cache.copying import copy_chunk, ensure_stored, executor_named
from kvfabric.cache.executor import TierExecutor
from kvfabric.cache.options import HOST, OWN_TIERS
from kvfabric.cache.pins import Pins
from kvfabric.cache.pool import Pool
from kvfabric.cache.store import Entry, Pin
from kvfabric.control.messages import Manage, Prompt
from kvfabric.kv.keys import Key, shared_length
from kvfabric.scheduler.scheduler import POOL

MAX_LISTED = 10_000
_EXCERPT_TOKENS = 32

Row = dict[str, Any]


class _TierView(NamedTuple):
    """The catalog of the pool or of one tier, with a job's prompt cut into its blocks or chunks."""

    tier: str
    catalog: Catalog
    chain: Chain | None
    """None if the job names no prompt."""


@dataclass
class _Removal:
    """The keys that a job removes from one tier, and the number that pins keep there."""

    keys: list[Key] = field(default_factory=list)
    pinned: int = 0


class CacheAdmin:
    """Runs `Manage` jobs on one worker's pool and tiers. It belongs to the cache's event loop."""

    def __init__(self, worker: str, cache: Cache, pool: Pool) -> None:
        self._worker = worker
        self._cache = cache
        self._pool = pool
        self.pins = Pins(worker, cache, pool)
        self._actions: dict[str, Callable[[Manage], Awaitable[list[Row]]]] = {
            "lookup": self._lookup,
            "resolve": self._resolve,
            "list": self._list,
            "pins": self._list_pins,
            "pin": self._pin,
            "unpin": self._unpin,
            "compress": self._compress,
            "copy": self._copy,
            "drop": self._drop,
            "clear": self._clear,
            "explain": self._explain,
        }

    async def handle(self, job: Manage) -> list[Row]:
        """Catch up with the shared tiers, run the job's action, and return its result as rows."""
        await self._cache.listed.wait()
        if job.tier not in (None, POOL) and job.action in ("pin", "copy"):
            executor_named(self._cache, job.tier)  # refuses a tier that this worker lacks
        for executor in self._executors(job):
            if executor.name != HOST and not executor.is_resting and job.action != "pins":
                await self._cache.refresh(executor)
        return await self._actions[job.action](job)

    def _executors(self, job: Manage) -> list[TierExecutor]:
        executors = self._cache.executors.values()
        return [executor for executor in executors if job.tier in (None, executor.name)]

    def _views(self, job: Manage) -> Iterator[_TierView]:
        """Yield the pool and tiers that the job names. A tier is locked until the next is taken."""
        scope = job.prompt.scope(self._pool.scope) if job.prompt else None
        tokens = job.prompt.tokens if job.prompt else []
        if job.tier in (None, POOL):
            blocks = Chain(scope, tokens, self._pool.block_tokens) if scope else None
            yield _TierView(POOL, self._pool.catalog, blocks)
        chunks = self._cache.chain(scope, tokens) if scope else None
        for executor in self._executors(job):
            with executor.store.lock:
                yield _TierView(executor.name, executor.store.catalog, chunks)

    def _piece_tokens(self, tier: str) -> int:
        return self._pool.block_tokens if tier == POOL else self._cache.form.chunk_tokens

    def _row(self, tier: str, **columns: Any) -> Row:
        """Make a row about a tier. A shared tier belongs to no worker, so its row names none."""
        worker = self._worker if tier in OWN_TIERS else None
        return {"worker": worker, "tier": tier, **columns}

    def _pinned_keys(self, tier: str) -> set[Key]:
        if tier == POOL:
            return self.pins.pool_keys()
        return self._cache.executors[tier].store.pinned()

    def _prefix_row(self, tier: str, labels: list[Label], pinned: set[Key]) -> Row:
        last = labels[-1]
        row = self._row(tier, tokens=last.end, key=last.hint.hex(), pinned=last.key in pinned)
        if tier == POOL:
            size = len(labels) * self._pool.block_tokens * self._pool.token_bytes
            return row | {"bytes": size, "codec": "none"}
        store = self._cache.executors[tier].store
        return row | _size_and_codec([store.entries[label.key] for label in labels])

    def _pin_row(self, pin: Pin) -> Row:
        return self._row(
            pin.tier,
            name=pin.name,
            tenant=pin.prompt.tenant,
            tokens=len(pin.prompt.tokens),
            expires=pin.expires,
        )

    # ---- looking ----

    async def _lookup(self, job: Manage) -> list[Row]:
        rows = []
        for tier, catalog, chain in self._views(job):
            if chain is None:
                continue
            labels = [catalog.labels[key] for key in chain.keys[: catalog.held(chain)]]
            if labels:
                rows.append(self._prefix_row(tier, labels, self._pinned_keys(tier)))
        return rows

    async def _resolve(self, job: Manage) -> list[Row]:
        """Find the prompt whose key begins with the job's hex digits, if all of it is here."""
        if not job.key:
            return []
        for view in self._views(job):
            for label in view.catalog.labels.values():
                if not label.hint.hex().startswith(job.key) or not _passes_filters(job, label):
                    continue
                tokens = []
                for piece in view.catalog.lineage(label.key):
                    tokens += piece.token_list()
                if len(tokens) == label.end:
                    scope = label.scope
                    return [{"prompt": Prompt(tokens, scope.salt, scope.tenant, scope.lossy)}]
        return []

    async def _list(self, job: Manage) -> list[Row]:
        rows: list[Row] = []
        for tier, catalog, _ in self._views(job):
            pinned = self._pinned_keys(tier)
            for leaf in catalog.leaves():
                if len(rows) < MAX_LISTED and _passes_filters(job, leaf):
                    row = self._prefix_row(tier, catalog.lineage(leaf.key), pinned)
                    row["tenant"] = leaf.scope.tenant
                    row["model"] = leaf.scope.model
                    row["age_s"] = round(time.time() - leaf.created, 1)
                    rows.append(row)
        return rows

    async def _explain(self, job: Manage) -> list[Row]:
        """Say how much of the prompt each tier holds, and where its nearest prefix diverges."""
        rows = []
        for tier, catalog, chain in self._views(job):
            assert chain is not None
            held = catalog.held(chain)
            held_tokens = held * chain.size
            rest = chain.tokens[held_tokens:]
            others = [label.token_list() for label in catalog.children(chain.parent(held))]
            matches = [(shared_length(rest, other), other) for other in others]
            shared, nearest = max(matches, default=(0, []))
            holder = self._pool if tier == POOL else self._cache.executors[tier].store
            row = self._row(
                tier,
                tokens=held_tokens,
                piece_tokens=chain.size,
                evicted=held < len(chain) and holder.was_evicted(chain.keys[held]),
                shared_tokens=held_tokens + shared,
                their_tokens=nearest[shared : shared + _EXCERPT_TOKENS],
            )
            rows.append(row)
        return rows

    # ---- pinning ----

    def _is_pin_of(self, pin: Pin, prompt: Prompt) -> bool:
        """Return whether pinning `prompt`, in whole blocks or chunks, gives the pin's prefix."""
        size = self._piece_tokens(pin.tier)
        whole_pieces = prompt.tokens[: len(prompt.tokens) // size * size]
        return (
            pin.prompt.salt == prompt.salt
            and pin.prompt.tenant == prompt.tenant
            and pin.prompt.tokens == whole_pieces
        )

    def _matching_pins(self, job: Manage) -> list[Pin]:
        return [
            pin
            for pin in self.pins.all()
            if job.tier in (None, pin.tier)
            and job.name in (None, pin.name)
            and job.tenant in (None, pin.prompt.tenant)
            and (job.prompt is None or self._is_pin_of(pin, job.prompt))
        ]

    async def _list_pins(self, job: Manage) -> list[Row]:
        return [self._pin_row(pin) for pin in self._matching_pins(job)]

    async def _pin(self, job: Manage) -> list[Row]:
        assert job.prompt and job.tier
        pin = await self.pins.add(job.prompt, job.tier, job.name, job.ttl, job.prefix_ticket)
        return [self._pin_row(pin)]

    async def _unpin(self, job: Manage) -> list[Row]:
        pins = self._matching_pins(job)
        await self.pins.remove(pins)
        return [self._pin_row(pin) for pin in pins]

    # ---- changing ----

    async def _compress(self, job: Manage) -> list[Row]:
        await self._cache.flush()
        rows = []
        for before in await self._lookup(job):
            if before["tier"] == POOL:
                continue
            assert job.prompt
            executor = self._cache.executors[before["tier"]]
            tokens = job.prompt.tokens[: before["tokens"]]
            entries = []
            for key in self._cache.chain(job.prompt.scope(self._pool.scope), tokens).keys:
                entry = await copy_chunk([executor], executor, key, job.codec)
                if entry is not None:
                    entries.append(entry)
            rows.append(before | {"bytes_before": before["bytes"]} | _size_and_codec(entries))
        return rows

    async def _copy(self, job: Manage) -> list[Row]:
        assert job.prompt and job.tier
        if job.tier == POOL:
            await self._pool.warm(job.prompt, job.prefix_ticket, None)
        else:
            await ensure_stored(
                self._cache, self._pool, job.prompt, job.tier, job.codec, job.prefix_ticket
            )
        return await self._lookup(job)

    async def _drop(self, job: Manage) -> list[Row]:
        """Remove a prefix that has been moved elsewhere. Longer prompts that begin with it stay."""
        return await self._remove([job], Catalog.pieces_of)

    async def _clear(self, job: Manage) -> list[Row]:
        """Remove a prefix, both exact and lossy, with every longer prompt that begins with it."""
        jobs = [job]
        if job.prompt:
            counterpart = replace(job.prompt, lossy=not job.prompt.lossy)
            jobs.append(replace(job, prompt=counterpart))
        return await self._remove(jobs, Catalog.covered_by)

    async def _remove(
        self, jobs: list[Manage], keys_of: Callable[[Catalog, Chain], list[Key]]
    ) -> list[Row]:
        """Remove what the jobs select and no pin keeps. `keys_of` selects by a job's prompt."""
        await self._cache.flush()
        removals: dict[str, _Removal] = {}
        for job in jobs:
            for tier, catalog, chain in self._views(job):
                keys = list(catalog.labels) if chain is None else keys_of(catalog, chain)
                keys = [key for key in keys if _passes_filters(job, catalog.labels[key])]
                pinned = self._pinned_keys(tier)
                removal = removals.setdefault(tier, _Removal())
                removal.keys += [key for key in keys if key not in pinned]
                removal.pinned += sum(key in pinned for key in keys)
        rows = []
        for tier, removal in removals.items():
            if tier == POOL:
                self._pool.evict(removal.keys)
            else:
                executor = self._cache.executors[tier]
                await executor.call(REFRESH_TIMEOUT_S, executor.store.delete, removal.keys)
            size = self._piece_tokens(tier)
            tokens = len(removal.keys) * size
            rows.append(self._row(tier, tokens=tokens, pinned_tokens=removal.pinned * size))
        return rows


def _size_and_codec(entries: list[Entry]) -> Row:
    codecs = sorted({entry.header.codec for entry in entries})
    return {"bytes": sum(entry.size for entry in entries), "codec": "+".join(codecs)}


def _passes_filters(job: Manage, label: Label) -> bool:
    return (
        job.tenant in (None, label.scope.tenant)
        and job.model in (None, label.scope.model)
        and (job.older_than is None or time.time() - label.created >= job.older_than)
    )
