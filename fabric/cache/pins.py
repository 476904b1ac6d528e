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
"""Pins may fill at most this fraction of a pool or a tier."""
MAX_PINS = 4096


class Pins:
    """One worker's pins, which it records and restores. It belongs to the cache's event loop.

    A pin's registry is the store that holds its record. A persistent tier is the registry of its
    own pins. For pins in the pool or in host memory it is the first persistent tier, which keeps a
    copy of their KV too, or the state folder if there is no such tier.
    """

    def __init__(self, worker: str, cache: Cache, pool: Pool) -> None:
        self._worker = worker
        self._cache = cache
        self._pool = pool
        persistent = [executor for executor in cache.executors.values() if executor.name != HOST]
        self._own_registry = persistent[0] if persistent else None
        self._holds: set[str] = set()
        """The pool holds the blocks of pinned prefixes under these names."""
        self._changing = asyncio.Lock()
        if HOST in cache.executors:
            cache.executors[HOST].store.pinned = self._host_keys

    @property
    def _model(self) -> str:
        """This names the weights that the engine has now. Pins of other weights do not count."""
        return self._pool.scope.root().hex()

    def _host_keys(self) -> set[Key]:
        """Return the chunks that the host tier must keep. Its own threads call this too."""
        return _chunk_keys([pin for pin in self.all() if pin.tier == HOST])

    def _registry_for(self, tier: str) -> TierExecutor:
        if tier not in OWN_TIERS:
            return self._cache.executors[tier]
        self._own_registry = self._own_registry or TierExecutor(state_store())
        return self._own_registry

    def all(self) -> list[Pin]:
        """Return the unexpired pins for this model: this worker's own, and the shared tiers'."""
        registries = set(self._cache.executors.values())
        if self._own_registry is not None:
            registries.add(self._own_registry)
        pins = []
        for registry in registries:
            for pin in registry.store.live_pins():
                if pin.model == self._model and pin.worker in ("", self._worker):
                    pins.append(pin)
        return pins

    def pool_keys(self, pins: list[Pin] | None = None) -> set[Key]:
        """Return the keys of the blocks that these pins, or else all pins, keep in the pool."""
        keys: set[Key] = set()
        for pin in pins or self.all():
            if pin.tier == POOL:
                keys.update(self._blocks(pin.prompt).keys)
        return keys

    def _blocks(self, prompt: Prompt) -> Chain:
        return Chain(prompt.scope(self._pool.scope), prompt.tokens, self._pool.block_tokens)

    async def run(self) -> None:
        """Restore this worker's pins after a restart, then release expired ones until cancelled."""
        await self._cache.listed.wait()
        if not self._own_registry and state_folder().is_dir():
            with contextlib.suppress(UsageError):
                await self._cache.refresh(self._registry_for(POOL))
        own_pins = [pin for pin in self.all() if pin.worker]
        for pin in own_pins:
            try:
                async with self._changing:
                    self._check_room(pin)
                    await self._fill(pin, None)
                log.info("restored the pin %r in the %s", pin.name, pin.tier)
            except KVFabricError as error:
                log.warning("cannot restore the pin %r: %s", pin.name, error)
        while True:
            await asyncio.sleep(0.5)
            if self._holds and not self._changing.locked():
                self._release_stale_holds()

    def _release_stale_holds(self) -> None:
        """Let the pool reuse the blocks of pins that have expired or been removed."""
        for hold in self._holds - {_hold_name(pin) for pin in self.all()}:
            self._holds.remove(hold)
            self._pool.release(hold)

    async def add(
        self, prompt: Prompt, tier: str, name: str | None, ttl: float | None, fetch: Ticket | None
    ) -> Pin:
        """Pin a prompt's whole blocks or chunks, and return once the tier holds their KV.

        It replaces the tenant's pin of that name in that tier. If it fails, the pins stay as they
        were. `fetch` names a peer to copy the KV from, and `ttl` is in seconds.
        """
        if tier != POOL:
            executor_named(self._cache, tier)
        size = self._pool.block_tokens if tier == POOL else self._cache.form.chunk_tokens
        length = len(prompt.tokens) // size * size
        if not length:
            raise UsageError(
                f"the {tier} keeps whole pieces of {size} tokens, "
                f"and the prompt has only {len(prompt.tokens)}"
            )
        prompt = msgspec.structs.replace(prompt, tokens=prompt.tokens[:length])
        keys = self._cache.chain(prompt.scope(self._pool.scope), prompt.tokens).keys
        name = name or self._blocks(prompt).hints[-1].hex()[:16]
        worker = self._worker if tier in OWN_TIERS else ""
        expires = ttl and time.time() + ttl
        pin = Pin(name, tier, worker, self._model, prompt, keys, expires)
        async with self._changing:
            self._check_room(pin)
            registry = self._registry_for(tier)
            replaced = next((each for each in self.all() if _has_same_identity(each, pin)), None)
            # Record it first, so that nothing evicts its head while its tail is on the way.
            await registry.call(WRITE_TIMEOUT_S, registry.store.add_pin, pin)
            try:
                await self._fill(pin, fetch)
            except BaseException:
                undo = registry.store.add_pin if replaced else registry.store.remove_pin
                await registry.call(WRITE_TIMEOUT_S, undo, replaced or pin)
                raise
            finally:
                self._release_stale_holds()
        return pin

    async def _fill(self, pin: Pin, fetch: Ticket | None) -> None:
        """Get the pin's KV into its tier."""
        if pin.tier != POOL:
            await ensure_stored(self._cache, self._pool, pin.prompt, pin.tier, None, fetch)
            return
        hold = _hold_name(pin)
        if hold not in self._holds:
            self._holds.add(hold)
            await self._pool.warm(pin.prompt, fetch, hold)

    def _check_room(self, pin: Pin) -> None:
        """Refuse a pin that would take the tier's pins, or its tenant's, past their limit."""
        in_tier = [other for other in self.all() if other.tier == pin.tier]
        pins = [other for other in in_tier if not _has_same_identity(other, pin)]
        pins.append(pin)
        if len(pins) > MAX_PINS:
            raise UsageError(f"the {pin.tier} has {MAX_PINS} pins already")
        self._check_share(pin.tier, pins, 1.0, "pins")
        tenant = pin.prompt.tenant
        tenant_pins = [other for other in pins if other.prompt.tenant == tenant]
        quota = self._cache.options.tenant_quota if tenant else 1.0
        self._check_share(pin.tier, tenant_pins, quota, "the tenant's pins")

    def _check_share(self, tier: str, pins: list[Pin], share: float, subject: str) -> None:
        if tier == POOL:
            needed = len(self.pool_keys(pins)) * self._pool.block_tokens
            limit = min(self._pool.total_tokens * PINNED_SHARE * share, self._pool.spare_tokens)
            sizes = f"{needed} tokens, and may have {max(int(limit), 0)}"
        else:
            needed = len(_chunk_keys(pins)) * self._cache.form.chunk_bytes
            limit = executor_named(self._cache, tier).store.budget * PINNED_SHARE * share
            sizes = f"{format_size(needed)}, and may have {format_size(limit)}"
        if needed > limit:
            raise UsageError(f"this pin would starve the {tier}: {subject} would hold {sizes}")

    async def remove(self, pins: list[Pin]) -> None:
        """Delete the pins' records. Their KV stays cached until it is evicted."""
        async with self._changing:
            for pin in pins:
                registry = self._registry_for(pin.tier)
                await registry.call(WRITE_TIMEOUT_S, registry.store.remove_pin, pin)
            self._release_stale_holds()


def _chunk_keys(pins: list[Pin]) -> set[Key]:
    keys: set[Key] = set()
    for pin in pins:
        keys.update(pin.keys)
    return keys


def _has_same_identity(one: Pin, other: Pin) -> bool:
    return (one.name, one.tier, one.prompt.tenant) == (other.name, other.tier, other.prompt.tenant)


def _hold_name(pin: Pin) -> str:
    return hashlib.sha256(msgspec.msgpack.encode([pin.tier, pin.name, pin.prompt])).hexdigest()
