"""Measures the lanes in ways that `kvfabric bench transfer` does not print."""

import json
import subprocess
from statistics import median

from kvfabric.bench.transfer.race import Plan, race
from kvfabric.bench.transfer.workload import PageWorkload
from tests.cache.entries import SECRET
from tests.chaos.network import Network
from tests.e2e.processes import Command
from tests.support import KVFABRIC, eventually


def one_socket() -> None:
    """Compare `ucx:tcp` with plain vectored sockets, one and several."""
    workload = PageWorkload(32 << 10, 8192)
    results = race(Plan([workload], "ucx:tcp", [], 21), lambda *_: None)
    for (entry, its_workload), samples in results.samples.items():
        if its_workload == workload:
            speed = workload.size / median(samples.seconds) / 1e9
            print(f"  {entry.name} {entry.setting}: {speed:.2f} GB/s")


def shaped_link() -> None:
    """Run the TCP lanes between two network namespaces, over links of 1 and 10 Gbit/s."""
    for gbit, size in ((1, "64MiB"), (10, "256MiB")):
        print(f"  {gbit} Gbit/s")
        _shaped_link(gbit, size)


def _shaped_link(gbit: int, size: str) -> None:
    with Network() as network:
        source = network.host()
        reader = network.host()
        reader.throttle(gbit * 1e9)
        bench = [*KVFABRIC, "bench", "transfer"]
        env = {"KVFABRIC_SECRET": SECRET}
        with Command(
            f"--listen={source.address}:9000", program=source.prefix + bench, env=env
        ) as side:
            eventually(side.output)
            flags = [
                "--transport=tcp,ucx:tcp",
                "--page-size=4KiB",
                f"--size={size}",
                "--runs=5",
                "--json",
            ]
            command = ["env", f"KVFABRIC_SECRET={SECRET}", *reader.prefix, *bench, *flags]
            report = subprocess.check_output([*command, f"--connect={source.address}:9000"])
    for row in json.loads(report)["rows"]:
        print("  {name} {lane}: {gb_per_s:.4f} GB/s, {share_of_limit:.1%}".format(**row))


MEASUREMENTS = one_socket, shaped_link
