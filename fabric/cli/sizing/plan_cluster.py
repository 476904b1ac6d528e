"""`kvfabric plan --trace`, which sizes a cluster for some traffic."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
import typer

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import format_size
from kvfabric.cli import options
from kvfabric.cli.output import new_table, out, print_json, print_table, progress_bar
from kvfabric.cli.sizing.inputs import RatesFlags, ReadTrace, describe, describe_assumed, summary

if TYPE_CHECKING:
    from kvfabric.router.rates import Rates
    from kvfabric.sizing.answer import Answer
    from kvfabric.sizing.models.geometry import Geometry
    from kvfabric.sizing.traces.reading import Trace

_ONE_HOST = 1, 2, 4, 8
_SEVERAL_HOSTS = 16, 32
_SAMPLED_LENGTHS = 500
_CHECKPOINTS = (
    "This model resumes a prefix only at a checkpoint, and the simulation at any block. "
    "So its hits are an upper bound, and the cache's size is a lower one."
)


class Question(NamedTuple):
    """The flags that ask for a cluster's size."""

    trace: Path
    gpu: str | None
    tp: int | None
    targets: tuple[float, float]
    """These are for the first token and between tokens, in seconds."""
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


def plan_cluster(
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

    kinds_for = _kinds_of_worker(question, flags, geometry)
    trace = read(question.trace)
    if not as_json:
        out.print(describe(trace), end="\n\n")
    with progress_bar() as on_step:

        def advance() -> None:
            on_step("simulating clusters", len(LAYOUTS) + 1)

        answer = size(trace, kinds_for(trace), question.targets, bool(question.plot), advance)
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
        print_json(msgspec.to_builtins(content))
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


def _kinds_of_worker(
    question: Question, flags: RatesFlags, geometry: "Geometry | None"
) -> Callable[["Trace"], list["Rates"]]:
    """Check the flags at once, and return what lists the workers to try, smallest first."""
    from kvfabric.sizing.gpus import assumed_rates, gpu_named

    measured = flags.from_file
    if measured and not question.gpu:
        return lambda trace: [flags.applied_to(measured, gpus=question.tp)]
    if measured or not (question.gpu and geometry):
        raise UsageError("--trace needs either --model and --gpu, or else --rates")
    gpu = gpu_named(question.gpu)

    def kinds(trace: "Trace") -> list["Rates"]:
        lengths = sorted(max(each.input_length + each.output_length, 1) for each in trace.entries)
        sample = lengths[:: -max(len(lengths) // _SAMPLED_LENGTHS, 1)]
        for sizes in [[question.tp]] if question.tp else (_ONE_HOST, _SEVERAL_HOSTS):
            found = [assumed_rates(geometry, gpu, tp, sample) for tp in sizes]
            if any(found):
                return [flags.applied_to(rates) for rates in found if rates]
        raise UsageError(
            f"the weights and the longest request, of {lengths[-1]:,} tokens, "
            f"do not fit in {sizes[-1]} x {question.gpu}"
        )

    return kinds


def _print_options(answer: "Answer", trace: "Trace", price: float) -> None:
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


def _print_conclusions(answer: "Answer", trace: "Trace") -> None:
    from kvfabric.sizing.answer import KNEE_BYTES_PER_S

    apart, together = (each.cluster for each in answer.options if not each.has_knee_cache)
    if apart and together and apart.gpus < together.gpus:
        out.print(f"Disaggregation saves {together.gpus - apart.gpus} of {together.gpus} GPUs.")
    elif together:
        out.print("Disaggregation saves no GPU for this traffic and these targets.")
    elif apart:
        out.print("Only disaggregated serving meets these targets.")
    if answer.reuse:
        knee = answer.reuse.knee
        out.print(
            f"More cache buys little past {format_size(knee.tokens * answer.rates.token_bytes)} "
            f"({knee.tokens:,} tokens): that hits {knee.cached_token_fraction:.1%} of the tokens, "
            f"and an unbounded one {answer.reuse.points[-1].cached_token_fraction:.1%}. "
            f"The added cache is assumed to load at {KNEE_BYTES_PER_S / 1e9:g} GB/s."
        )
    if answer.simulated_requests < len(trace.entries):
        out.print(f"The clusters are sized for the busiest {answer.simulated_requests:,} requests.")
    out.print(describe_assumed(answer.rates))
