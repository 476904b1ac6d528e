import os
from importlib.util import find_spec

import pytest

from tests.engines.vllm.conftest import model  # noqa: F401

CAN_RUN = find_spec("dynamo") and os.environ.get("ISOLATED_NETWORK")
collect_ignore_glob = [] if CAN_RUN else ["test_*.py"]


def pytest_report_header():
    return [] if CAN_RUN else ["tests/engines/dynamo needs Dynamo: scripts/test-dynamo runs it"]


@pytest.fixture(scope="session", autouse=True)
def secret():
    os.environ["KVFABRIC_SECRET"] = "the secret of these tests"


@pytest.fixture(scope="session")
def plain(model):  # noqa: F811
    """It starts beside the first test's own servers, so that must wait until it is healthy."""
    from tests.engines.vllm.servers import vllm

    with vllm(model) as server:
        yield server
