"""vLLM's connector interface. Each call goes on to a `SchedulerSide` or a `WorkerSide`."""

import logging
from collections import Counter
from typing import Any

import msgspec
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvfabric.engines.vllm.engine_hooks import watch_engine
from kvfabric.engines.vllm.layout import layer_groups_of
from kvfabric.engines.vllm.metadata import Handshake, Outcomes, Step
from kvfabric.engines.vllm.scheduler_side import SchedulerSide
from kvfabric.engines.vllm.stats import Metrics, Stats
from kvfabric.engines.vllm.weights import Weights
from kvfabric.engines.vllm.worker_side import WorkerSide
from kvfabric.worker.request import TierSource
from kvfabric.worker.settings import settings_of

log = logging.getLogger(__name__)

# These are NixlConnector's. They are ignored, so that changing the connector's name is enough.
_FOR_NIXL = {"backends", "num_threads", "enforce_handshake_compat", "enable_cross_layers_blocks"}


class KVFabricConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one of these in its scheduler, and one in each of its tensor-parallel workers."""

    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        transfer = vllm_config.kv_transfer_config
        settings = settings_of(type(self).__name__, transfer.kv_connector_extra_config, _FOR_NIXL)
        layer_groups_of(vllm_config, kv_cache_config)  # This refuses what we cannot move.
        self._open_side: SchedulerSide | WorkerSide | None = None
        if role == KVConnectorRole.SCHEDULER and settings.recompute:
            transfer.kv_load_failure_policy = "recompute"
            log.info('a failed load is recomputed. To fail it instead, set "recompute": false.')
        if transfer.kv_load_failure_policy == "recompute":
            settings = msgspec.structs.replace(settings, recompute=True)
        self._configs = vllm_config, kv_cache_config, settings

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Any order works. In this one a head's block is one span, whatever the ranks."""
        return None if not vllm_config.model_config or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)

    def shutdown(self) -> None:
        side, self._open_side = self._open_side, None
        if side is not None:
            side.close()

    # ---- in the scheduler ----

    def set_xfer_handshake_metadata(self, metadata: dict[int, Handshake]) -> None:
        ranks = list(metadata.values())
        config, _, settings = self._configs
        manager = self._kv_cache_manager
        self._weights = Weights(config, settings.weights_revision)
        watch_engine(manager, self._weights)
        self._scheduler_side = SchedulerSide(*self._configs, manager, ranks, self._weights)
        self._open_side = self._scheduler_side

    def reset_cache(self) -> bool:
        self._weights.on_reset()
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
        if not isinstance(source, TierSource):
            return {CacheHitSource.P2P: count}
        sources = Counter[Any]()
        for tier, tokens in source.loading.tokens_by_tier(source.tokens.start).items():
            sources[CacheHitSource.HOST if tier == "host" else CacheHitSource.DISK] += tokens
        return dict(+sources)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler_side.on_allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler_side.next_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        outcomes = connector_output.kv_connector_worker_meta
        for outcome in outcomes.each if outcomes else ():
            self._scheduler_side.adapter.loads.on_outcome(outcome)

    def request_finished_all_groups(self, request: Any, block_ids: object) -> tuple[bool, Any]:
        # vLLM may free the blocks at once, since we take references on those that we still need.
        return False, self._scheduler_side.on_finished(request)

    def request_finished(self, request: Any, block_ids: object) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, block_ids)

    def has_pending_push_work(self) -> bool:
        return self._open_side is not None and self._scheduler_side.adapter.holder.expects_release

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role != KVConnectorRole.SCHEDULER or self._scheduler_side.stats.is_empty():
            return None
        stats, self._scheduler_side.stats = self._scheduler_side.stats, Stats()
        return stats

    # ---- in each worker ----

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        self._worker_side = WorkerSide(*self._configs, kv_caches, get_tensor_model_parallel_rank())
        self._open_side = self._worker_side

    def get_handshake_metadata(self) -> Handshake:
        return self._worker_side.handshake

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker_side.begin(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads began when the step's metadata was bound."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has been confirmed."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        self._worker_side.announce(layer_name)

    def wait_for_save(self) -> None:
        self._worker_side.announce(None)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker_side.take_results()

    def build_connector_worker_meta(self) -> Outcomes | None:
        return self._worker_side.take_outcomes()


def _log_as_vllm_does() -> None:
    ours, theirs = logging.getLogger("kvfabric"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers = list(theirs.handlers)
        ours.propagate = False
        ours.setLevel(theirs.level)
