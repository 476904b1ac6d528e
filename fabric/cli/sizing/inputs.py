"""The flags that `plan` and `bench trace` share: how to read a trace, and the workers' rates."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
import typer

from kvfabric.base.errors import UsageError, check_choice
from kvfabric.base.sizes import parse_bandwidth, parse_size
from kvfabric.cli.options import items
from kvfabric.cli.output import printable

if TYPE_CHECKING:
    from kvfabric.router.rates import Rates, TierRates
    from kvfabric.sizing.traces.reading import Trace

_IS_SHARED = {"host": False, "disk": False, "redis": True, "s3": True}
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
        str | None, typer.Option(help="A model whose tokenizer counts the prompts of a log.")
    ] = None,
) -> ReadTrace:
    """Collect the flags of reading, and return the function that reads a trace with them."""
    from kvfabric.sizing.traces.reading import read_trace

    if seconds is not None and math.isnan(seconds):
        raise UsageError("--seconds takes a number, not nan")
    return partial(
        read_trace,
        block_tokens=block_tokens,
        seconds=seconds,
        copies=copies,
        time_unit=time_unit,
        tokenizer=tokenizer,
    )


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
    from kvfabric.sizing.traces.times import format_traffic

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


class RatesFlags(NamedTuple):
    """The rates in the file that was given, if any, and the fields that flags have set."""

    from_file: "Rates | None"
    given: dict[str, Any]

    def applied_to(self, rates: "Rates", **more: Any) -> "Rates":
        """Return the rates with these fields replaced, and those of `more` that are not None."""
        given = self.given | {name: value for name, value in more.items() if value is not None}
        assumed = tuple(name for name in rates.assumed if name not in given)
        return msgspec.structs.replace(rates, **given, assumed=assumed)


def rates_options(
    rates: Annotated[
        Path | None, typer.Option(help="A file from `bench serve --calibrate`.")
    ] = None,
    tiers: Annotated[
        str | None, typer.Option(help="Like host=256GB@20GB/s,s3=10TB@2GB/s, or none.")
    ] = None,
    link: Annotated[str | None, typer.Option(help="Between two workers, like 100Gbit.")] = None,
    max_batch: Annotated[
        int | None, typer.Option(help="Requests on a decoder. Default: 256.", min=1)
    ] = None,
) -> RatesFlags:
    """Read the file of rates, and collect the flags that win over it."""
    given: dict[str, Any] = {}
    if tiers is not None:
        given["tiers"] = () if tiers == "none" else _tiers(tiers)
    if link is not None:
        given["link_bytes_per_s"] = parse_bandwidth(link)
    if max_batch is not None:
        given["max_batch"] = max_batch
    if rates is None:
        return RatesFlags(None, given)
    from kvfabric.router.rates import read_rates

    return RatesFlags(read_rates(rates), given)


def _tiers(text: str) -> "tuple[TierRates, ...]":
    from kvfabric.router.rates import TierRates

    tiers = {}
    for item in items(text) or [""]:
        name, _, amounts = item.partition("=")
        size, _, speed = amounts.partition("@")
        if not speed or name in tiers:
            raise UsageError(f"--tiers takes each tier once, as NAME=SIZE@SPEED, not {item!r}")
        check_choice("tiers", name, _IS_SHARED)
        bandwidth = parse_bandwidth(speed)
        shared = _IS_SHARED[name]
        tiers[name] = TierRates(
            name=name, bytes=parse_size(size), bytes_per_s=bandwidth, shared=shared
        )
    return tuple(sorted(tiers.values(), key=lambda tier: -tier.bytes_per_s))


def describe_assumed(rates: "Rates") -> str:
    """Say in a sentence which rates were assumed."""
    if not rates.assumed:
        return "None of the rates was assumed."
    return f"Assumed, not measured: {printable(', '.join(rates.assumed))}."
