"""Replaying a trace once for each row of `kvfabric bench trace`, and plotting those rows."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from kvfabric.router.rates import Rates
from kvfabric.scheduler.speeds import Speeds, Step
from kvfabric.sizing.simulator import Scenario, Simulator
from kvfabric.sizing.traces.reading import TraceEntry


class ReplayRow(msgspec.Struct, kw_only=True):
    """A row reports one replay of the trace, under one policy and one split of the workers."""

    policy: str
    prefill: int
    decode: int
    requests: int
    rejected: int
    cached_token_fraction: float
    block_hits: int
    ttft_mean_s: float
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    itl_mean_s: float
    """Each answer's mean time between tokens counts once."""
    itl_p99_s: float
    imbalance: float
    """The busiest prefiller's count of computed tokens, divided by the mean count."""
    bytes_moved: int
    decision_ms: float
    scheduler_load: float
    """The share of one core that a scheduler needs to keep up with the trace."""


def with_flat_speeds(
    from_file: Rates | None, prefill_rate: float | None, decode_rate: float | None
) -> Rates:
    """Return the file's rates or the default ones, with each speed that a flag gives made flat."""
    rates = from_file or Rates(
        speeds=Speeds(prefill_token_s=1 / 5000, decode_steps=(Step(1, 1 / 50),)),
        token_bytes=327_680,
        pool_tokens=3_000_000,
        link_bytes_per_s=12.5e9,
        assumed=("speeds", "token_bytes", "pool_tokens", "max_batch", "link_bytes_per_s"),
    )
    speeds = rates.speeds
    if prefill_rate:
        token_s = max(1 / prefill_rate, 1e-12)
        speeds = replace(speeds, prefill_fixed_s=0, prefill_token_s=token_s, prefill_pair_s=0)
    if decode_rate:
        speeds = replace(speeds, decode_steps=(Step(1, 1 / decode_rate),), decode_context_s=0)
    return replace(rates, speeds=speeds)


def replay(
    scenario: Scenario, entries: list[TraceEntry], on_request: Callable[[], None]
) -> ReplayRow:
    """Simulate the trace once, and return its row. `on_request` is called for each request."""
    tally = Simulator(scenario, entries).run(on_request)
    ttfts = np.array(tally.ttfts or [0.0])
    itls = np.array(tally.itls or [0.0])
    rates = scenario.rates
    mean_computed = tally.computed.total() / (rates.prefill_workers or rates.decode_workers)
    trace_seconds = max(entries[-1].timestamp / 1e3, 1)
    p50, p90, p99 = np.percentile(ttfts, [50, 90, 99]).tolist()
    return ReplayRow(
        policy=scenario.policy,
        prefill=rates.prefill_workers,
        decode=rates.decode_workers,
        requests=len(entries),
        rejected=tally.rejected,
        cached_token_fraction=tally.cached_tokens / max(tally.input_tokens, 1),
        block_hits=tally.block_hits,
        ttft_mean_s=float(ttfts.mean()),
        ttft_p50_s=p50,
        ttft_p90_s=p90,
        ttft_p99_s=p99,
        itl_mean_s=float(itls.mean()),
        itl_p99_s=float(np.percentile(itls, 99)),
        imbalance=max(tally.computed.values(), default=0) / (mean_computed or 1),
        bytes_moved=tally.bytes_moved,
        decision_ms=float(np.median(tally.decision_seconds)) * 1e3,
        scheduler_load=tally.scheduler_seconds / scenario.routers / trace_seconds,
    )


def plot(rows: list[ReplayRow], path: Path) -> None:
    """Draw the cached share and the time to the first token of each row into an image file."""
    from matplotlib.figure import Figure

    figure = Figure((10, 1.2 + 0.4 * len(rows)), layout="constrained")
    columns = {
        "Cached tokens, %": [row.cached_token_fraction * 100 for row in rows],
        "Mean TTFT, s": [row.ttft_mean_s for row in rows],
        "p99 TTFT, s": [row.ttft_p99_s for row in rows],
    }
    panels = figure.subplots(1, len(columns), sharey=True)
    for panel, (title, values) in zip(panels, columns.items(), strict=True):
        bars = panel.barh(range(len(rows)), values, color="#2766b0")
        panel.bar_label(bars, fmt="%.3g", padding=3)
        panel.set_title(title, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.15)
    labels = [f"{row.policy}, {row.prefill}P {row.decode}D".replace("$", r"\$") for row in rows]
    panels[0].set_yticks(range(len(rows)), labels)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=130)
