"""These experiments measure the scheduler, the simulator, and the gain from streaming."""

import asyncio
import os
import random
import sys
from array import array
from functools import partial
from pathlib import Path
from statistics import median

from bench.experiments.timing import interleaved, real_cluster, timed
from kvfabric.bench.serve.driver import measure
from kvfabric.bench.serve.workloads import from_trace
from kvfabric.bench.trace.reading import Entry, read_trace
from kvfabric.bench.trace.report import replay
from kvfabric.bench.trace.simulator import Setup
from kvfabric.kv.keys import block_hints, pack_tokens
from kvfabric.scheduler import Worker
from kvfabric.scheduler.policies import Cost
from kvfabric.scheduler.scheduler import POOL, Hints, Load, Scheduler
from tests.chaos.network import Network
from tests.chaos.rig import Rig
from tests.models import SMOLLM, random_prompt

TOKEN_BYTES = 46_080


def _hints(tokens: list[int]) -> "array[int]":
    return block_hints(bytes(32), pack_tokens(tokens), 16)


def decision() -> None:
    """Time one placement of 32,768 tokens among 256 workers, which each hold some of its prefix."""
    rng = random.Random(0)
    scheduler = Scheduler(Cost())
    samples = []
    tokens = list(range(32_768))
    hashings = (timed(_hints, tokens) for _ in range(9))
    seconds, blocks = sorted(hashings)[4]  # This is the median run.
    for number in range(256):
        role = "decode" if number % 2 else "prefill"
        scheduler.join(Worker(id=str(number), role=role, token_bytes=327_680, lends=True))
        scheduler.report(str(number), Load(rng.randrange(50_000), prefill_rate=5000), ())
        scheduler.hold(str(number), POOL, blocks[: rng.randrange(len(blocks))], [])
    scheduler.place("in flight", 32, 1, Hints({16: [1, 2]}))
    for name, hints in {"held by all": blocks, "new": [~hint for hint in blocks]}.items():
        for job in range(2000):
            spent, placed = timed(scheduler.place, str(job), 32_768, 100, Hints({16: hints}))
            scheduler.finish(placed)
            samples.append(spent)
        print(f"  {name}: {median(samples[-2000:]) * 1e3:.2f} ms")
    print(f"  hashing the prompt beforehand: {seconds * 1e3:.1f} ms")


def simulator() -> None:
    """Compare the simulator with a live cluster, on a trace's first 40 requests, shrunk."""
    path = os.environ.get("TRACE")
    if not path:
        sys.exit("Set TRACE to a trace in Mooncake's format.")
    workload = from_trace(read_trace(Path(path))[:40], block=16, slowdown=9, output=1)
    with real_cluster("--prefill=2") as cluster:
        unrelated = [Entry(0, 12_000, 1, [-n] * 24) for n in range(1, 7)]
        warm_up = from_trace(unrelated, block=16, slowdown=1, output=1)
        asyncio.run(measure("", cluster.url, warm_up, 1, False, lambda: None))
        rate = median(w["prefill_rate"] for w in cluster.workers().values() if w["prefill_rate"])
        step = median(timed(cluster.complete, [n], 1)[0] for n in range(9))
        live = asyncio.run(measure("", cluster.url, workload, 1, True, lambda: None))
    entries = [
        Entry(turn.at * 1e3, len(turn.tokens), 1, list(_hints(turn.tokens)))
        for (turn,) in workload.sessions
    ]
    setup = Setup(
        policy="cost",
        prefill=2,
        decode=1,
        cache_tokens=23_000,
        prefill_rate=rate,
        decode_rate=1 / step,
        max_batch=64,
        token_bytes=TOKEN_BYTES,
        link=5e9,
        block_tokens=16,
    )
    simulated = replay(setup, entries, lambda: None)
    print(f"  measured beforehand: {rate:.0f} tokens/s, {step * 1e3:.0f} ms a step")
    for name in ("ttft_mean_s", "ttft_p50_s", "ttft_p99_s"):
        print(f"  {name}: live {getattr(live, name):.2f}, simulated {getattr(simulated, name):.2f}")


def streaming() -> None:
    """Time the wait from the end of prefill until the decoder has the KV, streamed and whole."""

    def steps(name: str, seed: int) -> dict[str, float]:
        _, receipt, _ = rigs[name].complete(random_prompt(513, seed), 1)
        return receipt["timeline_ms"]

    def wait(name: str, seed: int) -> float:
        timeline = steps(name, seed)
        return timeline["loaded"] - timeline["prefilled"]

    with (
        Network() as network,
        Rig(network, SMOLLM, checkable=False) as streamed,
        Rig(network, SMOLLM, checkable=False, KVFABRIC_STREAMING="0") as whole,
    ):
        rigs = {"streamed": streamed, "whole": whole}
        for name, rig in rigs.items():
            rig.start("prefill-0", "decode-0", flags=["--transport=ucx:tcp"])
            prefill_ms = steps(name, 100)["prefilled"]
        # Slow the link down until the transfer takes half as long as prefill.
        bits_per_s = 8e3 * 512 * TOKEN_BYTES / (prefill_ms / 2)
        for rig in rigs.values():
            rig.nodes["decode-0"].host.throttle(bits_per_s)
        waits = interleaved({name: partial(wait, name) for name in rigs}, 3)
    print(f"  prefill {prefill_ms:.0f} ms; waits in ms {waits}")
    print(f"  {waits['streamed'] / waits['whole']:.1%}")


MEASUREMENTS = decision, simulator, streaming
