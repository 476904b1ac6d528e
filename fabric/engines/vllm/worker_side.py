"""The connector in each of vLLM's workers: it loads blocks, and announces the layers it writes."""

import heapq
import logging
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvfabric.engines.vllm.layout import kv_group_of, layer_groups_of
from kvfabric.engines.vllm.metadata import Handshake, Outcomes, Step
from kvfabric.handoff.agent import KVAgent
from kvfabric.worker.rank_loads import RankLoader, RankOutcome
from kvfabric.worker.settings import Settings

log = logging.getLogger(__name__)

MOST_STREAMED_PREFILLS = 4
"""Announcing each layer takes the model's thread some time, so only a step's longest do that."""


class WorkerSide:
    """Drives one tensor-parallel rank's `KVAgent`. It belongs to the thread that runs the model."""

    def __init__(
        self, config: Any, cache_config: Any, settings: Settings, caches: dict[str, Any], rank: int
    ) -> None:
        groups = layer_groups_of(config, cache_config)
        kv_groups = [kv_group_of(group, caches, config, cache_config) for group in groups]
        self._agent = KVAgent(
            kv_groups,
            rank=rank,
            ranks=config.parallel_config.tensor_parallel_size,
            name=settings.id or "this decoder",
            require_lane=settings.require_lane,
            **settings.transport_options(),
        )
        views = [caches[group.layers[0]] for group in groups]
        token_bytes = sum(
            len(group.layers) * (kv_group.total_heads or 1) * view.shape[3] * view.element_size()
            for group, kv_group, view in zip(groups, kv_groups, views, strict=True)
            if group.kind == "full"
        )
        self.handshake = Handshake(self._agent.handshake, [v.shape[2] for v in views], token_bytes)
        self._loader = RankLoader(self._agent)
        self._device = views[0].device
        self._recomputes = settings.recompute
        # With micro-batches, a layer's hook fires before all of the step's tokens are written.
        # The last layer waits for the step's end, which announces the other groups too.
        is_microbatched = config.parallel_config.use_ubatching
        self._streamed_layers = set() if is_microbatched else set(groups[0].layers[:-1])
        self._writes: dict[bytes, int] = {}
        self._streamed: list[bytes] = []
        self._reported: list[RankOutcome] = []

    def begin(self, step: Step) -> None:
        """Start the step's loads before its forward pass, so that the two overlap."""
        if step.staging is not None:
            self._loader.attach(step.staging)
        # Steps that are still queued may write to blocks that the scheduler has given to a load.
        earlier_steps = self._record_event() if step.loads else None
        for load in step.loads:
            self._loader.start(load, earlier_steps)
        for request_id in step.cancelled:
            self._loader.cancel(request_id)
        self._writes = step.writes
        self._streamed = heapq.nlargest(
            MOST_STREAMED_PREFILLS, step.writes, step.writes.__getitem__
        )

    def announce(self, layer: str | None) -> None:
        """Say that the step has queued its writes to a layer, or to all of them if it is None."""
        if self._writes and (layer is None or layer in self._streamed_layers):
            written = self._record_event()
            for ticket in self._writes if layer is None else self._streamed:
                self._agent.ready(ticket, layer, tokens=self._writes[ticket], after=written)

    def _record_event(self) -> Any:
        """Mark the end of what is queued on the model's stream, which is this thread's."""
        if self._device.type != "cuda":
            return None
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._device))
        return event

    def take_results(self) -> Any:
        """Tell vLLM, exactly once, of each load that has ended and so writes no more."""
        ended = self._loader.take_outcomes()
        failed = {outcome.request_id: outcome.failure for outcome in ended if outcome.failure}
        if not self._recomputes:  # vLLM ends the request before the scheduler side sees why.
            for request_id, failure in failed.items():
                log.error("%s: failed, because %s", request_id, failure)
        self._reported += ended
        return KVConnectorTransferResults(
            finished_recving={outcome.request_id for outcome in ended}, failed_recving=set(failed)
        )

    def take_outcomes(self) -> Outcomes | None:
        """Return, for the scheduler side, the outcomes that vLLM has been told of."""
        reported, self._reported = self._reported, []
        return Outcomes(reported) if reported else None

    def close(self) -> None:
        """End every load, and stop serving the KV cache."""
        self._agent.close()
