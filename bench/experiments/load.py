"""A cluster at rest, overloaded, and recovering."""

import asyncio
import itertools
import os
import signal
import time
from statistics import median

import aiohttp
import psutil

from bench.experiments.timing import real_cluster, timed
from tests.chaos.network import Network
from tests.chaos.rig import Rig
from tests.models import SMOLLM, random_prompt
from tests.support import eventually

WARM_S, WINDOW_S = 6, 26
_seeds = itertools.count()


def idle():
    with real_cluster("--transport=ucx") as cluster:
        cluster.complete(random_prompt(300, 0))
        processes = [up := psutil.Process(cluster.process.pid), *up.children()]
        for pause in (3, 20):
            time.sleep(pause)
            shares = [process.cpu_percent() for process in processes]
    print(f"  up, router, prefill, decode: {shares} % of a core")


async def throughput(url, clients=0, per_s=0):
    """Answers a second within the window, and the median time that a refusal took."""
    started, served, refusals = time.monotonic(), [], []

    async def ask():
        body = {"prompt": random_prompt(48, next(_seeds)), "max_tokens": 4, "ignore_eos": True}
        asked = time.monotonic()
        async with http.post(f"{url}/v1/completions", json=body) as response:
            assert response.status in (200, 429), await response.text()
            now = time.monotonic()
            served.append(now) if response.status == 200 else refusals.append(now - asked)

    async def keep_asking():
        while True:
            await ask()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        tasks = [asyncio.create_task(keep_asking()) for _ in range(clients)]
        while (elapsed := time.monotonic() - started) < WARM_S + WINDOW_S:
            tasks += [asyncio.create_task(ask()) for _ in range(int(elapsed * per_s) - len(tasks))]
            await asyncio.sleep(0.02)
        for task in tasks:
            task.cancel() or task.result()
        await asyncio.wait(tasks)
    ends = [end for end in served if end > started + WARM_S]
    return (len(ends) - 1) / (ends[-1] - ends[0]), median(refusals or [0])


def overload():
    def press(name, cluster):
        def rate(**load):
            served, refused_in = asyncio.run(throughput(cluster.url, **load))
            refusals.append(refused_in)
            cluster.wait_until_idle()
            return served

        peaks, pressed, refusals = [], [], []
        for _ in range(3):
            peaks.append(rate(clients=8))
            pressed.append(rate(per_s=10 * median(peaks)))
        peak, kept = median(peaks), median(pressed)
        print(f"  {name}: {peak:.2f} requests/s at the peak, {kept / peak:.0%} of it at ten times")
        if any(refusals):
            print(f"  a 429 took {median(refusals[1::2]) * 1e3:.0f} ms")

    # Like a GPU, the stand-in takes time and no core, so it does not compete with the clients.
    with Network() as network, Rig(network, SMOLLM, SECONDS_A_TOKEN="0.003") as rig:
        press("stand-in", rig.start("prefill-0", "decode-0"))
    for flags in ([], ["--ttft-target=5"]):
        with real_cluster(*flags) as cluster:
            press(f"real {flags}", cluster)


def recovery():
    def noticed():
        os.kill(pid := cluster.workers()["prefill-0"]["pid"], signal.SIGSTOP)
        seconds, _ = timed(cluster.wait_for, "decode-0")
        os.kill(pid, signal.SIGCONT)
        cluster.wait_for("prefill-0", "decode-0")
        return round(seconds, 2)

    def router():
        children = psutil.Process(cluster.process.pid).children()
        return next(
            (p for p in children if p.status() != "zombie" and "router" in p.cmdline()), None
        )

    def back():
        (old := router()).kill()
        eventually(lambda: router() not in (None, old))
        return round(timed(eventually, knows_the_prefix)[0], 2)

    def knows_the_prefix():
        if len(cluster.workers()) == 2 and cluster.complete(prompt, 1):
            return cluster.last_decision()["cached_tokens"]

    with real_cluster() as cluster:
        cluster.complete(prompt := random_prompt(100, 0), 1)
        print("  a frozen worker is dropped after", [noticed() for _ in range(5)], "s")
        print("  a new router has its workers and index after", [back() for _ in range(3)], "s")


MEASUREMENTS = idle, overload, recovery
