"""The part of `kvfabric plan`'s report that says what a model's layers keep."""

from typing import TYPE_CHECKING, Any

from kvfabric.base.sizes import format_size
from kvfabric.cli.output import new_table, out, print_table

if TYPE_CHECKING:
    from kvfabric.kv.geometry import Geometry


def describe_layers(geometry: "Geometry", tokens: int) -> list[dict[str, Any]]:
    """List each distinct state, with the bytes that its layers together keep for one prompt."""
    return [
        {
            "kind": state.kind.value,
            "count": layers,
            "window": getattr(state, "window", None),
            "tokens_per_row": getattr(state, "tokens_per_row", None),
            "bytes": layers * state.bytes_for(tokens, geometry.value_bytes),
        }
        for state, layers in geometry.states.items()
    ]


def notes_on(geometry: "Geometry") -> list[str]:
    """Say what the sizes assume, wherever a deployment is likely to differ."""
    from kvfabric.kv.models.states import Kind

    notes = []
    if geometry.assumed:
        missing = ", ".join(geometry.assumed)
        notes.append(f"config.json lacks {missing}, so the defaults of its family are used.")
    if geometry.bytes_per_token != geometry.bytes_per_early_token:
        notes.append(
            f"Once the windows are full, a token adds {geometry.bytes_per_token:,.0f} bytes."
        )
    if geometry.dtype == "float32":
        notes.append("This is float32 KV. vLLM uses 16 bits by default: see --dtype bfloat16.")
    is_compressed = any(state.kind is Kind.COMPRESSED for state in geometry.states)
    if is_compressed and geometry.value_bytes > 1:
        notes.append("Most of vLLM's backends keep this model's KV only in fp8: see --dtype fp8.")
    return notes


def print_layers(layers: list[dict[str, Any]], notes: list[str]) -> None:
    """Print the results of `describe_layers` and `notes_on`."""
    table = new_table(["\nstate"], ["layers", "window", "a prompt"])
    for row in layers:
        ratio = row["tokens_per_row"] or 1
        name = f"{row['kind']}, {ratio} tokens a row" if ratio > 1 else row["kind"]
        window = f"{row['window']:,}" if row["window"] else ""
        table.add_row(name, str(row["count"]), window, format_size(row["bytes"]))
    print_table(table)
    for note in notes:
        out.print(note, soft_wrap=True)
