"""Chooses and loads libucp.

A process can load only one build, because the libraries of all builds have the same names.
"""

import ctypes
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from kvfabric.base.errors import LaneUnavailable
from kvfabric.base.folders import user_folder
from kvfabric.transports import _core
from kvfabric.transports.gpu.driver import has_gpu
from kvfabric.transports.lanes import nics

OLDEST = (1, 19)
WITH_CMA = (1, 22)
SONAME = "libucp.so.0"

# UCX reads these variables once, as it loads. Without them it takes over signals and patches mmap.
# We register pools ourselves and name their memory type, so its caches have nothing to learn.
_WHILE_LOADING = {
    "UCX_DEBUG_SIGNO": "0",
    "UCX_ERROR_SIGNALS": "",
    "UCX_MEM_EVENTS": "n",
    "UCX_MEMTYPE_CACHE": "n",
}
# A child process asks, because a rejected library could not be unloaded from this one.
_ASK = """
import ctypes, pathlib, sys
version = ctypes.CDLL(sys.argv[1]).ucp_get_version_string
version.restype = ctypes.c_char_p
maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
path = pathlib.Path(next(line for line in maps if "/libucp.so" in line).split(maxsplit=5)[5])
print("answer", version().decode(), flush=True)
for name in ("ib", "cuda"):
    try:
        ctypes.CDLL(str(path.parent / "ucx" / f"libuct_{name}.so.0"))
        print("answer", name, flush=True)
    except OSError:
        pass
"""
_loading = threading.Lock()


@dataclass(frozen=True)
class Library:
    """Describes the build of UCX that the process has loaded."""

    path: Path
    version: tuple[int, int, int]

    def has_module(self, name: str) -> bool:
        """Tell whether this build has the UCX module `ib`, `cuda` or `cma`."""
        return any((self.path.parent / "ucx").glob(f"libuct_{name}.so*"))

    def __str__(self) -> str:
        return f"UCX {'.'.join(map(str, self.version))} at {self.path}"


class Abilities(NamedTuple):
    """Says what one build can do on this host. A module counts only if it can be loaded."""

    version: tuple[int, ...]
    has_verbs: bool
    has_cuda: bool


def own_prefix(*, shared: bool) -> Path:
    """Return where `kvfabric install-ucx` puts a build: for this Python, or in this user's home."""
    users = None if shared else user_folder("XDG_DATA_HOME", ".local/share")
    return (users or Path(sys.prefix, "share/kvfabric")) / "ucx"


def load_ucx() -> Library:
    """Load UCX on the first call and describe it, or raise LaneUnavailable. Any thread may call."""
    with _loading:
        return _load()


@cache
def _load() -> Library:
    path = _choose()
    ours = {name: value for name, value in _WHILE_LOADING.items() if name not in os.environ}
    os.environ.update(ours)
    try:
        version = _core.ucx_load(path)
    except OSError as error:
        raise LaneUnavailable(f"cannot load UCX: {error}") from None
    finally:
        for name in ours:
            del os.environ[name]
    library = Library(_mapped_path() or Path(path), version)
    if version < OLDEST:
        raise LaneUnavailable(f"{library} is too old: {OLDEST[0]}.{OLDEST[1]} or later is needed")
    return library


def _choose() -> str:
    given = os.environ.get("KVFABRIC_UCX_LIBRARY")
    if given:
        for path in (Path(given), Path(given, SONAME), Path(given, "lib", SONAME)):
            if path.is_file():
                return str(path.absolute())
        raise LaneUnavailable(f"KVFABRIC_UCX_LIBRARY is {given!r}, where there is no {SONAME}")
    if _is_loaded():
        return SONAME
    found = {build: abilities_of(build) for build in _installed_builds()}
    recent = {build: can for build, can in found.items() if can and can.version >= OLDEST}
    if not recent:
        raise LaneUnavailable("no UCX was found. Run `kvfabric install-ucx`")
    return max(recent, key=lambda path: _merit(recent[path]))


def _merit(build: Abilities) -> tuple[bool, ...]:
    """Rank a build by what this host needs. Of equals, the first is taken."""
    return (
        build.has_verbs and bool(nics.rdma_ports()),
        build.has_cuda and has_gpu(),
        build.version >= WITH_CMA,
    )


def _installed_builds() -> Iterator[str]:
    """Yield conda's and the system's, which a NIC's vendor may have made, and then our own."""

    def within(*prefixes: str | Path | None) -> Iterator[str]:
        paths = (os.path.join(prefix, "lib", SONAME) for prefix in prefixes if prefix)
        return filter(os.path.isfile, dict.fromkeys(paths))

    wheel = find_spec("libucx")
    yield from within(os.environ.get("CONDA_PREFIX"), sys.prefix, sys.base_prefix)
    yield SONAME
    yield from within(own_prefix(shared=True), own_prefix(shared=False))
    if wheel and wheel.origin:
        yield from within(Path(wheel.origin).parent)


def abilities_of(path: str) -> Abilities | None:
    """Try out the build whose libucp is at that path. Return None if it does not load."""
    command = [sys.executable, "-I", "-S", "-c", _ASK, path]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        version, *modules = re.findall(r"^answer (\S+)", output, re.MULTILINE)
        major_and_minor = tuple(int(part) for part in version.split(".")[:2])
    except (subprocess.SubprocessError, OSError, ValueError):
        return None
    return Abilities(major_and_minor, "ib" in modules, "cuda" in modules)


def _is_loaded() -> bool:
    try:
        ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _mapped_path() -> Path | None:
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f"/{SONAME}" in line:
            return Path(line.split(maxsplit=5)[5])
    return None
