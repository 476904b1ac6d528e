"""Compares KVFabricConnector with NixlConnector, on prompts of 1,024 tokens.

Each pair of servers runs behind the stock vllm-router. Each connector times its own transfers, from
the first read to the last byte. Run it as `scripts/test-vllm --beside-nixl`.
"""

import contextlib
import re
import time
from collections.abc import Iterable
from statistics import median
from typing import Any

import psutil

from tests.engines.vllm.servers import greedy, metric, stock_router, vllm
from tests.models import SMOLLM, random_prompt
from tests.support import eventually, free_port

RUNS = 7
MEMORY = 110 << 20
SECONDS = {"kvfabric": "vllm:kvfabric_transfer_seconds", "NIXL": "vllm:nixl_xfer_time_seconds"}


def server(name: str, role: str) -> Any:
    """Start one vLLM server with the named connector."""
    if name == "kvfabric":
        return vllm(SMOLLM, role, memory=MEMORY)
    env = {"UCX_NET_DEVICES": "lo", "UCX_PROTO_INFO": "y"}
    env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
    return vllm(SMOLLM, role, connector="NixlConnector", memory=MEMORY, env=env)


def processes_of(servers: Iterable[Any]) -> list[psutil.Process]:
    """List the servers' processes and all their children."""
    parents = [psutil.Process(each.process.pid) for each in servers]
    return [process for parent in parents for process in (parent, *parent.children(True))]


def idle_share(servers: Iterable[Any]) -> float:
    """Return the percentage of a core that the busiest process takes while nothing is asked."""
    processes = processes_of(servers)
    time.sleep(3)  # vLLM itself spins for a second after its last step.
    for process in processes:
        process.cpu_percent()
    time.sleep(10)
    return max(process.cpu_percent() for process in processes)


def one_request(name: str, decoder: Any, router: Any, seed: int) -> tuple[float, float]:
    """Send one prompt, and return the seconds of its transfer and its time to the first token."""

    def total(part: str) -> float:
        return metric(decoder.url, f"{SECONDS[name]}_{part}")

    count = total("count")
    seconds = total("sum")
    started = time.perf_counter()
    greedy(router, random_prompt(1024, seed), 1)
    ttft = time.perf_counter() - started
    # vLLM publishes the statistics of a transfer only with a later step, so cause some.
    eventually(lambda: total("count") > count or greedy(decoder, [1], 1) is None)
    return total("sum") - seconds, ttft


def main() -> None:
    """Start both pairs, send them requests in turns, and print the medians."""
    pools = {}
    results = {name: [] for name in SECONDS}
    with contextlib.ExitStack() as running:
        for name in SECONDS:
            prefiller = running.enter_context(server(name, "kv_producer"))
            decoder = running.enter_context(server(name, "kv_consumer"))
            router = stock_router(prefiller.wait_until_healthy(), decoder.wait_until_healthy())
            router = running.enter_context(router)
            pools[name] = prefiller, decoder, router.wait_until_healthy()
            signal_all(pools[name], "suspend")
            running.callback(signal_all, pools[name], "resume")
        idle = {}
        for seed in range(RUNS + 1):  # The first request connects, and is not counted.
            for name, servers in pools.items():
                prefiller, decoder, router = servers
                # Only one pair runs at a time, so that neither takes a core from the other.
                signal_all(servers, "resume")
                time.sleep(1)
                results[name].append(one_request(name, decoder, router, seed))
                if seed == RUNS:
                    idle[name] = idle_share([prefiller, decoder])
                    lanes = set(re.findall(r'lane="(\S+?)"', decoder.http.get("/metrics").text))
                    lanes |= set(re.findall(r"\| (\S+/\S+) +\|", decoder.output()))
                    print(f"result: {name} used {sorted(lanes)}")
                signal_all(servers, "suspend")
    for name, rows in results.items():
        transfer, ttft = map(median, zip(*rows[1:], strict=True))
        print(f"result: {name}: {transfer * 1e3:.1f} ms, TTFT {ttft:.2f} s, idle {idle[name]:.1f}%")


def signal_all(servers: Iterable[Any], what: str) -> None:
    """Call `suspend` or `resume` on all the servers' processes."""
    for process in processes_of(servers):
        getattr(process, what)()


if __name__ == "__main__":
    main()
