"""`kvfabric bench trace`, which replays a trace through the scheduler."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import format_size, parse_bandwidth
from kvfabric.cli import options
from kvfabric.cli.options import count, items
from kvfabric.cli.output import new_table, out, print_json, print_table, progress_bar

if TYPE_CHECKING:
    from kvfabric.bench.trace.report import Row

MAX_WORKERS = 4096
_REQUESTS_PER_STEP = 200


def trace(
    file: Annotated[Path, typer.Argument(help="A trace in Mooncake's format; may be gzipped.")],
    policy: Annotated[str, typer.Option(help="Policies.")] = "round-robin,least-loaded,cost",
    prefill: Annotated[str, typer.Option(help="Prefill workers; may be a list.")] = "8",
    decode: Annotated[str, typer.Option(help="Decode workers; may be a list.")] = "8",
    routers: Annotated[int, typer.Option(help="They take requests in turn.", min=1, max=64)] = 1,
    cache_tokens: Annotated[str, typer.Option(help="Each worker's pool; 0 is unbounded.")] = "3M",
    prefill_rate: Annotated[float, typer.Option(help="Tokens a second.", min=1e-3)] = 5000,
    decode_rate: Annotated[
        float, typer.Option(help="Tokens a second, for each request.", min=1e-3)
    ] = 50,
    max_batch: Annotated[int, typer.Option(help="Requests on a decoder.", min=1)] = 256,
    token_bytes: Annotated[int, typer.Option(help="KV bytes a token.", min=1)] = 327_680,
    link: Annotated[str, typer.Option(help="Between any two workers.")] = "100Gbit",
    ttft_target: Annotated[
        float | None,
        typer.Option(help="Seconds. Turns requests away, and recommends a split.", min=1e-6),
    ] = None,
    block_tokens: Annotated[int, typer.Option(help="Tokens to a hash id.", min=1)] = 512,
    seconds: Annotated[float | None, typer.Option(help="Only the first so many.", min=0)] = None,
    copies: Annotated[int, typer.Option(help="Multiply the traffic.", min=1, max=1000)] = 1,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Replay a trace through the router's scheduler, and compare policies and pool shapes."""
    from kvfabric.bench.trace import report
    from kvfabric.bench.trace.reading import overlay, read_trace
    from kvfabric.bench.trace.simulator import Setup
    from kvfabric.scheduler.policies import policy_named

    pool = count(cache_tokens, "--cache-tokens", least=0) or 1 << 60
    if pool < block_tokens:
        raise UsageError(f"--cache-tokens must hold a block of {block_tokens}")
    bandwidth = parse_bandwidth(link)
    shapes = itertools.product(_sizes(prefill, "--prefill"), _sizes(decode, "--decode"))
    policies = items(policy) or [""]
    for name in policies:
        policy_named(name)  # refuses an unknown one before the trace is read
    setups = [
        Setup(
            policy=name,
            prefill=prefillers,
            decode=decoders,
            cache_tokens=pool,
            prefill_rate=prefill_rate,
            decode_rate=decode_rate,
            max_batch=max_batch,
            token_bytes=token_bytes,
            link=bandwidth,
            block_tokens=block_tokens,
            ttft_target=ttft_target,
            routers=routers,
        )
        for (prefillers, decoders), name in itertools.product(shapes, policies)
    ]
    entries = read_trace(file, block_tokens)
    entries = [each for each in entries if seconds is None or each.timestamp <= seconds * 1e3]
    entries = overlay(entries, copies) if copies > 1 else entries
    with progress_bar() as on_step:
        requests = itertools.count()
        steps = len(setups) * len(entries) // _REQUESTS_PER_STEP

        def on_request() -> None:
            done = next(requests)
            if done % _REQUESTS_PER_STEP == 0:
                on_step("replaying", max(steps, done // _REQUESTS_PER_STEP + 20))

        rows = [report.replay(setup, entries, on_request) for setup in setups]
        advice = report.recommend(setups[-1], entries, on_request) if ttft_target else None
    if as_json:
        print_json(msgspec.to_builtins({"rows": rows, "recommendation": advice}))
    else:
        _print_rows(rows)
    if advice and not as_json:
        verdict = "which meets the target" if advice.meets_target else "so add workers to meet it"
        out.print(
            f"\nWith {setups[-1].policy}, the best split is {advice.prefill} prefill and "
            f"{advice.decode} decode workers. Its p90 TTFT is {advice.ttft_p90_s:.3g} s, {verdict}."
        )
    if plot:
        report.plot(rows, plot)


def _sizes(text: str, flag: str) -> list[int]:
    return [count(item, flag, most=MAX_WORKERS) for item in items(text) or [""]]


def _print_rows(rows: list["Row"]) -> None:
    numbers = ["P", "D", "cached", "mean s", "p50 s", "p99 s", "imbalance", "moved", "429s"]
    table = new_table(["policy"], numbers)
    for row in rows:
        table.add_row(
            row.policy,
            str(row.prefill),
            str(row.decode),
            f"{row.cached_token_fraction:.1%}",
            *(f"{time:.2f}" for time in (row.ttft_mean_s, row.ttft_p50_s, row.ttft_p99_s)),
            f"{row.imbalance:.2f}",
            format_size(row.bytes_moved),
            str(row.rejected),
        )
    print_table(table)
    out.print(f"\n{rows[0].requests} requests. Times are to the first token.")
