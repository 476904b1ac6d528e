"""vLLM's connector interface, handed on to a `Scheduling` or a `Rank`."""

import logging
from collections import Counter
from typing import Any

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvfabric.engines.vllm.engine import Engine
from kvfabric.engines.vllm.metadata import Handshake, Outcomes, Step
from kvfabric.engines.vllm.rank import Rank
from kvfabric.engines.vllm.scheduling import Scheduling
from kvfabric.engines.vllm.settings import settings_of
from kvfabric.engines.vllm.stats import Metrics, Stats
from kvfabric.engines.vllm.strands import strands_of

log = logging.getLogger(__name__)


class KVFabricConnector(KVConnectorBase_V1, SupportsHMA):
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        transfer = vllm_config.kv_transfer_config
        self._settings = settings_of(transfer.kv_connector_extra_config)
        strands_of(vllm_config, kv_cache_config)  # refuses what we cannot move
        self._halves: list[Scheduling | Rank] = []
        if role == KVConnectorRole.SCHEDULER and self._settings.recompute:
            transfer.kv_load_failure_policy = "recompute"
            log.info('a failed load is recomputed. To fail it instead, set "recompute": false.')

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
        while self._halves:
            self._halves.pop().close()

    # ---- in the scheduler ----

    def set_xfer_handshake_metadata(self, metadata: dict[int, Handshake]) -> None:
        shards = [metadata[rank].shard for rank in sorted(metadata)]
        configs = self._vllm_config, self._kv_cache_config, self._settings
        self._scheduling = Scheduling(Engine(*configs, self._kv_cache_manager, shards))
        self._halves.append(self._scheduling)

    def on_new_request(self, request: Any) -> None:
        self._scheduling.on_new_request(request)

    def may_load_async(self, request: Any) -> bool:
        half = self._scheduling
        return half.borrowing.is_loading(request) or half.tiers.applies_to(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._scheduling.matched_tokens(request, num_computed_tokens)
        return count, bool(count)

    def get_external_cache_hit_sources(self, request: Any, count: int) -> dict[Any, int]:
        sources = Counter[Any]()
        for tier, tokens in self._scheduling.engine.origin_of(request).hits.items():
            sources[CacheHitSource.HOST if tier == "host" else CacheHitSource.DISK] += tokens
        return dict(sources) or {CacheHitSource.P2P: count}

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduling.on_allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduling.next_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduling.on_outcomes(connector_output.kv_connector_worker_meta)

    def request_finished_all_groups(
        self, request: Any, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduling.on_finished(request)

    def request_finished(
        self, request: Any, block_ids: object
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, block_ids)

    def has_pending_push_work(self) -> bool:
        """Keeps the engine stepping, since only its thread can take blocks back from a lease."""
        return bool(self._halves) and self._scheduling.holds_blocks

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role != KVConnectorRole.SCHEDULER or self._scheduling.stats.is_empty():
            return None
        stats, self._scheduling.stats = self._scheduling.stats, Stats()
        return stats

    # ---- in each rank ----

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        configs = self._vllm_config, self._kv_cache_config, self._settings
        self._rank = Rank(*configs, kv_caches, get_tensor_model_parallel_rank())
        self._halves.append(self._rank)

    def get_handshake_metadata(self) -> Handshake:
        return Handshake(self._rank.shard)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._rank.begin(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads began when the step's metadata was bound."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has been confirmed."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        self._rank.layer_written(layer_name)

    def wait_for_save(self) -> None:
        self._rank.step_written()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._rank.results()

    def build_connector_worker_meta(self) -> Outcomes | None:
        return self._rank.outcomes()


def _log_as_vllm_does() -> None:
    ours, theirs = logging.getLogger("kvfabric"), logging.getLogger("vllm")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.level)
