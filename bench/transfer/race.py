"""Runs the contenders in turns, so that a slow moment of the machine falls on all of them."""

import contextlib
import itertools
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec

import psutil

from kvfabric.base.errors import UsageError
from kvfabric.base.net import LOOPBACK
from kvfabric.base.sizes import KIB, format_size
from kvfabric.bench.transfer import peers
from kvfabric.bench.transfer.agent import Turn
from kvfabric.bench.transfer.contender import Entry, Setup
from kvfabric.bench.transfer.limits import limit_entries
from kvfabric.bench.transfer.sides import AgentFailed, Side
from kvfabric.bench.transfer.workload import Workload
from kvfabric.transports.registry import SAME_HOST_LANES, routes_for

log = logging.getLogger(__name__)

LATENCY_BYTES = 64 * KIB
LATENCY_READS = 200
# After warming up, a peer's setting this far behind its best one is not run again.
HOPELESS = 0.6


@dataclass(frozen=True)
class Plan:
    workloads: list[Workload]
    transports: str
    peers: list[str]
    runs: int
    device: str = "cpu"
    connect: str | None = None
    host: str = LOOPBACK
    limits: bool = True
    times_matmul: bool = False

    @property
    def pool_bytes(self) -> int:
        return max(LATENCY_BYTES, *(workload.size for workload in self.workloads))


@dataclass
class Samples:
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    verified: bool = True
    matmul_slowdown: float | None = None


@dataclass
class Results:
    same_host_lane: str = "cma"
    """How peers copy within a host."""
    samples: dict[tuple[Entry, Workload | None], Samples] = field(
        default_factory=lambda: defaultdict(Samples)
    )
    """A workload of None is the latency probe."""
    extra_memory: dict[Entry, int] = field(default_factory=dict)
    skipped: dict[Entry, str] = field(default_factory=dict)


class _Pair:
    def __init__(self, entry: Entry, plan: Plan, exits: contextlib.ExitStack) -> None:
        self.entry = entry
        self.source = Side.at(plan.connect) if plan.connect else Side.here(plan.host)
        exits.callback(self.source.close)
        self.reader = Side.here(self.source.our_address if plan.connect else plan.host)
        exits.callback(self.reader.close)

    def start(self, plan: Plan) -> None:
        sides = self.source, self.reader
        greetings = [
            side.call("start", Setup(self.entry, side is self.source, plan.pool_bytes, plan.device))
            for side in sides
        ]
        with self.awake():
            for side, greeting in zip(sides, reversed(greetings), strict=True):
                side.call("connect", greeting)

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """A peer's threads may spin when idle, which would slow whoever's turn it is."""
        sides = (self.source, self.reader) if self.entry.name in peers.ENTRIES else ()
        for side in sides:
            side.set_frozen(False)
        yield
        for side in sides:
            side.set_frozen(True)

    def take(self, turn: Turn, samples: Samples) -> None:
        active, passive = (
            (self.source, self.reader) if self.entry.pushes else (self.reader, self.source)
        )
        with self.awake():
            self.source.call("prepare", turn)
            self.reader.call("prepare", turn)
            passive.call("stand_by")
            seconds, cpu_seconds = active.call("move")
            samples.cpu_seconds.append(cpu_seconds + passive.call("stand_down"))
            samples.seconds += seconds
            samples.verified &= self.reader.call("verify")

    def time_matmul(self, samples: Samples) -> None:
        """Call after `take`. The products run in the reader, so a peer that pushes is left out."""
        if self.entry.pushes:
            return
        with self.awake():
            self.source.call("stand_by")
            try:
                samples.matmul_slowdown = self.reader.call("time_matmul")
            except AgentFailed as error:  # as without cuBLAS. The transfer's figures still hold.
                log.warning("matrix products were not timed beside %s: %s", self.entry.name, error)
            self.source.call("stand_down")

    def extra_memory(self) -> int:
        with self.awake():
            return int(max(self.source.call("memory"), self.reader.call("memory")))

    def close(self) -> None:
        self.source.close()
        self.reader.close()


