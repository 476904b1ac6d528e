"""Options that several commands share. Each can also be set by its KVFABRIC_* variable."""

from typing import Annotated, Any

import typer

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import parse_size


def option(name: str, meaning: str, **more: Any) -> Any:
    variable = "KVFABRIC_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=meaning, envvar=variable, show_envvar=False, **more)


def size(text: str) -> int:
    try:
        return parse_size(text)
    except UsageError as error:
        raise typer.BadParameter(str(error)) from None


Model = Annotated[str, option("model", "A Hugging Face name, or a folder.")]
HttpHost = Annotated[str, option("host", "The address that the HTTP API listens on.")]
Port = Annotated[int, option("port", "The HTTP port; 0 picks a free one.", min=0, max=65535)]
Transport = Annotated[
    str, option("transport", "auto, a name (ucx), one lane (ucx:tcp), or a list of those.")
]
RequireLane = Annotated[
    str | None, option("require-lane", "Refuse to start without this lane; use no slower one.")
]
Dtype = Annotated[
    str, option("dtype", "float32, float16, bfloat16, or auto: the model's on a GPU, else float32.")
]
Device = Annotated[str, option("device", "auto, cpu, cuda or cuda:N.")]
KvMemory = Annotated[
    int | None,
    option("kv-memory", "Each worker's KV pool, such as 2GiB.", parser=size, metavar="SIZE"),
]
MaxModelLen = Annotated[
    int | None, option("max-model-len", "The longest prompt plus answer, in tokens.", min=2)
]
Url = Annotated[str, option("url", "The router's HTTP address.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

DEFAULT_URL = "http://127.0.0.1:8000"
