"""vLLM's connector interface. Each call goes on to a `SchedulerSide` or a `WorkerSide`."""

# ruff: noqa: E402
from kvfabric.engines.vllm.patches.install import install, log_fit

install()  # With a vLLM that does not fit, the imports below would fail obscurely.

import logging
from collections import Counter
from typing import Any

import torch
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_pp_group, get_tensor_model_parallel_rank
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvfabric.base.net import network_namespace
from kvfabric.cache.store.host_store import HOST
from kvfabric.engines.vllm.identity.weights import EngineScope
from kvfabric.engines.vllm.metadata import Outcomes, RankHandshake, StepOrders
from kvfabric.engines.vllm.patches.engine import unwatch_engine, watch_engine
from kvfabric.engines.vllm.pool.groups import LayerGroup, layer_groups_of, layers_of_all_stages
from kvfabric.engines.vllm.pool.modules import Modules
from kvfabric.engines.vllm.scheduler_side import SchedulerSide
from kvfabric.engines.vllm.server.deployment import (
    check_deployment,
    is_only_connector,
    settings_for,
)
from kvfabric.engines.vllm.server.stats import ConnectorMetrics, Stats
from kvfabric.engines.vllm.worker_side import RankCache, WorkerSide
from kvfabric.transports.gpu import nvlink
from kvfabric.worker.request import TierSource

log = logging.getLogger(__name__)


class KVFabricConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one of these in its scheduler, and one in each of its workers."""

    supports_transfer_polling = True
    has_unordered_loads = True  # Whatever its role, an engine may load from the tiers or a peer.
    _scheduler_side: SchedulerSide

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        is_scheduler = role == KVConnectorRole.SCHEDULER
        if is_scheduler:
            log_fit()
        settings = settings_for(vllm_config, is_scheduler=is_scheduler)
        self._groups = layer_groups_of(vllm_config, kv_cache_config)  # It refuses what cannot move.
        self._open_side: SchedulerSide | WorkerSide | None = None
        if is_scheduler and settings.recompute:
            log.info('a failed load is recomputed. To fail it instead, set "recompute": false.')
        self._is_alone = is_only_connector(vllm_config)
        self._configs = vllm_config, kv_cache_config, settings

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Only vLLM's extensible pool has fabric handles, and LEGACY_IPC turns that off.

        On a plain host it must stay off, since its memory could then not be shared at all.
        """
        if nvlink.is_in_a_domain():
            return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Any order works. In this one a head's block is one span, whatever the ranks."""
        return None if not vllm_config.model_config or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> ConnectorMetrics:
        return ConnectorMetrics(*arguments)

    def shutdown(self) -> None:
        side, self._open_side = self._open_side, None
        if isinstance(side, SchedulerSide):
            unwatch_engine(self._kv_cache_manager)
        if side is not None:
            side.close()

    # ---- in the scheduler ----

    def set_xfer_handshake_metadata(self, metadata: dict[Any, RankHandshake]) -> None:
        ranks = [metadata[rank] for rank in sorted(metadata)]
        if self._open_side is not None:
            self._scheduler_side.sleep.on_handshakes(ranks)
            return
        config, _, settings = self._configs
        check_deployment(config, settings, ranks, network_namespace())
        manager = self._kv_cache_manager
        weights = EngineScope(config, settings, ranks, is_only_connector=self._is_alone)
        self._scheduler_side = SchedulerSide(*self._configs, manager, ranks, weights)
        self._open_side = self._scheduler_side
        watch_engine(manager, self._scheduler_side)

    set_xfer_handshake_metadata_pp_aware = set_xfer_handshake_metadata

    def reset_cache(self) -> bool:
        self._scheduler_side.weights.on_reset()
        return True

    def on_new_request(self, request: Any) -> None:
        self._scheduler_side.on_new_request(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler_side.may_load(request)

    def get_num_new_matched_tokens(self, request: Any, computed: int) -> tuple[int | None, bool]:
        count = self._scheduler_side.matched_tokens(request, computed)
        return count, bool(count)

    def get_external_cache_hit_sources(self, request: Any, count: int) -> dict[Any, int]:
        source = self._scheduler_side.source_of(request)
        if not isinstance(source, TierSource) or source.loading.far is not None:
            return {CacheHitSource.P2P: count}
        sources = Counter[Any]()
        for tier, tokens in source.loading.tokens_by_tier(source.tokens.start).items():
            sources[CacheHitSource.HOST if tier == HOST else CacheHitSource.DISK] += tokens
        return dict(+sources)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return self._scheduler_side.loaded_group_ids(request)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler_side.on_allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepOrders:
        return self._scheduler_side.next_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler_side.offers.on_freed(connector_output.finished_sending or ())
        outcomes = connector_output.kv_connector_worker_meta
        for outcome in outcomes.each if outcomes else ():
            self._scheduler_side.adapter.loads.on_outcome(outcome)
        for mark in outcomes.passed_marks if outcomes else ():
            self._scheduler_side.fence.on_answer(mark)

    def request_finished_all_groups(self, request: Any, block_ids: object) -> tuple[bool, Any]:
        params = self._scheduler_side.on_finished(request)
        # A save takes references on the few blocks that it needs. An offer needs them all.
        return self._scheduler_side.offers.keeps_blocks_of(request), params

    def request_finished(self, request: Any, block_ids: object) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, block_ids)

    def has_pending_push_work(self) -> bool:
        return self._open_side is not None and self._scheduler_side.needs_steps

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role != KVConnectorRole.SCHEDULER or self._scheduler_side.stats.is_empty():
            return None
        stats, self._scheduler_side.stats = self._scheduler_side.stats, Stats()
        return stats

    # ---- in each worker ----

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        config, cache_config, _ = self._configs
        modules = Modules(config, self._groups)
        groups = layer_groups_of(config, cache_config, modules.shards_of)
        stage, stages = _gather_stages(config, groups)
        stage_ranks = config.parallel_config.tensor_parallel_size
        rank = stage * stage_ranks + get_tensor_model_parallel_rank()
        self._rank_cache = RankCache(rank, kv_caches, groups, layers_of_all_stages(stages), modules)
        self.restore_kv_caches()

    def unregister_kv_caches(self) -> None:
        self.shutdown()

    def restore_kv_caches(self) -> None:
        if self._open_side is None:
            self._open_side = self._worker_side = WorkerSide(*self._configs, self._rank_cache)

    def get_handshake_metadata(self) -> RankHandshake:
        return self._worker_side.handshake

    def bind_connector_metadata(self, connector_metadata: StepOrders) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker_side.begin(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads began when the step's metadata was bound."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has been confirmed."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        self._worker_side.on_layer(layer_name)

    def finish_forward(self) -> None:
        self._worker_side.on_forward_end()

    def wait_for_save(self) -> None:
        self._worker_side.on_step_end()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker_side.take_results()

    def build_connector_worker_meta(self) -> Outcomes | None:
        return self._worker_side.take_outcomes()


def _gather_stages(config: Any, ours: list[LayerGroup]) -> tuple[int, list[list[LayerGroup]]]:
    """Return this rank's pipeline stage, and each stage's groups. A rank is shown only its own."""
    stages = [ours] * config.parallel_config.pipeline_parallel_size
    if len(stages) == 1:
        return 0, stages
    torch.distributed.all_gather_object(stages, ours, get_pp_group().cpu_group)
    return get_pp_group().rank_in_group, stages


def _log_as_vllm_does() -> None:
    ours, theirs = logging.getLogger("kvfabric"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers = list(theirs.handlers)
        ours.propagate = False
        ours.setLevel(theirs.level)
