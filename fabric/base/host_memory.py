"""How much more host memory this process can take, inside a container too.

/proc/meminfo describes the host. A pod that trusts it is killed at its own limit, with no message.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")

_HELD = ("active_anon", "inactive_anon", "unevictable")
"""These rows of memory.stat count shared memory too, but no cache that the kernel can free."""


def available_memory() -> int:
    """Return the bytes that both the host and each cgroup above this process have left."""
    rooms = [psutil.virtual_memory().available]
    for folder in _cgroups():
        # A cgroup may be hidden from a container, or have no limit, which version 2 spells "max".
        with contextlib.suppress(OSError, ValueError):
            limit, used = _limit_and_use(folder)
            rooms.append(limit - used)
    return max(min(rooms), 0)


def total_memory() -> int:
    """Return the bytes that the host has, or fewer if a cgroup above this process sets a limit."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups():
        with contextlib.suppress(OSError, ValueError):
            limits.append(_limit_and_use(folder)[0])
    return min(limits)


def _cgroups() -> Iterator[Path]:
    """Yield where our memory cgroup and those above it are mounted, in either version."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        is_outside_our_namespace = ".." in own.parts
        if {"", "memory"} & set(controllers.split(",")) and not is_outside_our_namespace:
            yield from (MOUNT / controllers / each for each in (own, *own.parents))


def _limit_and_use(cgroup: Path) -> tuple[int, int]:
    rows = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
    if "hierarchical_memory_limit" in rows:  # This is version 1.
        limit, prefix = rows["hierarchical_memory_limit"], "total_"
    else:
        limit, prefix = (cgroup / "memory.max").read_text(), ""
    return int(limit), sum(int(rows.get(prefix + name, 0)) for name in _HELD)
