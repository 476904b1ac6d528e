"""Finding the configuration from which vLLM's scheduler reads its policy for failed loads.

The scheduler reads it once it has constructed the connector, so the constructor may still set it.
But `MultiConnector` shows each of its connectors only a configuration of that connector's own.
"""

import traceback
from typing import Any

from kvfabric.engines.vllm.patches.patch import Needs, Patch

PATCH = Patch(
    "recompute under MultiConnector",
    [
        Needs(
            "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector",
            "_kv_transfer_config",
        )
    ],
    loss="MultiConnector needs its own kv_load_failure_policy set to recompute",
    is_guard=False,
)


def outermost_transfer_config(ours: Any) -> Any:
    """Return that of the `MultiConnector` which is constructing our connector, or else `ours`."""
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

    outermost = ours
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(caller, MultiConnector):
            outermost = getattr(caller, "_kv_transfer_config", outermost)
    return outermost
