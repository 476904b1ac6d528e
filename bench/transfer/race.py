"""Runs the contenders in turns, so that a slow moment falls on all of them alike."""

import contextlib
import itertools
import logging
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec

from kvfabric.base.errors import UsageError
from kvfabric.base.host_memory import available_memory
from kvfabric.base.net import LOOPBACK
from kvfabric.base.sizes import KIB, format_size
from kvfabric.bench.transfer import peers
from kvfabric.bench.transfer.contender import Entrant, SideSetup
from kvfabric.bench.transfer.limits import limit_entries
from kvfabric.bench.transfer.runner import TimedMove
from kvfabric.bench.transfer.sides import Pair, RunnerFailed, Side
from kvfabric.bench.transfer.workload import PageWorkload
from kvfabric.transports.registry import SAME_HOST_LANES, Route, built_in_routes, routes_for

log = logging.getLogger(__name__)

LATENCY_BYTES = 64 * KIB
LATENCY_READS = 200
WARM_UP_RUNS = 2
# After warming up, a peer's setting this far behind its best one is not run again.
HOPELESS = 0.6


@dataclass(frozen=True)
class Plan:
    """A plan says what a race measures. With `connect`, the sources run on that other host."""

    workloads: list[PageWorkload]
    transports: str
    peers: list[str]
    runs: int
    device: str = "cpu"
    connect: str | None = None
    host: str = LOOPBACK
    limits: bool = True
    times_matmul: bool = False

    @property
    def routes(self) -> list[Route]:
        """The routes that race. Here `auto` also stands for those that a worker would leave out."""
        routes: list[Route] = []
        for item in map(str.strip, self.transports.split(",")):
            routes += built_in_routes() if item == "auto" else routes_for(item)
        return list(dict.fromkeys(routes))

    @property
    def pool_bytes(self) -> int:
        """The size of each pool, which must hold the largest workload."""
        return max(LATENCY_BYTES, *(workload.size for workload in self.workloads))


@dataclass
class Samples:
    """The timings of one entry on one workload."""

    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    verified: bool = True
    matmul_slowdown: float | None = None


@dataclass
class Results:
    """The results of a race, with the reason for each entry that was skipped."""

    same_host_lane: str = "cma"
    """The peers copy within a host by the same means as this lane."""
    samples: dict[tuple[Entrant, PageWorkload | None], Samples] = field(
        default_factory=lambda: defaultdict(Samples)
    )
    """Samples are kept by entry and workload. A workload of None is the latency probe."""
    extra_memory: dict[Entrant, int] = field(default_factory=dict)
    skipped: dict[Entrant, str] = field(default_factory=dict)


class _LanePair(Pair):
    """A pair that moves pages. With `--connect`, its source is on the other host."""

    def __init__(self, entry: Entrant, plan: Plan, exits: contextlib.ExitStack) -> None:
        source = Side.at(plan.connect) if plan.connect else Side.here(plan.host)
        exits.callback(source.close)
        reader = Side.here(source.our_address if plan.connect else plan.host)
        exits.callback(reader.close)
        super().__init__(entry, source, reader)

    def take(self, turn: TimedMove, samples: Samples) -> None:
        """Run one turn, verify its bytes, and add its timings to `samples`."""
        active = self.source if self.entry.pushes else self.reader
        passive = self.reader if self.entry.pushes else self.source
        with self.awake():
            self.source.call("prepare", turn)
            self.reader.call("prepare", turn)
            passive.call("stand_by")
            seconds, cpu_seconds = active.call("move")
            samples.cpu_seconds.append(cpu_seconds + passive.call("stand_down"))
            samples.seconds += seconds
            samples.verified &= self.reader.call("verify")

    def time_matmul(self, samples: Samples) -> None:
        """Time matrix products beside the last turn.

        The products run in the reader, so a peer that pushes is left out.
        """
        if self.entry.pushes:
            return
        with self.awake():
            self.source.call("stand_by")
            try:
                samples.matmul_slowdown = self.reader.call("time_matmul")
            except RunnerFailed as error:
                # This happens without cuBLAS. The transfer's own figures still hold.
                log.warning("matrix products were not timed beside %s: %s", self.entry.name, error)
            self.source.call("stand_down")

    def extra_memory(self) -> int:
        """Return the most memory that either side uses beyond its pool."""
        with self.awake():
            return int(max(self.source.call("memory"), self.reader.call("memory")))


