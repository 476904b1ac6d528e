"""vLLM as the engine of a `KVWorker`."""

import asyncio
import logging
import math
import os
import secrets
import socket
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.cache.format.chunks import form_of_ranks
from kvfabric.cache.manage.pool import PoolFacts
from kvfabric.cache.options import OFF
from kvfabric.cache.ranks import RankAddress, SlabServer
from kvfabric.cache.slab import SharedSlab
from kvfabric.control.ranks import Part
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Adapter, Fetch, Job, Prompt, Role
from kvfabric.engines.gpu import gpu_utilization
from kvfabric.engines.vllm.identity.scope import engine_kind
from kvfabric.engines.vllm.identity.sharing import is_causal, why_not_shared
from kvfabric.engines.vllm.identity.weights import EngineScope
from kvfabric.engines.vllm.loads import LoadTracker, PrefillQueue
from kvfabric.engines.vllm.metadata import RankHandshake
from kvfabric.engines.vllm.patches.versions import reprefillable_tokens
from kvfabric.engines.vllm.pool.blocks import BlockHolder
from kvfabric.engines.vllm.pool.index import BlockIndex
from kvfabric.engines.vllm.server.deployment import (
    needed_processes,
    rank_in_server,
    server_arguments,
)
from kvfabric.engines.vllm.server.health import EngineHealth
from kvfabric.engines.vllm.server.jobs import EngineServer
from kvfabric.handoff.agent import KVAgent
from kvfabric.kv.block_table import BlockIds
from kvfabric.kv.keys import Key
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.scheduler import Load
from kvfabric.worker.adapter import HeldBlocks, Send, pending_hold
from kvfabric.worker.kv_worker import KVWorker, describe_worker
from kvfabric.worker.options import WorkerOptions
from kvfabric.worker.peer_port import PeerPort

log = logging.getLogger(__name__)

_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode"}


