"""Where an engine stands in its `vllm serve`: among data-parallel ranks, hosts and processes."""

import argparse
import os
import sys
from typing import Any

import msgspec
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvfabric.base.errors import UsageError
from kvfabric.base.net import is_loopback, split_address
from kvfabric.engines.vllm.metadata import RankHandshake
from kvfabric.engines.vllm.patches import failure_policy
from kvfabric.engines.vllm.patches.install import is_on
from kvfabric.worker.options import Settings, settings_of

# These are NixlConnector's. They are ignored, so that changing the connector's name is enough.
_FOR_NIXL = {
    "backends",
    "bidirectional_kv_xfer",
    "decoder_kv_blocks_ttl",
    "enable_cross_layers_blocks",
    "enforce_handshake_compat",
    "engine_ttl",
    "kv_recompute_threshold",
    "mamba_checkpoint_backoff",
    "num_threads",
    "push_registration_timeout",
    "ucx_backend_params",
    # NixlConnector ignores these too. Launch scripts have them for a proxy's discovery of servers.
    "http_ip",
    "http_port",
    "proxy_ip",
    "proxy_port",
    "send_type",
    "nccl_num_channels",
    "mem_pool_size_gb",
}


def settings_for(config: Any, *, is_scheduler: bool) -> Settings:
    """Return the connector's settings for this process, and tell vLLM's scheduler of `recompute`.

    Call it in the connector's constructor. Each data-parallel rank has its own id.
    """
    transfer = config.kv_transfer_config
    may_be_remote = not is_scheduler or config.parallel_config.data_parallel_backend == "ray"
    extra_config = transfer.kv_connector_extra_config
    settings = settings_of("KVFabricConnector", extra_config, _FOR_NIXL, may_be_remote)
    index = _data_parallel_index(config)
    if settings.id is not None and index is not None:
        settings = msgspec.structs.replace(settings, id=f"{settings.id}-dp{index}")
    outermost = transfer
    if is_on(failure_policy.PATCH):
        outermost = failure_policy.outermost_transfer_config(transfer)
    if "recompute" in (transfer.kv_load_failure_policy, outermost.kv_load_failure_policy):
        settings = msgspec.structs.replace(settings, recompute=True)
    if settings.recompute and is_scheduler:
        outermost.kv_load_failure_policy = "recompute"
    return settings


def _data_parallel_index(config: Any) -> int | None:
    """A dense model's ranks are told that they are alone. Only the engine's id says otherwise."""
    index: int = config.parallel_config.data_parallel_index
    return index if config.kv_transfer_config.engine_id.endswith(f"_dp{index}") else None


def rank_in_server(config: Any) -> int | None:
    """Return the `X-data-parallel-rank` that picks this engine, or None if its server has one."""
    parallel, index = config.parallel_config, _data_parallel_index(config)
    if index is None or parallel.data_parallel_external_lb:
        return None
    return int(parallel.data_parallel_rank_local) if parallel.data_parallel_hybrid_lb else index


def needed_processes(config: Any) -> tuple[str, ...]:
    """Return parts of the titles of the server's processes that this engine's requests wait for."""
    if config.parallel_config.data_parallel_size == 1:
        return ("::APIServer",)
    # The ranks of a mixture of experts take each step together.
    return "::APIServer", "::EngineCore", "::Worker", "::DPCoordinator"


def server_arguments() -> argparse.Namespace:
    """Return the server's `api_key` and `headless`. Its engines inherit only its command line."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config")
    parser.add_argument("--headless", action="store_true")
    parser.add_argument("--api-key", "--api_key", nargs="+", default=[os.getenv("VLLM_API_KEY")])
    arguments = sys.argv[1:] if "serve" in sys.argv or "api_server" in sys.argv[0] else []
    file = parser.parse_known_args(arguments)[0].config
    in_file = FlexibleArgumentParser().load_config_file(file) if file else []
    return parser.parse_known_args([*in_file, *arguments])[0]


def check_deployment(
    config: Any, settings: Settings, ranks: list[RankHandshake], place: str
) -> None:
    """Refuse what cannot work across the engine's hosts. `place` is where its scheduler runs."""
    is_ray_actor = config.parallel_config.data_parallel_backend == "ray"
    if settings.router and not settings.url and (is_ray_actor or server_arguments().headless):
        raise UsageError(
            "this data-parallel rank has no HTTP server of its own for the router to reach. "
            "Set KVFabricConnector's `url` to that of the server which leads it."
        )
    if all(rank.place == place for rank in ranks):
        return
    hosts = [settings.host, *(split_address(rank.pulse)[0] for rank in ranks)]
    if any(map(is_loopback, hosts)):
        raise UsageError(
            "the engine's ranks are on several hosts, and so cannot listen on loopback. "
            "Set KVFABRIC_HOST on each, or `host` to the address of the first."
        )
    if settings.cache.stores():
        raise UsageError(
            "KVFabricConnector's tiers need all of an engine's ranks on its scheduler's host."
        )
