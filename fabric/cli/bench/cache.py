"""`kvfabric bench cache`, which measures the tiers."""

from typing import TYPE_CHECKING, Annotated

import typer

from kvfabric.base.errors import KVFabricError, UsageError, check_choice
from kvfabric.base.folders import folders_named
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.output import new_table, out, print_json, print_table, progress_bar

if TYPE_CHECKING:
    from kvfabric.bench.cache.pool import Shape
    from kvfabric.bench.cache.race import TierRow

# These are Llama-3-8B's.
_LAYERS = 32
_ROW_BYTES = 4096
_COPIES_IN_MEMORY = 4


def cache(
    model: Annotated[
        str | None, typer.Option(help="Take the KV's shape from this model, not from Llama-3-8B.")
    ] = None,
    tokens: Annotated[int, typer.Option(help="The prompt's length.", min=256)] = 8192,
    device: Annotated[str, typer.Option(help="Where the pool is: cpu or cuda.")] = "cpu",
    tier: Annotated[str, typer.Option(help="Measure only these, as in host,disk.")] = "",
    disk_cache: Annotated[
        str | None, typer.Option(help="Measure these folders' drives.", metavar="DIR[,DIR...]")
    ] = None,
    redis: Annotated[
        str | None, typer.Option(help="Measure this Redis too.", metavar="URL")
    ] = None,
    s3: Annotated[
        str | None, typer.Option("--s3", help="Measure this bucket too.", metavar="URL")
    ] = None,
    runs: Annotated[int, typer.Option(help="Timed runs, after two warm-ups.", min=1)] = 5,
    as_json: options.Json = False,
) -> None:
    """Measure each tier's loads and saves beside their limits."""
    from kvfabric.bench.cache.race import CachePlan, race
    from kvfabric.cache.store.disk_folders import check_writable
    from kvfabric.transports.gpu.driver import has_gpu

    check_choice("device", device, ("cpu", "cuda"))
    if device == "cuda" and not has_gpu():
        raise UsageError("--device cuda needs an NVIDIA GPU, and this host has none")
    for folder in folders_named(disk_cache) if disk_cache else []:
        check_writable(folder)
    places = {"host": None, "disk": disk_cache or None}
    places |= {name: url for name, url in (("redis", redis), ("s3", s3)) if url}
    for name in options.items(tier):
        check_choice("tier", name, list(places))
    chosen = {name: places[name] for name in options.items(tier) or places}
    shape = _shape_of(model, tokens)
    with progress_bar() as on_step:
        rows = race(CachePlan(shape, device, runs, chosen), on_step)
    if as_json:
        print_json({"rows": rows})
    else:
        _print_rows(rows, shape, runs)
    if not all(row.verified for row in rows):
        raise KVFabricError("wrong bytes came back in the rows that are not marked verified")


def _shape_of(model: str | None, tokens: int) -> "Shape":
    from kvfabric.base.host_memory import available_memory
    from kvfabric.bench.cache.pool import Shape
    from kvfabric.bench.cache.race import CHUNK_TOKENS
    from kvfabric.sizing.models.geometry import geometry_of

    shape = Shape(_LAYERS, _ROW_BYTES, tokens - tokens % CHUNK_TOKENS)
    if model:
        layers, row_bytes = geometry_of(model).as_uniform()
        shape = Shape(layers, row_bytes, shape.tokens)
    needed, available = _COPIES_IN_MEMORY * shape.size, available_memory()
    if needed > available:
        raise UsageError(
            f"{tokens} tokens need {format_size(needed)} of memory, and only "
            f"{format_size(available)} is available. Give fewer --tokens."
        )
    return shape


def _print_rows(rows: list["TierRow"], shape: "Shape", runs: int) -> None:
    out.print(
        f"{shape.tokens} tokens of {shape.layers} layers: {format_size(shape.size)}", style="bold"
    )
    numbers = ["GB/s", "limit", "of limit", "Python ms/GiB", "verified"]
    table = new_table(["tier", "direction"], numbers)
    for row in rows:
        table.add_row(
            row.tier,
            row.direction,
            f"{row.gb_per_s:.2f}",
            f"{row.limit_gb_per_s:.2f}",
            f"{row.gb_per_s / row.limit_gb_per_s:.0%}",
            f"{row.python_ms_per_gib:.1f}",
            "yes" if row.verified else "NO",
        )
    print_table(table)
    out.print(f"\nMedians of {runs} runs, each in turn with its limit.")
    for tier, limit in {row.tier: row.limit for row in rows}.items():
        out.print(f"The limit of {tier} is {limit}.")
