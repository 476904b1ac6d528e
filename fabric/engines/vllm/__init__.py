"""KVFabricConnector, for vLLM. Start at `connector.py`. The manual's page is docs/vllm.md."""

import contextlib


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point `vllm.general_plugins`."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # A vLLM that lacks these names must still start. Its streams are then generated again.
    with contextlib.suppress(ImportError, AttributeError):
        from kvfabric.engines.vllm.continuation import allow_continuing

        allow_continuing()
    with contextlib.suppress(ImportError, AttributeError):
        from kvfabric.engines.vllm.draining import drain_by_default

        drain_by_default()
    try:
        KVConnectorFactory.register_connector(
            "KVFabricConnector", "kvfabric.engines.vllm.connector", "KVFabricConnector"
        )
    except ValueError:
        return  # a forked process has inherited it
