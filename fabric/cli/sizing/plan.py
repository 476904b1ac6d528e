"""`kvfabric plan`, which sizes a model's KV, or with a trace a whole cluster."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from kvfabric.base.errors import UsageError, check_choice
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.options import takes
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
    from kvfabric.sizing.answer import ClusterPlan
    from kvfabric.sizing.models.geometry import Geometry
    from kvfabric.sizing.search import SimulatedCluster
    from kvfabric.sizing.traces.reading import Trace

_DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}
_MOST = 1 << 40
_CHECKPOINTS = (
    "This model resumes a prefix only at a checkpoint, and the simulation at any block. "
    "So its hits are an upper bound, and the cache's size is a lower one."
)

Count = Annotated[int | None, typer.Option(min=1, max=_MOST)]


class Question(NamedTuple):
    """The flags that ask for a cluster's size."""

    trace: Path
    gpu: str | None
    tp: int | None
    targets: tuple[float, float]
    """For the first token and between tokens, in seconds."""
    plot: Path | None
    save_rates: Path | None


def question_options(
    trace: Annotated[Path | None, typer.Option(help="Size a cluster for this traffic.")] = None,
    gpu: Annotated[str | None, typer.Option(help="Like H100. Its rates are assumed.")] = None,
    tp: Annotated[
        int | None, typer.Option(help="GPUs in one worker. Default: the best.", min=1, max=1024)
    ] = None,
    ttft_target: Annotated[
        float | None, typer.Option(help="Seconds to the first token, at p90.", min=1e-6, max=1e6)
    ] = None,
    itl_target: Annotated[
        float | None, typer.Option(help="Seconds between tokens, at p90.", min=1e-6, max=1e6)
    ] = None,
    plot: options.Plot = None,
    save_rates: Annotated[
        Path | None, typer.Option(help="Write the rates used.", callback=options.file_to_write)
    ] = None,
) -> Question | None:
    """Collect the flags of sizing a cluster. Without a trace there is no such question."""
    if trace is None:
        if any((gpu, tp, ttft_target, itl_target, plot, save_rates)):
            raise UsageError("--gpu, --tp, the targets, --plot and --save-rates need --trace FILE")
        return None
    if not ttft_target or not itl_target or math.isnan(ttft_target + itl_target):
        raise UsageError("--trace needs --ttft-target and --itl-target, both in seconds")
    return Question(trace, gpu, tp, (ttft_target, itl_target), plot, save_rates)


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
    from kvfabric.sizing.prompt import gpu_hours_saved, notes_on, size_prompts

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
        _plan_cluster(question, read, flags, model_shape, gpu_hour_price, as_json)
        return
    if any(flags):
        raise UsageError("--rates, --tiers, --link and --max-batch need --trace FILE")
    geometry = _geometry(model, *sizes, dtype)
    hours = None
    if requests_per_hour is not None and hit_rate is not None and prefill_rate:
        hours = gpu_hours_saved(tokens, requests_per_hour * hit_rate, prefill_rate)
    elif requests_per_hour is not None or hit_rate is not None:
        raise UsageError(
            "for savings, give all of --requests-per-hour, --hit-rate and --prefill-rate"
        )
    result: dict[str, Any] = size_prompts(geometry, tokens, batch, prefill_rate) | {
        "notes": notes_on(geometry) if model else [],
        "gpu_hours_saved_per_day": hours,
        "money_saved_per_day": hours and hours * gpu_hour_price,
    }
    if as_json:
        print_json(result)
    else:
        _print(result, f"{batch} x {tokens:,}", gpu_hour_price)
        if model:
            _print_layers(result["layers"], result["notes"])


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


def _print_layers(layers: list[dict[str, Any]], notes: list[str]) -> None:
    table = new_table(["\nstate"], ["layers", "window", "a prompt"])
    for row in layers:
        ratio = row["tokens_per_row"] or 1
        name = f"{row['kind']}, {ratio} tokens a row" if ratio > 1 else row["kind"]
        window = f"{row['window']:,}" if row["window"] else ""
        table.add_row(name, str(row["count"]), window, format_size(row["bytes"]))
    print_table(table)
    for note in notes:
        out.print(note, soft_wrap=True)


