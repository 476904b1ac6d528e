import io
import re

from rich.console import Console

from kvfabric.cli import output


def test_a_progress_bar_counts_only_the_steps_that_have_ended(monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=100)
    monkeypatch.setattr(output, "err", terminal)
    with output.progress_bar() as on_step:
        on_step("first.md", 2)
        on_step("second.md", 2)
    shown = re.findall(r"([a-z]+\.md).*?(\d+%).*?(\d/\d)", terminal.file.getvalue())
    assert set(shown) == {("first.md", "0%", "0/2"), ("second.md", "50%", "1/2")}
