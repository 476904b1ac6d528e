"""KVFabricConnector beside NixlConnector, each behind the stock vllm-router, on 1,024 tokens.

Each transfer is timed by its own connector, from the first read to the last byte.
"""

import contextlib
import re
import time
from statistics import median

import psutil

from tests.engines.vllm.servers import greedy, metric, stock_router, vllm
from tests.models import SMOLLM, random_prompt
from tests.support import eventually, free_port

RUNS, MEMORY = 7, 110 << 20
SECONDS = {"kvfabric": "vllm:kvfabric_transfer_seconds", "NIXL": "vllm:nixl_xfer_time_seconds"}


def server(name, role):
    if name == "kvfabric":
        return vllm(SMOLLM, role, memory=MEMORY)
    env = {"UCX_NET_DEVICES": "lo", "UCX_PROTO_INFO": "y"}
    env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
    return vllm(SMOLLM, role, connector="NixlConnector", memory=MEMORY, env=env)


def processes_of(servers):
    parents = [psutil.Process(each.process.pid) for each in servers]
    return [process for parent in parents for process in (parent, *parent.children(True))]


def idle_share(servers):
    """Of a core, for the busiest process."""
    processes = processes_of(servers)
    time.sleep(3)  # vLLM itself spins for a second after its last step
    for process in processes:
        process.cpu_percent()
    time.sleep(10)
    return max(process.cpu_percent() for process in processes)


def one_request(name, decoder, router, seed):
    def total(part):
        return metric(decoder.url, f"{SECONDS[name]}_{part}")

    count, seconds, started = total("count"), total("sum"), time.perf_counter()
    greedy(router, random_prompt(1024, seed), 1)
    ttft = time.perf_counter() - started
    eventually(lambda: total("count") > count or greedy(decoder, [1], 1) is None)
    return total("sum") - seconds, ttft


def main():
    pools, results = {}, {name: [] for name in SECONDS}
    with contextlib.ExitStack() as running:
        for name in SECONDS:
            pair = [
                running.enter_context(server(name, f"kv_{r}")) for r in ("producer", "consumer")
            ]
            router = running.enter_context(stock_router(*(s.wait_until_healthy() for s in pair)))
            pools[name] = *pair, router.wait_until_healthy()
            signal_all(pools[name], "suspend")
            running.callback(signal_all, pools[name], "resume")
        idle = {}
        for seed in range(RUNS + 1):  # the first one connects
            for name, servers in pools.items():
                # Only one pair runs at a time, so that neither takes a core from the other.
                signal_all(servers, "resume")
                time.sleep(1)
                results[name].append(one_request(name, *servers[1:], seed))
                if seed == RUNS:
                    idle[name] = idle_share(servers[:2])
                    lanes = set(re.findall(r'lane="(\S+?)"', servers[1].http.get("/metrics").text))
                    lanes |= set(re.findall(r"\| (\S+/\S+) +\|", servers[1].output()))
                    print(f"result: {name} used {sorted(lanes)}")
                signal_all(servers, "suspend")
    for name, rows in results.items():
        transfer, ttft = map(median, zip(*rows[1:], strict=True))
        print(f"result: {name}: {transfer * 1e3:.1f} ms, TTFT {ttft:.2f} s, idle {idle[name]:.1f}%")


def signal_all(servers, what):
    for process in processes_of(servers):
        getattr(process, what)()


if __name__ == "__main__":
    main()
