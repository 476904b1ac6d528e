"""Finding transports by name, and ordering their lanes."""

from functools import cache
from importlib.metadata import entry_points
from typing import NamedTuple

from kvfabric.base.errors import UsageError, describe
from kvfabric.transports.interface import Transport

GROUP = "kvfabric.transports"
LANES_BY_SPEED = ("cuda-ipc", "mapped", "rdma", "cma", "tcp", "tcp-encrypted")
SAME_HOST_LANES = frozenset({"cuda-ipc", "mapped", "cma"})
# Where two have the same lane, the earlier one is the faster on it.
_AUTO = ("cuda", "shm", "tcp", "ucx")


class Route(NamedTuple):
    transport: str
    lane: str

    def __str__(self) -> str:
        return f"{self.transport}:{self.lane}"


def transport_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


@cache
def transport_class(name: str) -> type[Transport]:
    found = entry_points(group=GROUP, name=name)
    if not found:
        known = ", ".join(["auto", *transport_names()])
        raise UsageError(f"there is no transport {name!r}. Choose from: {known}.")
    try:
        loaded = found[name].load()
    except Exception as error:
        raise UsageError(f"the transport {name!r} failed to load: {describe(error)}") from error
    if not (isinstance(loaded, type) and issubclass(loaded, Transport)):
        raise UsageError(f"the entry point of the transport {name!r} is not a Transport class.")
    return loaded


def slowness(lane: str) -> int:
    return LANES_BY_SPEED.index(lane) if lane in LANES_BY_SPEED else len(LANES_BY_SPEED)


def routes_for(choice: str, require_lane: str | None = None, encrypt: bool = False) -> list[Route]:
    """The routes to try, in order, for `auto`, `ucx`, `ucx:tcp`, or a list such as `shm,tcp`."""
    routes = [route for item in choice.split(",") for route in _expand(item.strip())]
    if encrypt:
        routes = [route for route in routes if route.lane in {*SAME_HOST_LANES, "tcp-encrypted"}]
        if not routes:
            raise UsageError(f"the transport {choice!r} has no lane that --encrypt allows")
    if require_lane is not None:
        if require_lane not in (lanes := dict.fromkeys(route.lane for route in routes)):
            raise UsageError(
                f"the transport {choice!r} has no lane {require_lane!r} to require. "
                f"It has: {', '.join(lanes)}."
            )
        routes = [route for route in routes if slowness(route.lane) <= slowness(require_lane)]
    return list(dict.fromkeys(routes))


def _expand(item: str) -> list[Route]:
    if item == "auto":
        everything = (route for name in _AUTO for route in _expand(name))
        return sorted(everything, key=lambda route: slowness(route.lane))
    name, _, lane = item.partition(":")
    lanes = transport_class(name).lanes
    if lane and lane not in lanes:
        raise UsageError(f"{name} has no lane {lane!r}. It has: {', '.join(lanes)}.")
    return [Route(name, each) for each in ([lane] if lane else lanes)]
