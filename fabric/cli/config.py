"""--config: one TOML file, whose keys are the commands' flags."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from kvfabric.base.errors import UsageError, suggestion
from kvfabric.base.files import read_toml

_PATHS = ("disk-cache", "api-keys", "secret-file", "record-trace", "rates")
_ARGUMENT_LISTS = ("engine-args", "prefill-args", "decode-args")


def _options_of(command: Any) -> Iterator[tuple[str, str]]:
    """Yield each flag that has a variable too, with the name of its parameter."""
    for parameter in command.params:
        if parameter.envvar and parameter.name != "config":
            yield parameter.opts[0].removeprefix("--"), parameter.name
    for inner in getattr(command, "commands", {}).values():
        yield from _options_of(inner)


def _load(context: typer.Context, path: Path | None) -> None:
    """Make the file's values the command's defaults. It may hold other commands' keys too."""
    if path is None:
        return
    known = dict(_options_of(context.find_root().command))
    values = {}
    for key, value in read_toml(path).items():
        flag = key.replace("_", "-")
        if flag not in known:
            raise UsageError(f"{path} has the unknown key {key!r}.{suggestion(flag, known)}")
        if flag in _ARGUMENT_LISTS and (isinstance(value, list) or value == ""):
            if not all(type(word) in (str, int, float) for word in value):
                raise UsageError(f"in {path}, {key} must be text, or a list of texts and numbers")
            values[flag] = shlex.join(map(str, value))
            continue
        if not isinstance(value, str | int | float) or value == "":
            raise UsageError(f"in {path}, {key} must be text, a number, true or false")
        is_url = flag == "disk-cache" and ("://" in str(value) or str(value).startswith("file:/"))
        if flag in _PATHS and not is_url:  # a relative path is meant from the file's own folder
            value = path.parent / Path(str(value)).expanduser()
        values[flag] = str(value)
    context.default_map = {
        name: values[flag] for flag, name in _options_of(context.command) if flag in values
    }


Config = Annotated[
    Path | None,
    typer.Option(
        help="A TOML file with defaults for the other flags.",
        envvar="KVFABRIC_CONFIG",
        show_envvar=False,
        is_eager=True,
        callback=_load,
    ),
]
