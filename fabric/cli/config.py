"""--config: one TOML file, whose keys are the commands' flags."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from kvfabric.base.errors import UsageError, suggestion
from kvfabric.base.files import read_toml
from kvfabric.base.folders import expand_home, split_folders
from kvfabric.base.net import LOOPBACK, local_url

_PATHS = ("disk-cache", "api-keys", "secret-file", "record-trace", "rates")
_PATHS_OR_NAMES = ("model", "tokenizer", "chat-template")
"""These may also be a name on the hub or in vLLM, or a template's own text."""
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
    values = {} if path is None else _read(context, path)
    # A router's own settings also tell the other commands where it is.
    host = os.environ.get("KVFABRIC_HOST") or values.get("host", LOOPBACK)
    port = os.environ.get("KVFABRIC_PORT") or values.get("port", "8000")
    if port.isdecimal() and int(port):
        values.setdefault("url", local_url(host, int(port)))
    context.default_map = {
        name: values[flag] for flag, name in _options_of(context.command) if flag in values
    }


def _read(context: typer.Context, path: Path) -> dict[str, str]:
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
        parts = split_folders(str(value), path.parent) if flag == "disk-cache" else [str(value)]
        values[flag] = ",".join(_from_folder(flag, part, path.parent) for part in parts)
    return values


def _from_folder(flag: str, value: str, folder: Path) -> str:
    if flag == "disk-cache":  # After a comma, a bare name would be taken for part of the last.
        folder = folder.absolute()
    return str(folder / expand_home(value)) if _is_path(flag, value, folder) else value


def _is_path(flag: str, value: str, folder: Path) -> bool:
    """Tell whether a value names a file. If it is relative, it starts at the file's own folder."""
    if flag in _PATHS_OR_NAMES:
        is_file = value.startswith(("./", "../")) or os.path.exists(folder / value)
        # A model is served under its path, so that stays as it is written wherever it can.
        return is_file and os.path.abspath(folder / value) != os.path.abspath(value)
    is_url = flag == "disk-cache" and ("://" in value or value.startswith("file:/"))
    return flag in _PATHS and not is_url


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
