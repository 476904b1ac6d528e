"""The examples in docs/transports.md, as they stand there."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

from kvfabric.transports import (
    Endpoint,
    LaneUnavailable,
    Spans,
    StreamLink,
    TransferError,
    Transport,
    endpoint,
    registry,
    serve_stream,
)
from tests.transports.gpu import emulated
from tests.transports.peer import contents_of, pattern, pools_of, python_path

ROOT = Path(__file__).parents[2]
EMBEDDING, WRITES, PLUG_IN = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/transports.md").read_text(), re.DOTALL
)


def test_writes_by_address(capsys):
    exec(WRITES, {})
    assert capsys.readouterr().out == "sent shm cma 8256\n"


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
    assert "SKIPPED" not in done.stdout


class Streams(Transport):
    """A plug-in on the C core's streams, from public names alone. It reaches only this process."""

    lanes = ("pair",)
    regions: ClassVar = {}

    def register(self, memory, lane):
        self.regions[id(memory)] = memory, []
        return str(id(memory)).encode()

    def unregister(self, memory, lane):
        for stream, thread in self.regions.pop(id(memory))[1]:
            stream.shutdown(socket.SHUT_RDWR)
            thread.join()
            stream.close()

    def connect(self, address, lane, timeout):
        if int(address) not in self.regions:
            raise LaneUnavailable("the region is closed")
        memory, served = self.regions[int(address)]
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        for stream in theirs:
            served.append((stream, threading.Thread(target=serve_stream, args=(stream, memory))))
            served[-1][1].start()
        resources = contextlib.ExitStack()
        return StreamLink(list(map(resources.enter_context, ours)), resources)

    def close(self):
        for memory, _ in list(self.regions.values()):
            self.unregister(memory, "pair")


def test_a_plug_in_reads_many_buffers_over_sockets_of_its_own(monkeypatch):
    for module in (endpoint, registry):
        monkeypatch.setattr(module, "transport_class", lambda name: Streams)
    contents = pattern(9 << 20)
    targets = pools_of(np.zeros_like(contents), "private", 7)
    with Endpoint("streams") as both:
        source = both.register(pools_of(contents, "private", 5))
        connection = both.connect(source.descriptor, both.register(targets))
        connection.read(Spans(0, 0, contents.size)).wait()
        assert np.array_equal(contents_of(targets), contents)
        source.close()
        with pytest.raises(TransferError, match="the region is closed"):
            connection.read(Spans(0, 0, 8)).wait()
