"""up, router and worker."""

import contextlib
import dataclasses
import os
import signal
import socket
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from kvfabric.base.lifecycle import start_logging
from kvfabric.base.net import LOOPBACK, address_towards, listen, split_address
from kvfabric.base.secret import check_may_listen
from kvfabric.cli import options
from kvfabric.cli.cluster_options import access_options, router_options, worker_options
from kvfabric.cli.groups import takes
from kvfabric.cli.options import option
from kvfabric.cli.output import err, out

if TYPE_CHECKING:
    from kvfabric.launch.local import LocalCluster
    from kvfabric.router.options import RouterOptions
    from kvfabric.worker.options import WorkerOptions


class Role(StrEnum):
    prefill = "prefill"
    decode = "decode"
    both = "both"


@contextlib.contextmanager
def started(cluster: "LocalCluster") -> Iterator["LocalCluster"]:
    """Shows progress until it is ready, and stops it at the end, on SIGTERM too."""
    with cluster:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        with err.status("") as spinner:

            def show(loading: list[str]) -> None:
                ready = f"{len(cluster.names) - len(loading)} of {len(cluster.names)} ready"
                spinner.update(Text(f"{ready}; loading {', '.join(loading)}"))

            cluster.wait_until_ready(show)
        yield cluster


@takes(each=worker_options, routing=router_options, _access=access_options)
def up(
    each: "WorkerOptions",
    routing: "RouterOptions",
    _access: None,
    prefill: Annotated[
        int, option("prefill", "Prefill workers. With 0, decoders do both jobs.", min=0, max=256)
    ] = 1,
    decode: Annotated[int, option("decode", "Decode workers.", min=1, max=256)] = 1,
    host: options.HttpHost = LOOPBACK,
    port: options.Port = 8000,
    engine_arguments: Annotated[
        list[str] | None, typer.Argument(help="For vLLM.", metavar="[-- ENGINE ARGS]")
    ] = None,
) -> None:
    """Start a router, a prefill pool and a decode pool on this machine."""
    from kvfabric.launch.commands import Workers
    from kvfabric.launch.local import LocalCluster

    start_logging("up")
    workers = Workers(each, routing.engine, engine_arguments or ())
    cluster = LocalCluster(
        workers, routing, prefill=prefill, decode=decode, host=host, port=port, on_line=err.print
    )
    with contextlib.suppress(KeyboardInterrupt), started(cluster):
        out.print(f"Ready: {each.model} is served at {cluster.url}/v1", soft_wrap=True)
        cluster.supervise()


@takes(routing=router_options, _access=access_options)
def router(
    model: options.Model,
    routing: "RouterOptions",
    _access: None,
    host: Annotated[str, option("host", "The address for clients and workers.")] = LOOPBACK,
    port: options.Port = 8000,
    control_port: Annotated[
        int, option("control-port", "The port that workers join at.", min=0, max=65535)
    ] = 8001,
    wait_for: Annotated[
        int, option("wait-for", "Report healthy only once this many workers have joined.", min=0)
    ] = 0,
    sockets: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start a router: the OpenAI API, and the address that workers join."""
    start_logging("router")
    if sockets:
        http, control = (socket.socket(fileno=int(each)) for each in sockets.split(","))
    else:
        check_may_listen(host)
        http, control = listen(host, port), listen(host, control_port)
    from kvfabric.router.server import serve

    serve(model, routing, http, control, wait_for)


@takes(ours=worker_options, _access=access_options)
def worker(
    ours: "WorkerOptions",
    _access: None,
    role: Annotated[Role, option("role", "What it does.")],
    router: Annotated[str, option("router", "The router's control address.")] = "127.0.0.1:8001",
    name: Annotated[str | None, option("id", "Its name. Default: role, host and pid.")] = None,
    host: Annotated[
        str | None,
        option("host", "Where other workers reach it. Default: its address towards the router."),
    ] = None,
    slot: Annotated[int, typer.Option(hidden=True)] = 0,
) -> None:
    """Start one worker with the built-in engine, and join a router."""
    name = name or f"{role}-{socket.gethostname()}-{os.getpid()}"
    start_logging(name)
    ours = dataclasses.replace(ours, host=host or address_towards(split_address(router)[0]))
    from kvfabric.engines.builtin.service import serve

    serve(name, role.value, router, ours, slot)
