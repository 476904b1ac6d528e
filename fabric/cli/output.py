"""The terminal. Markup is off, so that nobody's text is taken for formatting."""

import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from rich.console import Console, RenderableType
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

out = Console(markup=False, emoji=False, highlight=False)
err = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(content: Any, *, on_one_line: bool = False) -> None:
    """Print records as JSON to the real stdout, even while a live display has redirected it."""
    text = json.dumps(msgspec.to_builtins(content), indent=None if on_one_line else 2)
    print(text, file=sys.__stdout__, flush=True)


def new_table(text_columns: list[str], number_columns: list[str]) -> Table:
    """Make a borderless table with columns of text, followed by right-aligned numbers."""
    table = Table(box=None, pad_edge=False)
    for name in text_columns:
        table.add_column(name, overflow="fold")
    for name in number_columns:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def print_table(table: RenderableType) -> None:
    """Print a table, fitted to the terminal if there is one."""
    # A file or a pipe has no width to fit.
    console = out if out.is_terminal else Console(markup=False, emoji=False, width=200)
    console.print(table)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int], None]]:
    """Show a progress bar, and yield `step(what_comes_next, total_steps)` to advance it.

    Only those calls redraw the bar, so drawing takes no time from a measurement.
    """
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=err,
        transient=True,
        auto_refresh=False,
        redirect_stdout=out.is_terminal,  # a file must still get its lines
        disable=not err.is_terminal,
    ) as progress:
        bar, done = progress.add_task("", total=None), itertools.count()
        yield lambda what, steps: progress.update(
            bar, description=escape(f"{what:<28}"), total=steps, completed=next(done), refresh=True
        )


def printable(text: str) -> str:
    """Escape control characters, so that text from elsewhere cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
