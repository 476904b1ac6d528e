"""What the cache's controller needs of an engine's pool."""

from collections.abc import Iterable
from typing import Protocol

from kvfabric.cache.catalog import Catalog
from kvfabric.control.messages import Prompt, Ticket
from kvfabric.kv.keys import Key, Scope


class Pool(Protocol):
    scope: Scope
    catalog: Catalog
    block_tokens: int
    token_bytes: int
    total_tokens: int
    spare_tokens: int
    """The most that pins may hold, so that any request that fits the context can still run."""

    async def warm(self, prompt: Prompt, fetch: Ticket | None, hold: str | None) -> None:
        """Gets the prompt's KV into the pool, from wherever is cheapest, and hands it to
        `Cache.save_behind`. With `hold`, its blocks stay until `release` gets that name."""

    def release(self, hold: str) -> None: ...

    def evict(self, keys: Iterable[Key]) -> None:
        """Nothing finds them afterwards."""

    def was_evicted(self, key: Key) -> bool: ...
