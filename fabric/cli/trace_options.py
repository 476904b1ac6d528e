"""The flags that say how to read a trace, and the report of what was read."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from kvfabric.base.errors import UsageError

if TYPE_CHECKING:
    from kvfabric.bench.trace.reading import Trace

ReadTrace = Callable[[Path], "Trace"]


def trace_options(
    block_tokens: Annotated[
        int | None,
        typer.Option(help="Tokens to a hash id. Default: 512 in Mooncake's format.", min=1),
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="Only the first so many.", min=0)] = None,
    copies: Annotated[int, typer.Option(help="Multiply the traffic.", min=1, max=1000)] = 1,
    time_unit: Annotated[
        str | None, typer.Option(help="s, ms, us or ns, for times whose unit is ambiguous.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="A model whose tokenizer reads a log of OpenAI requests.")
    ] = None,
) -> ReadTrace:
    """Collect the flags of reading, and return the function that reads a trace with them."""
    if seconds is not None and math.isnan(seconds):
        raise UsageError("--seconds takes a number, not nan")

    def read(path: Path) -> "Trace":
        from kvfabric.bench.trace.reading import read_trace

        return read_trace(
            path,
            block_tokens,
            seconds=seconds,
            copies=copies,
            time_unit=time_unit,
            tokenizer=tokenizer,
        )

    return read


def summary(trace: "Trace") -> dict[str, Any]:
    """Return what was read, for the key `trace` of a JSON report."""
    return {
        "format": trace.format,
        "requests": len(trace.entries),
        "duration_s": trace.duration_s,
        "rate": trace.rate,
        "mean_input_tokens": fmean(entry.input_length for entry in trace.entries),
        "mean_output_tokens": fmean(entry.output_length for entry in trace.entries),
        "block_tokens": trace.block_tokens,
        "knows_reuse": trace.knows_reuse,
        "observed": msgspec.to_builtins(trace.observed),
        "notes": trace.notes,
    }


def describe(trace: "Trace") -> str:
    """Say what was read in a sentence, and then on a line each what is unknown or estimated."""
    from kvfabric.bench.trace.times import format_traffic

    facts = summary(trace)
    what_was_read = (
        f"Read {format_traffic(len(trace.entries), trace.duration_s)} in {trace.format}'s format, "
        f"with a mean of {facts['mean_input_tokens']:,.0f} input and "
        f"{facts['mean_output_tokens']:,.0f} output tokens."
    )
    sentences = [what_was_read]
    if not trace.knows_reuse:
        sentences.append("This format has no hashes, so reuse is unknown, and none is assumed.")
    return "\n".join([*sentences, *trace.notes])
