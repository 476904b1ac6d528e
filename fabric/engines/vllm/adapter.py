"""vLLM as the engine of a `KVWorker`."""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.control.records import Ticket
from kvfabric.control.routing import Adapter, Fetch, Prompt, Role
from kvfabric.engines.gpu import gpu_utilization
from kvfabric.engines.vllm.identity.scope import engine_kind, has_flag, job_id
from kvfabric.engines.vllm.identity.sharing import is_causal, why_not_shared
from kvfabric.engines.vllm.identity.weights import Weights
from kvfabric.engines.vllm.metadata import Handshake
from kvfabric.engines.vllm.patches.versions import reprefillable_tokens
from kvfabric.engines.vllm.pool.blocks import BlockHolder
from kvfabric.engines.vllm.pool.index import PrefixIndex
from kvfabric.engines.vllm.ranked import RankedAdapter, RankedEngine
from kvfabric.engines.vllm.server.deployment import (
    needed_processes,
    rank_in_server,
    server_arguments,
)
from kvfabric.kv.keys import Key
from kvfabric.kv.pool import BlockCounts
from kvfabric.scheduler.rate import Rate
from kvfabric.scheduler.scheduler import Load
from kvfabric.worker.adapter import HeldBlocks, pending_hold
from kvfabric.worker.options import Settings

log = logging.getLogger(__name__)

_ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode"}


class VllmAdapter(RankedAdapter):
    """Gives a `KVWorker` its view of one vLLM engine.

    It belongs to the event loop that made it. vLLM's thread writes `requests` and `prefill_rate`,
    and takes entries out of `own_prefills`.
    """

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        settings: Settings,
        manager: Any,
        ranks: list[Handshake],
        weights: Weights,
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
        self.requests: dict[str, Any] = {}
        self.prefill_rate = Rate()
        self.is_paused = False
        self._gpu = ranks[0].gpu
        self.own_prefills: dict[str | None, Future[HeldBlocks]] = {}
        # A decoder steps back to run the last token. A window, a ring or a state cannot do that,
        # so there the prefill worker leaves the prompt's last tokens to the decoder.
        self.steps_back = all(group.kind == "full" for group in self.groups)
        self.held_back_tokens = max(0 if self.steps_back else 1, reprefillable_tokens(config))
        is_changed_by_cut = self.held_back_tokens and not is_causal(config, self.groups)
        self.hands_over = bool(self.groups) and not is_changed_by_cut
        self._not_shared = why_not_shared(config, ranks)
        self.shares_prefixes = self._not_shared is None
        self.holder = BlockHolder(manager, self.groups, ranks[0].kernel_block_sizes)
        stored = [group.spec.block_size for group in self.groups if group.kind != "uncached"]
        engine = RankedEngine(
            kind=engine_kind(config, settings.weights_revision),
            role=_ROLES.get(config.kv_transfer_config.kv_role, "both"),
            handshakes=[rank.agent for rank in ranks],
            block_sizes=stored or [1],  # Without KV, the ranks' idle agents have such a block.
            windows=self.holder.windows,
            lacks_for_tiers=self._not_shared,
            api_key=server_arguments().api_key[0],
            pulses=[rank.pulse for rank in ranks],
            needed_processes=needed_processes(config),
        )
        model = config.model_config
        super().__init__(
            settings,
            engine,
            model=model.model,
            aliases=[model.served_model_name, weights.scope.model],  # Offline, the rest are paths.
            scope=weights.scope,
            context=model.max_model_len,
            vocabulary=model.get_vocab_size(),
            token_bytes=ranks[0].token_bytes,
            data_parallel_rank=rank_in_server(config),
            lends=self.shares_prefixes,
        )
        worker, room = self.worker, self.holder.room_for_pins(model.max_model_len)
        worker.total_tokens, worker.spare_tokens, worker.checkpoint_tokens = room
        weights.on_new_scope = lambda scope: worker.set_scope(scope, weights.handoff_scope)
        weights.loras.on_change = lambda adapters: setattr(self.worker, "adapters", adapters)
        self.index = PrefixIndex(self.worker)
        self.lists_prefixes = settings.router is not None and self.shares_prefixes
        if self.lists_prefixes:
            self.index.subscribe(manager.block_pool)

    def blocks(self) -> BlockCounts:
        return self.holder.counts()

    def is_busy(self) -> bool:
        statuses = {request.status for request in list(self.requests.values())}
        has_work = bool(statuses - {RequestStatus.WAITING_FOR_STREAMING_REQ})
        return not self.is_paused and (has_work or self.server.expects_requests)

    def workload(self) -> Load:
        requests = list(self.requests.values())
        queued = self.server.expected_tokens + sum(
            max(request.num_prompt_tokens - request.num_computed_tokens, 0)
            for request in requests
            if not has_flag(request, "do_remote_prefill")
        )
        blocks = self.blocks()
        room = self.config.model_config.max_model_len  # Without KV, any request fits.
        if self.groups:
            room = (blocks.total - blocks.in_use) * self.groups[0].spec.block_size
        not_routed = sum(job_id(request) is None for request in requests)
        rate = self.prefill_rate.value
        return Load(queued, room, rate, not_routed, gpu_utilization=gpu_utilization(self._gpu))

    async def hold(self, keys: Sequence[Key]) -> HeldBlocks:
        with pending_hold() as held:
            self.holder.hold_cached(*self.index.find(keys), held)
            return await asyncio.wrap_future(held)

    async def prefill(self, prompt: Prompt, fetch: Ticket | None, *, saves: bool) -> HeldBlocks:
        if not self.shares_prefixes:
            raise UsageError(f"it keeps no prefixes: {self._not_shared}")
        name = secrets.token_hex(12)
        params = {"hold": name, "scope": prompt.folded_fields(), "unsaved": not saves}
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

    def evict(self, keys: Sequence[Key]) -> None:
        self.holder.evict(self.index.pop(keys))
