"""The user's folders, for a process whose home may be missing or closed to it, as in a pod."""

import contextlib
import os
import stat
import tempfile
from functools import cache
from pathlib import Path

from kvfabric.base.errors import UsageError


def expand_home(path: str) -> str:
    """Replace a leading `~` with the home folder, or raise UsageError if there is none."""
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise UsageError(f"{path} begins with a home folder that is unknown. Give the full path.")
    return expanded


def user_folder(variable: str, in_home: str) -> Path | None:
    """Return our folder in the one that an XDG variable names, or None if there is no home."""
    base = os.path.expanduser(os.environ.get(variable) or f"~/{in_home}")
    return None if base.startswith("~") else Path(base, "kvfabric")


def state_folder() -> Path:
    """Return this host's folder for what should outlive a process. It may not exist yet.

    If we cannot write in the usual one, it is a private one among the temporary files.
    """
    usual = user_folder("XDG_STATE_HOME", ".local/state")
    return usual if usual is not None and _can_write_in(usual) else _temporary_folder()


def _can_write_in(folder: Path) -> bool:
    nearest = next(filter(os.path.exists, [folder, *folder.absolute().parents]))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


@cache
def _temporary_folder() -> Path:
    with contextlib.suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"kvfabric-state-{os.geteuid()}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
        found = folder.lstat()  # Another user may have taken the name.
        if found.st_uid == os.geteuid() and found.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700:
            return folder
        return Path(tempfile.mkdtemp(prefix="kvfabric-state-"))
    return Path(os.devnull, "kvfabric")  # Nothing is writable, and nothing can be made here either.