def _entries(plan: Plan, results: Results) -> list[Entrant]:
    """List the entries that the plan asks for. A peer that is not installed is skipped."""
    entries = [Entrant(*route) for route in plan.routes]
    if "nvlink" not in plan.transports:  # It needs fabric handles, which our pools do not have.
        entries = [entry for entry in entries if entry.lane != "nvlink"]
    if plan.device.startswith("cpu"):
        entries = [entry for entry in entries if entry.lane != "cuda-ipc"] or entries
    if plan.limits:
        for lane in dict.fromkeys(entry.lane for entry in entries):
            entries += limit_entries(lane, plan.device)
    are_on_host = {entry.lane in SAME_HOST_LANES for entry in entries}

    def has_rival(peer: Entrant) -> bool:
        """On a GPU, TCP takes a peer minutes, and is no measure of a lane within the host."""
        return plan.device == "cpu" or (peer.lane == "same-host") in are_on_host

    for name in plan.peers:
        if name not in peers.ENTRIES:
            raise UsageError(f"unknown peer {name!r}. Choose from: {', '.join(peers.ENTRIES)}.")
        if find_spec(name):
            entries += filter(has_rival, peers.ENTRIES[name])
        else:
            missing = f"it is not installed: pip install {peers.PACKAGES[name]}"
            results.skipped[Entrant(name, "")] = missing
    if plan.connect:
        same_host = {*SAME_HOST_LANES, "same-host"}
        entries = [entry for entry in entries if entry.lane not in same_host]
    return entries


def race(plan: Plan, on_step: Callable[[str, int], None]) -> Results:
    """Run every contender on every workload, and return the samples.

    Before each step, `on_step` gets a description of the step and the total number of steps.
    """
    results = Results(same_host_lane="cma" if plan.device == "cpu" else "cuda-ipc")
    entries = _entries(plan, results)
    _check_memory(plan, len(entries))
    probe = PageWorkload(LATENCY_BYTES, min(LATENCY_READS, plan.pool_bytes // LATENCY_BYTES))
    workloads = [*plan.workloads, None]  # None stands for the latency probe.
    runs = range(-WARM_UP_RUNS, plan.runs)  # The warm-ups have the negative numbers.
    steps = len(entries) * (1 + len(workloads) * len(runs))
    with contextlib.ExitStack() as exits:
        pairs = []
        for entry in entries:
            on_step(f"starting {entry.name} {entry.lane}", steps)
            pair = _LanePair(entry, plan, exits)
            pairs.append(pair)
            with pair.dropped_on_failure(results.skipped):
                pair.start(SideSetup(entry, True, plan.pool_bytes, plan.device))

        warm_ups = Results()
        for seed, (run, workload) in enumerate(itertools.product(runs, workloads)):
            turn = TimedMove(workload or probe, seed, one_by_one=workload is None)
            is_warm_up = run < 0
            times_matmul = plan.times_matmul and workload is not None and run == runs[-1]
            for pair in random.Random(seed).sample(pairs, len(pairs)):
                entry = pair.entry
                on_step(f"{entry.name} {entry.lane}", steps)
                if entry in results.skipped:
                    continue
                if workload is None and entry.name == "limit":
                    continue
                if not is_warm_up and _is_hopeless(entry, workload, warm_ups):
                    continue
                samples = (warm_ups if is_warm_up else results).samples[entry, workload]
                with pair.dropped_on_failure(results.skipped):
                    pair.take(turn, samples)
                    if times_matmul:
                        pair.time_matmul(samples)

        for pair in pairs:
            if pair.entry not in results.skipped:
                with pair.dropped_on_failure(results.skipped):
                    results.extra_memory[pair.entry] = pair.extra_memory()
    return results


def _check_memory(plan: Plan, contenders: int) -> None:
    pools_here = 1 if plan.connect else 2
    needed = contenders * pools_here * plan.pool_bytes
    if plan.device == "cpu" and needed > 0.9 * available_memory():
        raise UsageError(
            f"{contenders} contenders need {format_size(needed)} for their pools, which is more "
            "than is free. Lower --size, or name fewer with --transport."
        )


def _is_hopeless(entry: Entrant, workload: PageWorkload | None, warm_ups: Results) -> bool:
    """Tell whether a peer's setting fell far behind that peer's best setting in the warm-ups."""
    if entry.name not in peers.ENTRIES:
        return False
    best_seconds = {}
    for (other, its_workload), samples in warm_ups.samples.items():
        is_rival = (other.name, other.lane, its_workload) == (entry.name, entry.lane, workload)
        if is_rival and samples.seconds:
            best_seconds[other] = min(samples.seconds)
    return min(best_seconds.values()) < HOPELESS * best_seconds[entry]
