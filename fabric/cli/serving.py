"""`kvfabric up`, `router` and `worker`, the commands that run a cluster."""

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

from kvfabric.base.errors import UsageError, check_choice
from kvfabric.base.lifecycle import start_logging
from kvfabric.base.net import LOOPBACK, address_towards_any, listen
from kvfabric.base.secret import check_may_listen
from kvfabric.cli import options
from kvfabric.cli.cluster_options import (
    EngineArguments,
    access_options,
    engine_options,
    router_options,
    worker_options,
)
from kvfabric.cli.options import items, option, takes
from kvfabric.cli.output import err, out
from kvfabric.router.options import RouterOptions, Siblings
from kvfabric.worker.options import WorkerOptions

if TYPE_CHECKING:
    from kvfabric.launch.launcher import Launcher


class RoleChoice(StrEnum):
    """A worker's role says which part of a request it runs."""

    prefill = "prefill"
    decode = "decode"
    both = "both"


@contextlib.contextmanager
def started(cluster: "Launcher") -> Iterator["Launcher"]:
    """Start a cluster and show progress until it is ready. Leaving, or SIGTERM, stops it."""
    with cluster:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        with err.status("") as spinner:

            def show(loading: list[str]) -> None:
                ready = f"{len(cluster.names) - len(loading)} of {len(cluster.names)} ready"
                spinner.update(Text(f"{ready}; loading {', '.join(loading)}"))

            cluster.wait_until_ready(show)
        yield cluster


@takes(
    _access=access_options,
    worker_settings=worker_options,
    routing=router_options,
    for_engine=engine_options,
)
def up(
    worker_settings: WorkerOptions,
    routing: RouterOptions,
    for_engine: EngineArguments,
    _access: None,
    prefill: Annotated[
        int, option("prefill", "Prefill workers. With 0, decoders do both jobs.", min=0, max=256)
    ] = 1,
    decode: Annotated[int, option("decode", "Decode workers.", min=1, max=256)] = 1,
    host: options.HttpHost = LOOPBACK,
    port: options.Port = 8000,
    launcher: Annotated[
        str, option("launcher", "local, or ray for an existing Ray cluster.")
    ] = "local",
    prefill_resources: Annotated[
        str, option("prefill-resources", "On Ray, each worker's, such as GPU=1,fast_node=1.")
    ] = "",
    decode_resources: Annotated[str, option("decode-resources", "The same for decoders.")] = "",
) -> None:
    """Start a router, a prefill pool and a decode pool, on this machine or on Ray."""
    from kvfabric.launch.commands import Workers
    from kvfabric.launch.launcher import Deployment, Launcher
    from kvfabric.launch.local import LocalLauncher
    from kvfabric.launch.ray import RayLauncher
    from kvfabric.launch.vllm_servers import share_tokenizer

    start_logging("up")
    check_choice("launcher", launcher, ("local", "ray"))
    routing, engine_arguments = share_tokenizer(routing, for_engine.shared)
    workers = Workers(worker_settings, routing.engine, engine_arguments, for_engine.by_pool)
    deployment = Deployment(workers, routing, prefill, decode, host, port)
    resources = {"prefill": _resources(prefill_resources), "decode": _resources(decode_resources)}
    cluster: Launcher
    if launcher == "ray":
        cluster = RayLauncher(deployment, err.print, resources)
    elif any(resources.values()):
        raise UsageError("--prefill-resources and --decode-resources need --launcher ray")
    else:
        cluster = LocalLauncher(deployment, err.print)
    with contextlib.suppress(KeyboardInterrupt), started(cluster):
        out.print(f"Ready: {worker_settings.model} is served at {cluster.url}/v1", soft_wrap=True)
        cluster.supervise()


def _resources(text: str) -> dict[str, float]:
    resources = {}
    try:
        for item in items(text):
            name, amount = item.split("=")
            resources[name.strip()] = float(amount)
    except ValueError:
        raise UsageError(f"{text!r} does not name resources. Write it like GPU=1,CPU=4.") from None
    return resources


@takes(routing=router_options, _access=access_options)
def router(
    model: Annotated[
        str, option("model", "A Hugging Face name or a folder, or several with commas between.")
    ],
    routing: RouterOptions,
    _access: None,
    host: Annotated[str, option("host", "The address for clients and workers.")] = LOOPBACK,
    port: options.Port = 8000,
    control_host: Annotated[
        str | None, option("control-host", "The address that workers join at. Default: --host.")
    ] = None,
    control_port: Annotated[
        int, option("control-port", "The port that workers join at.", min=0, max=65535)
    ] = 8001,
    wait_for: Annotated[
        int, option("wait-for", "Report healthy only once this many workers have joined.", min=0)
    ] = 0,
    processes: Annotated[
        int,
        option("processes", "Routers on --port. Each takes the next control port.", min=1, max=64),
    ] = 1,
    sockets: Annotated[str | None, typer.Option(hidden=True)] = None,
    siblings: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start a router: the OpenAI API, and the address that workers join."""
    place = Siblings.from_flag(siblings) if siblings else None
    start_logging("router" if place is None else f"router-{place.number}")
    models = [model] if os.path.isdir(model) else items(model)
    if not models:
        raise UsageError("--model names no model")
    if sockets:  # the launcher has bound them, and passes their file descriptors
        http, control = (socket.socket(fileno=int(each)) for each in sockets.split(","))
    else:
        check_may_listen(host)
        check_may_listen(control_host or host)
        http = listen(host, port)
        control = listen(control_host or host, control_port)
    if processes > 1:
        from kvfabric.launch.router_processes import run_routers

        run_routers(models, routing, http, control, wait_for, processes)
    else:
        from kvfabric.router.server import serve

        serve(models, routing, http, control, wait_for, place)


@takes(_access=access_options, settings=worker_options)
def worker(
    settings: WorkerOptions,
    _access: None,
    role: Annotated[RoleChoice, option("role", "What it does.")],
    router: Annotated[
        str, option("router", "The routers' control addresses, with commas between.")
    ] = "127.0.0.1:8001",
    name: Annotated[str | None, option("id", "Its name. Default: role, host and pid.")] = None,
    host: Annotated[
        str | None,
        option("host", "Where other workers reach it. Default: its address towards the router."),
    ] = None,
    slot: Annotated[int, typer.Option(hidden=True)] = 0,
) -> None:
    """Start one worker with the built-in engine, and join its routers."""
    name = name or f"{role}-{socket.gethostname()}-{os.getpid()}"
    start_logging(name)
    host = host or address_towards_any(router)
    settings = dataclasses.replace(settings, host=host)
    from kvfabric.engines.builtin.service import serve

    serve(name, role.value, router, settings, slot)
