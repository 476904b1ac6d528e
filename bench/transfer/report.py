"""Turns a race's samples into rows, and rows into a plot."""

from pathlib import Path
from statistics import median

import msgspec
import numpy as np

from kvfabric.base.sizes import format_size
from kvfabric.bench.transfer.contender import Entrant
from kvfabric.bench.transfer.race import Results, Samples
from kvfabric.bench.transfer.workload import PageWorkload
from kvfabric.transports.registry import slowness


class TransferRow(msgspec.Struct, kw_only=True):
    """A row reports one contender, in its best setting, on one workload."""

    name: str
    lane: str
    setting: str
    page_bytes: int
    total_bytes: int
    gb_per_s: float
    gb_per_s_min: float
    gb_per_s_max: float
    share_of_limit: float = 0.0
    cpu_s_per_gb: float
    latency_p50_us: float | None
    latency_p99_us: float | None
    extra_memory_bytes: int
    verified: bool
    matmul_slowdown: float | None
    """On a GPU, matrix products are slower by this share while the transfer repeats."""
    limit_lane: str
    """The fastest row on this lane is the limit for this row."""

    @property
    def heat(self) -> tuple[int, int]:
        """The total size and the page size. Rows that share both are compared."""
        return self.total_bytes, self.page_bytes


def rows_of(results: Results) -> list[TransferRow]:
    """Return the rows of the report, by workload, then by lane, then fastest first."""
    best = _best_settings(results)
    rows = []
    for (name, lane, workload), (entry, samples) in best.items():
        if workload is None:
            continue
        _, probe = best.get((name, lane, None), (None, None))
        rows.append(_row(entry, workload, samples, probe, results))
    for row in rows:
        limit = max(
            other.gb_per_s
            for other in rows
            if other.heat == row.heat and other.limit_lane == row.limit_lane
        )
        row.share_of_limit = row.gb_per_s / limit
    return sorted(rows, key=_report_order)


def _report_order(row: TransferRow) -> tuple[int, int, int, float]:
    return row.page_bytes, row.total_bytes, slowness(row.limit_lane), -row.gb_per_s


def _best_settings(
    results: Results,
) -> dict[tuple[str, str, PageWorkload | None], tuple[Entrant, Samples]]:
    """Return the fastest entry, with its samples, for each name, lane and workload."""
    finished = [
        (entry, workload, samples)
        for (entry, workload), samples in results.samples.items()
        if entry not in results.skipped
    ]
    finished.sort(key=lambda each: median(each[2].seconds))
    best: dict[tuple[str, str, PageWorkload | None], tuple[Entrant, Samples]] = {}
    for entry, workload, samples in finished:
        best.setdefault((entry.name, entry.lane, workload), (entry, samples))
    return best


def _row(
    entry: Entrant,
    workload: PageWorkload,
    samples: Samples,
    probe: Samples | None,
    results: Results,
) -> TransferRow:
    gigabytes = workload.size / 1e9
    p50 = p99 = None
    if probe:
        p50, p99 = (np.percentile(probe.seconds, [50, 99]) * 1e6).tolist()
    limit_lanes = {"same-host": results.same_host_lane, "tcp-encrypted": "tcp"}
    return TransferRow(
        name=entry.name,
        lane=entry.lane,
        setting=entry.setting,
        page_bytes=workload.page_bytes,
        total_bytes=workload.size,
        gb_per_s=gigabytes / median(samples.seconds),
        gb_per_s_min=gigabytes / max(samples.seconds),
        gb_per_s_max=gigabytes / min(samples.seconds),
        cpu_s_per_gb=median(samples.cpu_seconds) / gigabytes,
        latency_p50_us=p50,
        latency_p99_us=p99,
        extra_memory_bytes=results.extra_memory[entry],
        verified=samples.verified and (probe is None or probe.verified),
        matmul_slowdown=samples.matmul_slowdown,
        limit_lane=limit_lanes.get(entry.lane, entry.lane),
    )


def plot(rows: list[TransferRow], path: Path) -> None:
    """Draw a bar for each row, with a panel for each workload, into an image file."""
    from matplotlib.figure import Figure

    heats = list(dict.fromkeys(row.heat for row in rows))
    labels = list(dict.fromkeys((row.name, row.lane) for row in rows))
    figure = Figure((1.5 + 3.2 * len(heats), 1.2 + 0.32 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(heats), sharex=True, sharey=True, squeeze=False)[0]
    colours = {"limit": "#b8b8b8", "nixl": "#e08a2e", "mooncake": "#e08a2e"}
    for panel, heat in zip(panels, heats, strict=True):
        for row in rows:
            if row.heat != heat:
                continue
            spread = [[row.gb_per_s - row.gb_per_s_min], [row.gb_per_s_max - row.gb_per_s]]
            place = labels.index((row.name, row.lane))
            colour = colours.get(row.name, "#2766b0")
            bars = panel.barh(place, row.gb_per_s, xerr=spread, color=colour, ecolor="#444444")
            panel.bar_label(bars, [f"{row.gb_per_s:.3g}"], padding=3, fontsize=8)
        panel.set_title(f"{format_size(heat[0])} in {format_size(heat[1])} pages", fontsize=10)
        panel.set_xlabel("GB/s: median, lowest and highest")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.12)
    panels[0].set_yticks(range(len(labels)), [f"{name} ({lane})" for name, lane in labels])
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=130)
