import os

import pytest

from tests.chaos.network import Network

IS_ISOLATED = "ISOLATED_NETWORK" in os.environ
collect_ignore_glob = [] if IS_ISOLATED else ["test_*.py"]


def pytest_report_header():
    return [] if IS_ISOLATED else ["tests/chaos needs namespaces: scripts/test-chaos runs it"]


@pytest.fixture
def network():
    with Network() as network:
        yield network