def _plan_cluster(
    question: Question,
    read: ReadTrace,
    flags: RatesFlags,
    geometry: "Geometry | None",
    gpu_hour_price: float,
    as_json: bool,
) -> None:
    """Find the fewest GPUs for the question's trace, and print them."""
    from kvfabric.router.rates import write_rates
    from kvfabric.sizing.answer import LAYOUTS, size
    from kvfabric.sizing.gpus import gpu_named, kinds_of_worker

    if bool(flags.from_file) == bool(question.gpu) or (question.gpu and not geometry):
        raise UsageError("--trace needs either --model and --gpu, or else --rates")
    if question.gpu:
        gpu_named(question.gpu)  # refuses an unknown one before the trace is read
    trace = read(question.trace)
    if not as_json:
        out.print(describe(trace), end="\n\n")
    if flags.from_file:
        kinds = [flags.applied_to(flags.from_file, gpus=question.tp)]
    else:
        assert geometry and question.gpu
        assumed = kinds_of_worker(geometry, question.gpu, question.tp, trace)
        kinds = [flags.applied_to(rates) for rates in assumed]
    with progress_bar() as on_step:

        def advance() -> None:
            on_step("simulating clusters", len(LAYOUTS) + 1)

        answer = size(trace, kinds, question.targets, bool(question.plot), advance)
    notes = [_CHECKPOINTS] if answer.reuse and geometry and geometry.needs_checkpoints else []
    if as_json:
        reuse = answer.reuse
        content = {
            "trace": summary(trace),
            "simulated_requests": answer.simulated_requests,
            "options": answer.options,
            "cache_knee": reuse and reuse.knee._asdict(),
            "cache_curve": [point._asdict() for point in reuse.points] if reuse else [],
            "rates": answer.rates,
            "notes": notes,
        }
        print_json(content)
    else:
        _print_options(answer, trace, gpu_hour_price)
        _print_conclusions(answer, trace)
        for note in notes:
            out.print(note)
    if question.save_rates:
        write_rates(answer.rates, question.save_rates)
    if question.plot:
        from kvfabric.sizing.plot import plot

        plot(answer, question.targets, question.plot)


def _print_options(answer: "ClusterPlan", trace: "Trace", price: float) -> None:
    numbers = ["GPUs", "prefill", "decode", "TTFT p90 s", "ITL p90 ms", "cached", "cost/hour"]
    table = new_table(["serving", "added cache"], numbers)
    for option in answer.options:
        knee = answer.reuse.knee.tokens if answer.reuse and option.has_knee_cache else 0
        names = option.layout, format_size(knee * answer.rates.token_bytes) if knee else "none"
        found = option.cluster
        if found is None:
            table.add_row(*names, "none suffice")
            continue
        table.add_row(
            *names,
            str(found.gpus),
            f"{found.prefill} x {found.gpus_per_worker}" if found.prefill else "",
            f"{found.decode} x {found.gpus_per_worker}",
            f"{found.ttft_p90_s:.2f}",
            f"{found.itl_p90_s * 1e3:.1f}",
            f"{found.cached_token_fraction:.1%}" if trace.knows_reuse else "unknown",
            f"{found.gpus * price:,.0f}",
        )
    print_table(table)
    out.print("\nA pool is given as its workers x the GPUs in each.")


def _verdict(apart: "SimulatedCluster | None", together: "SimulatedCluster | None") -> str:
    """Say in a clause how the smallest disaggregated cluster compares with the colocated one."""
    if apart and together:
        more = apart.gpus - together.gpus
        if more < 0:
            return f"disaggregation saves {-more} of {together.gpus} GPUs"
        if more == 0:
            return f"disaggregation needs as many GPUs as colocated serving: {apart.gpus}"
        return (
            f"disaggregation needs {more} more GPU{'s' if more > 1 else ''} than colocated "
            f"serving: {apart.gpus} against {together.gpus}"
        )
    if apart or together:
        return f"only {'disaggregated' if apart else 'colocated'} serving meets these targets"
    return "no cluster meets these targets"


def _print_conclusions(answer: "ClusterPlan", trace: "Trace") -> None:
    from kvfabric.sizing.answer import KNEE_BYTES_PER_S

    plain = _verdict(*(each.cluster for each in answer.options if not each.has_knee_cache))
    out.print(f"{plain[0].upper()}{plain[1:]}.")
    if answer.reuse:
        cached = _verdict(*(each.cluster for each in answer.options if each.has_knee_cache))
        if cached != plain:
            out.print(f"With the added cache, {cached}.")
        knee = answer.reuse.knee
        out.print(
            f"More cache buys little past {format_size(knee.tokens * answer.rates.token_bytes)} "
            f"({knee.tokens:,} tokens): prefill then takes {knee.relative_prefill - 1:.1%} longer "
            f"than with an unbounded cache. It hits {knee.cached_token_fraction:.1%} of the "
            f"tokens, of a possible {answer.reuse.points[-1].cached_token_fraction:.1%}. "
            f"The added cache is assumed to load at {KNEE_BYTES_PER_S / 1e9:g} GB/s."
        )
    if answer.simulated_requests < len(trace.entries):
        out.print(f"The clusters are sized for the busiest {answer.simulated_requests:,} requests.")
    out.print(describe_assumed(answer.rates))
