"""Where an engine stands in its `vllm serve`: among data-parallel ranks, hosts and processes."""

import argparse
import logging
import os
import sys
from typing import Any

from vllm import envs

from kvfabric.base import net, settings
from kvfabric.base.errors import UsageError, suggestion
from kvfabric.cache.options import AUTO
from kvfabric.engines.vllm.flags import read_flags
from kvfabric.engines.vllm.metadata import RankHandshake
from kvfabric.engines.vllm.patches import failure_policy
from kvfabric.engines.vllm.patches.install import is_on
from kvfabric.worker.options import WorkerOptions

log = logging.getLogger(__name__)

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


_VLLMS_OWN = {"model", "dtype", "device", "kv_memory", "max_model_len", "streaming"}
"""These fields of `WorkerOptions` are no settings of the connector."""


def settings_for(config: Any, *, is_scheduler: bool) -> WorkerOptions:
    """Return the connector's settings for this process, and tell vLLM's scheduler of `recompute`.

    Call it in the connector's constructor. Each data-parallel rank has its own id.
    """
    transfer = config.kv_transfer_config
    values = _given_values(transfer.kv_connector_extra_config)
    # A remote process may have been given the `host` of its engine's first machine.
    may_be_remote = not is_scheduler or config.parallel_config.data_parallel_backend == "ray"
    if may_be_remote and "host" in values and not net.is_own(values["host"]):
        values["host"] = net.address_towards(values["host"])
    index = _data_parallel_index(config)
    if "id" in values and index is not None:
        values["id"] += f"-dp{index}"
    outermost = transfer
    if is_on(failure_policy.PATCH):
        outermost = failure_policy.outermost_transfer_config(transfer)
    if "recompute" in (transfer.kv_load_failure_policy, outermost.kv_load_failure_policy):
        values["recompute"] = True
    defaults = {"model": config.model_config.model, "host_cache": 0}
    if "host_cache" not in values:  # It has no tier of its own, but has not declined its host's.
        defaults["cache_service"] = AUTO
    options = settings.build(WorkerOptions, defaults | values)
    settings.export(data_ports=options.data_ports)
    if options.recompute and is_scheduler:
        outermost.kv_load_failure_policy = "recompute"
    return options


def is_only_connector(config: Any) -> bool:
    """Tell whether ours is known to be the engine's one connector. Call it as `settings_for`."""
    transfer = config.kv_transfer_config
    is_known = is_on(failure_policy.PATCH)
    return is_known and failure_policy.outermost_transfer_config(transfer) is transfer


def _given_values(extra_config: dict[str, Any]) -> dict[str, Any]:
    names = {field.name for field in settings.fields_of(WorkerOptions)} - _VLLMS_OWN
    for name in extra_config.keys() - names - _FOR_NIXL:
        raise UsageError(f"KVFabricConnector has no setting {name!r}.{suggestion(name, names)}")
    if isinstance(routers := extra_config.get("router"), list):
        extra_config = extra_config | {"router": ",".join(map(str, routers))}
    # KVFABRIC_URL names the router, for commands such as `status`.
    values = settings.read(WorkerOptions, "KVFabricConnector", extra_config, {"url", *_VLLMS_OWN})
    if "router" in values:
        net.split_addresses(values["router"])  # raises for a bad address
        if "host" not in values:
            values["host"] = net.address_towards_any(values["router"])
    return values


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
    """Return the flags of the engine's server. Its engines inherit only its command line."""
    is_in_server = "serve" in sys.argv or "api_server" in sys.argv[0]
    flags = read_flags(sys.argv[1:] if is_in_server else [])
    flags.api_key = flags.api_key or [os.getenv("VLLM_API_KEY")]
    return flags


def check_deployment(
    config: Any, options: WorkerOptions, ranks: list[RankHandshake], place: str
) -> None:
    """Refuse what cannot work across the engine's hosts. `place` is where its scheduler runs."""
    is_ray_actor = config.parallel_config.data_parallel_backend == "ray"
    if options.router and not options.url and (is_ray_actor or server_arguments().headless):
        raise UsageError(
            "this data-parallel rank has no HTTP server of its own for the router to reach. "
            "Set KVFabricConnector's `url` to that of the server which leads it."
        )
    are_ids_as_given = getattr(envs, "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", False)
    if are_ids_as_given and config.kv_transfer_config.is_kv_producer:
        log.warning(
            "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION is set. vLLM fails if a request's id comes "
            "again while the blocks of its finished prefill still await their decoder."
        )
    if all(rank.slab_client_address.place == place for rank in ranks):
        return
    hosts = [options.host, *(net.split_address(rank.pulse)[0] for rank in ranks)]
    if any(map(net.is_loopback, hosts)):
        raise UsageError(
            "the engine's ranks are on several hosts, and so cannot listen on loopback. "
            "Set KVFABRIC_HOST on each, or `host` to the address of the first."
        )
