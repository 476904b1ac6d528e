"""Compares KVFabricConnector with NixlConnector, on prompts of 1,024 tokens.

Each pair of servers runs behind the stock vllm-router. Each connector times its own transfers, from
the first read to the last byte. Run it as `scripts/test-vllm --beside-nixl`.
"""

import contextlib
import re
import time
from typing import Any

from scripts.experiments.in_vllm import Contender, Figures, compare, processes_of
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


def idle_share(servers: list[Any]) -> float:
    """Return the percentage of a core that the busiest process takes while nothing is asked."""
    processes = processes_of(servers)
    time.sleep(3)  # vLLM itself spins for a second after its last step.
    for process in processes:
        process.cpu_percent()
    time.sleep(10)
    return max(process.cpu_percent() for process in processes)


def one_request(name: str, decoder: Any, router: Any, seed: int) -> Figures:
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
    return {"transfer": total("sum") - seconds, "ttft": ttft}


def pair(name: str, running: contextlib.ExitStack) -> Contender:
    """Start a prefill server, a decode server and the stock router."""
    prefiller = running.enter_context(server(name, "kv_producer"))
    decoder = running.enter_context(server(name, "kv_consumer"))
    router = stock_router(prefiller.wait_until_healthy(), decoder.wait_until_healthy())
    router = running.enter_context(router).wait_until_healthy()

    def measure(run: int) -> Figures:
        time.sleep(1)
        figures = one_request(name, decoder, router, run)
        if run == RUNS:
            idle = idle_share([prefiller, decoder])
            lanes = set(re.findall(r'lane="(\S+?)"', decoder.http.get("/metrics").text))
            lanes |= set(re.findall(r"\| (\S+/\S+) +\|", decoder.output()))
            print(f"result: {name} used {sorted(lanes)}, idle {idle:.1f}%")
        return figures

    return [prefiller, decoder, router], measure


if __name__ == "__main__":
    for name, medians in compare(pair, list(SECONDS), RUNS).items():
        print(f"result: {name}: {medians['transfer'] * 1e3:.1f} ms, TTFT {medians['ttft']:.2f} s")
