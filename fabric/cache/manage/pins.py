"""Pins: prefixes that eviction spares, and that come back after a restart or a loss."""

import asyncio
import contextlib
import hashlib
import logging
import random
import secrets
import time
from collections import deque
from itertools import takewhile
from typing import NamedTuple

import msgspec

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.folders import state_folder
from kvfabric.base.sizes import format_size
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.cache import Cache
from kvfabric.cache.format.chunks import Chain, keys_of_prefix
from kvfabric.cache.manage.copying import ensure_stored, tier_named
from kvfabric.cache.manage.pool import ManagedPool
from kvfabric.cache.store.host_store import HOST
from kvfabric.cache.store.opening import OWN_TIERS, state_store
from kvfabric.cache.store.records import Pin
from kvfabric.cache.store.runner import SYNC_TIMEOUT_S, TierRunner
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import Store
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Prompt
from kvfabric.kv.identity.weights import is_private
from kvfabric.kv.keys import Key
from kvfabric.scheduler.scheduler import POOL

log = logging.getLogger(__name__)

TICK_S = 0.5
CHECK_S = 4.0
"""About this often, a worker checks that one more pin is whole, and restores it if it is not."""
PINNED_SHARE = 0.5
"""Pins may fill at most this fraction of a pool or a tier."""
MAX_PINS = 4096
COPIES_SHARE = 0.25
"""A shared tier spares this much of itself for copies of pins in pools and in host memory."""
_MOST_CHUNKS_TO_PROBE = 4096

_Identity = tuple[str, str, str | None]


class _OwnPin(NamedTuple):
    """A pin in this worker's pool or host memory."""

    pin: Pin
    hold: str
    """The pool holds its blocks under this name. It is empty until the pin has been restored."""
    keys: list[Key]
    """Its blocks in the pool, or its chunks in host memory."""


