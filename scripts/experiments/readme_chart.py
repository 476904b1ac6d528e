"""Draws the README's chart from the first table of docs/performance.md.

It measures nothing. After that table changes, run `python -m scripts.experiments.readme_chart`.
"""

from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[2]
PAGE = Path("docs/performance.md")
CHART = Path("docs/transfer-speed.png")
PAGE_SIZES = ("4 KiB", "32 KiB", "1 MiB")


class Series(NamedTuple):
    """A series draws one row of the table, as a bar for each page size."""

    row: str
    label: str
    colour: str


PANELS = {
    "On one host": [
        Series("`shm:mapped`", "kvfabric, its own pool", "#17457d"),
        Series("`shm:cma`", "kvfabric, an engine's memory", "#3f88d4"),
        Series("NIXL, same host", "NIXL", "#e08a2e"),
    ],
    "Over TCP (loopback)": [
        Series("`tcp:tcp`", "kvfabric, plain", "#17457d"),
        Series("`tcp:tcp-encrypted`", "kvfabric, encrypted (the default)", "#3f88d4"),
        Series("NIXL, TCP", "NIXL, plain", "#e08a2e"),
        Series("Mooncake, TCP", "Mooncake, plain", "#8c8c8c"),
    ],
}


def read_speeds(page: str) -> dict[str, list[float]]:
    """Return each row of the page's first table, as its GB/s at each of PAGE_SIZES."""
    table = next(paragraph for paragraph in page.split("\n\n") if paragraph.startswith("|"))
    header, _rule, *rows = [_cells(line) for line in table.splitlines()]
    columns = [header.index(size) for size in PAGE_SIZES]
    return {row[0]: [float(row[column]) for column in columns] for row in rows}


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def draw(speeds: dict[str, list[float]]) -> Figure:
    """Draw a panel for each of PANELS, on one scale."""
    figure = Figure((9, 3.4), layout="constrained")
    figure.suptitle("Moving 256 MiB of shuffled KV pages between two processes, on 2 CPU cores")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for panel, (title, all_series) in zip(panels, PANELS.items(), strict=True):
        panel.set_title(title, fontsize=10, fontweight="bold")
        _draw_bars(panel, all_series, speeds)
    panels[0].set_ylabel("GB/s (higher is better)")
    return figure


def _draw_bars(panel: Axes, all_series: list[Series], speeds: dict[str, list[float]]) -> None:
    groups = range(len(PAGE_SIZES))
    width = 0.84 / len(all_series)
    middle = (len(all_series) - 1) / 2
    for index, series in enumerate(all_series):
        positions = [group + (index - middle) * width for group in groups]
        heights = speeds[series.row]
        bars = panel.bar(positions, heights, width, color=series.colour, label=series.label)
        panel.bar_label(bars, fmt="%.1f", fontsize=9, padding=2)
    panel.set_xticks(groups, [f"{size} pages" for size in PAGE_SIZES])
    panel.margins(y=0.25)  # This leaves room for the legend.
    panel.legend(loc="upper left", frameon=False, fontsize=9)
    panel.spines[["top", "right"]].set_visible(False)


def main() -> None:
    """Draw the chart into docs/, and say so."""
    speeds = read_speeds((ROOT / PAGE).read_text())
    draw(speeds).savefig(ROOT / CHART, dpi=130)
    print(f"Wrote {CHART}")


if __name__ == "__main__":
    main()
