"""`kvfabric install-ucx`, which gives this host RDMA."""

import os
from typing import Annotated

import typer

from kvfabric.cli.output import err, out


def install_ucx(
    shared: Annotated[
        bool, typer.Option("--shared", help="For all users of this Python, as in an image.")
    ] = False,
    channel: Annotated[str, typer.Option(help="conda-forge, or a mirror's URL.")] = "conda-forge",
) -> None:
    """Install a UCX with verbs, where every later process of this user finds it."""
    from kvfabric.transports.lanes.ucx_install import install
    from kvfabric.transports.lanes.ucx_library import own_prefix

    prefix = own_prefix(shared=shared)
    with err.status("installing UCX"):
        version = ".".join(map(str, install(prefix, channel).version))
    out.print(f"UCX {version}, with verbs, is in {prefix}.", soft_wrap=True)
    out.print("Workers that start from now on will find it.")
    if os.environ.get("KVFABRIC_UCX_LIBRARY"):
        out.print("But KVFABRIC_UCX_LIBRARY is set, and wins. Unset it.")
