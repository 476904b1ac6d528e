from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("sglang") else ["test_*.py"]


@pytest.fixture(scope="session")
def hooks():
    """SGLang loads its plug-ins in this process, as it does in a server."""
    from sglang.srt.plugins import load_plugins

    from kvfabric.engines.sglang.plugin import is_watching

    load_plugins()
    assert is_watching(), "SGLang has moved something that we hook"
