"""The one core behind every engine: it finds, saves, lends and pins KV, and serves the router."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import msgspec

from kvfabric.base.errors import describe
from kvfabric.base.event_loop import EventLoop
from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.base.version import version
from kvfabric.cache.format.chunks import Chain, Form
from kvfabric.cache.manage.pool import PoolFacts
from kvfabric.cache.manage.tree_actions import Row, TreeActions
from kvfabric.cache.manage.views import PoolView
from kvfabric.cache.save import Ending
from kvfabric.cache.service.opening import open_cache
from kvfabric.cache.service.peers import Borrower
from kvfabric.cache.service.worker_cache import RequestSaving
from kvfabric.cache.slab import SharedSlab
from kvfabric.control.ranks import Part
from kvfabric.control.records import Receipt, Ticket
from kvfabric.control.routing import Lend, Manage, Measured, Prompt, WorkerInfo
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.offer import OfferOutcome
from kvfabric.kv.keys import Key, Scope, block_keys, prompt_key
from kvfabric.scheduler.scheduler import POOL
from kvfabric.worker.adapter import EngineAdapter, HeldBlocks, Send
from kvfabric.worker.options import WorkerOptions
from kvfabric.worker.peer_port import PeerPorts
from kvfabric.worker.pool_index import PoolIndex
from kvfabric.worker.prefixes import KVEventBuffer
from kvfabric.worker.request import Services

log = logging.getLogger(__name__)

LAST_SAVES_TIMEOUT_S = 3.0

_WRITTEN = threading.Event()
"""Held blocks have been written already, so their announcement need not wait for the GPU."""
_WRITTEN.set()


def describe_worker(agent: KVAgent, **fields: Any) -> WorkerInfo:
    """Return a worker's description for the router. Its name and address are those of its agent."""
    ticket = Ticket.decode(agent.ticket("any"))
    return WorkerInfo(
        id=ticket.producer,
        incarnation=ticket.incarnation,
        handoff_address=ticket.address,
        version=version(),
        tells_folders_apart=True,
        **fields,
    )


