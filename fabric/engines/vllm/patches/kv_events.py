"""Hearing vLLM's KV events, which it would only publish on a socket, and adding to them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from kvfabric.engines.vllm.patches.patch import Needs, Patch

_EVENTS = "vllm.distributed.kv_events"

LISTING = Patch(
    "prefix listing",
    [
        Needs(
            "vllm.v1.core.block_pool:BlockPool",
            "enable_kv_cache_events",
            ["take_events()"],
            exact=True,
        ),
        Needs(f"{_EVENTS}:BlockRemoved", "block_hashes"),
        Needs(_EVENTS, "AllBlocksCleared"),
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


_publishers: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""They are known by the id of their configuration."""


def _remember_publishers() -> None:
    from vllm.distributed.kv_events import EventPublisherFactory

    create = inspect.unwrap(EventPublisherFactory.create)

    @functools.wraps(create)
    def create_and_remember(config: Any, *arguments: Any, **keywords: Any) -> Any:
        publisher = _publishers[id(config)] = create(config, *arguments, **keywords)
        return publisher

    EventPublisherFactory.create = staticmethod(create_and_remember)


PUBLISHING = Patch(
    "tier events",
    [
        Needs(f"{_EVENTS}:EventPublisherFactory", calls=["create(config)"]),
        Needs(f"{_EVENTS}:ZmqEventPublisher", "_pub", ["publish(events)"]),
        Needs(
            f"{_EVENTS}:BlockStored",
            """block_hashes parent_block_hash token_ids block_size medium lora_name extra_keys
            group_idx kv_cache_spec_kind kv_cache_spec_sliding_window lookahead_token_ids""",
        ),
        Needs(f"{_EVENTS}:BlockRemoved", "block_hashes medium group_idx"),
        Needs(_EVENTS, "AllBlocksCleared KVEventBatch MEDIUM_CPU MEDIUM_STORAGE"),
        Needs(
            "vllm.v1.core.kv_cache_manager:KVCacheManager",
            "kv_cache_event_metadata",
            ["take_events()", "reset_prefix_cache()"],
            exact=True,
        ),
        Needs(
            "vllm.v1.core.block_pool:BlockPool",
            "hash_block_size num_hash_lookahead_tokens",
            ["emit_cached_block_events(request, num_cached_blocks, block_size, kv_cache_group_id)"],
        ),
        Needs(
            "vllm.v1.core.kv_cache_utils",
            calls=["get_request_block_hasher(hash_block_size, caching_hash_fn)"],
        ),
        Needs("vllm.utils.hashing", calls=["get_hash_fn_by_name(hash_fn_name)"]),
        Needs("vllm.v1.core.kv_cache_utils:KVCacheBlock", "ref_cnt"),
        Needs("vllm.config:CacheConfig", "prefix_caching_hash_algo"),
    ],
    loss="other routers do not see the tiers",
    is_guard=False,
    apply=_remember_publishers,
)


def are_published(config: Any) -> bool:
    """Tell whether the user has asked vLLM to publish its KV events."""
    events = config.kv_events_config
    return bool(events and events.enable_kv_cache_events and events.publisher != "null")


def publisher_of(config: Any) -> Any:
    """Return the publisher that the engine's scheduler has made."""
    return _publishers[id(config.kv_events_config)]
