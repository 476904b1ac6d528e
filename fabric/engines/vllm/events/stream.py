"""An engine's one stream of KV events, which vLLM's pool and our tiers both write to."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
import zmq
from vllm.distributed.kv_events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVEventBatch,
    ZmqEventPublisher,
)

from kvfabric.engines.vllm.events.messages import Weights
from kvfabric.engines.vllm.identity.tags import show_own_salt
from kvfabric.engines.vllm.identity.weights import EngineScope


class EventStream:
    """Keeps the tiers' events in order with the pool's resets, and both true to the weights.

    It belongs to vLLM's scheduler thread, but for the methods at its end, which are the worker's.
    """

    def __init__(self, publisher: Any, manager: Any, weights: EngineScope) -> None:
        self._publisher = publisher
        self._pool = manager.block_pool
        self._scope = weights
        self._turn = threading.Lock()
        self._weights = self._present_weights()
        self._clears = 0
        self._has_pool_events = False
        self._lora_tags: dict[str, bytes] = {}
        """The last of each adapter's, by its name. It may have been unloaded since."""
        self._monitor: zmq.Socket[bytes] | None = None
        if isinstance(publisher, ZmqEventPublisher):  # Its thread has yet to touch the socket.
            self._monitor = publisher._pub.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        self._take_from_pool: Callable[[], list[Any]] = manager.take_events
        self._reset_pool: Callable[[], bool] = manager.reset_prefix_cache
        manager.take_events, manager.reset_prefix_cache = self._take_events, self._reset
        weights.on_new_scope.append(lambda _: self._on_new_weights())
        weights.loras.on_change.append(lambda _: self._on_new_weights())

    def _publish(self, events: list[Any]) -> None:
        if events:
            with contextlib.suppress(RuntimeError):  # vLLM closes it before its connector.
                self._publisher.publish(KVEventBatch(time.time(), events))

    def _take_events(self) -> list[Any]:
        events = self._take_from_pool()
        if events and not self._has_pool_events:
            with self._turn:
                self._has_pool_events = True
        if not self._scope.tags_hashes:
            for event in filter(BlockStored.__instancecheck__, events):
                show_own_salt(event)
        return events

    def _reset(self) -> bool:
        """vLLM would tell of a reset only with its next step, and so wipe what we said since."""
        was_reset = self._reset_pool()
        if was_reset:
            events = self._take_events()
            with self._turn:
                self._publish(events)
                self._clears += 1
        return was_reset

    def _present_weights(self) -> Weights:
        return Weights(self._scope.scope, self._scope.tag, self._scope.loras.by_content())

    def _on_new_weights(self) -> None:
        weights = self._present_weights()
        stale = [b""] if weights.tag != self._weights.tag else []
        for lora in weights.loras.values():
            old, self._lora_tags[lora.name] = self._lora_tags.get(lora.name), lora.tag
            stale += [weights.tag + old] if old and old != lora.tag else []
        if stale:
            self._evict_tagged(tuple(stale))
        with self._turn:
            self._weights = weights

    def _evict_tagged(self, tags: tuple[bytes, ...]) -> None:
        """Nothing can hit those blocks any more, but a router would go on scoring them."""
        idle = (block for block in self._pool.blocks if block.block_hash and not block.ref_cnt)
        self._pool.evict_blocks(
            {each.block_id for each in idle if each.block_hash.startswith(tags)}
        )
        self._publish(self._take_events())

    # ---- for the worker's loop ----

    def state(self) -> tuple[Weights, int]:
        """Return the present weights, and the count of the clears so far."""
        with self._turn:
            return self._weights, self._clears

    def publish_tiers(self, encoded: list[msgspec.Raw], clears: int) -> None:
        """Publish the tiers' events, unless there has been a clear since they were made."""
        events: list[Any] = encoded
        if self._monitor is None:  # A user's own publisher may look into them.
            kind = BlockStored | BlockRemoved
            events = [msgspec.msgpack.decode(each, type=kind) for each in encoded]
        with self._turn:
            if clears == self._clears:
                self._publish(events)

    def has_new_subscriber(self) -> bool:
        """Tell whether anybody has connected to vLLM's socket since the last call."""
        joins = 0
        while self._monitor is not None and self._monitor.poll(0):
            joins += bool(self._monitor.recv_multipart())
        return joins > 0

    def clear_if_unused(self) -> bool:
        """Wipe what an earlier life has announced, unless this one's pool has announced blocks."""
        with self._turn:
            if not self._has_pool_events:
                self._publish([AllBlocksCleared()])
                self._clears += 1
            return not self._has_pool_events

    def close(self) -> None:
        """Stop watching the socket. ZeroMQ's thread would block on a monitor that nobody reads."""
        if self._monitor is not None:
            if not self._publisher._pub.closed:
                self._publisher._pub.disable_monitor()
            self._monitor.close(linger=0)
