"""The connector in each of vLLM's workers: it loads blocks, and announces the layers it writes."""

import heapq
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvfabric.engines.vllm.loads import RankLoader, RankOutcome
from kvfabric.engines.vllm.metadata import Outcomes, RankHandshake, StepOrders
from kvfabric.engines.vllm.patches.versions import has_release
from kvfabric.engines.vllm.pool.groups import LayerGroup
from kvfabric.engines.vllm.pool.layout import kernel_block_size, kv_group_of
from kvfabric.engines.vllm.pool.modules import Modules
from kvfabric.engines.vllm.server.health import RankPulse
from kvfabric.engines.vllm.step_fence import RankMarks
from kvfabric.handoff.agent import KVAgent
from kvfabric.worker.options import WorkerOptions

log = logging.getLogger(__name__)

MOST_STREAMED_PREFILLS = 4
"""Announcing each layer takes the model's thread some time, so only a step's longest do that."""


class RankCache(NamedTuple):
    """One rank's part of the KV cache."""

    rank: int
    """Ranks are numbered stage by stage."""
    caches: dict[str, Any]
    groups: list[LayerGroup]
    layers: list[list[str]]
    """The names of each group's layers, on all pipeline stages."""
    modules: Modules


class WorkerSide:
    """Drives one rank's `KVAgent`. It belongs to the thread that runs the model."""

    def __init__(
        self, config: Any, cache_config: Any, settings: WorkerOptions, ours: RankCache
    ) -> None:
        groups = ours.groups
        self._agent = _agent_for(ours, config, cache_config, settings)
        views = [ours.caches[group.layers[0]] for group in groups]
        token_bytes = sum(
            each.block_bytes
            * each.total_heads
            * each.total_layers
            // (each.block_tokens * each.heads * each.layers)
            for group, each in zip(groups, self._agent._layouts, strict=False)
            if group.kind == "full"
        )
        self._device = views[0].device if views else torch.device("cpu")
        self._pulse = RankPulse(self._agent._loop, settings.host)
        self._loader = RankLoader(self._agent, settings.host if _may_span_hosts(config) else None)
        self.handshake = RankHandshake(
            agent=self._agent.handshake,
            groups=groups,
            kernel_block_sizes=list(map(kernel_block_size, groups, views)),
            decided=ours.modules.decided_settings(),
            caches_prefixes=config.cache_config.enable_prefix_caching,
            token_bytes=token_bytes,
            gpu=self._device.index,
            pulse=self._pulse.address,
            slab_client_address=self._loader.slab_client_address,
        )
        self._has_drafter = config.speculative_config is not None
        self._recomputes = settings.recompute
        # With micro-batches, a layer's hook fires before all of the step's tokens are written.
        # The last layer waits for the step's end, which announces the other groups too.
        is_microbatched = config.parallel_config.use_ubatching
        is_streamed = groups and not is_microbatched
        self._streamed_layers = set(groups[0].layers[:-1]) if is_streamed else set()
        self._defers_frees = _defers_frees(config)
        self._last_writes: Any = None
        """This event follows all that may still write to the blocks which a load is given."""
        self._writes: dict[bytes, int] = {}
        self._streamed: list[bytes] = []
        self._reported: list[RankOutcome] = []
        self._sent: set[str] = set()
        self._marks = RankMarks()

    def begin(self, step: StepOrders) -> None:
        """Start the step's loads before its forward pass, so that the two overlap."""
        self._pulse.progress += 1
        drafted = self._writes if self._has_drafter else {}
        earlier_steps = self._record_event() if drafted or step.written else None
        for ticket, tokens in (drafted | dict.fromkeys(step.written)).items():
            self._agent.ready(ticket, tokens=tokens, after=earlier_steps)
        # If vLLM defers its frees, only the work from before the first step has to be waited for.
        if self._last_writes is None or (step.loads and not self._defers_frees):
            self._last_writes = self._record_event()
        for load in step.loads:
            self._loader.start(load, self._last_writes)
        for request_id in step.cancelled:
            self._loader.cancel(request_id)
        if step.mark is not None:
            self._marks.add(step.mark, self._record_event())
        self._sent.update(step.sent)
        self._writes = step.writes
        self._streamed = heapq.nlargest(
            MOST_STREAMED_PREFILLS, step.writes, step.writes.__getitem__
        )

    def on_layer(self, layer: str) -> None:
        """Announce that the model has queued this step's writes to a layer."""
        self._pulse.progress += 1
        if self._streamed and layer in self._streamed_layers:
            self._announce(self._streamed, layer)

    def on_forward_end(self) -> None:
        """Stop announcing layers. A drafter may pass through its own several times."""
        self._streamed = []

    def on_step_end(self) -> None:
        """Announce all layers. With a drafter, which may not have run, the next step does that."""
        if self._writes and not self._has_drafter:
            self._announce(self._writes, None)

    def _announce(self, tickets: Iterable[bytes], layer: str | None) -> None:
        written = self._record_event()
        for ticket in tickets:
            self._agent.ready(ticket, layer, tokens=self._writes[ticket], after=written)

    def _record_event(self) -> Any:
        """Mark the end of what is queued on the model's stream, which is this thread's."""
        if self._device.type != "cuda":
            return None
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._device))
        return event

    def take_results(self) -> Any:
        """Tell vLLM, exactly once, of each offer and each load that has ended."""
        ended = self._loader.take_outcomes()
        failed = {outcome.request_id: outcome.failure for outcome in ended if outcome.failure}
        if not self._recomputes:  # vLLM ends the request before the scheduler side sees why.
            for request_id, failure in failed.items():
                log.error("%s: failed, because %s", request_id, failure)
        self._reported += ended
        sent, self._sent = self._sent, set()
        return KVConnectorTransferResults(
            finished_sending=sent,
            finished_recving={outcome.request_id for outcome in ended},
            failed_recving=set(failed),
        )

    def take_outcomes(self) -> Outcomes | None:
        """Return, for the scheduler side, the outcomes that vLLM has been told of."""
        reported, self._reported = self._reported, []
        passed = self._marks.take_passed()
        return Outcomes(reported, passed) if reported or passed else None

    def close(self) -> None:
        """End every load, and stop serving the KV cache."""
        self._agent.close()


