"""A process keeps the secret that it started with, and so do the children that it starts again."""

import sys

from kvfabric.base.secret import cluster_secret
from kvfabric.launch.commands import Command
from kvfabric.launch.supervised import Child
from tests.support import eventually

SHOW = "from kvfabric.base.secret import control_secret; print(control_secret())"


def test_a_change_of_the_file_reaches_no_running_command(tmp_path, monkeypatch):
    (file := tmp_path / "secret").write_text("a" * 32)
    monkeypatch.setenv("KVFABRIC_SECRET_FILE", str(file))
    assert cluster_secret() == "a" * 32
    file.write_text("b" * 32)
    assert cluster_secret() == "a" * 32
    lines = []
    Child("child", lambda: Command([sys.executable, "-c", SHOW], {}), {}, lines.append)
    assert eventually(lambda: lines) == [f"child {'a' * 32}"]
