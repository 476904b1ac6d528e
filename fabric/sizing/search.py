"""Searches for the smallest cluster that meets the targets in simulation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec.structs import replace

from kvfabric.router.rates import MAX_WORKERS, Rates
from kvfabric.sizing.simulator import Scenario, Simulator
from kvfabric.sizing.traces.reading import TraceEntry

PERCENTILE = 90
"""The percentage of requests that must meet each target."""
MAX_REQUESTS = 20_000
_CHECK_EVERY = 128


@dataclass(frozen=True)
class Demand:
    """The requests to serve, and the targets in seconds."""

    entries: list[TraceEntry]
    block_tokens: int
    ttft_target: float
    itl_target: float
    most_reuse: float
    """No cache hits more than this share of the prompts' tokens."""

    @property
    def duration_s(self) -> float:
        """The time in which the work must be done. A burst may take as long as it likes."""
        seconds = self.entries[-1].timestamp / 1e3
        return seconds if seconds > self.ttft_target else math.inf


class SimulatedCluster(msgspec.Struct, frozen=True, kw_only=True):
    """A simulated cluster and how it did. Colocated serving has no prefill workers."""

    gpus: int
    gpus_per_worker: int
    prefill: int
    decode: int
    ttft_p90_s: float
    itl_p90_s: float
    cached_token_fraction: float
    prefill_load: float
    """The share of their time that its workers prefill. Above 1, their queues grow."""


class _Missed(Exception):
    """So many requests have missed a target that the rest need not be simulated."""


def busiest(entries: list[TraceEntry]) -> list[TraceEntry]:
    """Return the `MAX_REQUESTS` in a row that bring their tokens the fastest, from time 0."""
    if len(entries) <= MAX_REQUESTS:
        return entries
    times = np.array([entry.timestamp for entry in entries])
    tokens = np.cumsum([0] + [entry.input_length + entry.output_length for entry in entries])
    durations = times[MAX_REQUESTS - 1 :] - times[: len(times) - MAX_REQUESTS + 1]
    start = int(np.argmax((tokens[MAX_REQUESTS:] - tokens[:-MAX_REQUESTS]) / (durations + 1)))
    first = entries[start].timestamp
    chosen = entries[start : start + MAX_REQUESTS]
    return [replace(entry, timestamp=entry.timestamp - first) for entry in chosen]


