"""What the cache's controller needs of a worker's pool."""

from collections.abc import Iterable
from typing import Protocol

from kvfabric.cache.catalog import Catalog
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Prompt
from kvfabric.kv.keys import Key, Scope


class Pool(Protocol):
    """An engine's own KV cache, as the top tier. `KVWorker` is the one class that provides it."""

    scope: Scope
    catalog: Catalog
    block_tokens: int
    token_bytes: int
    total_tokens: int
    spare_tokens: int
    """Pins may hold at most this many, so that any request that fits the context can still run."""
    checkpoint_tokens: int
    """A prefix's checkpoint takes as much of the pool as this many of its tokens do."""

    async def warm(self, prompt: Prompt, fetch: Ticket | None, hold: str | None) -> None:
        """Get the prompt's KV into the pool from wherever is cheapest, and begin to save it.

        With `hold`, its blocks stay until `release` gets that name.
        """

    def release(self, hold: str) -> None:
        """Let the pool reuse the blocks that were held under that name."""

    def evict(self, keys: Iterable[Key]) -> None:
        """Forget those blocks, so that no later request finds them."""

    def was_evicted(self, key: Key) -> bool:
        """Tell whether the pool has lately given that block up for lack of room."""
