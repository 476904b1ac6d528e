"""The command's entry point."""

import os
import re
import sys
from typing import Annotated

import typer

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.net import raise_open_file_limit
from kvfabric.base.version import version
from kvfabric.cli import demo, doctor, serving, status
from kvfabric.cli.bench import cache as bench_cache
from kvfabric.cli.bench import router as bench_router
from kvfabric.cli.bench import serve as bench_serve
from kvfabric.cli.bench import transfer as bench_transfer
from kvfabric.cli.cache import commands as cache
from kvfabric.cli.sizing import bench_trace, plan

app = typer.Typer(
    help="A KV-cache transfer fabric for LLM serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvfabric {version()}")
        raise typer.Exit


@app.callback()
def _common(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


for command in (
    demo.demo,
    serving.up,
    serving.router,
    serving.worker,
    status.status,
    status.scale,
    status.drain,
    status.key,
    doctor.doctor,
    doctor.install_ucx,
    plan.plan,
):
    app.command()(command)

bench = typer.Typer(help="Benchmarks.", no_args_is_help=True, rich_markup_mode=None)
for command in (
    bench_transfer.transfer,
    bench_cache.cache,
    bench_trace.trace,
    bench_serve.serve,
    bench_router.router,
):
    bench.command()(command)
app.add_typer(bench, name="bench")
app.add_typer(cache.app, name="cache")


def _forget_service_links() -> None:
    """Kubernetes gives each pod a variable such as KVFABRIC_PORT=tcp://IP:PORT for each Service."""
    for name, value in list(os.environ.items()):
        if re.fullmatch(r"KVFABRIC_(\w+_)?PORT", name) and re.match("(tcp|udp|sctp)://", value):
            del os.environ[name]


def main() -> None:
    """Run the command. Our own errors print one line, and exit 2 for wrong use or else 1."""
    raise_open_file_limit()  # a router or a benchmark holds several sockets for each request
    _forget_service_links()
    try:
        app(prog_name="kvfabric")
    except KVFabricError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
