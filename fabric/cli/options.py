"""Declaring flags, and those that several commands share. A setting has a KVFABRIC_* variable."""

import dataclasses
import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from kvfabric.base import settings
from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import parse_size
from kvfabric.router.admin import client

_SCALES = {"k": 10**3, "m": 10**6, "g": 10**9}


def option(name: str, meaning: str, **more: Any) -> Any:
    """Declare the flag `--name`, which the variable KVFABRIC_NAME can also set."""
    variable = settings.variable_of(name.partition("/")[0])
    return typer.Option(f"--{name}", help=meaning, envvar=variable, show_envvar=False, **more)


def size_option(name: str, meaning: str, least: int = 1) -> Any:
    """Declare a flag that takes a size such as 4KiB, and gives it in bytes."""

    def size(text: str) -> int:
        try:
            return parse_size(str(text), least)
        except UsageError as error:
            raise typer.BadParameter(str(error)) from None

    return option(name, meaning, parser=size, metavar="SIZE")


def items(text: str) -> list[str]:
    """Split a comma-separated list, dropping empty and repeated items."""
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def count(text: str, flag: str, least: int = 1, most: int = 1 << 60) -> int:
    """Parse a flag's whole number, which may be written like 3M or 3e6."""
    refusal = UsageError(f"{flag} takes a whole number from {least} to {most}, not {text!r}")
    number = text.strip()
    scale = _SCALES.get(number[-1:].lower(), 1)
    if scale > 1:
        number = number[:-1]
    try:
        value = float(number) * scale
    except ValueError:
        raise refusal from None
    if not least <= value <= most or not value.is_integer():
        raise refusal
    return int(value)


def file_to_write(path: Path | None) -> Path | None:
    """Refuse a file that cannot be written, before the long work that would end in writing it."""
    if path and (path.is_dir() or not os.access(path.parent / ".", os.W_OK | os.X_OK)):
        raise UsageError(f"cannot write {path}: it is a folder, or not in one that can be written")
    return path


def _plot_file(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot {path} must end in .png, .svg or .pdf")
    if path and not path.parent.is_dir():
        raise UsageError(f"--plot {path}: there is no folder {path.parent}")
    if path and not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")
    return path


def _use_secret_file(path: Path | None) -> None:
    settings.export(secret_file=path and path.absolute())


Plot = Annotated[
    Path | None, typer.Option(help="Also draw a .png, .svg or .pdf.", callback=_plot_file)
]
Model = Annotated[str, option("model", "A Hugging Face name, or a folder.")]
HttpHost = Annotated[str, option("host", "The address that the HTTP API listens on.")]
Port = Annotated[int, option("port", "The HTTP port; 0 picks a free one.", min=0, max=65535)]
Transport = Annotated[
    str, option("transport", "auto, a name (ucx), one lane (ucx:tcp), or a list of those.")
]
Url = Annotated[str, option("url", "The router's HTTP address.")]
SecretFile = Annotated[
    Path | None,
    option(
        "secret-file", "The cluster's secret, which makes you admin.", callback=_use_secret_file
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

DEFAULT_URL = client.DEFAULT_URL
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FlagsOnce(TyperCommand):
    """A command that takes each flag once. A setting, such as `--url`, may still be overridden."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Raise UsageError for a repeated flag, and otherwise parse as usual."""
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            takes_value = not getattr(parameter, "is_flag", False)
            if count > 1 and takes_value and not parameter.envvar:
                flag = parameter.opts[0]
                advice = "Run the command once for each."
                if flag == "--prompt-file":
                    advice += " To cache or pin many files, use `kvfabric cache ingest`."
                raise UsageError(f"{flag} is given {count} times, but takes one value. {advice}")
        return super().parse_args(ctx, args)


Command = Callable[..., None]
Group = TypeVar("Group", bound=Callable[..., object])


def with_flags_of(record: type, *, but: str = "") -> Callable[[Group], Group]:
    """Decorate a group for `takes`, so that its `**values` are the flags of a record's fields."""

    def parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
        name, flag = field.name.replace("_", "-"), field.metadata["flag"]
        if flag.is_size:
            declared = size_option(name, flag.help, flag.least)
        else:
            spelling = f"{name}/--no-{name}" if field.default is True else name
            declared = option(
                spelling, flag.help, metavar=flag.metavar, min=flag.least, hidden=flag.is_hidden
            )
        return inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=... if field.default is dataclasses.MISSING else field.default,
            annotation=Annotated[field.type, declared],
        )

    def decorate(group: Group) -> Group:
        fields = settings.fields_of(record)
        flagged = (field for field in fields if "flag" in field.metadata and field.name != but)
        group.__signature__ = inspect.Signature(list(map(parameter, flagged)))  # type: ignore[attr-defined]
        return group

    return decorate


def takes(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Decorate a command so that one of its parameters stands for a whole group of flags.

    With `@takes(routing=router_options)`, the command gets a flag for each parameter of
    `router_options`, and receives that function's result as `routing`.
    """
    members = {name: inspect.signature(build).parameters for name, build in groups.items()}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            for name, build in groups.items():
                values[name] = build(**{member: values.pop(member) for member in members[name]})
            command(**values)

        # Typer makes the flags from this signature.
        parameters: list[inspect.Parameter] = []
        for name, parameter in inspect.signature(command).parameters.items():
            parameters += members[name].values() if name in members else [parameter]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
