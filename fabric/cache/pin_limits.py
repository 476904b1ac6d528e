"""How much of a pool or a tier pins may take."""

from collections.abc import Callable, Iterable

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import format_size
from kvfabric.cache.cache import Cache
from kvfabric.cache.directory import Pin
from kvfabric.cache.pool import Pool
from kvfabric.cache.store import Store
from kvfabric.kv.keys import Key
from kvfabric.scheduler.scheduler import POOL

PINNED_SHARE = 0.5
"""Pins may fill at most this fraction of a pool or a tier."""
MAX_PINS = 4096
COPIES_SHARE = 0.25
"""A shared tier spares this much of itself for copies of pins in pools and in host memory."""


def has_room_for_copy(pin: Pin, registry: Store, chunk_bytes: int) -> bool:
    """Tell whether the store that records a worker's own pin may also spare a copy of its KV."""
    copies = [each.keys for each in registry.directory.live_pins() if each.worker]
    return len(set(pin.keys).union(*copies)) * chunk_bytes <= registry.budget * COPIES_SHARE


def check_room(
    pin: Pin, others: list[Pin], cache: Cache, pool: Pool, keys_of: Callable[[Pin], Iterable[Key]]
) -> None:
    """Refuse a pin that would take its tier's pins, or its tenant's, past their limit.

    `others` are the pins that stay in that tier, and `keys_of` gives a pin's blocks or chunks.
    """
    pins = [*others, pin]
    if len(pins) > MAX_PINS:
        raise UsageError(f"the {pin.tier} has {MAX_PINS} pins already")
    tenant = pin.prompt.tenant
    tenants_pins = [each for each in pins if each.prompt.tenant == tenant]
    quota = cache.options.tenant_quota if tenant else 1.0
    for subject, some, share in (("pins", pins, 1.0), ("the tenant's pins", tenants_pins, quota)):
        pieces = len(set().union(*map(keys_of, some)))
        if pin.tier == POOL:
            needed = pieces * pool.block_tokens + len(some) * pool.checkpoint_tokens
            limit = min(pool.total_tokens * PINNED_SHARE * share, pool.spare_tokens)
            sizes = f"{needed} tokens, and may have {max(int(limit), 0)}"
        else:
            needed = pieces * cache.form.chunk_bytes
            limit = cache.executors[pin.tier].store.budget * PINNED_SHARE * share
            sizes = f"{format_size(needed)}, and may have {format_size(limit)}"
        if needed > limit:
            raise UsageError(f"this pin would starve the {pin.tier}: {subject} would hold {sizes}")
