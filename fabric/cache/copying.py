"""Getting a whole prefix into one tier, in one codec."""

from kvfabric.base.errors import UsageError
from kvfabric.cache.cache import WRITE_TIMEOUT_S, Cache
from kvfabric.cache.codecs import Codec
from kvfabric.cache.executor import TierExecutor, TierFailed
from kvfabric.cache.pool import Pool
from kvfabric.cache.store import Entry, Store
from kvfabric.cache.tier import Bytes
from kvfabric.control.messages import Prompt, Ticket
from kvfabric.kv.keys import Key


def executor_named(cache: Cache, tier: str) -> TierExecutor:
    """Look up a tier that a user has named, or raise a UsageError that lists the choices."""
    if tier not in cache.executors:
        raise UsageError(
            f"there is no tier {tier!r} here. It has: {', '.join(['pool', *cache.executors])}."
        )
    return cache.executors[tier]


def _read_whole(store: Store, key: Key) -> tuple[Entry, list[Bytes]] | None:
    entry = store.open(key)
    if entry is None:
        return None
    layers = [store.read(entry, layer) for layer in range(len(entry.header.layer_bytes))]
    return entry, layers


async def copy_chunk(
    sources: list[TierExecutor], target: TierExecutor, key: Key, codec: Codec | None
) -> Entry | None:
    """Copy a chunk to `target` from the first source that has it, or return None if none has.

    With no `codec`, the chunk keeps the one that it has.
    """
    for source in sources:
        try:
            found = await source.call(WRITE_TIMEOUT_S, _read_whole, source.store, key)
        except TierFailed:
            continue
        if found is None:
            continue
        entry, layers = found
        header = entry.header
        # A chunk that has been lossy must stay marked so, or it would be served as exact.
        if codec is None or header.codec == "int8":
            codec = header.codec
        if source is target and codec == header.codec:
            return entry
        write = target.store.write
        return await target.call(
            WRITE_TIMEOUT_S, write, header.label, header.layout, header.dtype, layers, codec
        )
    return None


async def _copy_prefix(
    cache: Cache, target: TierExecutor, keys: list[Key], codec: Codec | None
) -> list[Entry] | None:
    """Copy chunks to `target` in order. Stop and return None at one that no tier has."""
    others = [executor for executor in cache.executors.values() if executor is not target]
    entries = []
    for key in keys:
        entry = await copy_chunk([target, *others], target, key, codec)
        if entry is None:
            return None
        entries.append(entry)
    return entries


async def ensure_stored(
    cache: Cache, pool: Pool, prompt: Prompt, tier: str, codec: Codec | None, fetch: Ticket | None
) -> list[Entry]:
    """Put all of a prompt's chunks in one tier, fetching or prefilling those that no tier has.

    When it returns, each chunk has just been written to that tier, or read back from it.
    """
    target = executor_named(cache, tier)
    keys = cache.chain(prompt.scope(pool.scope), prompt.tokens).keys
    entries = await _copy_prefix(cache, target, keys, codec)
    if entries is None:
        await pool.warm(prompt, fetch, None)
        await cache.flush()
        entries = await _copy_prefix(cache, target, keys, codec)
    if entries is None:
        raise TierFailed(
            f"the {tier} tier did not take the whole prefix. The worker's log says why."
        )
    return entries
