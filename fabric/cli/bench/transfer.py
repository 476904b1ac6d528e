"""`kvfabric bench transfer`, which measures the lanes."""

import contextlib
import math
from typing import TYPE_CHECKING, Annotated

import typer

from kvfabric.base.errors import KVFabricError, UsageError, check_choice
from kvfabric.base.net import LOOPBACK, reachable_address
from kvfabric.base.sizes import format_size, parse_size
from kvfabric.cli import options
from kvfabric.cli.options import items
from kvfabric.cli.output import err, new_table, out, print_json, print_table, progress_bar

if TYPE_CHECKING:
    from kvfabric.bench.transfer.handoffs import HandoffRow
    from kvfabric.bench.transfer.report import TransferRow
    from kvfabric.bench.transfer.workload import PageWorkload

_BLOCK_TOKENS = 16
_LAYERS_ON_GPU = 32


def transfer(
    transport: Annotated[
        str, typer.Option(help="Names (shm,tcp) or lanes (ucx:tcp). auto is all that are built in.")
    ] = "auto",
    page_size: Annotated[str, typer.Option(help="Page sizes.")] = "4KiB,32KiB,1MiB",
    size: Annotated[str, typer.Option(help="Bytes in each transfer; may be a list.")] = "256MiB",
    model: Annotated[
        str | None, typer.Option(help="Take the page size and the size from this model's KV.")
    ] = None,
    tokens: Annotated[int, typer.Option(help="With --model: the prompt's length.", min=1)] = 2048,
    peers: Annotated[str, typer.Option(help="Also run these: nixl,mooncake.")] = "",
    runs: Annotated[int, typer.Option(help="Timed runs, after two warm-ups.", min=1)] = 7,
    device: Annotated[
        str, typer.Option(help="Where the pools are: cpu, cuda, cpu-to-cuda or cuda-to-cpu.")
    ] = "cpu",
    layers: Annotated[
        int | None,
        typer.Option(
            help="Move the same blocks in this many layers, as a grid. "
            "The default is the model's, or 32 with a GPU and else 1.",
            min=1,
        ),
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to use between two processes. RDMA needs an outer one.")
    ] = LOOPBACK,
    listen: Annotated[
        str | None, typer.Option(help="Be the source for another host.", metavar="HOST:PORT")
    ] = None,
    connect: Annotated[
        str | None, typer.Option(help="Read from a host that listens.", metavar="HOST:PORT")
    ] = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Measure each lane on shuffled pages, between two processes or two hosts."""
    from kvfabric.bench.transfer import report
    from kvfabric.bench.transfer.contender import DEVICES
    from kvfabric.bench.transfer.handoffs import race_handoffs
    from kvfabric.bench.transfer.race import Plan, race
    from kvfabric.transports.gpu.driver import has_gpu

    if listen and connect:
        raise UsageError("give --listen on one host and --connect on the other, not both")
    if listen:
        return _listen(listen)
    check_choice("device", device, DEVICES)
    uses_gpu = device != "cpu"
    if peers and "-to-" in device:
        raise UsageError(f"--peers takes --device cpu or cuda, not {device}")
    if uses_gpu and not has_gpu():
        raise UsageError(f"--device {device} needs an NVIDIA GPU, and this host has none")
    if model:
        workloads = _model_workloads(model, tokens, layers)
    else:
        workloads = _workloads(page_size, size, layers or (_LAYERS_ON_GPU if uses_gpu else 1))
    address = reachable_address(host)
    plan = Plan(
        workloads, transport, items(peers), runs, device, connect, address, times_matmul=uses_gpu
    )
    with progress_bar() as on_step:
        results = race(plan, on_step)
    rows = report.rows_of(results)
    handoffs = []
    if any(row.name != "limit" for row in rows) and not (connect or uses_gpu):
        with progress_bar() as on_step:
            handoffs = race_handoffs(plan, results.skipped, on_step)
    skipped = [
        {"name": entry.name, "lane": entry.lane, "setting": entry.setting, "reason": reason}
        for entry, reason in results.skipped.items()
    ]
    for each in skipped:
        who = " ".join(filter(None, (each["name"], each["lane"], each["setting"])))
        err.print(f"Skipped {who}: {each['reason']}")
    if as_json:
        print_json({"rows": rows, "handoffs": handoffs, "skipped": skipped})
    elif rows:
        _print_rows(rows, runs)
        if handoffs:
            _print_handoffs(handoffs)
    if plot and rows:
        report.plot(rows, plot)
    if not any(row.name != "limit" for row in rows):
        raise KVFabricError("no lane worked. `kvfabric doctor` says how to mend them.")
    if not all(row.verified for row in rows) or not all(row.verified for row in handoffs):
        raise KVFabricError("wrong bytes arrived in the rows that are not marked verified")


def _workloads(page_sizes: str, sizes: str, layers: int) -> list["PageWorkload"]:
    from kvfabric.bench.transfer.workload import WORD, PageWorkload
    from kvfabric.transports.spans import MAX_SPANS

    workloads = []
    for page in map(parse_size, items(page_sizes) or [""]):
        for size in map(parse_size, items(sizes) or [""]):
            if page % WORD:
                raise UsageError(f"a --page-size must be a multiple of {WORD} bytes, not {page}")
            if not 1 <= size // page <= MAX_SPANS:
                raise UsageError(
                    f"--size {format_size(size)} must hold from 1 to {MAX_SPANS} pages "
                    f"of --page-size {format_size(page)}"
                )
            workloads.append(PageWorkload.of(page, size // page, layers))
    return list(dict.fromkeys(workloads))


def _model_workloads(model: str, tokens: int, layers: int | None) -> list["PageWorkload"]:
    from kvfabric.bench.transfer.workload import PageWorkload
    from kvfabric.sizing.models.geometry import geometry_of

    kv_layers, row_bytes = geometry_of(model).as_uniform()
    blocks = math.ceil(tokens / _BLOCK_TOKENS)
    page_bytes = _BLOCK_TOKENS * row_bytes
    return [PageWorkload.of(page_bytes, kv_layers * blocks, layers or kv_layers)]


def _listen(address: str) -> None:
    from kvfabric.bench.transfer.sides import serve_sources

    def announce(bound: str) -> None:
        err.print(f"Listening. On the other host: kvfabric bench transfer --connect {bound}")

    with contextlib.suppress(KeyboardInterrupt):
        serve_sources(address, announce)


def _print_rows(rows: list["TransferRow"], runs: int) -> None:
    numbers = ["GB/s", "spread", "of limit", "CPU s/GB", "p50 µs", "p99 µs", "verified"]
    has_matmul = any(row.matmul_slowdown is not None for row in rows)
    numbers += ["matmul"] if has_matmul else []
    for heat in dict.fromkeys(row.heat for row in rows):
        out.print(
            f"\n{format_size(heat[0])} in shuffled {format_size(heat[1])} pages", style="bold"
        )
        table = new_table(["name", "lane"], numbers)
        for row in (row for row in rows if row.heat == heat):
            table.add_row(
                row.name,
                row.lane,
                f"{row.gb_per_s:.2f}" if row.gb_per_s >= 1 else f"{row.gb_per_s:.3f}",
                f"{(row.gb_per_s_max - row.gb_per_s_min) / row.gb_per_s:.0%}",
                f"{row.share_of_limit:.0%}",
                f"{row.cpu_s_per_gb:.2f}",
                *(f"{us:.1f}" if us else "" for us in (row.latency_p50_us, row.latency_p99_us)),
                "yes" if row.verified else "NO",
                *([] if row.matmul_slowdown is None else [f"{row.matmul_slowdown:+.0%}"]),
            )
        print_table(table)
    out.print(
        f"\nMedians of {runs} interleaved runs; spread is (highest - lowest) / median. "
        "Latency is that of one 64 KiB read."
    )
    if has_matmul:
        out.print("matmul is how much slower matrix products run while the transfer repeats.")


def _print_handoffs(rows: list["HandoffRow"]) -> None:
    has_nixl = any(row.idle_to_nixl is not None for row in rows)
    ratios = ["idle/NIXL", "busy/NIXL"] if has_nixl else []
    size = format_size(rows[0].total_bytes)
    out.print(f"\nA whole handoff of {size} in {rows[0].layers} layers", style="bold")
    table = new_table(["name", "lane"], ["idle µs", "busy µs", *ratios, "verified"])
    for row in rows:
        table.add_row(
            row.name,
            row.lane,
            f"{row.idle_us:.0f}",
            f"{row.busy_us:.0f}",
            *(f"{ratio:.2f}" for ratio in (row.idle_to_nixl, row.busy_to_nixl) if ratio),
            "yes" if row.verified else "NO",
        )
    print_table(table)
    out.print(
        "\nMedians, from the offer until the reader may use its blocks. "
        "Busy keeps both main threads in Python, as an engine does."
    )
