"""The file of rates, which describes a kind of worker for the router, `bench trace` and `plan`."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from kvfabric.base.errors import UsageError
from kvfabric.base.files import read_text
from kvfabric.base.sizes import MIB
from kvfabric.scheduler.speeds import Positive, Speeds

MAX_WORKERS = 4096
HOW_TO_GET_RATES = "`kvfabric bench serve --calibrate FILE` measures them on a running cluster."

Name = Annotated[str, Meta(min_length=1, max_length=80)]
Bandwidth = Annotated[float, Meta(ge=1, le=1e18)]


class TierRates(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A cache tier below the pool. Each worker has its own, unless it is `shared`."""

    name: Name
    bytes: Positive
    bytes_per_s: Bandwidth
    shared: bool = False


class Rates(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A kind of worker: its speeds, its memory and its links."""

    version: Literal[1] = 1
    speeds: Speeds
    gpus: Annotated[int, Meta(ge=1, le=1024)] = 1
    """One worker has this many."""
    token_bytes: Positive
    """The KV of one token takes this many bytes."""
    pool_tokens: Positive
    max_batch: Positive = 256
    link_bytes_per_s: Bandwidth
    tiers: Annotated[tuple[TierRates, ...], Meta(max_length=8)] = ()
    """These are in order, with the fastest first."""
    chunk_tokens: Positive = 1
    """The tiers keep a prefix in whole chunks of this many tokens."""
    prefill_workers: Annotated[int, Meta(ge=0, le=MAX_WORKERS)] = 8
    decode_workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] = 8
    assumed: tuple[Name, ...] = ()
    """These fields were assumed, not measured."""

    def __post_init__(self) -> None:
        names = ["pool", *(tier.name for tier in self.tiers)]
        if len(set(names)) < len(names):
            raise ValueError("each tier needs a name of its own, which cannot be `pool`")


def read_rates(path: Path) -> Rates:
    """Read a file of rates. A bad one is a UsageError that names the field."""
    try:
        return msgspec.json.decode(read_text(path, MIB), type=Rates, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a file of rates: {str(error)[:300]}") from None


def write_rates(rates: Rates, path: Path) -> None:
    """Write a file of rates, laid out for a person to read and edit."""
    path.write_bytes(msgspec.json.format(msgspec.json.encode(rates)) + b"\n")
