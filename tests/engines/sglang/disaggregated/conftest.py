import os
from importlib.util import find_spec

import pytest

from tests.cache.entries import SECRET

CAN_RUN = find_spec("sglang") and os.environ.get("ISOLATED_NETWORK")
collect_ignore_glob = [] if CAN_RUN else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def secret():
    os.environ["KVFABRIC_SECRET"] = SECRET
