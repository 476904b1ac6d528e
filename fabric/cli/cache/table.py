"""The table in which `kvfabric cache` shows entries and pins."""

import time
from typing import Any

from kvfabric.base.sizes import format_size
from kvfabric.cli.output import new_table, out, print_table, printable

Row = dict[str, Any]

_TEXT_COLUMNS = (
    "tier",
    "namespace",
    "name",
    "tenant",
    "key",
    "codec",
    "pinned",
    "replaced",
    "expires",
)
_NUMBER_COLUMNS = (
    "entries",
    "tokens",
    "held_tokens",
    "pinned_tokens",
    "bytes_before",
    "bytes",
    "age_s",
)
_KEY_DIGITS = 16


def print_rows(rows: list[Row], if_none: str = "") -> None:
    """Print the controller's rows, leaving out each column that is empty in all of them."""
    if not rows:
        out.print(if_none)
        return
    text = ["worker", *_filled_columns(rows, _TEXT_COLUMNS)]
    if len({row.get("model") for row in rows}) > 1:
        text.append("model")
    numbers = _filled_columns(rows, _NUMBER_COLUMNS)
    table = new_table(text, [name.replace("_", " ") for name in numbers])
    for row in rows:
        table.add_row(*(_cell(name, row.get(name)) for name in text + numbers))
    print_table(table)


def print_pins(pins: list[Row], if_none: str = "") -> None:
    """Print a table of pins, and below it what their owner should know of them."""
    print_rows(pins, if_none)
    for pin in pins:
        for note in notes_on(pin):
            out.print(one_line(f"The pin {pin['name']!r} {note}."), soft_wrap=True)


def notes_on(pin: Row) -> list[str]:
    """Say whether a pin has replaced another, or lacks KV. Each note follows the word "pin"."""
    notes = []
    if pin.get("replaced"):
        notes.append("replaced an earlier one of that name")
    if pin.get("idle"):
        notes.append("is kept by no worker: its weights are gone, or none can stand in for its own")
    held = pin.get("held_tokens")
    if held is not None and held < pin["tokens"]:
        notes.append(f"has only {held} of its {pin['tokens']} tokens in the {pin['tier']}")
    return notes


def one_line(text: str) -> str:
    """Escape a user's text, such as a file's name, so that it cannot pass for another line."""
    return printable(text).replace("\n", "\\n")


def _filled_columns(rows: list[Row], names: tuple[str, ...]) -> list[str]:
    return [name for name in names if any(_is_filled(name, row.get(name)) for row in rows)]


def _is_filled(name: str, value: Any) -> bool:
    if name == "held_tokens":
        return value is not None  # that nothing is held is worth showing
    return bool(value)


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "(shared)" if name == "worker" else ""
    if name == "expires":
        return f"in {value - time.time():.0f} s"
    if name in ("pinned", "replaced"):
        return "yes" if value else ""
    if name == "key":
        return printable(value[:_KEY_DIGITS])
    if "bytes" in name:
        return format_size(value)
    return one_line(str(value))
