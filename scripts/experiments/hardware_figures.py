"""Runs the GPU benchmark for scripts/test-gpu, and judges each figure.

Run it as `python -m scripts.experiments.hardware_figures FOLDER`. It keeps the reports in FOLDER.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support import kvfabric

KIB = 1024
RUNS = {
    "cuda": ("cuda", "4KiB,64KiB"),
    "cpu-to-cuda": ("shm:mapped", "64KiB"),
    "cuda-to-cpu": ("cuda", "64KiB"),
}


def arguments_for(device: str, size: str = "1GiB", runs: int = 7) -> list[str]:
    """Return the `kvfabric` command's arguments for one of RUNS."""
    transport, pages = RUNS[device]
    flags = [f"--device={device}", f"--transport={transport}", f"--page-size={pages}"]
    return ["bench", "transfer", *flags, f"--size={size}", f"--runs={runs}", "--json"]


def describe(reports: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each target, given the benchmark's report for each of RUNS."""
    rows = {
        (device, row["name"] == "limit", row["page_bytes"]): row
        for device, report in reports.items()
        for row in report["rows"]
    }
    for what, device, page, target in [
        ("GPU to GPU, 64 KiB pages", "cuda", 64 * KIB, 0.90),
        ("GPU to GPU, 4 KiB pages", "cuda", 4 * KIB, 0.85),
        ("host to GPU", "cpu-to-cuda", 64 * KIB, 0.90),
        ("GPU to host", "cuda-to-cpu", 64 * KIB, 0.90),
    ]:
        ours = rows[device, False, page]["gb_per_s"]
        limit = rows[device, True, page]["gb_per_s"]
        figure = f"{ours:.1f} GB/s, {ours / limit:.0%} of one copy's {limit:.1f}"
        yield line(what, figure, f"at least {target:.0%}", ours / limit >= target)
    latency = rows["cuda", False, 64 * KIB]["latency_p50_us"]
    yield line("one 64 KiB read", f"{latency:.0f} µs", "at most 50", latency <= 50)
    slowdown = rows["cpu-to-cuda", False, 64 * KIB]["matmul_slowdown"]
    what = "a step beside a load from the host"
    figure = "not measured" if slowdown is None else f"{slowdown:+.1%}"
    yield line(what, figure, "at most +10%", slowdown is not None and slowdown <= 0.10)


def describe_cache(report: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each direction of the host tier, given the report of `bench cache`."""
    for row in report["rows"]:
        if row["tier"] == "host":
            ours, limit = row["gb_per_s"], row["limit_gb_per_s"]
            figure = f"{ours:.1f} GB/s, {ours / limit:.0%} of a pinned copy's {limit:.1f}"
            what = f"the host tier's {row['direction']}"
            yield line(what, figure, "at least 85%", ours / limit >= 0.85)


def line(what: str, figure: str, target: str, is_met: bool) -> str:
    """Format one figure beside its target."""
    return f"{what}: {figure} (target {target}: {'met' if is_met else 'MISSED'})"


def main(folder: str) -> None:
    """Run the benchmarks, save their reports in the folder, and print the figures."""

    def report(name: str, arguments: list[str]) -> Any:
        done = kvfabric(*arguments)
        print(done.stderr, end="")
        done.check_returncode()
        Path(folder, f"{name}.json").write_text(done.stdout)
        return json.loads(done.stdout)

    print(*describe({device: report(device, arguments_for(device)) for device in RUNS}), sep="\n")
    cache = report("cache", ["bench", "cache", "--device=cuda", "--runs=3", "--json"])
    print(*describe_cache(cache), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
