"""Measures a cluster at rest, under overload, and while it recovers."""

import asyncio
import itertools
import os
import signal
import time
from statistics import median
from typing import Any

import aiohttp
import psutil

from scripts.experiments.timing import real_cluster, timed
from tests.chaos.network import Network
from tests.chaos.rig import Rig
from tests.models import SMOLLM, random_prompt
from tests.support import eventually

WARM_S = 6
WINDOW_S = 26
_seeds = itertools.count()


def idle() -> None:
    """Print the CPU share of each process of an idle cluster."""
    with real_cluster("--transport=ucx") as cluster:
        cluster.complete(random_prompt(300, 0))
        up = psutil.Process(cluster.process.pid)
        processes = [up, *up.children()]
        for pause in (3, 20):
            time.sleep(pause)
            shares = [process.cpu_percent() for process in processes]
    print(f"  up, router, prefill, decode: {shares} % of a core")


async def throughput(url: str, clients: int = 0, per_s: float = 0) -> tuple[float, float]:
    """Load an endpoint, from `clients` that ask in a loop or at `per_s` requests a second.

    Return the answers a second within the window, and the median seconds that a refusal took.
    """
    started = time.monotonic()
    served = []
    refusals = []

    async def ask() -> None:
        body = {"prompt": random_prompt(48, next(_seeds)), "max_tokens": 4, "ignore_eos": True}
        asked = time.monotonic()
        async with http.post(f"{url}/v1/completions", json=body) as response:
            assert response.status in (200, 429), await response.text()
            now = time.monotonic()
            if response.status == 200:
                served.append(now)
            else:
                refusals.append(now - asked)

    async def keep_asking() -> None:
        while True:
            await ask()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        tasks = [asyncio.create_task(keep_asking()) for _ in range(clients)]
        while time.monotonic() - started < WARM_S + WINDOW_S:
            due = int((time.monotonic() - started) * per_s)
            tasks += [asyncio.create_task(ask()) for _ in range(due - len(tasks))]
            await asyncio.sleep(0.02)
        for task in tasks:
            if not task.cancel():
                task.result()  # The task has ended, so raise its error if it had one.
        await asyncio.wait(tasks)
    ends = [end for end in served if end > started + WARM_S]
    return (len(ends) - 1) / (ends[-1] - ends[0]), median(refusals or [0])


def overload() -> None:
    """Compare the throughput at the peak load with that at ten times the load."""

    def press(name: str, cluster: Any) -> None:
        def rate(**load: Any) -> float:
            served, refused_in = asyncio.run(throughput(cluster.url, **load))
            refusals.append(refused_in)
            cluster.wait_until_idle()
            return served

        peaks = []
        pressed = []
        refusals = []
        for _ in range(3):
            peaks.append(rate(clients=8))
            pressed.append(rate(per_s=10 * median(peaks)))
        peak = median(peaks)
        kept = median(pressed)
        print(f"  {name}: {peak:.2f} requests/s at the peak, {kept / peak:.0%} of it at ten times")
        if any(refusals):
            print(f"  a 429 took {median(refusals[1::2]) * 1e3:.0f} ms")

    # Like a GPU, the stand-in takes time and no core, so it does not compete with the clients.
    with Network() as network, Rig(network, SMOLLM, SECONDS_A_TOKEN="0.003") as rig:
        press("stand-in", rig.start("prefill-0", "decode-0"))
    for flags in ([], ["--ttft-target=5"]):
        with real_cluster(*flags) as cluster:
            press(f"real {flags}", cluster)


def recovery() -> None:
    """Time how soon a frozen worker is dropped, and how soon a new router knows the cluster."""

    def noticed() -> float:
        pid = cluster.workers()["prefill-0"]["pid"]
        os.kill(pid, signal.SIGSTOP)
        seconds, _ = timed(cluster.wait_for, "decode-0")
        os.kill(pid, signal.SIGCONT)
        cluster.wait_for("prefill-0", "decode-0")
        return round(seconds, 2)

    def router() -> psutil.Process | None:
        for child in psutil.Process(cluster.process.pid).children():
            if child.status() != "zombie" and "router" in child.cmdline():
                return child
        return None

    def back() -> float:
        old = router()
        old.kill()
        eventually(lambda: router() not in (None, old))
        seconds, _ = timed(eventually, knows_the_prefix)
        return round(seconds, 2)

    def knows_the_prefix() -> bool:
        if len(cluster.workers()) != 2:
            return False
        cluster.complete(prompt, 1)
        return cluster.last_decision()["cached_tokens"] > 0

    with real_cluster() as cluster:
        prompt = random_prompt(100, 0)
        cluster.complete(prompt, 1)
        print("  a frozen worker is dropped after", [noticed() for _ in range(5)], "s")
        print("  a new router has its workers and index after", [back() for _ in range(3)], "s")


MEASUREMENTS = idle, overload, recovery
