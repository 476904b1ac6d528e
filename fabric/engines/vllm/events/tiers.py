"""Publishing the tiers: their changes go to the hashing process, and its events to the stream.

vLLM asks a connector for events only in a step. This needs none, and adds nothing to one.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import subprocess
import sys
import time
from array import array
from collections import defaultdict
from itertools import islice
from typing import Any

import msgspec
from vllm.v1.core import kv_cache_utils

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.event_loop import DaemonThreads
from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.engines.vllm.adapter import VllmAdapter
from kvfabric.engines.vllm.events.messages import Batch, Hashing, TierChange, Update, Weights
from kvfabric.engines.vllm.events.stream import EventStream
from kvfabric.engines.vllm.identity.weights import EngineScope

log = logging.getLogger(__name__)

TICK_S = 0.1
JOINING_TICKS = 3
"""A subscription comes a moment after its connection. What is sent before it is lost."""
LABELS_AT_ONCE = 256
AMISS_S = 5.0
"""A label that a tier has not given is asked for again after this long."""
FIRST_RETRY_S = 1.0
LONGEST_RETRY_S = 60.0


class _HashingProcess:
    """Runs `process.py`. A thread waits for its answers, so that the loop never does."""

    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            module = f"{__package__}.process"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._thread = DaemonThreads("kvfabric-events", 1)

    async def ask(self, message: object) -> bytes:
        """Return the answer, or raise EOFError or OSError if the process has ended."""

        def exchange() -> bytes:
            self._connection.send_bytes(msgspec.msgpack.encode(message))
            return self._connection.recv_bytes()

        return await asyncio.wrap_future(self._thread.submit(exchange))

    def close(self) -> None:
        self._process.kill()
        self._thread.submit(self._process.wait)
        self._thread.submit(self._connection.close)
        self._thread.shutdown()


class TierEvents:
    """Publishes one engine's tiers. It belongs to the worker's loop, where `run` must run."""

    def __init__(
        self, publisher: Any, adapter: VllmAdapter, manager: Any, weights: EngineScope
    ) -> None:
        self._adapter = adapter
        self._manager = manager
        self._cache = adapter.worker.cache
        # Routers score by the first group with full attention.
        full = [group for group in adapter.groups if group.kind == "full"]
        self._group = (full or adapter.groups)[0].group_id
        self._stream = EventStream(publisher, manager, weights)
        self._held = adapter.worker.follow_tiers()
        self._unlabelled: defaultdict[str, set[int]] = defaultdict(set)
        """The hints that each tier has gained, until the process has their labels."""
        self._amiss: defaultdict[str, set[int]] = defaultdict(set)
        self._amiss_until = 0.0
        self._announced: list[bytes] = []
        """With these, a new process can withdraw what has gone since the last one died."""
        self._joins = 0
        self._tags_hashes = weights.tags_hashes

    async def run(self) -> None:
        """Publish until cancelled."""
        try:
            await run_until_first_ends(self._greet_subscribers(), self._keep_publishing())
        finally:
            self._stream.close()

    async def _greet_subscribers(self) -> None:
        """A router may connect late, or restart. It hears nothing that was sent before."""
        ticks_left = 1
        while True:
            await asyncio.sleep(TICK_S)
            ticks_left = JOINING_TICKS if self._stream.has_new_subscriber() else ticks_left - 1
            if ticks_left == 0 and not self._stream.clear_if_unused():
                self._joins += 1

    async def _keep_publishing(self) -> None:
        # vLLM seeds its hashes only after it has made the connector.
        while not (self._cache.tiers and hasattr(kv_cache_utils, "NONE_HASH")):
            await asyncio.sleep(TICK_S)
        retry_s = FIRST_RETRY_S
        while True:
            started = time.monotonic()
            try:
                with contextlib.closing(_HashingProcess()) as process:
                    await process.ask((self._hashing(), self._announced))
                    log.info("publishing the tiers as KV events")
                    await self._publish_with(process)
            except (EOFError, OSError) as error:
                cause = describe(error) if isinstance(error, OSError) else "it has exited"
                log.warning("the process that hashes KV events starts again, as %s", cause)
            if time.monotonic() > started + LONGEST_RETRY_S:
                retry_s = FIRST_RETRY_S
            await asyncio.sleep(retry_s)
            retry_s = min(2 * retry_s, LONGEST_RETRY_S)

    def _hashing(self) -> Hashing:
        config, pool = self._adapter.config, self._manager.block_pool
        kind, window = self._manager.kv_cache_event_metadata[self._group]
        return Hashing(
            algorithm=config.cache_config.prefix_caching_hash_algo,
            none_hash=kv_cache_utils.NONE_HASH,
            hash_block_tokens=pool.hash_block_size,
            block_tokens=self._manager.coordinator.single_type_managers[self._group].block_size,
            lookahead=config.num_hash_lookahead_tokens,
            group=self._group,
            kind=kind,
            window=window,
            tags_hashes=self._tags_hashes,
        )

    async def _publish_with(self, process: _HashingProcess) -> None:
        self._held.start_over()
        self._unlabelled.clear()
        self._amiss.clear()
        told: tuple[Weights | None, int, int] = None, 0, 0
        has_more = False
        while True:
            changes = await self._changes()
            weights, clears = self._stream.state()
            if not (changes or has_more or told != (weights, clears, self._joins)):
                await asyncio.sleep(TICK_S)
                continue
            update = Update(changes, None if weights is told[0] else weights, clears, self._joins)
            told = weights, clears, self._joins
            batch = msgspec.msgpack.decode(await process.ask(update), type=Batch)
            if batch.is_all:
                self._announced.clear()
            self._announced += [batch.announced] if batch.events or batch.is_all else []
            self._stream.publish_tiers(batch.events, clears)
            has_more = batch.has_more

    async def _changes(self) -> list[TierChange]:
        """Return the tiers' losses, and some of their gains."""
        if time.monotonic() > self._amiss_until:
            self._amiss_until = time.monotonic() + AMISS_S
            for tier in list(self._amiss):
                self._unlabelled[tier] |= self._amiss.pop(tier)
        changes = []
        for tier, change in self._held.changes().items():
            for hints in self._unlabelled[tier], self._amiss[tier]:
                hints.difference_update(array("q", change.removed))
            self._unlabelled[tier].update(array("q", change.added))
            changes += [TierChange(tier, removed=change.removed)] if change.removed else []
        for tier, hints in self._unlabelled.items():
            if hints:
                with contextlib.suppress(KVFabricError):
                    asked = array("q", islice(hints, LABELS_AT_ONCE))
                    found = await self._cache.labels(tier, asked.tobytes())
                    hints.difference_update(asked)
                    self._amiss[tier] |= set(asked).difference(array("q", found.hints))
                    changes.append(TierChange(tier, found.labels))
        return changes
