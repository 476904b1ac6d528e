"""The examples in docs/transports.md, as they stand there."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.transports.gpu import emulated
from tests.transports.peer import python_path

ROOT = Path(__file__).parents[2]
EMBEDDING, PLUG_IN = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/transports.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_embedding(kind, capsys):
    code = EMBEDDING
    if kind == "torch":
        as_tensors = "import torch\n" + "\n".join(
            f"{name} = [torch.tensor(layer) for layer in {name}]" for name in ("source", "target")
        )
        code = code.replace("\nwith Endpoint", f"{as_tensors}\nwith Endpoint")
    exec(code, {})
    assert capsys.readouterr().out == "shm cma\n"


def test_the_plug_in_passes_the_conformance_suite(tmp_path):
    (tmp_path / "my_module.py").write_text(PLUG_IN)
    (metadata := tmp_path / "my_module-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my-module\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[kvfabric.transports]\nproc = my_module:ProcTransport\n"
    )
    memory = "shared>private" + ("" if emulated.WHY_NOT else ",emulated>emulated")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/transports/test_conformance.py"],
        cwd=ROOT,
        env=os.environ
        | {"PYTHONPATH": python_path(tmp_path), "CONFORMANCE_ROUTES": "proc"}
        | {"CONFORMANCE_MIB": "8", "CONFORMANCE_MEMORY": memory},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    (skipped,) = re.findall("SKIPPED.*", done.stdout)
    assert "has no unregister()" in skipped
