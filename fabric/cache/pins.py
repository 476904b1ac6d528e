"""Pins: prefixes that eviction spares, and that come back after a restart."""

import asyncio
import contextlib
import hashlib
import logging
import time

import msgspec

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.sizes import format_size
from kvfabric.cache.cache import WRITE_TIMEOUT_S, Cache
from kvfabric.cache.catalog import Chain
from kvfabric.cache.copying import ensure_stored, executor_named
from kvfabric.cache.executor import TierExecutor
from kvfabric.cache.options import HOST, OWN_TIERS, state_folder, state_store
from kvfabric.cache.pool import Pool
from kvfabric.cache.store import Pin
from kvfabric.control.messages import Prompt, Ticket
from kvfabric.kv.keys import Key
from kvfabric.scheduler.scheduler import POOL

log = logging.getLogger(__name__)

PINNED_SHARE = 0.5
"""Of a pool or a tier."""
MAX_PINS = 4096


class Pins:
    """A pin in a lasting tier is recorded there. One in the pool or in host memory is recorded in
    the first lasting tier, where it keeps a copy too, or else in the state folder."""

    def __init__(self, worker: str, cache: Cache, pool: Pool) -> None:
        self._worker, self._cache, self._pool = worker, cache, pool
        self._model = pool.scope.root().hex()
        self._shelf = next((g for name, g in cache.executors.items() if name != HOST), None)
        self._held: set[str] = set()
        self._changing = asyncio.Lock()
        if host := cache.executors.get(HOST):
            host.store.pinned = lambda: {
                k for pin in self.all() if pin.tier == HOST for k in pin.keys
            }

    def _shelf_for(self, tier: str) -> TierExecutor:
        if tier not in OWN_TIERS:
            return self._cache.executors[tier]
        self._shelf = self._shelf or TierExecutor(state_store())
        return self._shelf

    def all(self) -> list[Pin]:
        executors = {*self._cache.executors.values(), self._shelf}
        pins = (pin for executor in executors if executor for pin in executor.store.live_pins())
        return [
            pin for pin in pins if pin.model == self._model and pin.worker in ("", self._worker)
        ]

    def pool_keys(self, pins: list[Pin] | None = None) -> set[Key]:
        chains = (self._blocks(pin.prompt) for pin in pins or self.all() if pin.tier == POOL)
        return {key for chain in chains for key in chain.keys}

    def _blocks(self, prompt: Prompt) -> Chain:
        return Chain(prompt.scope(self._pool.scope), prompt.tokens, self._pool.block_tokens)

    async def run(self) -> None:
        await self._cache.listed.wait()
        if not self._shelf and state_folder().is_dir():
            with contextlib.suppress(UsageError):
                await self._cache.refresh(self._shelf_for(POOL))
        for pin in (pin for pin in self.all() if pin.worker):
            try:
                async with self._changing:
                    self._check_room(pin)
                    await self._fill(pin, None)
                log.info("restored the pin %r in the %s", pin.name, pin.tier)
            except KVFabricError as error:
                log.warning("cannot restore the pin %r: %s", pin.name, error)
        while True:
            await asyncio.sleep(0.5)
            if self._held and not self._changing.locked():
                self._release_others()

    def _release_others(self) -> None:
        for hold in self._held - {_hold_of(pin) for pin in self.all()}:
            self._held.remove(hold)
            self._pool.release(hold)

    async def add(
        self, prompt: Prompt, tier: str, name: str | None, ttl: float | None, fetch: Ticket | None
    ) -> Pin:
        if tier != POOL:
            executor_named(self._cache, tier)
        size = self._pool.block_tokens if tier == POOL else self._cache.form.chunk_tokens
        if not (length := len(prompt.tokens) // size * size):
            raise UsageError(
                f"the {tier} keeps whole pieces of {size} tokens, "
                f"and the prompt has only {len(prompt.tokens)}"
            )
        prompt = msgspec.structs.replace(prompt, tokens=prompt.tokens[:length])
        keys = self._cache.chain(prompt.scope(self._pool.scope), prompt.tokens).keys
        name = name or self._blocks(prompt).hints[-1].hex()[:16]
        worker = self._worker if tier in OWN_TIERS else ""
        pin = Pin(name, tier, worker, self._model, prompt, keys, ttl and time.time() + ttl)
        async with self._changing:
            self._check_room(pin)
            shelf = self._shelf_for(tier)
            replaced = next((each for each in self.all() if _is_namesake(each, pin)), None)
            # Recorded first, so that nothing evicts its head while its tail is on the way.
            await shelf.call(WRITE_TIMEOUT_S, shelf.store.add_pin, pin)
            try:
                await self._fill(pin, fetch)
            except BaseException:
                undo = shelf.store.add_pin if replaced else shelf.store.remove_pin
                await shelf.call(WRITE_TIMEOUT_S, undo, replaced or pin)
                raise
            finally:
                self._release_others()
        return pin

    async def _fill(self, pin: Pin, fetch: Ticket | None) -> None:
        if pin.tier != POOL:
            await ensure_stored(self._cache, self._pool, pin.prompt, pin.tier, None, fetch)
        elif (hold := _hold_of(pin)) not in self._held:
            self._held.add(hold)
            await self._pool.warm(pin.prompt, fetch, hold)

    def _check_room(self, pin: Pin) -> None:
        pins = [p for p in self.all() if p.tier == pin.tier and not _is_namesake(p, pin)] + [pin]
        if len(pins) > MAX_PINS:
            raise UsageError(f"the {pin.tier} has {MAX_PINS} pins already")
        tenant, quota = pin.prompt.tenant, self._cache.options.tenant_quota
        own = [each for each in pins if each.prompt.tenant == tenant]
        for whose, share, chosen in (
            ("", 1.0, pins),
            ("the tenant's ", quota if tenant else 1.0, own),
        ):
            if pin.tier == POOL:
                needed = len(self.pool_keys(chosen)) * self._pool.block_tokens
                most = min(self._pool.total_tokens * PINNED_SHARE * share, self._pool.spare_tokens)
                sizes = f"{needed} tokens, and may have {max(int(most), 0)}"
            else:
                needed = (
                    len({key for each in chosen for key in each.keys})
                    * self._cache.form.chunk_bytes
                )
                most = executor_named(self._cache, pin.tier).store.budget * PINNED_SHARE * share
                sizes = f"{format_size(needed)}, and may have {format_size(most)}"
            if needed > most:
                raise UsageError(
                    f"this pin would starve the {pin.tier}: {whose}pins would hold {sizes}"
                )

    async def remove(self, pins: list[Pin]) -> None:
        async with self._changing:
            for pin in pins:
                shelf = self._shelf_for(pin.tier)
                await shelf.call(WRITE_TIMEOUT_S, shelf.store.remove_pin, pin)
            self._release_others()


def _is_namesake(one: Pin, other: Pin) -> bool:
    return (one.name, one.tier, one.prompt.tenant) == (other.name, other.tier, other.prompt.tenant)


def _hold_of(pin: Pin) -> str:
    return hashlib.sha256(msgspec.msgpack.encode([pin.tier, pin.name, pin.prompt])).hexdigest()