class VllmAdapter:
    """Builds the `KVWorker` of one vLLM engine, in its scheduler's process, and answers its calls.

    It belongs to the event loop that made it, until `worker.stop` and `agent.close`. vLLM's thread
    changes `queue`, and takes entries out of `own_prefills`.
    """

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        settings: WorkerOptions,
        manager: Any,
        ranks: list[RankHandshake],
        weights: EngineScope,
    ) -> None:
        self.config = config
        self.cache_config = cache_config
        self.groups = ranks[0].groups
        for layer in (group.layers[0] for group in self.groups if group.shards is None):
            log.warning(
                "cannot tell whether ranks share the head of %s, so each is taken to have its own. "
                "A pool with another tensor-parallel size may be refused.",
                layer,
            )
        self.queue = PrefillQueue()
        self.prefill_cost = self.queue.cost
        self.is_paused = False
        self._gpu = ranks[0].gpu
        self.own_prefills: dict[str | None, Future[HeldBlocks]] = {}
        # A decoder steps back to run the last token. A window, a ring or a state cannot do that,
        # so there the prefill worker leaves the prompt's last tokens to the decoder.
        self.steps_back = all(group.kind == "full" for group in self.groups)
        self.reprefillable_tokens = reprefillable_tokens(config)
        self.held_back_tokens = max(0 if self.steps_back else 1, self.reprefillable_tokens)
        is_changed_by_cut = self.held_back_tokens and not is_causal(config, self.groups)
        self.hands_over = bool(self.groups) and not is_changed_by_cut
        self._not_shared = why_not_shared(config, ranks)
        self.shares_prefixes = self._not_shared is None
        self.holder = BlockHolder(manager, self.groups, ranks[0].kernel_block_sizes)
        self._build_worker(settings, ranks, weights)
        worker = self.worker
        self.loads = LoadTracker(len(ranks), self.slab_server)
        self.index = BlockIndex(worker)
        self.lists_prefixes = bool(settings.router or settings.peer_port) and self.shares_prefixes
        if self.lists_prefixes:
            self.index.subscribe(manager.block_pool)
        health = EngineHealth([rank.pulse for rank in ranks], self.is_busy, settings.stall_timeout)
        self.server = EngineServer(worker, health, settings, server_arguments().api_key[0])
        worker.loop.spawn(worker.run())
        worker.loop.spawn(self.slab_server.run())
        if settings.peer_port is not None:
            port = settings.peer_port + config.parallel_config.data_parallel_index
            worker.loop.spawn(PeerPort(worker, settings.host, port).run())
        if settings.router is not None:
            worker.loop.spawn(self.server.join(settings.router, needed_processes(config)))

    def _build_worker(
        self, settings: WorkerOptions, ranks: list[RankHandshake], weights: EngineScope
    ) -> None:
        config, model, windows = self.config, self.config.model_config, self.holder.windows
        role = _ROLES.get(config.kv_transfer_config.kv_role, "both")
        kind = engine_kind(config, settings.weights_revision)
        settings = self._with_usable_tiers(settings)
        self.agent = KVAgent.for_ranks(
            [rank.agent for rank in ranks],
            name=settings.id or f"{role}-{socket.gethostname()}-{os.getpid()}",
            host=settings.host,
            lease_duration=settings.kv_lease_duration,
            loop=asyncio.get_running_loop(),
        )
        # Without KV, the ranks' idle agents have one group, with a block of one token.
        stored = [group.spec.block_size for group in self.groups if group.kind != "uncached"] or [1]
        unit = math.lcm(*stored)
        chunk_tokens = math.ceil(settings.cache.chunk_tokens / unit) * unit
        if None in windows:  # vLLM may keep a recurrent state after any of its blocks.
            chunk_tokens = unit
        form = form_of_ranks(kind, self.agent, chunk_tokens, windows, len(stored))
        info = describe_worker(
            self.agent,
            role=role,
            pid=os.getppid(),
            model=model.model,
            aliases=[model.served_model_name, weights.scope.model],  # Offline, the rest are paths.
            scope=weights.scope,
            context=model.max_model_len,
            vocabulary=model.get_vocab_size(),
            block_tokens=unit,
            chunk_tokens=chunk_tokens,
            token_bytes=ranks[0].token_bytes,
            has_checkpoints=bool(windows),
            data_parallel_rank=rank_in_server(config),
            lends=self.shares_prefixes,
        )
        pool = PoolFacts(weights.scope, unit, *self.holder.room_for_pins(model.max_model_len))
        self.slab_server = SlabServer(form, _addresses_of(ranks), settings.lanes)
        worker = self.worker = KVWorker(self, self.agent, info, pool, settings, form)
        weights.on_new_scope.append(lambda scope: worker.set_scope(scope, weights.handoff_scope))
        weights.loras.on_change.append(lambda adapters: setattr(worker, "adapters", adapters))

    def _with_usable_tiers(self, settings: WorkerOptions) -> WorkerOptions:
        """Refuse tiers that must not be used. Host memory, which comes unasked, is left out."""
        if self.shares_prefixes:
            return settings
        for tier in settings.cache.shared_tiers:
            raise UsageError(f"cannot use the {tier} tier: {self._not_shared}.")
        if settings.cache.host_cache:
            log.warning("the host tier is off: %s.", self._not_shared)
        return replace(settings, cache=replace(settings.cache, host_cache=0, cache_service=OFF))

    async def renew(self, ranks: list[RankHandshake]) -> None:
        """Begin a new incarnation, for ranks that have registered their memory anew."""
        self.agent._renew([rank.agent for rank in ranks])
        incarnation = Ticket.decode(self.agent.ticket("any")).incarnation
        self.worker.info = msgspec.structs.replace(self.worker.info, incarnation=incarnation)
        await self.slab_server.renew(_addresses_of(ranks))

    # ---- the worker's `EngineAdapter` ----

    def blocks(self) -> BlockCounts:
        return self.holder.counts()

    def is_busy(self) -> bool:
        """Tell whether vLLM has work, and so ought to be taking steps."""
        requests = list(self.queue.requests.values())
        has_work = any(each.status != RequestStatus.WAITING_FOR_STREAMING_REQ for each in requests)
        return not self.is_paused and (has_work or self.server.expects_requests)

    def workload(self) -> Load:
        queued, rate = self.queue.cost()
        queued += self.server.expected_tokens
        blocks = self.blocks()
        room = self.config.model_config.max_model_len  # Without KV, any request fits.
        if self.groups:
            room = (blocks.total - blocks.in_use) * self.groups[0].spec.block_size
        not_routed = len(self.queue.not_routed)
        return Load(queued, room, rate, not_routed, gpu_utilization=gpu_utilization(self._gpu))

    async def serve(self, job: Job, send: Send) -> None:
        await self.server.serve(job, send)

    async def hold(self, keys: Sequence[Key]) -> HeldBlocks:
        with pending_hold() as held:
            self.holder.hold_cached(*self.index.find(keys), held)
            return await asyncio.wrap_future(held)

    async def prefill(self, prompt: Prompt, fetch: Ticket | None) -> HeldBlocks:
        if not self.shares_prefixes:
            raise UsageError(f"it keeps no prefixes: {self._not_shared}")
        name = secrets.token_hex(12)
        params: dict[str, Any] = {"hold": name, "scope": prompt.folded_fields()}
        if fetch is not None:
            params["fetch"] = msgspec.to_builtins(Fetch(fetch, len(prompt.tokens)))
        tokens = prompt.tokens
        if not (self.steps_back or self.worker.scope.lookahead):
            tokens = [*tokens, tokens[-1]]  # vLLM runs some token after the checkpoint at the end.
        body = {"prompt": tokens, "max_tokens": 1, "cache_salt": prompt.folded_salt()}
        if prompt.adapter is not None:
            self._check_adapter(prompt.adapter)
            body["model"] = prompt.adapter.name
        with pending_hold() as held:
            self.own_prefills[name] = held
            try:
                await self.server.complete(body | {"kv_transfer_params": {"kvfabric": params}})
            finally:
                self.own_prefills.pop(name, None)
            if not (held.running() or held.done()):
                raise KVFabricError("vLLM's server did not run the prompt on this engine")
            blocks = await asyncio.shield(asyncio.wrap_future(held))  # A drafter may still run.
            if prompt.adapter is not None:
                self._check_adapter(prompt.adapter)  # It may have been loaded anew meanwhile.
            return blocks

    def _check_adapter(self, adapter: Adapter) -> None:
        if not adapter.content or self.worker.adapters.get(adapter.name) != adapter.content:
            raise UsageError(f"it does not have those weights for the adapter {adapter.name!r}")

    async def use_slab(self, slab: SharedSlab | None) -> None:
        await self.slab_server.attach(slab)

    async def copy_out(self, tables: list[BlockIds], part: Part) -> None:
        await self.slab_server.copy_out(tables, part)

    def evict(self, keys: Sequence[Key]) -> None:
        self.holder.evict(self.index.pop(keys))


def _addresses_of(ranks: list[RankHandshake]) -> list[RankAddress]:
    return [rank.slab_client_address for rank in ranks]