class Pins:
    """One worker's pins, which it records and restores. It belongs to the cache's event loop.

    A pin's registry is the store that holds its record. A shared tier is the registry of its own
    pins. Pins in the pool or in host memory live here, and need a record only for a restart. Theirs
    is the first shared tier, which keeps a copy of their KV too, or else the state folder.

    While a pin's worker is away, the router has another stand in for it. The record stays as it is,
    so the pin goes back if that worker returns, and outlasts any number of changing ids if not.
    """

    def __init__(self, worker: str, role: str, cache: Cache, pool: ManagedPool) -> None:
        self._worker = worker
        self._role = role
        self._cache = cache
        self._pool = pool
        self._shared = [tier for tier in cache.tiers.values() if tier.is_shared]
        self._own_registry = self._shared[0] if self._shared else None
        self._own: dict[_Identity, _OwnPin] = {}
        self._seen: set[_Identity] = set()
        """These own pins are not taken from the registry, since we have decided on them."""
        self._models = {self._model}
        """The names of all the weights that the engine has had since its start."""
        self._changing = asyncio.Lock()
        self._name_in_host = secrets.token_hex(8)
        self._unchecked: deque[Pin] = deque()
        self._turn = random.randrange(1 << 20)
        """Each worker begins its round of checks at another pin."""
        self._losses: list[tuple[str, int] | None] = []

    @property
    def _model(self) -> str:
        """Names the weights that the engine has now. Pins of other weights do not count."""
        return self._pool.scope.root().hex()

    def _registry_for(self, tier: str) -> TierRunner:
        if tier not in OWN_TIERS:
            return self._cache.tiers[tier]
        self._own_registry = self._own_registry or TierRunner(state_store())
        return self._own_registry

    def _recorded(self, registry: TierRunner, worker: str) -> list[Pin]:
        pins = registry.live_pins()
        return [pin for pin in pins if pin.worker == worker and pin.model in self._models]

    def all(self) -> list[Pin]:
        """Return the unexpired pins for this model: this worker's own, and the shared tiers'.

        Those of its earlier weights are among them, so that a user can still remove them.
        """
        self._models.add(self._model)
        own = [each.pin for each in self._own.values() if not each.pin.has_expired]
        return own + [pin for registry in self._shared for pin in self._recorded(registry, "")]

    @property
    def _registries(self) -> list[TierRunner]:
        return self._shared or list(filter(None, [self._own_registry]))

    def other_records(self) -> list[Pin]:
        """Return the recorded pins that are not among `all`: of other workers, or other weights."""
        kept = {pin.identity for pin in self.all()}
        recorded = (pin for each in self._registries for pin in each.live_pins())
        return [pin for pin in recorded if pin.identity not in kept]

    def is_ours(self, pin: Pin) -> bool:
        """Tell whether a pin is for weights that the engine has, or has had."""
        return pin.model in self._models

    def pool_keys(self) -> set[Key]:
        """Return the keys of the blocks that pins keep in the pool."""
        return set().union(*(each.keys for each in self._own.values() if each.pin.tier == POOL))

    def _keys_of(self, pin: Pin) -> list[Key]:
        if pin.tier != POOL:
            return pin.keys
        own = self._own.get(_identity(pin))
        return own.keys if own and own.pin is pin else self._blocks(pin.prompt).keys

    def _chunk_keys(self, prompt: Prompt) -> list[Key]:
        chain = self._cache.form.chain(prompt.scope(self._pool.scope), prompt.tokens)
        return keys_of_prefix(self._cache.form, chain)

    def tokens_of(self, pin: Pin) -> int:
        """Count the tokens whose KV a pin keeps. Its prompt also has a drafter's lookahead."""
        return len(pin.prompt.tokens) - self._pool.scope.lookahead

    def _blocks(self, prompt: Prompt) -> Chain:
        return Chain(prompt.scope(self._pool.scope), prompt.tokens, self._pool.facts.block_tokens)

    async def catch_up(self) -> None:
        """Learn of the pins that other workers have made or removed, if their tiers answer."""
        if not self._shared and state_folder().is_dir():
            with contextlib.suppress(KVFabricError):
                await self._registry_for(POOL).call(SYNC_TIMEOUT_S, scan)
        for tier in self._shared:
            await tier.until_pins_are_known()

    async def held_tokens(self, pins: list[Pin]) -> list[int]:
        """Count how much of each pin its tier holds now. For very many, go by the index alone."""
        asks_tiers = sum(len(pin.keys) for pin in pins) <= _MOST_CHUNKS_TO_PROBE
        return [await self._held_tokens(pin, asks_tier=asks_tiers) for pin in pins]

    async def _held_tokens(self, pin: Pin, *, asks_tier: bool) -> int:
        if pin.tier == POOL:
            return await self._pool.held(self._keys_of(pin)) * self._pool.facts.block_tokens

        def count(store: Store) -> int:
            names = store.names_of(pin.keys)
            if asks_tier:
                return len(store.held(names))
            return len(list(takewhile(store.index.entries(names).__contains__, names)))

        tier = self._cache.tiers.get(pin.tier)
        if tier is not None and not tier.is_backing_off:
            with contextlib.suppress(TierFailed):
                chunks = await tier.call(SYNC_TIMEOUT_S, count)
                if self._cache.form.checkpointed:  # It resumes only at its checkpoint.
                    return self.tokens_of(pin) if chunks == len(pin.keys) else 0
                return chunks * self._cache.form.chunk_tokens
        return 0

    # ---- adding and removing ----

    async def add(
        self,
        prompt: Prompt,
        tier: str,
        name: str | None,
        ttl: float | None,
        fetch: Ticket | None,
        orphans: list[str],
    ) -> tuple[Pin, bool]:
        """Pin a prompt's whole blocks or chunks, and return once the tier holds their KV.

        It replaces the tenant's pin of that name in that tier, and also returns whether there was
        one. If it fails, the pins stay as they were. `fetch` names a peer to copy the KV from.
        `orphans` are the ids of records that no worker keeps, which it may replace too.
        """
        size = self._pool.facts.block_tokens if tier == POOL else self._cache.form.chunk_tokens
        units = "blocks" if tier == POOL else "chunks"
        length = self._pool.scope.named_tokens(len(prompt.tokens), size)
        if not length:
            raise UsageError(
                f"the {tier} keeps whole {units} of {size} tokens, "
                f"and the prompt has only {len(prompt.tokens)}"
            )
        if tier not in OWN_TIERS and is_private(self._pool.scope.revision):
            raise UsageError(
                f"its weights have no name, so no later worker could use or remove a pin in the "
                f"{tier}. Pin in the pool or in host memory, or set KVFABRIC_WEIGHTS_REVISION"
            )
        length += self._pool.scope.lookahead
        prompt = msgspec.structs.replace(prompt, tokens=prompt.tokens[:length])
        keys = self._chunk_keys(prompt)
        name = name or self._blocks(prompt).hints[-1].hex()[:16]
        worker = self._worker if tier in OWN_TIERS else ""
        expires = ttl and time.time() + ttl
        about = self._role, self._pool.scope.model_name, self._cache.form.chunk_bytes
        pin = Pin(name, tier, worker, self._model, prompt, keys, expires, 0.0, *about)
        async with self._changing:
            self._check_room(pin)
            records = filter(self.can_stand_in, self.other_records() if orphans else [])
            earlier = self.all() + [each for each in records if record_id(each) in orphans]
            replaced = next((each for each in earlier if _identity(each) == _identity(pin)), None)
            # Record it first, so that nothing evicts its head while its tail is on the way.
            await self._record(pin)
            try:
                await self._fill(pin, fetch)
            except BaseException:
                is_overwritten = replaced is not None and replaced.identity == pin.identity
                await (self._record(replaced) if replaced and is_overwritten else self._erase(pin))
                if (kept := self._own.get(_identity(pin))) is not None:
                    self._spare_in_host(kept.pin, is_spared=True)
                raise
            if replaced is not None and replaced.identity != pin.identity:
                await self._erase(replaced)
                self._spare_in_host(pin, is_spared=True)  # The host tier knows both as one.
        return pin, replaced is not None

    async def remove(self, pins: list[Pin]) -> None:
        """End pins. Their KV stays cached until it is evicted."""
        async with self._changing:
            for pin in pins:
                await self._erase(pin)
                own = self._own.get(_identity(pin))
                if own is not None and own.pin.identity == pin.identity:
                    self._release(_identity(pin))

    def _check_room(self, pin: Pin) -> None:
        """Refuse a pin that would take its tier's pins, or its tenant's, past their limit."""
        pool = self._pool.facts
        if pin.tier != POOL:
            tier_named(self._cache, pin.tier)
        # Other models' pins take a shared tier's room too.
        known = self.all() if pin.worker else self._registry_for(pin.tier).live_pins()
        if pin.tier == HOST:  # And so do other workers' in the memory that they share.
            known = self._cache.tiers[HOST].live_pins() + known
        by_version = {(_identity(each), each.model): each for each in known}
        by_version[_identity(pin), pin.model] = pin
        pins = [each for each in by_version.values() if each.tier == pin.tier]
        if len(pins) > MAX_PINS:
            raise UsageError(f"the {pin.tier} has {MAX_PINS} pins already")
        tenant = pin.prompt.tenant
        tenants_pins = [each for each in pins if each.prompt.tenant == tenant]
        quota = self._cache.options.tenant_quota if tenant else 1.0
        limits = ("pins", pins, 1.0), ("the tenant's pins", tenants_pins, quota)
        for subject, some, share in limits:
            if pin.tier == POOL:
                blocks = len(set().union(*map(self._keys_of, some)))
                needed = blocks * pool.block_tokens + len(some) * pool.checkpoint_tokens
                limit = min(pool.total_tokens * PINNED_SHARE * share, pool.spare_tokens)
                sizes = f"{needed} tokens, and may have {max(int(limit), 0)}"
            else:
                needed = self._bytes_of(some)
                limit = self._cache.tiers[pin.tier].budget * PINNED_SHARE * share
                sizes = f"{format_size(needed)}, and may have {format_size(limit)}"
            if needed > limit:
                why = f"{subject} would hold {sizes}"
                raise UsageError(f"this pin would starve the {pin.tier}: {why}")

    def _has_room_for_copy(self, pin: Pin, registry: TierRunner) -> bool:
        """Tell whether the tier that records a worker's own pin may also spare a copy of its KV."""
        copies = [each for each in registry.live_pins() if each.worker]
        return self._bytes_of([*copies, pin]) <= registry.budget * COPIES_SHARE

    def _bytes_of(self, pins: list[Pin]) -> int:
        """Count the chunks that those pins keep, each once, and at its own model's size."""
        sizes: dict[Key, int] = {}
        for pin in pins:
            sizes |= dict.fromkeys(pin.keys, pin.chunk_bytes or self._cache.form.chunk_bytes)
        return sum(sizes.values())

    def _spare_in_host(self, pin: Pin, *, is_spared: bool) -> None:
        """Tell the host tier of a pin there. Another of its workers may be keeping the same."""
        if pin.tier == HOST and self._cache.host:
            change = self._cache.host.add_pin if is_spared else self._cache.host.remove_pin
            change(msgspec.structs.replace(pin, worker=self._name_in_host))

    async def _record(self, pin: Pin) -> None:
        self._seen.add(_identity(pin))
        registry = self._registry_for(pin.tier)
        is_copy = registry.name != pin.tier
        # After a restart, weights without a name have another one.
        if not (is_copy and is_private(self._pool.scope.revision)):
            record = pin
            if is_copy and not self._has_room_for_copy(pin, registry):
                record = msgspec.structs.replace(pin, keys=[])
            await registry.call(SYNC_TIMEOUT_S, Store.add_pin, record)
        self._spare_in_host(pin, is_spared=True)

    async def _erase(self, pin: Pin) -> None:
        others = [each for each in self._registries if each.has_pin(pin)]
        for tier in dict.fromkeys([self._registry_for(pin.tier), *others]):
            await tier.call(SYNC_TIMEOUT_S, Store.remove_pin, pin)
        self._spare_in_host(pin, is_spared=False)

    async def _fill(self, pin: Pin, fetch: Ticket | None) -> None:
        """Get the pin's KV into its tier. Only then does an own pin replace its predecessor."""
        hold = secrets.token_hex(12)
        if pin.tier == POOL:
            await self._pool.warm(pin.prompt, fetch, hold)
        else:
            await ensure_stored(self._cache, self._pool, pin.prompt, pin.tier, None, fetch)
        if pin.worker:
            keys = self._keys_of(pin)
            self._release(_identity(pin))
            self._own[_identity(pin)] = _OwnPin(pin, hold, keys)

    def _release(self, identity: _Identity) -> None:
        own = self._own.pop(identity, None)
        if own is not None:
            self._pool.release(own.hold)

    # ---- standing in for other workers ----

    def can_stand_in(self, pin: Pin) -> bool:
        """Tell whether this worker could keep another's pin, beside those that it has."""
        return (
            pin.worker not in ("", self._worker)
            and pin.model == self._model
            and pin.role in ("", self._role)
            and pin.tier in (POOL, *self._cache.tiers)
            and _identity(pin) not in self._own
        )

    async def stand_in_for(self, record_ids: list[str]) -> None:
        """Keep those of other workers' pins, and let go of any others. `run` then fills them."""
        wanted = set(record_ids)
        async with self._changing:
            for own in list(self._own.values()):
                if own.pin.worker != self._worker and record_id(own.pin) not in wanted:
                    self._let_go(own.pin)
            self._adopt_own_pins()
            for record in self.other_records():
                if record_id(record) in wanted and self.can_stand_in(record):
                    log.info("keeping the pin %r while %s is away", record.name, record.worker)
                    self._adopt(record)

    def _let_go(self, pin: Pin) -> None:
        """Stop keeping a pin, and leave its record alone."""
        self._spare_in_host(pin, is_spared=False)
        self._release(_identity(pin))

    def close(self) -> None:
        """Let go of the worker's own pins, since it has gone. Their records wait for its return."""
        for own in list(self._own.values()):
            self._let_go(own.pin)
        if self._own_registry is not None and not self._shared:
            self._own_registry.close()

    # ---- keeping them whole ----

    async def run(self) -> None:
        """Restore this worker's pins, end those that expire, and mend losses, until cancelled."""
        await self.catch_up()
        next_check = time.monotonic() + CHECK_S
        while True:
            async with self._changing:
                await self._release_ended()
                self._adopt_own_pins()
                has_lost = self._any_tier_was_emptied()
            if has_lost:
                self._unchecked = deque(self.all())
                # The workers of a shared tier would otherwise all prefill the same pin.
                random.shuffle(self._unchecked)
            while self._unchecked:
                await self._check(self._unchecked.popleft())
            if time.monotonic() > next_check:
                await self._check_next()
                next_check = time.monotonic() + CHECK_S * random.uniform(0.5, 1.5)
            await asyncio.sleep(TICK_S)

    async def _release_ended(self) -> None:
        model = self._model
        for own in list(self._own.values()):
            if own.pin.model != model and own.pin.worker == self._worker:
                log.warning("the pin %r has ended with the weights or a reset", own.pin.name)
                with contextlib.suppress(TierFailed):
                    await self._erase(own.pin)
            if own.pin.model != model or own.pin.has_expired:
                self._let_go(own.pin)

    def _adopt_own_pins(self) -> None:
        """Take on the pins that this worker had recorded before it restarted."""
        recorded = self._recorded(self._own_registry, self._worker) if self._own_registry else []
        for record in recorded:
            if _identity(record) not in self._seen and record.model == self._model:
                self._seen.add(_identity(record))
                self._adopt(record)

    def _adopt(self, record: Pin) -> None:
        if _identity(record) in self._own:  # Its own pin goes before one that it stands in for.
            self._let_go(self._own[_identity(record)].pin)
        keys, chunk_bytes = self._chunk_keys(record.prompt), self._cache.form.chunk_bytes
        pin = msgspec.structs.replace(record, keys=keys, chunk_bytes=chunk_bytes)
        self._own[_identity(pin)] = _OwnPin(pin, "", self._keys_of(pin))
        self._unchecked.append(pin)

    def _any_tier_was_emptied(self) -> bool:
        earlier, self._losses = self._losses, [tier.losses for tier in self._shared]
        return any(old and old != new for old, new in zip(earlier, self._losses, strict=False))

    async def _check_next(self) -> None:
        pins = sorted(self.all(), key=lambda pin: str(_identity(pin)))
        if pins:
            self._turn += 1
            await self._check(pins[self._turn % len(pins)])

    async def _check(self, pin: Pin) -> None:
        """Restore what a pin's tier lacks of it, or else say in the log why that fails."""
        tiers = self._cache.tiers
        if pin.tier in tiers and tiers[pin.tier].is_backing_off:
            return
        async with self._changing:
            if pin.model != self._model or pin not in self.all():
                return
            if pin.worker and self._registry_for(pin.tier).was_unpinned(pin):
                return self._let_go(pin)  # as by a command that has asked no router
            held = await self._held_tokens(pin, asks_tier=True)
            own = self._own.get(_identity(pin))
            is_new = own is not None and not own.hold
            try:
                if is_new or held < self.tokens_of(pin):
                    await self._restore(pin, held, is_new=is_new)
                registry = self._registry_for(pin.tier)
                if not registry.is_backing_off:
                    await registry.call(SYNC_TIMEOUT_S, Store.check_pin, pin)
            except KVFabricError as error:
                log.warning("cannot restore the pin %r in the %s: %s", pin.name, pin.tier, error)

    async def _restore(self, pin: Pin, held: int, *, is_new: bool) -> None:
        if not is_new:
            message = "the %s has only %d of the %d tokens of the pin %r"
            log.warning(message, pin.tier, held, self.tokens_of(pin), pin.name)
        self._check_room(pin)
        self._spare_in_host(pin, is_spared=True)
        await self._fill(pin, None)
        log.info("restored the pin %r in the %s", pin.name, pin.tier)


def record_id(pin: Pin) -> str:
    """Return what all workers call a pin's record when they speak of it to a router."""
    return hashlib.sha256(pin.identity).hexdigest()[:32]


def _identity(pin: Pin) -> _Identity:
    return pin.name, pin.tier, pin.prompt.tenant
