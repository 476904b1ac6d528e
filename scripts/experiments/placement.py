"""Measures the scheduler, the simulator, and the gain from streaming."""

import asyncio
import dataclasses
import os
import random
import sys
import tempfile
import time
from array import array
from functools import partial
from pathlib import Path
from statistics import median

from kvfabric.bench.serve.calibration import calibrate
from kvfabric.bench.serve.driver import measure
from kvfabric.bench.serve.workloads import ServeWorkload, from_trace
from kvfabric.kv.keys import block_hints, pack_tokens
from kvfabric.router.rates import Rates
from kvfabric.scheduler import Worker
from kvfabric.scheduler.policies import Cost
from kvfabric.scheduler.scheduler import POOL, Hints, Load, Scheduler
from kvfabric.sizing.replay import replay
from kvfabric.sizing.simulator import Scenario
from kvfabric.sizing.traces.reading import Trace, read_trace
from scripts.experiments.timing import interleaved, real_cluster, timed
from tests.chaos.network import Network
from tests.chaos.rig import Rig
from tests.models import SMOLLM, random_prompt

TOKEN_BYTES = 46_080
LIVE_REQUESTS = 200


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
    """Calibrate a live cluster, record a run of it, and compare that with its replay."""
    path = os.environ.get("TRACE")
    if not path:
        sys.exit("Set TRACE to a trace in Mooncake's format.")
    whole = read_trace(Path(path))
    # A conversation's requests share their second block, so this keeps whole conversations.
    some = [each for each in whole.entries if each.hash_ids[1:] and each.hash_ids[1] % 41 == 0]
    trace = dataclasses.replace(whole, entries=some[:LIVE_REQUESTS])
    for pools in ("--prefill=1", "--decode=1"), ("--prefill=0", "--decode=2"):
        with tempfile.TemporaryDirectory() as folder:
            recording = Path(folder) / "trace.jsonl"
            with real_cluster(*pools, f"--record-trace={recording}") as cluster:
                rates = asyncio.run(calibrate(cluster.url, lambda what: None))
                time.sleep(2)
                recording.write_bytes(b"")
                asyncio.run(measure("", cluster.url, _paced(trace, rates), 1, True, lambda: None))
            recorded = read_trace(recording)
        setup = Scenario(rates, recorded.block_tokens, routers_know_speeds=False)
        row = replay(setup, recorded.entries, lambda: None)
        live = recorded.observed
        assert live and live.gap_mean_s
        print(f"  {' '.join(pools)}: {len(recorded.entries)} requests; {rates}")
        for name, seen, simulated in (
            ("mean TTFT", live.ttft_mean_s, row.ttft_mean_s),
            ("p99 TTFT", live.ttft_p99_s, row.ttft_p99_s),
            ("ITL", live.gap_mean_s, row.itl_mean_s),
            ("reuse", live.cached_token_fraction, row.cached_token_fraction),
        ):
            print(f"    {name}: live {seen:.4f}, replay {simulated:.4f}, {simulated / seen:.2f}x")


def _paced(trace: Trace, rates: Rates) -> ServeWorkload:
    """Shrink the trace, at the pace that would keep one prefiller 75% busy if nothing hit."""

    def shrunk(slowdown: float) -> ServeWorkload:
        return from_trace(trace, LIVE_REQUESTS, block=8, slowdown=slowdown, output=64)

    busy_s = sum(rates.speeds.prefill_s(len(turn.tokens)) for (turn,) in shrunk(1).sessions)
    return shrunk(busy_s / 0.75 / trace.duration_s)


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
