"""Hearing which blocks leave vLLM's prefix cache. vLLM would only publish that on a socket."""

from collections.abc import Callable
from typing import Any

from kvfabric.engines.vllm.patches.patch import Needs, Patch

PATCH = Patch(
    "prefix listing",
    [
        Needs(
            "vllm.v1.core.block_pool:BlockPool",
            "enable_kv_cache_events",
            ["take_events()"],
            exact=True,
        ),
        Needs("vllm.distributed.kv_events:BlockRemoved", "block_hashes"),
        Needs("vllm.distributed.kv_events", "AllBlocksCleared"),
        Needs(
            "vllm.v1.core.kv_cache_utils",
            calls=["get_block_hash(key)", "maybe_convert_block_hash(hash_bytes)"],
        ),
    ],
    loss="the router and the peers do not learn which prefixes vLLM's pool holds",
    is_guard=False,
)


def watch_pool(
    pool: Any, on_removed: Callable[[list[object]], None], on_cleared: Callable[[], None]
) -> Callable[[bytes], object]:
    """Have vLLM's thread report one pool's evictions. Events are still published, if they were.

    Return the function that turns a block's hash into the name by which `on_removed` gets it.
    """
    from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved
    from vllm.v1.core.kv_cache_utils import get_block_hash, maybe_convert_block_hash

    take_events, is_published = pool.take_events, pool.enable_kv_cache_events

    def share_events() -> Any:
        events = take_events()
        removed: list[object] = []
        for event in events:
            if isinstance(event, BlockRemoved):
                removed += event.block_hashes
            elif isinstance(event, AllBlocksCleared):
                on_cleared()
        if removed:
            on_removed(removed)
        return events if is_published else []

    pool.enable_kv_cache_events = True
    pool.take_events = share_events
    return lambda block_hash: maybe_convert_block_hash(get_block_hash(block_hash))
