"""How much more host memory this process can take, inside a container too.

/proc/meminfo describes the host. A pod that trusts it is killed at its own limit, with no message.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


class _Controller(NamedTuple):
    """Where one version of the cgroups' memory controller keeps its figures."""

    folder: str
    limit: str
    usage: str
    reclaimable: tuple[str, ...]
    """These rows of memory.stat count as usage, but the kernel frees them before it kills."""


_V1 = _Controller(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Controller(
    "", "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
)


def available_memory() -> int:
    """Return the bytes that both the host and each cgroup above this process have left."""
    rooms = [psutil.virtual_memory().available]
    for folder, controller in _cgroups():
        # A cgroup may be hidden from a container, or have no limit, which version 2 spells "max".
        with contextlib.suppress(OSError, ValueError):
            rooms.append(_room_in(folder, controller))
    return max(min(rooms), 0)


def _cgroups() -> Iterator[tuple[Path, _Controller]]:
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, names, path = line.split(":", 2)
        controller = {"memory": _V1, "": _V2}.get(names)
        own = PurePosixPath(path.lstrip("/"))
        if controller is not None:
            yield from ((MOUNT / controller.folder / up, controller) for up in (own, *own.parents))


def _room_in(folder: Path, controller: _Controller) -> int:
    limit = int((folder / controller.limit).read_text())
    usage = int((folder / controller.usage).read_text())
    rows = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    return limit - usage + sum(int(rows.get(name, 0)) for name in controller.reclaimable)
