"""Draws the curves behind the answer of `plan`."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kvfabric.sizing.answer import ClusterPlan
from kvfabric.sizing.reuse import ReuseCurve


def plot(answer: ClusterPlan, targets: tuple[float, float], path: Path) -> None:
    """Draw both latencies against the GPUs, and prefill against the cache, into an image file."""
    figure = Figure((12, 3.8), layout="constrained")
    ttft, itl, reuse = figure.subplots(1, 3)
    for option in answer.options:
        if option.curve:
            gpus = [cluster.gpus for cluster in option.curve]
            ttft.plot(gpus, [each.ttft_p90_s for each in option.curve], "o-", label=option.layout)
            itl.plot(gpus, [each.itl_p90_s * 1e3 for each in option.curve], "o-")
    ttft.set(title="p90 time to the first token, s", yscale="log")
    itl.set(title="p90 time between tokens, ms", ylim=0)
    for panel, target in ((ttft, targets[0]), (itl, targets[1] * 1e3)):
        panel.axhline(target, color="grey", linestyle="--", label="target")
        panel.set_xlabel("GPUs")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    itl.set_ylim(top=max(itl.get_ylim()[1], targets[1] * 1.1e3))
    ttft.legend()
    _plot_reuse(reuse, answer.reuse, answer.rates.token_bytes)
    if answer.rates.assumed:
        title = f"Assumed, not measured: {', '.join(answer.rates.assumed)}"
        figure.suptitle(title, fontsize=9, parse_math=False)
    figure.savefig(path, dpi=130)


def _plot_reuse(panel: Axes, curve: ReuseCurve | None, token_bytes: int) -> None:
    panel.set_title("Prefill time (unbounded cache = 1)")
    if curve is None:
        panel.text(0.5, 0.5, "The trace shows no reuse.", ha="center")
        panel.set_axis_off()
        return
    gigabytes = [point.tokens * token_bytes / 1e9 for point in curve.points]
    panel.semilogx(gigabytes, [point.relative_prefill for point in curve.points])
    panel.axvline(curve.knee.tokens * token_bytes / 1e9, color="grey", linestyle="--")
    panel.set(xlabel="Cache, GB", ylim=0)
