"""up, router and worker."""

import contextlib
import os
import signal
import socket
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from kvfabric.base.lifecycle import start_logging
from kvfabric.base.net import LOOPBACK, listen, resolve, split_address
from kvfabric.cli import options
from kvfabric.cli.options import option
from kvfabric.cli.output import err, out

if TYPE_CHECKING:
    from kvfabric.launch.local import LocalCluster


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


def up(
    model: options.Model,
    prefill: Annotated[
        int, option("prefill", "Prefill workers. With 0, decoders do both jobs.", min=0, max=256)
    ] = 1,
    decode: Annotated[int, option("decode", "Decode workers.", min=1, max=256)] = 1,
    host: options.HttpHost = LOOPBACK,
    port: options.Port = 8000,
    transport: options.Transport = "auto",
    require_lane: options.RequireLane = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    kv_memory: options.KvMemory = None,
    max_model_len: options.MaxModelLen = None,
) -> None:
    """Start a router, a prefill pool and a decode pool on this machine."""
    from kvfabric.launch.local import LocalCluster
    from kvfabric.worker.options import WorkerOptions

    start_logging("up")
    each = WorkerOptions(
        model, LOOPBACK, transport, require_lane, dtype, device, kv_memory, max_model_len
    )
    cluster = LocalCluster(
        each, prefill=prefill, decode=decode, host=host, port=port, on_line=err.print
    )
    with contextlib.suppress(KeyboardInterrupt), started(cluster):
        out.print(f"Ready: {model} is served at {cluster.url}/v1", soft_wrap=True)
        cluster.supervise()


def router(
    model: options.Model,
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
        http, control = listen(host, port), listen(host, control_port)
    from kvfabric.router.server import serve

    serve(model, http, control, wait_for)


def worker(
    model: options.Model,
    role: Annotated[Role, option("role", "What it does.")],
    router: Annotated[str, option("router", "The router's control address.")] = "127.0.0.1:8001",
    name: Annotated[str | None, option("id", "Its name. Default: role, host and pid.")] = None,
    host: Annotated[str, option("host", "The address that other workers reach it at.")] = LOOPBACK,
    transport: options.Transport = "auto",
    require_lane: options.RequireLane = None,
    dtype: options.Dtype = "auto",
    device: options.Device = "auto",
    kv_memory: options.KvMemory = None,
    max_model_len: options.MaxModelLen = None,
    slot: Annotated[int, typer.Option(hidden=True)] = 0,
) -> None:
    """Start one worker with the built-in engine, and join a router."""
    from kvfabric.worker.options import WorkerOptions

    name = name or f"{role}-{socket.gethostname()}-{os.getpid()}"
    start_logging(name)
    resolve(split_address(router)[0])
    ours = WorkerOptions(
        model, host, transport, require_lane, dtype, device, kv_memory, max_model_len
    )
    from kvfabric.engines.builtin.service import serve

    serve(name, role.value, router, ours, slot)
