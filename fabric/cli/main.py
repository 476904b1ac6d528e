"""The command's entry point."""

import sys

import typer

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.cli import bench_transfer, demo, doctor, serving, status

app = typer.Typer(
    help="A KV-cache transfer fabric for LLM serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    serving.up,
    serving.router,
    serving.worker,
    status.status,
    doctor.doctor,
):
    app.command()(command)

bench = typer.Typer(help="Benchmarks.", no_args_is_help=True, rich_markup_mode=None)
bench.command()(bench_transfer.transfer)
app.add_typer(bench, name="bench")


def main() -> None:
    try:
        app(prog_name="kvfabric")
    except KVFabricError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
