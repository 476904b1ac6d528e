"""`kvfabric bench trace`, which replays a trace through the scheduler."""

import itertools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from msgspec.structs import replace

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.options import count, items, takes
from kvfabric.cli.output import new_table, out, print_json, print_table, progress_bar
from kvfabric.cli.sizing.inputs import (
    RatesFlags,
    ReadTrace,
    describe,
    describe_assumed,
    rates_options,
    summary,
    trace_options,
)

if TYPE_CHECKING:
    from kvfabric.sizing.replay import ReplayRow
    from kvfabric.sizing.traces.reading import Trace

_REQUESTS_PER_STEP = 200
_UNBOUNDED = 1 << 60


@takes(read=trace_options, flags=rates_options)
def trace(
    file: Annotated[Path, typer.Argument(help="A trace or a log of requests; may be gzipped.")],
    read: ReadTrace,
    flags: RatesFlags,
    policy: Annotated[str, typer.Option(help="Policies.")] = "round-robin,least-loaded,cost",
    prefill: Annotated[
        str | None, typer.Option(help="Prefill workers; may be a list. 0 is colocated. Default: 8.")
    ] = None,
    decode: Annotated[
        str | None, typer.Option(help="Decode workers; may be a list. Default: 8.")
    ] = None,
    routers: Annotated[int, typer.Option(help="They take requests in turn.", min=1, max=64)] = 1,
    cache_tokens: Annotated[
        str | None, typer.Option(help="Each worker's pool; 0 is unbounded. Default: 3M.")
    ] = None,
    prefill_rate: Annotated[
        float | None, typer.Option(help="Tokens a second, at any length. Default: 5000.", min=1e-3)
    ] = None,
    decode_rate: Annotated[
        float | None,
        typer.Option(help="Tokens a second for each request, in any batch. Default: 50.", min=1e-3),
    ] = None,
    token_bytes: Annotated[
        int | None, typer.Option(help="KV bytes a token. Default: 327680.", min=1)
    ] = None,
    ttft_target: Annotated[
        float | None,
        typer.Option(help="Seconds. Turns away requests that would miss it.", min=1e-6),
    ] = None,
    itl_target: Annotated[
        float | None, typer.Option(help="Seconds between tokens. Needs --rates.", min=1e-6)
    ] = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Replay a trace through the router's scheduler, and compare policies and pool shapes."""
    from kvfabric.router.rates import HOW_TO_GET_RATES
    from kvfabric.scheduler.policies import policy_named
    from kvfabric.sizing import replay
    from kvfabric.sizing.simulator import Scenario

    if any(math.isnan(each or 0) for each in (prefill_rate, decode_rate, ttft_target, itl_target)):
        raise UsageError("the rates and the targets take numbers, not nan")
    if itl_target and not flags.from_file:
        raise UsageError(f"--itl-target needs --rates FILE. {HOW_TO_GET_RATES}")
    pool = None
    if cache_tokens is not None:
        pool = count(cache_tokens, "--cache-tokens", least=0) or _UNBOUNDED
    rates = replay.with_flat_speeds(flags.from_file, prefill_rate, decode_rate)
    rates = flags.applied_to(rates, pool_tokens=pool, token_bytes=token_bytes)
    prefill_sizes = _sizes(prefill, rates.prefill_workers, "--prefill", least=0)
    decode_sizes = _sizes(decode, rates.decode_workers, "--decode", least=1)
    policies = items(policy) or [""]
    for name in policies:
        policy_named(name)  # refuses an unknown one before the trace is read
    traffic = read(file)
    entries = traffic.entries
    if rates.pool_tokens < traffic.block_tokens:
        raise UsageError(f"--cache-tokens must hold a block of {traffic.block_tokens}")
    if not as_json:
        out.print(describe(traffic), end="\n\n")
    scenarios = [
        Scenario(
            replace(rates, prefill_workers=prefillers, decode_workers=decoders),
            traffic.block_tokens,
            policy=name,
            routers=routers,
            ttft_target=ttft_target,
            itl_target=itl_target,
            routers_know_speeds=flags.from_file is not None,
        )
        for prefillers, decoders, name in itertools.product(prefill_sizes, decode_sizes, policies)
    ]
    with progress_bar() as on_step:
        requests = itertools.count()
        steps = len(scenarios) * len(entries) // _REQUESTS_PER_STEP

        def on_request() -> None:
            done = next(requests)
            if done % _REQUESTS_PER_STEP == 0:
                on_step("replaying", steps + 1)

        rows = [replay.replay(scenario, entries, on_request) for scenario in scenarios]
    if as_json:
        content = msgspec.to_builtins({"rows": rows})
        if not traffic.knows_reuse:
            for row in content["rows"]:
                row.update(cached_token_fraction=None, block_hits=None)
        print_json(content | {"trace": summary(traffic), "assumed": rates.assumed})
    else:
        _print_rows(rows, traffic)
        out.print(describe_assumed(rates))
    if plot:
        replay.plot(rows, plot)


def _sizes(text: str | None, default: int, flag: str, least: int) -> list[int]:
    from kvfabric.router.rates import MAX_WORKERS

    if text is None:
        return [default]
    return [count(item, flag, least, MAX_WORKERS) for item in items(text) or [""]]


def _print_rows(rows: list["ReplayRow"], traffic: "Trace") -> None:
    times = ["mean s", "p50 s", "p99 s", "ITL ms"]
    table = new_table(["policy"], ["P", "D", "cached", *times, "imbalance", "moved", "429s"])
    for row in rows:
        table.add_row(
            row.policy,
            str(row.prefill),
            str(row.decode),
            f"{row.cached_token_fraction:.1%}" if traffic.knows_reuse else "unknown",
            *(f"{time:.2f}" for time in (row.ttft_mean_s, row.ttft_p50_s, row.ttft_p99_s)),
            f"{row.itl_mean_s * 1e3:.1f}",
            f"{row.imbalance:.2f}",
            format_size(row.bytes_moved),
            str(row.rejected),
        )
    if live := traffic.observed:
        cached = f"{live.cached_token_fraction:.1%}"
        ttfts = f"{live.ttft_mean_s:.2f}", "", f"{live.ttft_p99_s:.2f}"
        gap = "" if live.gap_mean_s is None else f"{live.gap_mean_s * 1e3:.1f}"
        table.add_row("(as recorded)", "", "", cached, *ttfts, gap)
    print_table(table)
    out.print(
        f"\n{rows[0].requests} requests. Seconds are to the first token, "
        "and ITL is the mean time between tokens."
    )
