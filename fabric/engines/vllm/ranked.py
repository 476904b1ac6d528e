"""The base of adapters for engines that have several ranks and their own HTTP server."""

import asyncio
import logging
import math
import os
import socket
from abc import abstractmethod
from typing import Any, NamedTuple

import msgspec

from kvfabric.base.errors import UsageError
from kvfabric.cache.form import Window, form_of_ranks
from kvfabric.cache.host_store import HOST
from kvfabric.cache.staging import Staging, attach_ranks
from kvfabric.cache.store import Store
from kvfabric.control.ranks import Part
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Job, Role
from kvfabric.engines.vllm.loads import LoadTracker
from kvfabric.engines.vllm.server.health import EngineHealth
from kvfabric.engines.vllm.server.jobs import EngineServer
from kvfabric.handoff.agent import KVAgent
from kvfabric.transports.lanes import tcp
from kvfabric.worker.adapter import EngineAdapter, HeldBlocks, Send
from kvfabric.worker.kv_worker import KVWorker, describe_worker
from kvfabric.worker.options import Settings

log = logging.getLogger(__name__)


class RankedEngine(NamedTuple):
    """Says what the core needs to know in order to build such an engine's worker."""

    kind: str
    """This begins the name of its stored form, so that engines never take each other's entries."""
    role: Role
    handshakes: list[bytes]
    block_sizes: list[int]
    """These are its KV groups' blocks, in tokens. Any further groups are only handed over."""
    windows: list[Window | None]
    """The last of those groups have these windows. None stands for a recurrent state."""
    lacks_for_tiers: str | None
    """If it cannot use the tiers, this says why, and what to do."""
    api_key: str | None
    pulses: list[str]
    """These are the addresses of its ranks' `RankPulse`."""
    needed_processes: tuple[str, ...]
    """Its requests also wait for the server's processes that have one of these in their title."""


def _stores_for(engine: RankedEngine, settings: Settings) -> list[Store]:
    """Open the tiers, or refuse them. Host memory is only left out, as `up` gives it unasked."""
    stores = settings.cache.stores()
    if engine.lacks_for_tiers is None:
        return stores
    for store in stores:
        if store.name != HOST:
            raise UsageError(f"cannot use the {store.name} tier: {engine.lacks_for_tiers}.")
        log.warning("the host tier is off: %s.", engine.lacks_for_tiers)
    return []


class RankedAdapter(EngineAdapter):
    """Builds and starts the worker, in the process of the engine's scheduler.

    It belongs to the event loop that made it, until `worker.stop` and `agent.close`. `facts` are
    the remaining fields of `WorkerInfo`. A subclass adds the rest of `EngineAdapter`, and its
    `blocks` must work before this constructor runs.
    """

    def __init__(self, settings: Settings, engine: RankedEngine, **facts: Any) -> None:
        stores = _stores_for(engine, settings)
        self.agent = KVAgent.for_ranks(
            engine.handshakes,
            name=settings.id or f"{engine.role}-{socket.gethostname()}-{os.getpid()}",
            host=settings.host,
            lease_duration=settings.kv_lease_duration,
            loop=asyncio.get_running_loop(),
        )
        unit = math.lcm(*engine.block_sizes)
        chunk_tokens = math.ceil(settings.cache.chunk_tokens / unit) * unit
        if None in engine.windows:  # The engine may keep a state after any of its blocks.
            chunk_tokens = unit
        stored_groups = len(engine.block_sizes)
        form = form_of_ranks(engine.kind, self.agent, chunk_tokens, engine.windows, stored_groups)
        info = describe_worker(
            self.agent,
            role=engine.role,
            pid=os.getppid(),
            block_tokens=unit,
            has_checkpoints=bool(engine.windows),
            chunk_tokens=chunk_tokens,
            **facts,
        )
        blocks = self.blocks().total
        self.worker = KVWorker(self, self.agent, info, blocks, settings.cache, stores, form)
        ranks = len(engine.handshakes)
        self.staging = Staging(self.worker.cache.slab, form, ranks) if stores else None
        self.loads = LoadTracker(ranks, self.staging)
        health = EngineHealth(engine.pulses, self.is_busy, settings.stall_timeout)
        self.server = EngineServer(self.worker, health, settings, engine.api_key)
        self.worker.loop.spawn(self.worker.cache.run())
        if self.staging is not None:
            self.worker.loop.spawn(self.staging.run())
        if settings.router is not None:
            self.worker.loop.spawn(self.server.join(settings.router, engine.needed_processes))

    @abstractmethod
    def is_busy(self) -> bool:
        """Tell whether the engine has work, and so ought to be taking steps."""

    def attach_ranks(self, doors: list[tcp.Address]) -> None:
        """Block until the ranks have pinned the cache's slab, given each `RankLoader.door`.

        Call this off the loop, before the engine reports ready, and again after `renew`.
        """
        if self.staging is not None:
            attach_ranks(self.staging.address, doors)

    async def renew(self, handshakes: list[bytes]) -> None:
        """Begin a new life, for ranks that have registered their memory anew."""
        self.agent._renew(handshakes)
        incarnation = Ticket.decode(self.agent.ticket("any")).incarnation
        self.worker.info = msgspec.structs.replace(self.worker.info, incarnation=incarnation)
        if self.staging is not None:
            self.staging.forget_ranks()

    async def serve(self, job: Job, send: Send) -> None:
        await self.server.serve(job, send)

    async def copy_out(self, blocks: HeldBlocks, part: Part) -> None:
        assert self.staging is not None  # Without tiers, nothing is saved.
        await self.staging.copy_out(blocks.tables, part)
