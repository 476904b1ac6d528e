import pytest

from tests.support import python_path_with

ENTRY_POINTS = """
[kvfabric.policies]
longest-prefix = tests.release.plugins:LongestPrefix
[kvfabric.tiers]
sqlite = tests.release.plugins:SqliteTier
[kvfabric.transports]
proc = tests.release.plugins:ProcTransport
"""


@pytest.fixture(scope="session")
def with_plugins(tmp_path_factory):
    """The environment of a process in which the plug-ins of `plugins.py` are installed."""
    folder = tmp_path_factory.mktemp("plugins")
    metadata = folder / "plugins-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    return python_path_with(folder)
