"""This module chooses and loads libucp.

A process can load only one build, because the libraries of all builds have the same names.
"""

import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports import _core

OLDEST = (1, 19)
SONAME = "libucp.so.0"

# UCX reads these variables once, as it loads. Without them it takes over signals and patches mmap.
# We register pools ourselves and name their memory type, so its caches have nothing to learn.
_WHILE_LOADING = {
    "UCX_DEBUG_SIGNO": "0",
    "UCX_ERROR_SIGNALS": "",
    "UCX_MEM_EVENTS": "n",
    "UCX_MEMTYPE_CACHE": "n",
}
_ASK_VERSION = (
    "import ctypes, sys; f = ctypes.CDLL(sys.argv[1]).ucp_get_version_string;"
    "f.restype = ctypes.c_char_p; print(f().decode())"
)
_loading = threading.Lock()


@dataclass(frozen=True)
class Library:
    """This record describes the build of UCX that the process has loaded."""

    path: Path
    version: tuple[int, int, int]

    def has_module(self, name: str) -> bool:
        """Tell whether this build has the UCX module `ib`, `cuda` or `cma`."""
        return any((self.path.parent / "ucx").glob(f"libuct_{name}.so*"))

    def __str__(self) -> str:
        return f"UCX {'.'.join(map(str, self.version))} at {self.path}"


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
    for candidate in _installed_builds():
        if _is_recent(candidate):
            return candidate
    wheel = find_spec("libucx")
    if wheel and wheel.origin:
        return str(Path(wheel.origin).parent / "lib" / SONAME)
    raise LaneUnavailable("no UCX was found. Install it: pip install libucx-cu13")


def _installed_builds() -> Iterator[str]:
    """Yield the conda and system builds. They come before the wheel, which has no verbs."""
    for prefix in dict.fromkeys([os.environ.get("CONDA_PREFIX"), sys.prefix, sys.base_prefix]):
        if not prefix:
            continue
        path = Path(prefix, "lib", SONAME)
        if path.is_file():
            yield str(path)
    yield SONAME


def _is_recent(path: str) -> bool:
    # A child process asks, because a rejected library could not be unloaded from this one.
    command = [sys.executable, "-I", "-S", "-c", _ASK_VERSION, path]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
        version = answer.stdout.split()[-1]
        major_and_minor = tuple(int(part) for part in version.split(".")[:2])
        return major_and_minor >= OLDEST
    except (subprocess.SubprocessError, OSError, ValueError, IndexError):
        return False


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
