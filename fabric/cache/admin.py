"""A worker's answers to the cache's controller."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from kvfabric.cache.cache import REFRESH_TIMEOUT_S, Cache
from kvfabric.cache.catalog import Catalog, Chain, Label
from kvfabric.cache.copying import copy_chunk, ensure_stored, executor_named
from kvfabric.cache.executor import TierExecutor
from kvfabric.cache.options import HOST, OWN_TIERS
from kvfabric.cache.pins import Pins
from kvfabric.cache.pool import Pool
from kvfabric.cache.store import Pin
from kvfabric.control.messages import Manage, Prompt
from kvfabric.kv.keys import Key, shared_length
from kvfabric.scheduler.scheduler import POOL

MAX_LISTED = 10_000

Row = dict[str, Any]


class CacheAdmin:
    def __init__(self, worker: str, cache: Cache, pool: Pool) -> None:
        self._worker, self._cache, self._pool = worker, cache, pool
        self.pins = Pins(worker, cache, pool)

    async def handle(self, job: Manage) -> list[Row]:
        await self._cache.listed.wait()
        if job.tier not in (None, POOL) and job.action in ("pin", "copy"):
            executor_named(self._cache, job.tier)
        for executor in self._executors(job):
            if executor.name != HOST and not executor.is_resting and job.action != "pins":
                await self._cache.refresh(executor)
        rows: list[Row] = await getattr(self, f"_{job.action}")(job)
        return rows

    def _executors(self, job: Manage) -> list[TierExecutor]:
        return [
            executor for name, executor in self._cache.executors.items() if job.tier in (None, name)
        ]

    def _places(self, job: Manage) -> Iterator[tuple[str, Catalog, Chain | None]]:
        """Each catalog, locked for as long as it is looked at, and the prompt in its pieces."""
        scope = job.prompt.scope(self._pool.scope) if job.prompt else None
        tokens = job.prompt.tokens if job.prompt else []
        if job.tier in (None, POOL):
            blocks = Chain(scope, tokens, self._pool.block_tokens) if scope else None
            yield POOL, self._pool.catalog, blocks
        chunks = self._cache.chain(scope, tokens) if scope else None
        for executor in self._executors(job):
            with executor.store.lock:
                yield executor.name, executor.store.catalog, chunks

    def _row(self, tier: str, **more: Any) -> Row:
        """A shared tier belongs to no worker."""
        return {"worker": self._worker if tier in OWN_TIERS else None, "tier": tier, **more}

    def _pinned(self, tier: str) -> set[Key]:
        return self.pins.pool_keys() if tier == POOL else self._cache.executors[tier].store.pinned()

    def _describe(self, tier: str, labels: list[Label], pinned: set[Key]) -> Row:
        last = labels[-1]
        row = self._row(tier, tokens=last.end, key=last.hint.hex(), pinned=last.key in pinned)
        if tier == POOL:
            size = len(labels) * self._pool.block_tokens * self._pool.token_bytes
            return row | {"bytes": size, "codec": "none"}
        entries = [self._cache.executors[tier].store.entries[label.key] for label in labels]
        codecs = "+".join(sorted({entry.header.codec for entry in entries}))
        return row | {"bytes": sum(entry.size for entry in entries), "codec": codecs}

    async def _lookup(self, job: Manage) -> list[Row]:
        return [
            self._describe(
                tier, [catalog.labels[key] for key in chain.keys[:held]], self._pinned(tier)
            )
            for tier, catalog, chain in self._places(job)
            if chain is not None and (held := catalog.held(chain))
        ]

    async def _resolve(self, job: Manage) -> list[Row]:
        """The prompt behind a key, or behind the start of one."""
        for _, catalog, _ in self._places(job):
            for label in catalog.labels.values():
                if label.hint.hex().startswith(job.key or "-") and _selects(job, label):
                    tokens = [t for each in catalog.lineage(label.key) for t in each.token_list()]
                    if len(tokens) == label.end:
                        scope = label.scope
                        return [{"prompt": Prompt(tokens, scope.salt, scope.tenant, scope.lossy)}]
        return []

    async def _list(self, job: Manage) -> list[Row]:
        rows: list[Row] = []
        for tier, catalog, _ in self._places(job):
            pinned = self._pinned(tier)
            for leaf in (leaf for leaf in catalog.leaves() if _selects(job, leaf)):
                if len(rows) < MAX_LISTED:
                    row = self._describe(tier, catalog.lineage(leaf.key), pinned)
                    about = {"tenant": leaf.scope.tenant, "model": leaf.scope.model}
                    rows.append(row | about | {"age_s": round(time.time() - leaf.created, 1)})
        return rows

    def _pin_row(self, pin: Pin) -> Row:
        about = {"name": pin.name, "tenant": pin.prompt.tenant, "tokens": len(pin.prompt.tokens)}
        return self._row(pin.tier, **about, expires=pin.expires)

    def _chosen_pins(self, job: Manage) -> list[Pin]:
        def begins(pin: Pin, prompt: Prompt) -> bool:
            ours = pin.prompt
            size = self._pool.block_tokens if pin.tier == POOL else self._cache.form.chunk_tokens
            whole = prompt.tokens[: len(prompt.tokens) // size * size]
            return (ours.salt, ours.tenant, ours.tokens) == (prompt.salt, prompt.tenant, whole)

        return [
            pin
            for pin in self.pins.all()
            if job.tier in (None, pin.tier)
            and job.name in (None, pin.name)
            and (job.tenant is None or pin.prompt.tenant == job.tenant)
            and (job.prompt is None or begins(pin, job.prompt))
        ]

    async def _pins(self, job: Manage) -> list[Row]:
        return [self._pin_row(pin) for pin in self._chosen_pins(job)]

    async def _pin(self, job: Manage) -> list[Row]:
        assert job.prompt and job.tier
        return [
            self._pin_row(await self.pins.add(job.prompt, job.tier, job.name, job.ttl, job.fetch))
        ]

    async def _unpin(self, job: Manage) -> list[Row]:
        await self.pins.remove(pins := self._chosen_pins(job))
        return [self._pin_row(pin) for pin in pins]

    async def _compress(self, job: Manage) -> list[Row]:
        await self._cache.flush()
        rows = []
        for before in await self._lookup(job):
            if before["tier"] != POOL:
                assert job.prompt
                executor, tokens = (
                    self._cache.executors[before["tier"]],
                    job.prompt.tokens[: before["tokens"]],
                )
                keys = self._cache.chain(job.prompt.scope(self._pool.scope), tokens).keys
                entries = [await copy_chunk([executor], executor, key, job.codec) for key in keys]
                size = sum(entry.size for entry in entries if entry)
                codec = "+".join(sorted({entry.header.codec for entry in entries if entry}))
                rows.append(
                    before | {"bytes_before": before["bytes"], "bytes": size, "codec": codec}
                )
        return rows

    async def _copy(self, job: Manage) -> list[Row]:
        assert job.prompt and job.tier
        if job.tier == POOL:
            await self._pool.warm(job.prompt, job.fetch, None)
        else:
            await ensure_stored(self._cache, self._pool, job.prompt, job.tier, job.codec, job.fetch)
        return await self._lookup(job)

    async def _drop(self, job: Manage) -> list[Row]:
        """After a move. Longer prompts that begin with it stay."""
        return await self._clear(job, longer_too=False)

    async def _clear(self, job: Manage, *, longer_too: bool = True) -> list[Row]:
        await self._cache.flush()
        chosen: dict[str, tuple[list[Key], int]] = {}
        jobs = [job]
        if job.prompt and longer_too:
            jobs.append(replace(job, prompt=replace(job.prompt, lossy=not job.prompt.lossy)))
        for each in jobs:
            for tier, catalog, chain in self._places(each):
                keys = list(catalog.labels) if chain is None else catalog.covered_by(chain)
                if chain is not None and not longer_too:
                    keys = [key for key in reversed(chain.keys) if key in catalog.labels]
                keys = [key for key in keys if _selects(job, catalog.labels[key])]
                pinned, (doomed, kept) = self._pinned(tier), chosen.get(tier, ([], 0))
                free = [key for key in keys if key not in pinned]
                chosen[tier] = doomed + free, kept + len(keys) - len(free)
        rows = []
        for tier, (keys, kept) in chosen.items():
            if tier == POOL:
                self._pool.evict(keys)
            else:
                executor = self._cache.executors[tier]
                await executor.call(REFRESH_TIMEOUT_S, executor.store.delete, keys)
            size = self._pool.block_tokens if tier == POOL else self._cache.form.chunk_tokens
            rows.append(self._row(tier, tokens=len(keys) * size, pinned_tokens=kept * size))
        return rows

    async def _explain(self, job: Manage) -> list[Row]:
        """For each place: what it holds, and the nearest piece there that goes on differently."""
        rows = []
        for tier, catalog, chain in self._places(job):
            assert chain is not None
            held = catalog.held(chain)
            rest = chain.tokens[held * chain.size :]
            others = [label.token_list() for label in catalog.children(chain.parent(held))]
            shared, nearest = max(
                ((shared_length(rest, each), each) for each in others), default=(0, [])
            )
            memory = self._pool if tier == POOL else self._cache.executors[tier].store
            rows.append(
                self._row(
                    tier,
                    tokens=held * chain.size,
                    piece_tokens=chain.size,
                    evicted=held < len(chain) and memory.was_evicted(chain.keys[held]),
                    shared_tokens=held * chain.size + shared,
                    their_tokens=nearest[shared : shared + 32],
                )
            )
        return rows


def _selects(job: Manage, label: Label) -> bool:
    return (
        (job.tenant is None or label.scope.tenant == job.tenant)
        and job.model in (None, label.scope.model)
        and (job.older_than is None or time.time() - label.created >= job.older_than)
    )
