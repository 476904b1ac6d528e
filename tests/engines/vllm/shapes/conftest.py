"""Real servers of many shapes, too slow for CI. `scripts/test-vllm --shapes` runs them."""

import pytest


@pytest.fixture(scope="module")
def plain(model):
    from tests.engines.vllm.servers import vllm

    with vllm(model) as server:
        yield server.wait_until_healthy()