class KVWorker:
    """Does all of a worker's KV work that does not depend on its engine.

    It belongs to the event loop that made it, where `run` must be running. The engine's own
    thread may call `set_scope` and `save`, and make a `KVRequest` of its `services`.
    """

    def __init__(
        self,
        engine: EngineAdapter,
        agent: KVAgent,
        info: WorkerInfo,
        pool: PoolFacts,
        options: WorkerOptions,
        form: Form,
    ) -> None:
        self.engine = engine
        self.agent = agent
        self.info = msgspec.structs.replace(info, layout=form.layout_id)
        self.facts = pool
        self.loop = EventLoop(asyncio.get_running_loop())
        self.events = KVEventBuffer()
        self._tier_followers = [self.events]
        self.index = PoolIndex(self.events, has_checkpoints=info.has_checkpoints)
        self.catalog = self.index.catalog
        self.changed = asyncio.Event()
        """Set this to have a report sent to the router soon."""
        self.send: Send = lambda message: None
        """`Routers` puts a function here that sends to each of them."""
        self.on_transfer: Callable[[Receipt, bool], None] = lambda receipt, failed: None
        """Called for each load from another worker, on the thread of its request."""
        self.adapters: dict[str, str] = {}
        """The engine puts the content of its LoRA adapters here, by name. It replaces the whole."""
        self._pinned: dict[str, HeldBlocks] = {}
        self.cache = open_cache(options.cache, self, form, options.lanes)
        self.admin = self.cache.admin
        self._borrower = Borrower(form)
        self._peer_ports = PeerPorts()
        self.services = Services(
            info.id,
            self.loop,
            agent,
            self.cache,
            self._borrower,
            self._peer_ports,
            engine.prefill_cost,
            self._on_transfer,
        )

    @property
    def scope(self) -> Scope:
        """That of the engine's present weights."""
        return self.facts.scope

    async def run(self) -> None:
        """Run the cache, and the loans from other hosts' caches, until cancelled."""
        await run_until_first_ends(self.cache.run(), self._borrower.run(), self._peer_ports.run())

    async def stop(self) -> None:
        """Give the saves under way a few seconds, and cancel what `loop.spawn` has started."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_SAVES_TIMEOUT_S):
                await self.cache.flush()
        await self.loop.cancel_tasks()

    # ---- for the engine ----

    def set_scope(self, scope: Scope, handoff_scope: Scope) -> None:
        """Take on new weights, or an emptied cache. Routers pair workers by `handoff_scope`."""
        self.facts = msgspec.structs.replace(self.facts, scope=scope)

        def tell_routers() -> None:
            self.info = msgspec.structs.replace(self.info, scope=handoff_scope)
            self.changed.set()

        self.loop.post(tell_routers)

    def follow_tiers(self) -> KVEventBuffer:
        """Return one more record of the tiers' changes. Call this on the loop, before `run`."""
        self._tier_followers.append(KVEventBuffer())
        return self._tier_followers[-1]

    def _on_transfer(self, receipt: Receipt, failed: bool) -> None:
        self.on_transfer(receipt, failed)
        if receipt.prefill and receipt.bytes and not failed:
            measured = Measured(receipt.prefill, receipt.bytes, receipt.transfer_ms / 1e3)
            self.loop.post(lambda: self.send(measured))

    def tokens_to_save(self, computed: int) -> int:
        """Return how many of a sequence's computed tokens the tiers take: whole chunks, or none."""
        if not self.cache.tiers:
            return 0
        return computed - computed % self.cache.form.chunk_tokens

    def save(
        self,
        saving: RequestSaving,
        held: HeldBlocks | None,
        start: int = 0,
        checkpoints: Sequence[HeldBlocks] = (),
        ending: Ending | None = None,
    ) -> None:
        """Write the held tokens from `start` on to the tiers, and then release their blocks.

        `saving` must have named them. Each of the `checkpoints` holds the windows and states after
        some whole chunks. A request's last save has an `ending`, even if nothing is held for it.
        """
        by_tokens = {each.tokens: each for each in checkpoints}
        self.loop.post(self._save, saving, held, start, by_tokens, ending)

    def _save(
        self,
        saving: RequestSaving,
        held: HeldBlocks | None,
        start: int,
        checkpoints: dict[int, HeldBlocks],
        ending: Ending | None,
    ) -> None:
        async def copy_out(part: Part) -> None:
            blocks = checkpoints[part.piece.checkpoint] if part.piece else held
            assert blocks is not None
            await self.engine.copy_out(blocks.tables, part)

        def on_copied(task: "asyncio.Task[None]") -> None:
            for each in filter(None, (held, *checkpoints.values())):
                each.release()
            error = None if task.cancelled() else task.exception()
            if error is not None:
                log.warning("a prefix was not saved: %s", describe(error))

        tokens = range(start, held.tokens) if held else range(0)
        copying = self.cache.save_more(saving, tokens, copy_out, [*checkpoints], ending)
        copying.add_done_callback(on_copied)

    # ---- for peers ----

    async def lend(self, job: Lend) -> None:
        """Run a router's job of lending a prefix."""
        scope = job.prompt.scope(self.scope)
        await self.lend_prefix(job.ticket.id, scope, job.prompt.tokens, job.spare_from)

    async def lend_prefix(
        self, name: str, scope: Scope, tokens: Sequence[int], spare_from: int | None = None
    ) -> None:
        """Offer a peer what the pool holds of a prompt, and return when the offer has ended."""
        with self.agent.offer(name=name) as offer:
            fitting = tokens[: self.info.context - 1]
            keys = block_keys(scope.root(), fitting, self.info.block_tokens, scope.lookahead)
            held = await self.engine.hold(keys)

            def release(_: object) -> None:
                if offer.wait() is OfferOutcome.READ:
                    held.spare_from = spare_from
                held.release()

            offer.add_done_callback(release)
            if not held.tokens:
                offer.cancel("it no longer holds the prefix")
                return
            key = prompt_key(scope.root(), tokens)
            offer.update(held.tables, tokens=held.tokens, key=key)
            offer.ready(after=_WRITTEN)
            await offer

    # ---- for the cache ----

    async def use_slab(self, slab: SharedSlab | None) -> None:
        """Have the engine let go of any earlier slab, and copy to and from this one."""
        await self.engine.use_slab(slab)

    def on_hints(self, tier: str, added: Collection[int], removed: Collection[int]) -> None:
        """Note a tier's changes for the next report."""
        for follower in self._tier_followers:
            follower.note_hints(tier, added, removed)

    def on_tiers_changed(self) -> None:
        """Tell the routers soon."""
        self.changed.set()

    def on_tiers_lost(self) -> None:
        """Forget what the tiers held. The pins come back with them."""
        for follower in self._tier_followers:
            follower.forget_tiers()
        self.release_all()
        self.changed.set()

    # ---- for the cache's controller ----

    async def warm(self, prompt: Prompt, fetch: Ticket | None, hold: str | None) -> None:
        """Get a prompt's KV into the pool. With `hold`, it stays until `release` gets that name."""
        held = await self.engine.prefill(prompt, fetch)
        if hold is None:
            held.release()
        else:
            held.is_pinned = True
            self._pinned[hold] = held

    def release(self, hold: str) -> None:
        """Let the pool reuse the blocks that `warm` has held under that name."""
        if hold in self._pinned:
            self._pinned.pop(hold).release()

    def release_all(self) -> None:
        """Let the pool reuse all that `warm` has held. A pin that loses its blocks is restored."""
        for hold in list(self._pinned):
            self.release(hold)

    async def held(self, keys: list[Key]) -> int:
        """Count a prompt's leading blocks that the pool holds, and can resume after."""
        return self.catalog.held(keys)

    async def act(self, job: Manage, pinned: list[Key]) -> list[Row]:
        """Run one of the controller's actions on the pool, in which pins keep those blocks."""
        view = PoolView(self.catalog, self.info, set(pinned), self.evict)
        cut = partial(Chain, size=self.info.block_tokens)
        return TreeActions(view, {"worker": self.info.id, "tier": POOL}, self.scope, cut).run(job)

    def evict(self, keys: Iterable[Key]) -> None:
        """Take those blocks out of the pool's prefix cache."""
        self.engine.evict([key for key in keys if self.index.remove(key)])
