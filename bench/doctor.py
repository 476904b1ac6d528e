"""Which lanes work on this machine, found by using each between two new processes."""

from collections.abc import Callable

import msgspec

from kvfabric.base.errors import LaneUnavailable
from kvfabric.base.sizes import KIB
from kvfabric.bench.transfer.race import Plan, race
from kvfabric.bench.transfer.report import rows_of
from kvfabric.bench.transfer.workload import Workload
from kvfabric.transports.gpu.driver import has_gpu
from kvfabric.transports.lanes import nics
from kvfabric.transports.lanes.ucx_library import load_ucx
from kvfabric.transports.lanes.ucx_settings import memlock_advice
from kvfabric.transports.registry import routes_for, transport_names

_WORKLOAD = Workload(32 * KIB, 512)


class Ucx(msgspec.Struct):
    version: str | None = None
    path: str | None = None
    modules: list[str] = []
    problem: str | None = None


class Lane(msgspec.Struct):
    name: str
    lane: str
    device: str
    works: bool
    gb_per_s: float | None = None
    reason: str | None = None


def examine_ucx() -> Ucx:
    try:
        library = load_ucx()
    except LaneUnavailable as error:
        return Ucx(problem=str(error))
    modules = [name for name in ("ib", "cuda", "cma") if library.has_module(name)]
    return Ucx(".".join(map(str, library.version)), str(library.path), modules)


def examine_lanes(host: str, on_step: Callable[[str, int], None]) -> list[Lane]:
    everything = ",".join(["auto", *transport_names()])
    lanes = _examine(Plan([_WORKLOAD], everything, [], 1, host=host, limits=False), on_step)
    if has_gpu():
        plan = Plan([_WORKLOAD], everything, [], 1, "cuda", host=host, limits=False)
        return _examine(plan, on_step) + lanes
    on_gpu = (route for route in routes_for(everything) if route.lane == "cuda-ipc")
    return [Lane(*route, "cuda", False, reason="this host has no GPU") for route in on_gpu] + lanes


def _examine(plan: Plan, on_step: Callable[[str, int], None]) -> list[Lane]:
    results = race(plan, on_step)
    rows = {(row.name, row.lane): row for row in rows_of(results)}
    reasons = {(entry.name, entry.lane): reason for entry, reason in results.skipped.items()}
    lanes = []
    for route in routes_for(plan.transports):
        if (row := rows.get(route)) and row.verified:
            lanes.append(Lane(*route, plan.device, True, round(row.gb_per_s, 3)))
        elif row or route in reasons:
            reason = reasons.get(route, "wrong bytes arrived").rpartition(f"{route}: ")[2]
            lanes.append(Lane(*route, plan.device, False, reason=reason))
    return lanes


def advice() -> list[str]:
    """What a small trial does not show."""
    return [text] if nics.rdma_ports() and (text := memlock_advice()) else []
