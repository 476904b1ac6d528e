"""The benchmark's GPU modes, on the stand-in. That shows that they run, and nothing of speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

from scripts.experiments import hardware_figures
from tests.transports.gpu import emulated
from tests.transports.peer import python_path

ROOT = Path(__file__).parents[2]
AS_IF_ON_A_GPU = """
from tests.transports.gpu import emulated
from kvfabric.transports.gpu import driver
driver.has_gpu = lambda: True
from kvfabric.cli.main import main
main()
"""


def run(arguments):
    path = python_path(ROOT / "tests/transports/gpu/fake_cupy", ROOT)
    command = [sys.executable, "-c", AS_IF_ON_A_GPU, *arguments]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)


def test_each_figure_of_the_hardware_suite_comes_from_verified_rows():
    emulated.install()
    reports = {}
    for device in hardware_figures.RUNS:
        report = json.loads(run(hardware_figures.arguments_for(device, "4MiB", 1)))
        assert not report["skipped"]
        assert all(row["verified"] and row["matmul_slowdown"] > -1 for row in report["rows"])
        reports[device] = report
    lines = list(hardware_figures.describe(reports))
    assert len(lines) == 6 and all("(target " in line for line in lines)

    table = run(hardware_figures.arguments_for("cuda", "4MiB", 1)[:-1])
    assert "how much slower matrix products run" in table


def test_without_cublas_the_transfers_figures_are_kept(monkeypatch, capfd):
    emulated.install()
    monkeypatch.setenv("WITHOUT_CUBLAS", "1")
    rows = json.loads(run(hardware_figures.arguments_for("cuda", "4MiB", 1)))["rows"]
    assert [(row["verified"], row["matmul_slowdown"]) for row in rows] == [(True, None)] * 4
    assert "were not timed beside cuda: ImportError: libcublas" in capfd.readouterr().err
