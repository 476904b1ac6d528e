"""`kvfabric bench serve`, which drives a live endpoint."""

import asyncio
import contextlib
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvfabric.base.errors import KVFabricError, UsageError, check_choice
from kvfabric.cli import options
from kvfabric.cli.options import items
from kvfabric.cli.output import new_table, out, print_json, print_table, printable, progress_bar
from kvfabric.cli.serving import started
from kvfabric.cli.sizing.inputs import describe_assumed
from kvfabric.router.admin.client import without_login

if TYPE_CHECKING:
    from kvfabric.bench.serve.driver import ServeRow

_CALIBRATION_STEPS = 28


def serve(
    url: Annotated[str | None, typer.Option(help="Running endpoints to compare.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Instead, start this model colocated, then disaggregated.")
    ] = None,
    workload: Annotated[str, typer.Option(help="chat, documents or trace.")] = "chat",
    cache: Annotated[str, typer.Option(help="off, on, or both as a list.")] = "off,on",
    sessions: Annotated[
        int, typer.Option(help="Users, documents, or requests of the trace.", min=1, max=100_000)
    ] = 4,
    rounds: Annotated[int, typer.Option(help="Questions in each.", min=1, max=1000)] = 3,
    context_tokens: Annotated[
        int, typer.Option(help="In the system prompt, or a document.", min=0, max=1 << 22)
    ] = 256,
    question_tokens: Annotated[int, typer.Option(min=1, max=1 << 22)] = 16,
    output_tokens: Annotated[int, typer.Option(min=1)] = 16,
    concurrency: Annotated[int, typer.Option(help="Requests at once.", min=1)] = 4,
    trace: Annotated[Path | None, typer.Option(help="For --workload trace.")] = None,
    block_tokens: Annotated[
        int, typer.Option(help="What each 512 tokens of the trace shrink to.", min=1, max=512)
    ] = 16,
    slowdown: Annotated[float, typer.Option(help="Stretches the trace's time.", min=0)] = 1.0,
    time_unit: Annotated[
        str | None, typer.Option(help="s, ms, us or ns, for a trace whose unit is ambiguous.")
    ] = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(
            help="Instead, measure the rates to this file.", callback=options.file_to_write
        ),
    ] = None,
    endpoint_key: Annotated[
        str | None, options.option("endpoint-key", "The API key of a server other than our router.")
    ] = None,
    as_json: options.Json = False,
    secret_file: options.SecretFile = None,
) -> None:
    """Drive a live endpoint, and report latency, throughput and hit rate."""
    from kvfabric.bench.serve import workloads
    from kvfabric.bench.serve.driver import measure
    from kvfabric.sizing.traces.reading import read_trace

    check_choice("workload", workload, ("chat", "documents", "trace"))
    modes = items(cache) or [""]
    for mode in modes:
        check_choice("cache", mode, ("off", "on"))
    if url and model:
        raise UsageError("give --url for a running endpoint, or --model to start one, not both")
    if calibrate:
        if model or len(items(url or "")) > 1:
            raise UsageError("--calibrate measures one running cluster, so give one --url")
        _calibrate(url or options.DEFAULT_URL, calibrate, as_json, endpoint_key)
        return
    if trace:
        traffic = read_trace(trace, time_unit=time_unit)
        plan = workloads.from_trace(traffic, sessions, block_tokens, slowdown, output_tokens)
    elif workload == "trace":
        raise UsageError("--workload trace needs --trace FILE")
    else:
        make = workloads.chat if workload == "chat" else workloads.documents
        plan = make(sessions, rounds, context_tokens, question_tokens, output_tokens)
    rows = []
    steps = len(modes) * sum(map(len, plan.sessions))
    if "on" in modes:
        steps += len(plan.warm_up)
    with contextlib.closing(_endpoints(url, model)) as endpoints:
        for name, address in endpoints:
            with progress_bar() as on_step:
                for mode in modes:
                    advance = partial(on_step, f"{name}, cache {mode}", steps)
                    run = measure(
                        name, address, plan, concurrency, mode == "on", advance, endpoint_key
                    )
                    rows.append(asyncio.run(run))
    if as_json:
        print_json({"rows": rows})
    else:
        _print_rows(rows)
    failed = next((row for row in rows if row.failed), None)
    if failed:
        raise KVFabricError(
            f"{failed.failed} requests to {failed.name} failed: {failed.first_error}"
        )


def _calibrate(url: str, path: Path, as_json: bool, endpoint_key: str | None) -> None:
    from kvfabric.bench.serve.calibration import calibrate
    from kvfabric.router.rates import write_rates

    with progress_bar() as on_step:
        run = calibrate(url, lambda what: on_step(what, _CALIBRATION_STEPS), endpoint_key)
        rates = asyncio.run(run)
    write_rates(rates, path)
    if as_json:
        print_json(rates)
        return
    speeds = rates.speeds
    table = new_table(["rate"], ["value"])
    for tokens in (256, 2048):
        table.add_row(f"prefill of {tokens:,} tokens", f"{speeds.prefill_s(tokens) * 1e3:,.1f} ms")
    for step in speeds.decode_steps:
        table.add_row(f"decode step of {step.batch}", f"{step.seconds * 1e3:,.1f} ms")
    table.add_row("link", f"{rates.link_bytes_per_s / 1e9:.3g} GB/s")
    for tier in rates.tiers:
        table.add_row(f"load from {printable(tier.name)}", f"{tier.bytes_per_s / 1e9:.3g} GB/s")
    print_table(table)
    out.print(f"\nSaved to {printable(str(path))}. {describe_assumed(rates)}")


def _endpoints(urls: str | None, model: str | None) -> Generator[tuple[str, str], None, None]:
    """Yield each endpoint's name and URL. A cluster for `model` runs until the next is taken."""
    from kvfabric.launch.commands import Workers
    from kvfabric.launch.launcher import Deployment
    from kvfabric.launch.local import LocalLauncher
    from kvfabric.router.options import RouterOptions
    from kvfabric.worker.options import WorkerOptions

    if not model:
        yield from ((without_login(url), url) for url in items(urls or options.DEFAULT_URL))
        return
    for name, prefill, decode in (("colocated", 0, 2), ("disaggregated", 1, 1)):
        deployment = Deployment(Workers(WorkerOptions(model)), RouterOptions(), prefill, decode)
        cluster = LocalLauncher(deployment, lambda line: None)
        with started(cluster):
            yield name, cluster.url


def _print_rows(rows: list["ServeRow"]) -> None:
    numbers = ["TTFT p50 ms", "p99", "ITL p50 ms", "p99", "req/s", "tokens/s", "hits"]
    table = new_table(["endpoint", "cache"], numbers)
    for row in rows:
        times = row.ttft_p50_s, row.ttft_p99_s, row.itl_p50_s, row.itl_p99_s
        table.add_row(
            printable(row.name),
            row.cache,
            *(f"{seconds * 1e3:.0f}" for seconds in times),
            f"{row.requests_per_s:.3g}",
            f"{row.output_tokens_per_s:.1f}",
            f"{row.hit_rate:.0%}",
        )
    print_table(table)
