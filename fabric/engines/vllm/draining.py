"""Having a server behind our router finish its requests on SIGTERM. By default vLLM cuts them."""

import functools
import os
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from kvfabric.base.lifecycle import DRAIN_S


@functools.cache
def drain_by_default() -> None:
    """Give such a server a `--shutdown-timeout`, unless it has one other than 0."""
    create_engine_config = EngineArgs.create_engine_config

    @functools.wraps(create_engine_config)
    def with_timeout(arguments: Any, *more: Any, **keywords: Any) -> Any:
        transfer = arguments.kv_transfer_config
        name = getattr(transfer, "kv_connector", None)
        extra_config = getattr(transfer, "kv_connector_extra_config", {})
        if not arguments.shutdown_timeout and _joins_router(name, extra_config):
            arguments.shutdown_timeout = int(DRAIN_S)
        return create_engine_config(arguments, *more, **keywords)

    EngineArgs.create_engine_config = with_timeout


def _joins_router(connector: str | None, extra_config: dict[str, Any]) -> bool:
    if connector == "MultiConnector":
        return any(
            _joins_router(each.get("kv_connector"), each.get("kv_connector_extra_config", {}))
            for each in extra_config.get("connectors", ())
        )
    router = extra_config.get("router") or os.environ.get("KVFABRIC_ROUTER")
    return connector == "KVFabricConnector" and bool(router)
