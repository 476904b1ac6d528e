"""Options that several commands share. Each can also be set by its KVFABRIC_* variable."""

from typing import Annotated, Any

import typer

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import parse_size


def option(name: str, meaning: str, **more: Any) -> Any:
    variable = "KVFABRIC_" + name.partition("/")[0].upper().replace("-", "_")
    return typer.Option(f"--{name}", help=meaning, envvar=variable, show_envvar=False, **more)


def switch(name: str, meaning: str, **more: Any) -> Any:
    return option(f"{name}/--no-{name}", meaning, **more)


def size_option(name: str, meaning: str) -> Any:
    return option(name, meaning, parser=size, metavar="SIZE")


def size(text: str) -> int:
    try:
        return parse_size(str(text))
    except UsageError as error:
        raise typer.BadParameter(str(error)) from None


Model = Annotated[str, option("model", "A Hugging Face name, or a folder.")]
HttpHost = Annotated[str, option("host", "The address that the HTTP API listens on.")]
Port = Annotated[int, option("port", "The HTTP port; 0 picks a free one.", min=0, max=65535)]
Transport = Annotated[
    str, option("transport", "auto, a name (ucx), one lane (ucx:tcp), or a list of those.")
]
Url = Annotated[str, option("url", "The router's HTTP address.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

DEFAULT_URL = "http://127.0.0.1:8000"
