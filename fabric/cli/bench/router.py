"""`kvfabric bench router`, which measures the router in front of workers that cost nothing."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvfabric.base.errors import check_choice
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.output import err, new_table, out, print_json, print_table, progress_bar

if TYPE_CHECKING:
    from kvfabric.bench.router.cpu import CpuRow
    from kvfabric.bench.router.fleet import Idle
    from kvfabric.bench.router.overload import Overload

_PARTS = ("cpu", "fleet", "overload")


def router(
    peers: Annotated[str, typer.Option(help="Also measure vllm-router.")] = "",
    model: Annotated[str, typer.Option(help="Only its tokenizer is loaded.")] = options.SMALL_MODEL,
    parts: Annotated[str, typer.Option(help="What to measure.")] = ",".join(_PARTS),
    runs: Annotated[int, typer.Option(help="Timed runs, after one to warm up.", min=1)] = 3,
    sessions: Annotated[int, typer.Option(help="Agents' sessions in rotation.", min=1)] = 1000,
    as_json: options.Json = False,
) -> None:
    """Measure the router's CPU time, its cost with a large fleet, and its conduct in overload."""
    from kvfabric.bench.router import cpu, fleet, overload, rig

    for peer in options.items(peers):
        check_choice("peer", peer, ("vllm-router",))
        rig.vllm_router_program()
    chosen = options.items(parts) or [""]
    for part in chosen:
        check_choice("part", part, _PARTS)

    results: dict[str, Any] = {"rows": [], "fleet": None, "overload": None}
    with progress_bar() as on_step:
        if "cpu" in chosen:
            results["rows"] = cpu.race(model, sessions, options.items(peers), runs, on_step)
    with err.status("") as spinner:
        if "fleet" in chosen:
            spinner.update(f"{fleet.WORKERS} idle workers")
            results["fleet"] = fleet.measure_idle(model)
        if "overload" in chosen:
            results["overload"] = overload.measure_overload(model, spinner.update)

    if as_json:
        return print_json(results)
    if results["rows"]:
        _print_rows(results["rows"], runs, sessions)
    if results["fleet"]:
        _print_idle(results["fleet"])
    if results["overload"]:
        _print_overload(results["overload"])


def _print_rows(rows: list["CpuRow"], runs: int, sessions: int) -> None:
    loads = ("128 ids", "8,192 ids", "chat turn", "agent turn")
    table = new_table(["CPU, ms"], [*loads, "token, us", "memory"])
    for row in rows:
        table.add_row(
            row.name,
            f"{row.cpu_ms_per_request:.2f}",
            f"{row.cpu_ms_per_long_request:.2f}",
            f"{row.cpu_ms_per_chat_turn:.2f}",
            f"{row.cpu_ms_per_agent_turn:.2f}",
            f"{row.cpu_us_per_token:.1f}",
            format_size(row.memory_bytes),
        )
    print_table(table)
    out.print(
        f"\nMedians of {runs} runs, in turn. The limit is a relay that only copies bytes. "
        "A chat turn follows 32,768 tokens of history. An agent's adds 2,000 to 150,000 and is "
        f"streamed, with {sessions:,} such sessions in rotation.\n"
    )


def _print_idle(idle: "Idle") -> None:
    out.print(
        f"With {idle.workers} idle workers it takes {idle.idle_core_share:.1%} of a core. With "
        f"their {idle.indexed_blocks:,} blocks it has {format_size(idle.memory_bytes)}, and "
        f"without them {format_size(idle.memory_without_workers_bytes)}.\n"
    )


def _print_overload(result: "Overload") -> None:
    out.print(
        f"Its ceiling is {result.ceiling:.0f} long streamed requests a second. Of "
        f"{result.offered:.0f} a second it answered {result.answered:.0f}, which is "
        f"{result.answered / result.ceiling:.0%} of the ceiling. It refused {result.refused:.0f} "
        f"a second with 429, in {result.refusal_p50_ms:.0f} ms (p99 {result.refusal_p99_ms:.0f}). "
        f"{result.failed} requests failed, and {result.dropped_workers} workers were dropped. It "
        f"had {format_size(result.memory_halfway_bytes)} halfway, and "
        f"{format_size(result.memory_at_end_bytes)} at the end."
    )
