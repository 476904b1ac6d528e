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
    if tier not in cache.executors:
        raise UsageError(
            f"there is no tier {tier!r} here. It has: {', '.join(['pool', *cache.executors])}."
        )
    return cache.executors[tier]


def _read_whole(store: Store, key: Key) -> tuple[Entry, list[Bytes]] | None:
    if not (entry := store.open(key)):
        return None
    return entry, [store.read(entry, layer) for layer in range(len(entry.header.layer_bytes))]


async def copy_chunk(
    sources: list[TierExecutor], target: TierExecutor, key: Key, codec: Codec | None
) -> Entry | None:
    """None if no source has it. Without a codec it keeps the one that it has."""
    for source in sources:
        try:
            found = await source.call(WRITE_TIMEOUT_S, _read_whole, source.store, key)
        except TierFailed:
            continue
        if not found:
            continue
        (entry, layers), header = found, found[0].header
        # What has been lossy must stay marked so, or it would be served as exact.
        wanted = header.codec if header.codec == "int8" else codec or header.codec
        if source is target and wanted == header.codec:
            return entry
        write = target.store.write
        return await target.call(
            WRITE_TIMEOUT_S, write, header.label, header.layout, header.dtype, layers, wanted
        )
    return None


async def ensure_stored(
    cache: Cache, pool: Pool, prompt: Prompt, tier: str, codec: Codec | None, fetch: Ticket | None
) -> list[Entry]:
    """When it returns, each chunk has been written to the tier, or read back from it."""
    target = executor_named(cache, tier)
    sources = [
        target,
        *(executor for executor in cache.executors.values() if executor is not target),
    ]
    keys = cache.chain(prompt.scope(pool.scope), prompt.tokens).keys
    for has_warmed in (False, True):
        entries = []
        for key in keys:
            if not (entry := await copy_chunk(sources, target, key, codec)):
                break
            entries.append(entry)
        if len(entries) == len(keys):
            return entries
        if not has_warmed:
            await pool.warm(prompt, fetch, None)
            await cache.flush()
    raise TierFailed(f"the {tier} tier did not take the whole prefix. The worker's log says why.")