def floors(rates: Rates, demand: Demand) -> tuple[float, float]:
    """Return the p90 of TTFT and of ITL if each request had idle workers and an endless cache."""
    speeds = rates.speeds
    seen: set[int] = set()
    ttfts = []
    itls = []
    for entry in demand.entries:
        cached = len(seen.intersection(entry.hash_ids)) * demand.block_tokens
        seen.update(entry.hash_ids)
        ttfts.append(speeds.prefill_s(entry.input_length, min(cached, entry.input_length)))
        if entry.output_length > 1:
            itls.append(speeds.step_s(1, entry.input_length + entry.output_length // 2))
    return _percentile(ttfts), _percentile(itls)


def simulate(
    rates: Rates, demand: Demand, prefill: int, decode: int, *, gives_up: bool = False
) -> SimulatedCluster:
    """Simulate a cluster. If it `gives_up`, it raises _Missed once a target is out of reach."""
    shaped = replace(rates, prefill_workers=prefill, decode_workers=decode)
    scenario = Scenario(shaped, demand.block_tokens, itl_target=demand.itl_target, refuses=False)
    simulator = Simulator(scenario, demand.entries)
    tally = simulator.tally
    allowed = len(demand.entries) * (100 - PERCENTILE) / 100 + 1

    def give_up_if_hopeless() -> None:
        if gives_up and len(tally.decision_seconds) % _CHECK_EVERY == 0:
            late = np.count_nonzero(np.greater(tally.ttfts, demand.ttft_target))
            slow = np.count_nonzero(np.greater(tally.itls, demand.itl_target))
            if max(late, slow) > allowed:
                raise _Missed

    simulator.run(give_up_if_hopeless)
    return SimulatedCluster(
        gpus=(prefill + decode) * rates.gpus,
        gpus_per_worker=rates.gpus,
        prefill=prefill,
        decode=decode,
        ttft_p90_s=_percentile(tally.ttfts),
        itl_p90_s=_percentile(tally.itls),
        cached_token_fraction=tally.cached_tokens / max(tally.input_tokens, 1),
        prefill_load=tally.prefill_seconds / (prefill or decode) / demand.duration_s,
    )


class ClusterSearch:
    """Searches among the clusters of one kind of worker, and simulates none of them twice.

    No pool that it tries has more than `most_gpus`.
    """

    def __init__(self, rates: Rates, demand: Demand, most_gpus: int | None = None) -> None:
        self._rates = rates
        self._demand = demand
        self._tried: dict[tuple[int, int], SimulatedCluster | None] = {}
        # With a worker for each request, more cannot help.
        self._most = min(len(demand.entries), MAX_WORKERS)
        if most_gpus is not None:
            self._most = min(self._most, most_gpus // rates.gpus)
        self._prefill_guess, self._decode_guess = _busy_workers(rates, demand)

    def colocated(self) -> SimulatedCluster | None:
        """Return the smallest cluster whose workers do both jobs, if any meets the targets."""
        guess = self._prefill_guess + self._decode_guess
        count = _least(lambda workers: self._meets(0, workers), guess, self._most)
        return None if count is None else self._tried[0, count]

    def disaggregated(self) -> SimulatedCluster | None:
        """Return the smallest cluster with two pools, if any meets the targets.

        Each pool is sized while the other is ample. Then workers move to the prefill pool for as
        long as that saves more decoders.
        """

        def with_ample_decoders(prefill: int) -> bool:
            return self._meets(prefill, ample_for(prefill))

        def ample_for(prefill: int) -> int:
            growth = max(prefill // self._prefill_guess, 1)
            return min(3 * self._decode_guess * growth + 1, self._most)

        prefill = _least(with_ample_decoders, self._prefill_guess, self._most)
        if prefill is None:
            return None
        decode = self._fewest_decoders(prefill, ample_for(prefill))
        while decode > 2 and self._meets(prefill + 1, decode - 2):
            prefill += 1
            decode = self._fewest_decoders(prefill, decode - 2)
        return self._tried[prefill, decode]

    def _fewest_decoders(self, prefill: int, enough: int) -> int:
        found = _least(lambda decode: self._meets(prefill, decode), self._decode_guess, enough)
        assert found
        return found

    def _meets(self, prefill: int, decode: int) -> bool:
        """Tell whether a cluster meets the targets, and would if the traffic went on."""
        demand = self._demand
        if decode < self._decode_guess:
            return False
        if (prefill, decode) not in self._tried:
            try:
                cluster = simulate(self._rates, demand, prefill, decode, gives_up=True)
            except _Missed:
                cluster = None
            self._tried[prefill, decode] = cluster
        found = self._tried[prefill, decode]
        if found is None or found.prefill_load > 1:
            return False
        return found.ttft_p90_s <= demand.ttft_target and found.itl_p90_s <= demand.itl_target


def _least(is_enough: Callable[[int], bool], guess: int, most: int) -> int | None:
    """Find the least count that is enough, in growing strides from a guess, then by halving.

    It comes from below, because a cluster that is too small is given up early.
    """
    if most < 1:
        return None
    too_few = 0
    enough = min(guess, most)
    stride = enough / 4
    while not is_enough(enough):
        if enough == most:
            return None
        too_few = enough
        enough = min(enough + math.ceil(stride), most)
        stride *= 1.5
    while enough - too_few > 1:
        # A guess that was enough is seldom far off.
        middle = (too_few + enough) // 2 if too_few else enough * 3 // 4
        if is_enough(middle):
            enough = middle
        else:
            too_few = middle
    return enough


def _busy_workers(rates: Rates, demand: Demand) -> tuple[int, int]:
    """Guess how many workers prefill and decode keep busy, if the traffic were even.

    Fewer decoders than that cannot keep up, even with the largest batch that the target allows.
    """
    speeds = rates.speeds
    entries = demand.entries
    duration = demand.duration_s
    prefill_s = sum(speeds.prefill_s(entry.input_length) for entry in entries)
    steps = sum(entry.output_length for entry in entries)
    context = sum(each.output_length * each.input_length for each in entries) / max(steps, 1)
    batch = max(min(rates.max_batch, len(entries), int(rates.pool_tokens / (context + 1))), 1)
    while batch > 1 and speeds.step_s(batch, batch * context) > demand.itl_target:
        batch -= 1
    decode_s = steps / batch * speeds.step_s(batch, batch * context)
    prefill_s *= 1 - demand.most_reuse if rates.tiers else 1 - demand.most_reuse / 2
    return max(math.ceil(prefill_s / duration), 1), max(math.ceil(decode_s / duration), 1)


def _percentile(values: list[float]) -> float:
    return float(np.percentile(values or [0], PERCENTILE))
