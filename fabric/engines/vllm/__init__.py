"""KVFabricConnector, for vLLM. Start at `connector.py`. The manual's page is docs/vllm.md."""

import contextlib
import sys


def register() -> None:
    """Tell vLLM the connector's name. vLLM loads the rest only if its configuration has that name.

    Each of its processes calls this, through the entry point `vllm.general_plugins`.
    """
    # A forked process has inherited the name. A vLLM that has moved its factory must still start.
    with contextlib.suppress(ValueError, ImportError, AttributeError, TypeError):
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        KVConnectorFactory.register_connector(
            "KVFabricConnector", "kvfabric.engines.vllm.connector", "KVFabricConnector"
        )
    if "dynamo.vllm.kv_connector_protocols" in sys.modules:  # Dynamo has a table of names too.
        from kvfabric.engines.dynamo.patches import BY_NAME

        if not BY_NAME.misfits():
            BY_NAME.apply()
