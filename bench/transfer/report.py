"""From samples to rows, and rows to a plot."""

from pathlib import Path
from statistics import median

import msgspec
import numpy as np

from kvfabric.base.sizes import format_size
from kvfabric.bench.transfer.contender import Entry
from kvfabric.bench.transfer.race import Results, Samples
from kvfabric.bench.transfer.workload import Workload
from kvfabric.transports.registry import slowness


class Row(msgspec.Struct, kw_only=True):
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
    """On a GPU: by what share matrix products are slower while the transfer repeats."""
    limit_lane: str
    """The lane whose fastest row is the limit."""

    @property
    def heat(self) -> tuple[int, int]:
        return self.total_bytes, self.page_bytes


def rows_of(results: Results) -> list[Row]:
    best: dict[tuple[str, str, Workload | None], tuple[Entry, Samples]] = {}
    finished = [each for each in results.samples.items() if each[0][0] not in results.skipped]
    for (entry, workload), samples in sorted(finished, key=lambda e: median(e[1].seconds)):
        best.setdefault((entry.name, entry.lane, workload), (entry, samples))
    rows = [
        _row(entry, workload, samples, best.get((name, lane, None), (None, None))[1], results)
        for (name, lane, workload), (entry, samples) in best.items()
        if workload
    ]
    for row in rows:
        same = (r for r in rows if (r.heat, r.limit_lane) == (row.heat, row.limit_lane))
        row.share_of_limit = row.gb_per_s / max(each.gb_per_s for each in same)
    return sorted(rows, key=lambda r: (r.heat[::-1], slowness(r.limit_lane), -r.gb_per_s))


def _row(
    entry: Entry, workload: Workload, samples: Samples, probe: Samples | None, results: Results
) -> Row:
    gigabytes = workload.size / 1e9
    p50, p99 = (np.percentile(probe.seconds, [50, 99]) * 1e6).tolist() if probe else (None, None)
    return Row(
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
        limit_lane={"same-host": results.same_host_lane, "tcp-encrypted": "tcp"}.get(
            entry.lane, entry.lane
        ),
    )


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    heats = list(dict.fromkeys(row.heat for row in rows))
    labels = list(dict.fromkeys((row.name, row.lane) for row in rows))
    figure = Figure((1.5 + 3.2 * len(heats), 1.2 + 0.32 * len(labels)), layout="constrained")
    panels = figure.subplots(1, len(heats), sharex=True, sharey=True, squeeze=False)[0]
    colours = {"limit": "#b8b8b8", "nixl": "#e08a2e", "mooncake": "#e08a2e"}
    for panel, heat in zip(panels, heats, strict=True):
        for row in (row for row in rows if row.heat == heat):
            spread = [[row.gb_per_s - row.gb_per_s_min], [row.gb_per_s_max - row.gb_per_s]]
            place, colour = labels.index((row.name, row.lane)), colours.get(row.name, "#2766b0")
            bars = panel.barh(place, row.gb_per_s, xerr=spread, color=colour, ecolor="#444444")
            panel.bar_label(bars, [f"{row.gb_per_s:.3g}"], padding=3, fontsize=8)
        panel.set_title(f"{format_size(heat[0])} in {format_size(heat[1])} pages", fontsize=10)
        panel.set_xlabel("GB/s: median, lowest and highest")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.12)
    panels[0].set_yticks(range(len(labels)), [f"{name} ({lane})" for name, lane in labels])
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=130)