def _agent_for(ours: RankCache, config: Any, cache_config: Any, settings: WorkerOptions) -> KVAgent:
    stages = config.parallel_config.pipeline_parallel_size
    ranks = stages * config.parallel_config.tensor_parallel_size
    if not ours.groups:
        # A worker gets its name and its address from an agent, so one without KV has an idle one.
        nothing = [torch.zeros(1, 1)]
        return KVAgent(nothing, block_axis=0, rank=ours.rank, ranks=ranks, transport="shm")
    kv_groups = [
        kv_group_of(group, layers, ours.caches, ours.modules, config, cache_config)
        for group, layers in zip(ours.groups, ours.layers, strict=True)
    ]
    return KVAgent(
        kv_groups,
        rank=ours.rank,
        ranks=ranks,
        stages=stages,
        name=settings.id or "this decoder",
        require_lane=settings.require_lane,
        host=settings.host,
        transport=settings.transport,
        encrypt=settings.encrypt,
        verify=settings.verify,
    )


def _may_span_hosts(config: Any) -> bool:
    parallel = config.parallel_config
    return bool(parallel.nnodes > 1 or parallel.distributed_executor_backend not in ("uni", "mp"))


def _defers_frees(config: Any) -> bool:
    """Tell whether vLLM gives a load only blocks whose last step has completed."""
    if has_release((0, 36)):  # The connector says that it `has_unordered_loads`.
        return True
    # Before 0.36 that holds only for a consumer, and a step's drafter may still be running.
    return bool(config.kv_transfer_config.is_kv_consumer and config.speculative_config is None)
