import os

IS_ISOLATED = "ISOLATED_NETWORK" in os.environ
collect_ignore_glob = [] if IS_ISOLATED else ["test_*.py"]


def pytest_report_header():
    return [] if IS_ISOLATED else ["tests/kubernetes needs namespaces: scripts/test-kubernetes"]
