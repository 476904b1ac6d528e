"""Finds transports by name, and turns a user's choice into a list of routes."""

import inspect
from functools import cache
from typing import NamedTuple

from kvfabric.base.errors import UsageError
from kvfabric.base.plug_ins import load_plug_in, plug_in_names
from kvfabric.base.secret import control_secret
from kvfabric.transports.interface import Transport

GROUP = "kvfabric.transports"
LANES_BY_SPEED = ("cuda-ipc", "nvlink", "mapped", "rdma", "cma", "tcp", "tcp-encrypted")
SAME_HOST_LANES = frozenset({"cuda-ipc", "mapped", "cma"})
GPU_ONLY_LANES = frozenset({"cuda-ipc", "nvlink"})
# `auto` uses these transports. Where two have the same lane, the earlier one is faster on it.
_AUTO = ("cuda", "shm", "tcp", "ucx")


class Route(NamedTuple):
    """A route is one lane of one transport, and is written as in `ucx:rdma`."""

    transport: str
    lane: str

    def __str__(self) -> str:
        return f"{self.transport}:{self.lane}"


_PLAIN_TCP = Route("tcp", "tcp")
_UCX_TCP = Route("ucx", "tcp")
"""`auto` never has this: whoever reaches one of UCX's TCP ports can write the process's memory."""


def transport_names() -> list[str]:
    """List the installed transports, plug-ins included."""
    return plug_in_names(GROUP)


@cache
def transport_class(name: str) -> type[Transport]:
    """Load a transport's class from its entry point, or raise UsageError with the cause."""
    loaded = load_plug_in("transport", GROUP, name, ["auto"])
    if not (isinstance(loaded, type) and issubclass(loaded, Transport)):
        raise UsageError(f"the entry point of the transport {name!r} is not a Transport class.")
    if inspect.isabstract(loaded):
        raise UsageError(
            f"the transport {name!r} lacks {' and '.join(sorted(loaded.__abstractmethods__))}. "
            "If it was written for an earlier kvfabric, CHANGELOG.md says what to change."
        )
    return loaded


def slowness(lane: str) -> int:
    """Rank a lane for sorting. The fastest has 0, and a plug-in's own lanes come last."""
    return LANES_BY_SPEED.index(lane) if lane in LANES_BY_SPEED else len(LANES_BY_SPEED)


def routes_for(choice: str, require_lane: str | None = None, encrypt: bool = False) -> list[Route]:
    """List the routes to try, in order, for a choice such as `auto`, `ucx:tcp` or `shm,tcp`."""
    routes: list[Route] = []
    for item in map(str.strip, choice.split(",")):
        routes += _auto(require_lane) if item == "auto" else _expand(item)
    if encrypt:
        routes = [route for route in routes if route.lane in {*SAME_HOST_LANES, "tcp-encrypted"}]
        if not routes:
            raise UsageError(f"the transport {choice!r} has no lane that --encrypt allows")
    if require_lane is not None:
        lanes = dict.fromkeys(route.lane for route in routes)
        if require_lane not in lanes:
            raise UsageError(
                f"the transport {choice!r} has no lane {require_lane!r} to require. "
                f"It has: {', '.join(lanes)}."
            )
        routes = [route for route in routes if slowness(route.lane) <= slowness(require_lane)]
    return list(dict.fromkeys(routes))


def built_in_routes() -> list[Route]:
    """List the routes that `auto` chooses from, and those that it leaves out, fastest first."""
    routes = [route for name in _AUTO for route in _expand(name)]
    return sorted(routes, key=lambda route: slowness(route.lane))


def _auto(require_lane: str | None) -> list[Route]:
    """With a secret, the plain lane is neither served nor used unless the user has named it."""
    may_be_plain = require_lane == _PLAIN_TCP.lane or not control_secret()
    left_out = {_UCX_TCP} if may_be_plain else {_UCX_TCP, _PLAIN_TCP}
    return [route for route in built_in_routes() if route not in left_out]


def _expand(item: str) -> list[Route]:
    name, _, lane = item.partition(":")
    lanes = transport_class(name).lanes
    if lane and lane not in lanes:
        raise UsageError(f"{name} has no lane {lane!r}. It has: {', '.join(lanes)}.")
    if lane:
        return [Route(name, lane)]
    return [Route(name, each) for each in lanes]
