"""How a worker answers the router's cache requests: lookup, pin, move, clear and the rest."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from kvfabric.base.errors import UsageError
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.cache import Cache
from kvfabric.cache.format.chunks import keys_of_prefix
from kvfabric.cache.manage.copying import copy_chunk, ensure_stored, tier_named
from kvfabric.cache.manage.pins import Pins, record_id
from kvfabric.cache.manage.pool import ManagedPool
from kvfabric.cache.manage.tree_actions import Row, TreeActions
from kvfabric.cache.manage.views import MAX_LISTED, SWEEP_TIMEOUT_S, TierView, codecs_of
from kvfabric.cache.store.opening import OWN_TIERS
from kvfabric.cache.store.records import Pin
from kvfabric.cache.store.retention import Wish
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import Store
from kvfabric.control.routing import Manage, PinRecord, Prompt
from kvfabric.scheduler.scheduler import POOL

LOOKUP_TIMEOUT_S = 30.0
_FLUSH_TIMEOUT_S = 2.0
_NEED_THE_WHOLE_INDEX = ("resolve", "list", "explain", "clear")


class CacheAdmin:
    """Runs `Manage` jobs on one worker's pool and tiers. It belongs to the cache's event loop."""

    def __init__(self, worker: str, role: str, cache: Cache, pool: ManagedPool) -> None:
        self._worker = worker
        self._cache = cache
        self._pool = pool
        self._started = time.time()
        self.pins = Pins(worker, role, cache, pool)
        self.keep_pins = self.pins.run
        self._actions: dict[str, Callable[[Manage], Awaitable[list[Row]]]] = {
            "lookup": self._lookup,
            "resolve": self._resolve,
            "list": self._list,
            "pins": self._list_pins,
            "pin": self._pin,
            "unpin": self._unpin,
            "compress": self._compress,
            "copy": self._copy,
            "drop": self._remove,
            "clear": self._clear,
            "explain": self._explain,
            "retain": self._retain,
        }

    async def handle(self, job: Manage) -> list[Row]:
        """Run the job's action, and return its result as rows."""
        if job.tier not in (None, POOL) and job.action in ("pin", "copy"):
            tier_named(self._cache, job.tier)  # refuses a tier that this worker lacks
        if job.action in _NEED_THE_WHOLE_INDEX:
            for tier in self._tiers(job):
                if tier != POOL:
                    await self._cache.tiers[tier].until_indexed()
        if job.action in ("pins", "pin", "unpin"):
            await self.pins.catch_up()
        rows = await self._actions[job.action](job)
        # The report that goes with the answer must show the router what the answer shows the user.
        for tier in self._tiers(job):
            if tier != POOL and not self._cache.tiers[tier].is_backing_off:
                with contextlib.suppress(TierFailed):
                    await self._cache.tiers[tier].catch_up()
        return rows

    def _tiers(self, job: Manage) -> list[str]:
        return [tier for tier in (POOL, *self._cache.tiers) if job.tier in (None, tier)]

    async def _on_tree(self, tier: str, job: Manage, timeout: float) -> list[Row]:
        if tier == POOL:
            return await self._pool.act(job, list(self.pins.pool_keys()))
        form, scope = self._cache.form, self._pool.scope

        def act(store: Store) -> list[Row]:
            tree = TreeActions(TierView(store, form), self._row(tier), scope, form.chain)
            return tree.run(job)

        return await self._cache.tiers[tier].call(timeout, act)

    async def _gather(self, job: Manage, timeout: float = LOOKUP_TIMEOUT_S) -> list[Row]:
        """Collect rows from the job's tiers. One that is down holds nothing for now."""
        rows = []
        for tier in self._tiers(job):
            if tier == POOL or not self._cache.tiers[tier].is_backing_off:
                with contextlib.suppress(TierFailed):
                    rows += await self._on_tree(tier, job, timeout)
        return rows

    def _unit_tokens(self, tier: str) -> int:
        return self._pool.facts.block_tokens if tier == POOL else self._cache.form.chunk_tokens

    def _row(self, tier: str, **columns: Any) -> Row:
        """Make a row about a tier. A shared tier belongs to no worker, so its row names none."""
        worker = self._worker if tier in OWN_TIERS else None
        return {"worker": worker, "tier": tier, **columns}

    def _pin_row(self, pin: Pin, **more: Any) -> Row:
        """Make a row about a pin that this worker keeps, whoever has made it."""
        return pin.columns() | self._row(pin.tier, tokens=self.pins.tokens_of(pin), **more)

    # ---- looking ----

    async def _lookup(self, job: Manage) -> list[Row]:
        return await self._gather(replace(job, action="lookup"))

    async def _resolve(self, job: Manage) -> list[Row]:
        return (await self._gather(job))[:1]

    async def _list(self, job: Manage) -> list[Row]:
        return (await self._gather(job, SWEEP_TIMEOUT_S))[:MAX_LISTED]

    async def _explain(self, job: Manage) -> list[Row]:
        return await self._gather(job, SWEEP_TIMEOUT_S)

    # ---- pinning ----

    def _is_pin_of(self, pin: Pin, prompt: Prompt) -> bool:
        """Return whether pinning `prompt`, in whole blocks or chunks, gives the pin's prefix."""
        scope = self._pool.scope
        named = scope.named_tokens(len(prompt.tokens), self._unit_tokens(pin.tier))
        pinned = prompt.tokens[: named + scope.lookahead]
        return (
            pin.prompt.salt == prompt.salt
            and pin.prompt.tenant == prompt.tenant
            and _adapter_name(pin.prompt) == _adapter_name(prompt)
            and pin.prompt.tokens == pinned
        )

    def _matching_pins(self, job: Manage) -> tuple[list[Pin], list[Pin]]:
        """Return the selected pins that this worker keeps, and then the other records."""
        model = self._pool.scope.model_name if job.prompt else job.model
        is_served = self._pool.scope.is_of(model)

        def selected(pins: list[Pin]) -> list[Pin]:
            return [
                pin
                for pin in pins
                if pin.is_selected_by(job)
                and (pin.is_of(model) or (is_served and self.pins.is_ours(pin)))
                and (job.prompt is None or self._is_pin_of(pin, job.prompt))
            ]

        others = self.pins.other_records() if job.all_records else []
        return selected(self.pins.all()), selected(others)

    def _pin_rows(self, job: Manage, kept: list[Pin], others: list[Pin]) -> list[Row]:
        """With `all_records`, a row's `record` lets the router match all workers' answers."""
        rows = [self._pin_row(pin) for pin in kept] + [pin.columns() for pin in others]
        if job.all_records:
            for number, (row, pin) in enumerate(zip(rows, kept + others, strict=True)):
                is_kept = number < len(kept)
                can_keep = not is_kept and self.pins.can_stand_in(pin)
                row["record"] = PinRecord(
                    record_id(pin), pin.worker, is_kept, can_keep, pin.created < self._started
                )
        return rows

    async def _list_pins(self, job: Manage) -> list[Row]:
        if job.stand_in_for is not None:
            await self.pins.stand_in_for(job.stand_in_for)
        kept, others = self._matching_pins(job)
        held = await self.pins.held_tokens(kept) + [None] * len(others)
        rows = self._pin_rows(job, kept, others)
        return [row | {"held_tokens": each} for row, each in zip(rows, held, strict=True)]

    async def _pin(self, job: Manage) -> list[Row]:
        assert job.prompt and job.tier
        pin, replaced = await self.pins.add(
            job.prompt, job.tier, job.name, job.ttl, job.prefix_ticket, job.orphans
        )
        return [self._pin_row(pin, held_tokens=self.pins.tokens_of(pin), replaced=replaced)]

    async def _unpin(self, job: Manage) -> list[Row]:
        kept, others = self._matching_pins(job)
        await self.pins.remove(kept + others)
        return self._pin_rows(job, kept, others)

    # ---- retaining ----

    async def _retain(self, job: Manage) -> list[Row]:
        """Retain what the tiers hold of the prompt, or release a session. The pool has no part."""
        retention = job.retention
        if retention is None or not (job.prompt or (retention.session and not retention.seconds)):
            raise UsageError("retain needs a retention and a prompt, or else a session to release")
        wish = Wish.of(retention)
        with contextlib.suppress(TimeoutError):  # A request that has just ended may be unwritten.
            await asyncio.wait_for(self._cache.flush(), _FLUSH_TIMEOUT_S)

        def retain(store: Store) -> None:
            form, scope = self._cache.form, self._pool.scope
            view = TierView(store, form)
            if job.prompt:
                view.retain(wish, form.chains(job.prompt.scope(scope), job.prompt.tokens), form)
            else:
                view.release(job, scope.model, form)

        for tier in map(self._cache.tiers.get, self._tiers(job)):
            if tier is not None and not tier.is_backing_off:
                with contextlib.suppress(TierFailed):
                    await tier.call(LOOKUP_TIMEOUT_S, retain)
        return await self._lookup(job)

    # ---- changing ----

    async def _compress(self, job: Manage) -> list[Row]:
        await self._cache.flush()
        rows = []
        for before in await self._lookup(job):
            if before["tier"] == POOL:
                continue
            assert job.prompt
            tier = self._cache.tiers[before["tier"]]
            length = before["tokens"] + self._pool.scope.lookahead
            prefix = replace(job.prompt, tokens=job.prompt.tokens[:length])
            entries = []
            chain = self._cache.form.chain(prefix.scope(self._pool.scope), prefix.tokens)
            for key in keys_of_prefix(self._cache.form, chain):
                entry = await copy_chunk(self._cache, [tier], tier, key, job.codec)
                if entry is not None:
                    entries.append(entry)
            after = {"bytes": sum(entry.size for entry in entries), "codec": codecs_of(entries)}
            rows.append(before | {"bytes_before": before["bytes"]} | after)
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

    async def _clear(self, job: Manage) -> list[Row]:
        for tier in set(self._tiers(job)).difference(OWN_TIERS):
            if not job.prompt:
                await self._cache.tiers[tier].call(SWEEP_TIMEOUT_S, _scan_if_local)
        return await self._remove(job)

    async def _remove(self, job: Manage) -> list[Row]:
        await self._cache.flush()
        rows = []
        for tier in self._tiers(job):
            rows += await self._on_tree(tier, job, SWEEP_TIMEOUT_S)
        return rows


def _scan_if_local(store: Store) -> None:
    """Files may have been copied into a local folder, which is cheap to list."""
    if store.sees_all_writers:
        scan(store, even_if_early=True)


def _adapter_name(prompt: Prompt) -> str | None:
    """A pin can still be found by its prompt after its adapter has been retrained."""
    return None if prompt.adapter is None else prompt.adapter.name
