"""Answers how many GPUs a trace needs, with and without disaggregation."""

import gc
import itertools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from kvfabric.base.errors import UsageError
from kvfabric.launch.children import end_with_parent
from kvfabric.router.rates import MAX_WORKERS, Rates, TierRates
from kvfabric.sizing.reuse import ReuseCurve, reuse_curve
from kvfabric.sizing.search import (
    ClusterSearch,
    Demand,
    SimulatedCluster,
    busiest,
    floors,
    simulate,
)
from kvfabric.sizing.traces.reading import Trace

LAYOUTS = "disaggregated", "colocated"
KNEE_TIER = "knee"
KNEE_BYTES_PER_S = 10e9
"""Each worker is assumed to load from the added cache this fast."""
_CURVE_SCALES = 0.7, 0.85, 1.25, 1.75


class SizedLayout(msgspec.Struct, kw_only=True):
    """The smallest cluster of one layout. It is None if none meets the targets."""

    layout: str
    has_knee_cache: bool
    """Whether a shared tier as large as the knee of the reuse curve was added."""
    cluster: SimulatedCluster | None
    curve: list[SimulatedCluster] = []
    """Smaller and larger clusters of the same shape, if they were asked for."""


class ClusterPlan(NamedTuple):
    """All that `plan` has found. `rates` are those of the best option without an added cache."""

    options: list[SizedLayout]
    reuse: ReuseCurve | None
    rates: Rates
    simulated_requests: int


def size(
    trace: Trace,
    kinds: list[Rates],
    targets: tuple[float, float],
    with_curves: bool,
    on_step: Callable[[], None],
) -> ClusterPlan:
    """Size both layouts, side by side in two processes. `kinds` are workers, smallest first."""
    reuse = reuse_curve(trace, kinds[-1].speeds)  # Its GPUs scale all of a prefill alike.
    most_reuse = reuse.points[-1].cached_token_fraction if reuse else 0.0
    demand = Demand(busiest(trace.entries), trace.block_tokens, *targets, most_reuse)
    longest = max(entry.input_length + entry.output_length for entry in trace.entries)
    if longest > kinds[-1].pool_tokens:
        pool_tokens = kinds[-1].pool_tokens
        raise UsageError(f"a request has {longest:,} tokens, and a pool holds {pool_tokens:,}")
    kinds = _worth_trying(kinds, demand)
    knee_tokens = reuse.knee.tokens if reuse else 0
    options: list[SizedLayout] = []
    forking = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(LAYOUTS), forking, _start_process, (os.getpid(),)) as pool:
        arguments = map(itertools.repeat, (kinds, demand, knee_tokens, with_curves))
        on_step()
        for found in pool.map(_size_layout, LAYOUTS, *arguments):
            options += found
            on_step()
    clusters = [each.cluster for each in options if each.cluster and not each.has_knee_cache]
    best = min(clusters, key=lambda cluster: cluster.gpus, default=None)
    rates = kinds[0]
    if best:
        rates = next(kind for kind in kinds if kind.gpus == best.gpus_per_worker)
        rates = replace(rates, prefill_workers=best.prefill, decode_workers=best.decode)
    return ClusterPlan(options, reuse, rates, len(demand.entries))


def _start_process(parent: int) -> None:
    end_with_parent(parent)
    gc.freeze()


def _worth_trying(kinds: list[Rates], demand: Demand) -> list[Rates]:
    """Return the kinds of worker that are fast enough. Raises UsageError if none is."""
    possible = []
    for kind in kinds:
        ttft, itl = floors(kind, demand)
        if ttft <= demand.ttft_target and itl <= demand.itl_target:
            possible.append(kind)
    if not possible:
        raise UsageError(
            f"no cluster meets these targets. Even alone on a worker of {kinds[-1].gpus} GPU(s), "
            f"a tenth of the requests take {ttft:.3g} s to the first token, or {itl:.3g} s "
            "between tokens"
        )
    return possible


def _size_layout(
    layout: str, kinds: list[Rates], demand: Demand, knee_tokens: int, with_curves: bool
) -> list[SizedLayout]:
    def smallest(kind: Rates, most_gpus: int | None) -> SimulatedCluster | None:
        search = ClusterSearch(kind, demand, most_gpus)
        return search.colocated() if layout == "colocated" else search.disaggregated()

    best = None
    best_kind = kinds[0]
    for kind in kinds:
        found = smallest(kind, best.gpus - 1 if best else None)
        if found and (best is None or found.gpus < best.gpus):
            best = found
            best_kind = kind
    curve = _curve(best_kind, demand, best) if with_curves and best else []
    options = [SizedLayout(layout=layout, has_knee_cache=False, cluster=best, curve=curve)]
    if knee_tokens:
        knee_bytes = knee_tokens * best_kind.token_bytes
        tier = TierRates(
            name=KNEE_TIER, bytes=knee_bytes, bytes_per_s=KNEE_BYTES_PER_S, shared=True
        )
        with_knee = replace(best_kind, tiers=(*best_kind.tiers, tier))
        found = smallest(with_knee, best.gpus if best else None)
        if best and (found is None or found.gpus > best.gpus):
            found = best  # Where the cache does not help, it can be left unused.
        options.append(SizedLayout(layout=layout, has_knee_cache=True, cluster=found))
    return options


def _curve(kind: Rates, demand: Demand, best: SimulatedCluster) -> list[SimulatedCluster]:
    def scaled(workers: int, scale: float) -> int:
        return min(max(round(workers * scale), 1), MAX_WORKERS) if workers else 0

    shapes = {(scaled(best.prefill, by), scaled(best.decode, by)) for by in _CURVE_SCALES}
    others = [simulate(kind, demand, *shape) for shape in shapes - {(best.prefill, best.decode)}]
    return sorted([best, *others], key=lambda cluster: cluster.gpus)
