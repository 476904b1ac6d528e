"""Finds out which lanes work here, by using each between two new processes."""

import dataclasses
from collections.abc import Callable

import msgspec

from kvfabric.base.errors import LaneUnavailable
from kvfabric.base.sizes import KIB
from kvfabric.bench.transfer.race import Plan, race
from kvfabric.bench.transfer.report import rows_of
from kvfabric.bench.transfer.workload import PageWorkload
from kvfabric.transports.gpu.driver import has_gpu
from kvfabric.transports.lanes.ucx_library import load_ucx
from kvfabric.transports.registry import routes_for, transport_names

_WORKLOAD = PageWorkload(32 * KIB, 512)


class UcxReport(msgspec.Struct):
    """Describes the UCX build that was loaded, or says why none was."""

    version: str | None = None
    path: str | None = None
    modules: list[str] = []
    problem: str | None = None


class LaneReport(msgspec.Struct):
    """Gives the speed of one lane on one kind of memory, or says why it fails."""

    name: str
    lane: str
    device: str
    works: bool
    gb_per_s: float | None = None
    reason: str | None = None
    in_auto: bool = False
    """Whether `auto` may take the lane, with the secret that this command has or lacks."""


def examine_ucx() -> UcxReport:
    """Load UCX as a worker would, and describe the result."""
    try:
        library = load_ucx()
    except LaneUnavailable as error:
        return UcxReport(problem=str(error))
    modules = [name for name in ("ib", "cuda", "cma") if library.has_module(name)]
    version = ".".join(str(part) for part in library.version)
    return UcxReport(version, str(library.path), modules)


def examine_lanes(host: str, on_step: Callable[[str, int], None]) -> list[LaneReport]:
    """Try every lane of every installed transport. `on_step` gets progress as in `race`."""
    everything = ",".join(["auto", *transport_names()])
    host_plan = Plan([_WORKLOAD], everything, peers=[], runs=1, host=host, limits=False)
    host_lanes = _examine(host_plan, on_step)
    if has_gpu():
        gpu_lanes = _examine(dataclasses.replace(host_plan, device="cuda"), on_step)
    else:
        gpu_lanes = [
            LaneReport(*route, device="cuda", works=False, reason="this host has no GPU")
            for route in host_plan.routes
            if route.lane == "cuda-ipc"
        ]
    lanes = gpu_lanes + host_lanes
    for lane in lanes:
        lane.in_auto = (lane.name, lane.lane) in routes_for("auto")
    return lanes


def _examine(plan: Plan, on_step: Callable[[str, int], None]) -> list[LaneReport]:
    results = race(plan, on_step)
    rows = {(row.name, row.lane): row for row in rows_of(results)}
    reasons = {(entry.name, entry.lane): reason for entry, reason in results.skipped.items()}
    lanes = []
    for route in plan.routes:
        row = rows.get(route)
        if row and row.verified:
            speed = round(row.gb_per_s, 3)
            lanes.append(LaneReport(*route, device=plan.device, works=True, gb_per_s=speed))
        elif row or route in reasons:
            error = reasons.get(route, "wrong bytes arrived")
            _, _, reason = error.rpartition(f"{route}: ")
            lanes.append(LaneReport(*route, device=plan.device, works=False, reason=reason))
    return lanes
