"""The small protocol between a `KVWorker` and its engine."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from kvfabric.cache.load import PrefillCost
from kvfabric.cache.slab import SharedSlab
from kvfabric.control.frames import Message
from kvfabric.control.ranks import Part
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Job, Prompt
from kvfabric.kv.block_table import BlockIds
from kvfabric.kv.keys import Key
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import Load

Send = Callable[[Message], None]
"""Sends a message to the router."""


@dataclass(eq=False)
class HeldBlocks:
    """References on the blocks of a sequence's first `tokens`, whose KV has been written.

    The engine does not reuse the blocks until `release` is called, once, on the worker's loop.
    """

    tables: list[BlockIds]
    """There is one table for each KV group."""
    tokens: int
    release: Callable[[], None]
    is_pinned: bool = False
    """Tells the engine not to expect the blocks back soon."""
    spare_from: int | None = None
    """A peer has copied the tokens from here on, so once released they should be evicted first."""


class EngineAdapter(Protocol):
    """What a `KVWorker` needs of an engine. The worker calls each method on its event loop.

    In turn the adapter asks a `KVRequest` where each prompt's KV comes from, keeps
    `KVWorker.index` up to date, and gives computed sequences to `save`.
    """

    def blocks(self) -> BlockCounts:
        """Count the pool's blocks, for the report to the router."""

    def prefill_cost(self) -> PrefillCost:
        """Say what computing would cost now, which a load from the tiers has to beat."""

    def workload(self) -> Load:
        """Say how much work is queued, for the report to the router."""

    async def serve(self, job: Job, send: Send) -> None:
        """Run one of the router's requests. Cancelling this must free what the request holds."""

    async def hold(self, keys: Sequence[Key]) -> HeldBlocks:
        """Take references on as many of these leading blocks as are cached. Compute nothing."""

    async def prefill(self, prompt: Prompt, fetch: Ticket | None) -> HeldBlocks:
        """Run a prompt as any request would be run, and hold its whole blocks afterwards.

        `fetch` names a peer's prefix to load.
        """

    async def use_slab(self, slab: SharedSlab | None) -> None:
        """End all copies of any earlier slab, let go of it, and get ready to copy with this one."""

    async def copy_out(self, tables: list[BlockIds], part: Part) -> None:
        """Copy a part of a sequence to the slab. Unless it is cancelled, no write outlives this."""

    def evict(self, keys: Sequence[Key]) -> None:
        """Take those blocks out of the engine's prefix cache."""


@contextlib.contextmanager
def pending_hold() -> Iterator["Future[HeldBlocks]"]:
    """Yield a future for the engine's thread to fill. If the waiter fails, no blocks stay held.

    The engine's thread calls `set_running_or_notify_cancel` before it takes any references.
    """
    future: Future[HeldBlocks] = Future()
    try:
        yield future
    except BaseException:
        if not future.cancel():
            future.add_done_callback(_release_result)
        raise


def _release_result(future: "Future[HeldBlocks]") -> None:
    if future.exception() is None:
        future.result().release()
