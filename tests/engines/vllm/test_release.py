"""vLLM finds the connector by the names that users of the release have in their configuration."""

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.plugins import load_general_plugins

from tests.release.surface import recorded

RELEASED = recorded("names")["classes_named_in_configuration"]["vllm"]


@pytest.mark.parametrize("module", [None, RELEASED["module"]], ids=["by name", "by module"])
def test_vllm_loads_the_connector(module):
    load_general_plugins()
    config = KVTransferConfig(
        kv_connector=RELEASED["name"], kv_connector_module_path=module, kv_role="kv_both"
    )
    connector = KVConnectorFactory.get_connector_class(config)
    assert issubclass(connector, KVConnectorBase_V1)
    assert connector.__module__.startswith("kvfabric.")
