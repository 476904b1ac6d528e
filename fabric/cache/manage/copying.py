"""Getting a whole prefix into one tier, in one codec."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from msgspec.structs import replace

from kvfabric.base.errors import UsageError
from kvfabric.cache.backends.tier import TierFailed
from kvfabric.cache.cache import Cache
from kvfabric.cache.format.chunks import Content, keys_of_prefix
from kvfabric.cache.format.codecs import Codec
from kvfabric.cache.format.sealing import Header
from kvfabric.cache.manage.pool import ManagedPool
from kvfabric.cache.save import WRITE_TIMEOUT_S
from kvfabric.cache.slab import Slot
from kvfabric.cache.store.index import Entry
from kvfabric.cache.store.runner import TierRunner
from kvfabric.cache.store.store import Filled, Store
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Prompt
from kvfabric.kv.keys import Key


def tier_named(cache: Cache, tier: str) -> TierRunner:
    """Look up a tier that a user has named, or raise a UsageError that lists the choices."""
    if tier not in cache.tiers:
        raise UsageError(
            f"there is no tier {tier!r} here. It has: {', '.join(['pool', *cache.tiers])}."
        )
    return cache.tiers[tier]


def _read_whole(store: Store, key: Key, slot: Slot) -> tuple[Entry, Header] | None:
    for entry in store.held(store.names_of([key])):
        return entry, store.read(entry, slot.data)
    return None


@contextlib.asynccontextmanager
async def _slot_for(cache: Cache, source: TierRunner) -> AsyncIterator[Slot]:
    async with contextlib.AsyncExitStack() as permit:
        try:
            async with asyncio.timeout(WRITE_TIMEOUT_S):
                await permit.enter_async_context(source.read_permits)
            (slot,) = await cache.slab.take(1, cache.form.chunk_bytes)
        except OSError as error:  # That includes a timeout, and a lack of memory.
            raise source.failure(error) from error
        yield slot


async def copy_chunk(
    cache: Cache, sources: list[TierRunner], target: TierRunner, key: Key, codec: Codec | None
) -> Entry | None:
    """Copy a chunk to `target` from the first source that has it, or return None if none has.

    With no `codec`, the chunk keeps the one that it has.
    """
    for source in sources:
        async with _slot_for(cache, source) as slot:
            try:
                reading = source.begin_read(_read_whole, key, slot)
                found = await source.result_of(reading, WRITE_TIMEOUT_S)
            except TierFailed:
                continue
            if found is None:
                continue
            entry, header = found
            # A chunk that has been lossy must stay marked so, or it would be served as exact.
            # A checkpoint has no tokens of its own, and is never made lossy.
            is_kept_exact = codec == "int8" and not header.label.tokens
            if codec is None or header.codec == "int8" or is_kept_exact:
                codec = header.codec
            if source is target and codec == header.codec:
                return entry
            writing = target.begin_write(_write, header, slot, codec)
            return await target.result_of(writing, WRITE_TIMEOUT_S)
    return None


def _write(store: Store, header: Header, slot: Slot, codec: Codec) -> Entry:
    # With its old date, another host would take the copy for an entry that has since been cleared.
    label = replace(header.label, created=time.time())
    chunk = Filled(label, Content(header.dtype, header.layer_bytes), slot)
    return store.write_slot(chunk, header.layout, codec)


async def _copy_prefix(
    cache: Cache, target: TierRunner, keys: list[Key], codec: Codec | None
) -> int:
    """Copy chunks to `target` in order, up to one that no tier has. Return how many it has now."""
    others = [each for each in cache.tiers.values() if each is not target]
    for count, key in enumerate(keys):
        if await copy_chunk(cache, [target, *others], target, key, codec) is None:
            return count
    return len(keys)


async def ensure_stored(
    cache: Cache,
    pool: ManagedPool,
    prompt: Prompt,
    tier: str,
    codec: Codec | None,
    fetch: Ticket | None,
) -> None:
    """Put all of a prompt's chunks in one tier, fetching or prefilling those that no tier has.

    When it returns, each chunk has just been written to that tier, or read back from it.
    """
    target = tier_named(cache, tier)
    keys = keys_of_prefix(cache.form, cache.form.chain(prompt.scope(pool.scope), prompt.tokens))
    stored = await _copy_prefix(cache, target, keys, codec)
    while stored < len(keys):
        # A save does not wait long for a slow tier, so a long prompt may take several.
        await pool.warm(prompt, fetch, None)
        fetch = None
        await cache.flush()
        more = await _copy_prefix(cache, target, keys[stored:], codec)
        if not more:
            raise TierFailed(
                f"the {tier} tier did not take the whole prefix. The worker's log says why."
            )
        stored += more
    target.wake()
