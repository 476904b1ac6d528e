"""What vLLM's own code allocates its pool from, given what the connector declares."""

from unittest import mock

import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.platforms import current_platform
from vllm.utils import vmm_driver
from vllm.v1.worker import extensible_kv_cache

from kvfabric.transports.gpu import nvlink


@pytest.mark.parametrize("is_in_a_rack", [False, True])
def test_the_pool_has_fabric_handles_in_a_rack_and_is_cudamallocs_elsewhere(model, is_in_a_rack):
    transfer = KVTransferConfig(kv_connector="KVFabricConnector", kv_role="kv_producer")
    config = EngineArgs(model, kv_transfer_config=transfer).create_engine_config()
    cache = config.cache_config
    cache._extensible_kv_cache_resolved = False
    cache.enable_extensible_kv_cache = cache.kv_cache_memory_bytes = None
    with (
        mock.patch.object(nvlink, "is_in_a_domain", return_value=is_in_a_rack),
        mock.patch.object(current_platform, "is_cuda_alike", return_value=True),
        mock.patch.object(vmm_driver, "imex_channel_available", return_value=True),
    ):
        config._resolve_extensible_kv_cache()
        handle_types = extensible_kv_cache.kv_cache_export_handle_types(config)
        assert extensible_kv_cache.registers_kv_cache_memory(config)
    assert cache.enable_extensible_kv_cache == is_in_a_rack
    assert handle_types == (vmm_driver.MEM_HANDLE_TYPE_FABRIC if is_in_a_rack else 0)
