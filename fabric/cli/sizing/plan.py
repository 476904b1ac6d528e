"""`kvfabric plan`, which sizes a model's KV, or with a trace a whole cluster."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvfabric.base.errors import UsageError, check_choice
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.options import takes
from kvfabric.cli.output import new_table, out, print_json, print_table
from kvfabric.cli.sizing.inputs import RatesFlags, ReadTrace, rates_options, trace_options
from kvfabric.cli.sizing.plan_cluster import Question, plan_cluster, question_options

if TYPE_CHECKING:
    from kvfabric.sizing.models.geometry import Geometry

LINKS_GBIT = {
    "10 Gbit/s Ethernet": 10,
    "25 Gbit/s Ethernet": 25,
    "100 Gbit/s RDMA": 100,
    "PCIe 4.0 x16": 252,
    "400 Gbit/s RDMA": 400,
    "NVLink 4": 3600,
}
_DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}
_MOST = 1 << 40

Count = Annotated[int | None, typer.Option(min=1, max=_MOST)]


@takes(question=question_options, flags=rates_options, read=trace_options)
def plan(
    *,
    model: Annotated[str | None, typer.Option(help="A Hugging Face name, or a folder.")] = None,
    layers: Count = None,
    kv_heads: Count = None,
    head_dim: Count = None,
    dtype: Annotated[str | None, typer.Option(help="Default: the model's, or float16.")] = None,
    tokens: Annotated[int, typer.Option(help="In a prompt.", min=1, max=_MOST)] = 2048,
    batch: Annotated[int, typer.Option(help="Prompts at once.", min=1, max=_MOST)] = 1,
    prefill_rate: Annotated[
        float | None, typer.Option(help="Tokens a second, on one GPU.", min=1e-3, max=_MOST)
    ] = None,
    requests_per_hour: Annotated[float | None, typer.Option(min=0, max=_MOST)] = None,
    hit_rate: Annotated[float | None, typer.Option(help="From 0 to 1.", min=0, max=1)] = None,
    gpu_hour_price: Annotated[float, typer.Option(help="In any currency.", min=0, max=_MOST)] = 2.0,
    question: Question | None,
    flags: RatesFlags,
    read: ReadTrace,
    as_json: options.Json = False,
) -> None:
    """Size a deployment: a model's KV and its transfer, or with --trace the GPUs and the cache."""
    amounts = prefill_rate, requests_per_hour, hit_rate, gpu_hour_price
    if any(math.isnan(amount or 0) for amount in amounts):
        raise UsageError(
            "--prefill-rate, --requests-per-hour, --hit-rate and --gpu-hour-price must be numbers"
        )
    sizes = layers, kv_heads, head_dim
    if question:
        if prefill_rate or requests_per_hour is not None or hit_rate is not None:
            raise UsageError("--trace takes no --prefill-rate, --requests-per-hour or --hit-rate")
        if flags.from_file and (model or dtype or any(sizes)):
            raise UsageError(
                "--rates describes the model already, so leave out --model and --dtype"
            )
        model_shape = _geometry(model, *sizes, dtype) if model or dtype or any(sizes) else None
        plan_cluster(question, read, flags, model_shape, gpu_hour_price, as_json)
        return
    if any(flags):
        raise UsageError("--rates, --tiers, --link and --max-batch need --trace FILE")
    geometry = _geometry(model, *sizes, dtype)
    size = geometry.bytes_for(tokens) * batch
    prefill_s = tokens * batch / prefill_rate if prefill_rate else None
    hours = None
    if requests_per_hour is not None and hit_rate is not None and prefill_rate:
        hours = requests_per_hour * hit_rate * tokens / prefill_rate / 3600 * 24
    elif requests_per_hour is not None or hit_rate is not None:
        raise UsageError(
            "for savings, give all of --requests-per-hour, --hit-rate and --prefill-rate"
        )
    layer_rows = describe_layers(geometry, tokens)
    notes = notes_on(geometry) if model else []
    result = {
        "bytes_per_token": round(geometry.bytes_per_early_token),
        "bytes_total": size,
        "layers": layer_rows,
        "notes": notes,
        "prefill_s": prefill_s,
        "links": [
            {"name": name, "transfer_s": size * 8e-9 / gbit} for name, gbit in LINKS_GBIT.items()
        ],
        "gpu_hours_saved_per_day": hours,
        "money_saved_per_day": hours and hours * gpu_hour_price,
    }
    if as_json:
        print_json(result)
    else:
        _print(result, f"{batch} x {tokens:,}", gpu_hour_price)
        if model:
            print_layers(layer_rows, notes)


def _geometry(
    model: str | None,
    layers: int | None,
    kv_heads: int | None,
    head_dim: int | None,
    dtype: str | None,
) -> "Geometry":
    from kvfabric.kv.layout import DTYPE_BYTES
    from kvfabric.sizing.models.geometry import geometry_of, uniform_geometry

    if dtype:
        check_choice("dtype", dtype, [*DTYPE_BYTES, *_DTYPE_NAMES])
    if model and not (layers or kv_heads or head_dim):
        geometry = geometry_of(model)
    elif layers and kv_heads and head_dim and not model:
        geometry = uniform_geometry(layers, kv_heads, head_dim)
    else:
        raise UsageError("give either --model, or all of --layers, --kv-heads and --head-dim")
    return geometry.with_dtype(_DTYPE_NAMES.get(dtype, dtype)) if dtype else geometry


def _print(result: dict[str, Any], tokens: str, price: float) -> None:
    total = format_size(result["bytes_total"])
    out.print(f"KV: {result['bytes_per_token']:,} bytes a token; {total} for {tokens} tokens.")
    prefill_s = result["prefill_s"]
    if prefill_s:
        out.print(f"Prefill: {prefill_s * 1e3:,.0f} ms.")
    numbers = ["transfer ms", "of prefill"] if prefill_s else ["transfer ms"]
    table = new_table(["\nlink, at its nominal speed"], numbers)
    for link in result["links"]:
        share = [f"{link['transfer_s'] / prefill_s:.1%}"] if prefill_s else []
        table.add_row(link["name"], f"{link['transfer_s'] * 1e3:,.1f}", *share)
    print_table(table)
    hours = result["gpu_hours_saved_per_day"]
    if hours is not None:
        money = result["money_saved_per_day"]
        out.print(
            f"\nThe cache saves {hours:,.1f} GPU-hours a day: {money:,.0f} at {price:g} an hour."
        )


if TYPE_CHECKING:
    from kvfabric.sizing.models.geometry import Geometry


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
    from kvfabric.sizing.models.states import Kind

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
