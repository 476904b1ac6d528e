"""The experiments load, and the README's chart shows the recorded figures."""

import re
import subprocess
import sys
from pathlib import Path

from scripts.experiments import readme_chart

ROOT = Path(__file__).parents[2]


def test_every_experiment_that_the_manual_names_can_be_chosen():
    command = [sys.executable, "-m", "scripts.experiments"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    _, _, offered = done.stderr.partition("Name one or more of: ")
    page = (ROOT / "docs/performance.md").read_text()
    named = " ".join(re.findall(r"scripts/measure ([\w ]+)", page))
    assert done.returncode == 1
    assert set(named.split()) == set(offered.strip().split(", ")), done.stderr


def test_each_bar_of_the_chart_is_a_figure_from_the_performance_page():
    page = (ROOT / readme_chart.PAGE).read_text()
    figure = readme_chart.draw(readme_chart.read_speeds(page))
    for panel, all_series in zip(figure.axes, readme_chart.PANELS.values(), strict=True):
        for bars, series in zip(panel.containers, all_series, strict=True):
            heights = " | ".join(f"{bar.get_height():.2f}" for bar in bars)
            assert f"| {series.row} | {heights} |" in page
