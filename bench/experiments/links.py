"""What `bench transfer` does not print by itself."""

import json
import subprocess
from statistics import median

from kvfabric.bench.transfer.race import Plan, race
from kvfabric.bench.transfer.workload import Workload
from tests.cache.entries import SECRET
from tests.chaos.network import Network
from tests.e2e.processes import Command
from tests.support import KVFABRIC, eventually


def one_socket():
    workload = Workload(32 << 10, 8192)
    results = race(Plan([workload], "ucx:tcp", [], 21), lambda *_: None)
    for (entry, heat), samples in results.samples.items():
        if heat:
            speed = heat.size / median(samples.seconds) / 1e9
            print(f"  {entry.name} {entry.setting}: {speed:.2f} GB/s")


def more_pages():
    few, many = Workload(4096, 16_384), Workload(4096, 163_840)
    results = race(Plan([few, many], "shm,tcp:tcp,ucx:tcp", [], 9, limits=False), lambda *_: None)
    for entry, extra in results.extra_memory.items():
        short, long = (median(results.samples[entry, each].seconds) for each in (few, many))
        print(
            f"  {entry.name} {entry.lane}: {long / short:.1f} times; {extra / 2**20:.0f} MiB extra"
        )


def shaped_link():
    for gbit, size in ((1, "64MiB"), (10, "256MiB")):
        print(f"  {gbit} Gbit/s")
        _shaped_link(gbit, size)


def _shaped_link(gbit, size):
    with Network() as network:
        source, reader = network.host(), network.host()
        reader.throttle(gbit * 1e9)
        bench, env = [*KVFABRIC, "bench", "transfer"], {"KVFABRIC_SECRET": SECRET}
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


MEASUREMENTS = one_socket, more_pages, shaped_link
