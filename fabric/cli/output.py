"""The terminal. Markup is off, so that nobody's text is taken for formatting."""

import json
from typing import Any

from rich.console import Console
from rich.table import Table

out = Console(markup=False, emoji=False, highlight=False)
err = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def new_table(text_columns: list[str], number_columns: list[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in text_columns:
        table.add_column(name, overflow="fold")
    for name in number_columns:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def print_table(table: Table) -> None:
    # A file or a pipe has no width to fit.
    console = out if out.is_terminal else Console(markup=False, emoji=False, width=200)
    console.print(table)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
