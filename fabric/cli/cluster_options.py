"""The groups of options that `up` shares with `router` and `worker`."""

import shlex
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from kvfabric.base import settings
from kvfabric.base.errors import UsageError
from kvfabric.base.secret import cluster_secret
from kvfabric.cache.options import AUTO, OFF
from kvfabric.cli import options
from kvfabric.cli.config import Config
from kvfabric.cli.options import option
from kvfabric.router.options import RouterOptions
from kvfabric.worker.options import WorkerOptions


class EngineArguments(NamedTuple):
    """The arguments for every vLLM server, and those for each pool's."""

    shared: list[str]
    by_pool: dict[str, list[str]]


@options.with_flags_of(WorkerOptions)
def worker_options(**values: Any) -> WorkerOptions:
    """Collect a worker's flags, and check its tiers before any model loads."""
    from kvfabric.cache.store.opening import open_stores

    worker = settings.build(WorkerOptions, values)
    settings.export(data_ports=worker.data_ports)
    if worker.cache.service in (AUTO, OFF):  # One that names its host's cache opens no tier.
        open_stores(worker.cache)
    return worker


@options.with_flags_of(RouterOptions)
def router_options(**values: Any) -> RouterOptions:
    """Collect a router's flags."""
    return RouterOptions(**values)


def engine_options(
    engine_args: Annotated[
        str, option("engine-args", "For every vLLM server, as a shell would read them.")
    ] = "",
    prefill_args: Annotated[
        str, option("prefill-args", "For vLLM in the prefill pool only, such as '-tp 4'.")
    ] = "",
    decode_args: Annotated[str, option("decode-args", "The same for the decode pool.")] = "",
    engine_arguments: Annotated[
        list[str] | None, typer.Argument(help="For vLLM.", metavar="[-- ENGINE ARGS]")
    ] = None,
) -> EngineArguments:
    """Collect what `up` passes on to vLLM."""
    shared = [*_words("engine-args", engine_args), *(engine_arguments or ())]
    by_pool = {
        "prefill": _words("prefill-args", prefill_args),
        "decode": _words("decode-args", decode_args),
    }
    return EngineArguments(shared, by_pool)


def _words(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--{flag} cannot be split into arguments: {error}") from None


def access_options(
    config: Config = None,
    secret_file: Annotated[
        Path | None, option("secret-file", "Holds the cluster's secret. Or set KVFABRIC_SECRET.")
    ] = None,
    insecure: Annotated[
        bool, option("insecure", "Listen beyond loopback without a secret.")
    ] = False,
) -> None:
    """Take on the security flags, and check the secret."""
    settings.export(secret_file=secret_file and secret_file.absolute(), insecure=insecure)
    cluster_secret()