def _entries(plan: Plan, results: Results) -> list[Entry]:
    entries = [Entry(*route) for route in routes_for(plan.transports)]
    if plan.device.startswith("cpu"):
        entries = [entry for entry in entries if entry.lane != "cuda-ipc"] or entries
    for lane in dict.fromkeys(entry.lane for entry in entries if plan.limits):
        entries += limit_entries(lane, plan.device)
    for name in plan.peers:
        if name not in peers.ENTRIES:
            raise UsageError(f"unknown peer {name!r}. Choose from: {', '.join(peers.ENTRIES)}.")
        if find_spec(name):
            entries += peers.ENTRIES[name]
        else:
            missing = f"it is not installed: pip install {peers.PACKAGES[name]}"
            results.skipped[Entry(name, "")] = missing
    if plan.connect:
        entries = [e for e in entries if e.lane not in {*SAME_HOST_LANES, "same-host"}]
    return entries


def race(plan: Plan, on_step: Callable[[str, int], None]) -> Results:
    """`on_step` gets what is about to run, and the number of steps in all."""
    results = Results("cma" if plan.device == "cpu" else "cuda-ipc")
    entries = _entries(plan, results)
    needed = len(entries) * plan.pool_bytes * (1 if plan.connect else 2)
    if plan.device == "cpu" and needed > 0.9 * psutil.virtual_memory().available:
        raise UsageError(
            f"{len(entries)} contenders need {format_size(needed)} for their pools, which is more "
            "than is free. Lower --size, or name fewer with --transport."
        )
    probe = Workload(LATENCY_BYTES, min(LATENCY_READS, plan.pool_bytes // LATENCY_BYTES))
    heats = [*plan.workloads, None]
    steps = len(entries) * (1 + len(heats) * (plan.runs + 2))
    seeds = itertools.count()
    with contextlib.ExitStack() as exits:
        pairs = []
        for entry in entries:
            on_step(f"starting {entry.name} {entry.lane}", steps)
            pairs.append(pair := _Pair(entry, plan, exits))
            with _dropping_on_failure(pair, results):
                pair.start(plan)
        warm_ups = Results()
        for run, workload in itertools.product(range(-2, plan.runs), heats):
            turn = Turn(workload or probe, next(seeds), one_by_one=workload is None)
            for pair in random.Random(turn.seed).sample(pairs, len(pairs)):
                on_step(f"{pair.entry.name} {pair.entry.lane}", steps)
                if pair.entry in results.skipped or (not workload and pair.entry.name == "limit"):
                    continue
                if run < 0 or not _is_hopeless(pair.entry, workload, warm_ups):
                    into = warm_ups if run < 0 else results
                    with _dropping_on_failure(pair, results):
                        pair.take(turn, into.samples[pair.entry, workload])
                        if plan.times_matmul and workload and run == plan.runs - 1:
                            pair.time_matmul(results.samples[pair.entry, workload])
        for pair in (pair for pair in pairs if pair.entry not in results.skipped):
            with _dropping_on_failure(pair, results):
                results.extra_memory[pair.entry] = pair.extra_memory()
    return results


@contextlib.contextmanager
def _dropping_on_failure(pair: _Pair, results: Results) -> Iterator[None]:
    try:
        yield
    except AgentFailed as error:
        results.skipped[pair.entry] = str(error)
        pair.close()


def _is_hopeless(entry: Entry, workload: Workload | None, warm_ups: Results) -> bool:
    rivals = {
        other: min(samples.seconds)
        for (other, heat), samples in warm_ups.samples.items()
        if (other.name, other.lane, heat) == (entry.name, entry.lane, workload) and samples.seconds
    }
    return entry.name in peers.ENTRIES and min(rivals.values()) < HOPELESS * rivals[entry]
