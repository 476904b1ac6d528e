"""The table in which `kvfabric cache` shows entries and pins."""

import time
from typing import Any

from kvfabric.base.sizes import format_size
from kvfabric.cli.output import new_table, out, print_table, printable

Row = dict[str, Any]

_TEXT_COLUMNS = ("tier", "name", "tenant", "key", "codec", "pinned", "expires")
_NUMBER_COLUMNS = ("tokens", "pinned_tokens", "bytes_before", "bytes", "age_s")
_KEY_DIGITS = 16


def print_rows(rows: list[Row], if_none: str = "") -> None:
    """Print the controller's rows, leaving out each column that is empty in all of them."""
    if not rows:
        out.print(if_none)
        return
    text = ["worker", *_filled_columns(rows, _TEXT_COLUMNS)]
    numbers = _filled_columns(rows, _NUMBER_COLUMNS)
    table = new_table(text, [name.replace("_", " ") for name in numbers])
    for row in rows:
        table.add_row(*(_cell(name, row.get(name)) for name in text + numbers))
    print_table(table)


def _filled_columns(rows: list[Row], names: tuple[str, ...]) -> list[str]:
    return [name for name in names if any(row.get(name) not in (None, False) for row in rows)]


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "(shared)" if name == "worker" else ""
    if name == "expires":
        return f"in {value - time.time():.0f} s"
    if name == "pinned":
        return "yes" if value else ""
    if name == "key":
        return printable(value[:_KEY_DIGITS])
    if "bytes" in name:
        return format_size(value)
    return printable(str(value))
