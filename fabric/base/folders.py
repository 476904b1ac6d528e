"""The user's folders, for a process whose home may be missing or closed to it, as in a pod."""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from kvfabric.base.errors import UsageError

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://(?P<host>[^/]*)|(?=/))(?P<path>.*)", re.IGNORECASE)
_BETWEEN_FOLDERS = re.compile(r",\s*(?=/|~|\.\.?/|file:/|[a-z][a-z0-9+.-]*://)", re.IGNORECASE)


def expand_home(path: str) -> str:
    """Replace a leading `~` with the home folder, or raise UsageError if there is none."""
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise UsageError(f"{path} begins with a home folder that is unknown. Give the full path.")
    return expanded


def folder_named(place: str) -> str:
    """Return the folder that a path or a file URL names. Other URLs raise UsageError."""
    file_url = _FILE_URL.fullmatch(place)
    if file_url is not None:
        if file_url["host"] not in (None, "", "localhost") or not file_url["path"]:
            raise UsageError("--disk-cache takes a file URL only in the form file:///FULL/PATH")
        return unquote(file_url["path"], errors="surrogateescape")
    scheme = _SCHEME.match(place)
    if scheme is not None:  # The rest of the URL is not shown, because it may hold a password.
        raise UsageError(
            f"--disk-cache takes a folder, and {scheme[0]} is not one. "
            "Use --s3 for a bucket, or --redis for a Redis server."
        )
    return expand_home(place)


def split_folders(text: str, start: str | Path = "") -> list[str]:
    """Cut a list of folders at each comma before a `/`, `./`, `../`, `~` or a URL.

    Any other comma is part of a name. So are all, if the whole text names a folder from `start`.
    """
    places = _BETWEEN_FOLDERS.split(text)
    if len(places) == 1 or (places[0] and os.path.isdir(Path(start, folder_named(text)))):
        return [text]
    if any(not place or place.endswith(",") for place in places):
        raise UsageError("--disk-cache has a comma too many. Give folders as in /mnt/a,/mnt/b")
    return places


def folders_named(text: str) -> list[str]:
    """Return the folders that a list of paths and file URLs names."""
    return [folder_named(place) for place in split_folders(text)]


def join_folders(folders: Sequence[str]) -> str:
    """Undo `folders_named`. The text is the same for any order, and from any working folder."""
    if len(folders) == 1:
        return folders[0]
    return ",".join(sorted(Path(folder).absolute().as_uri() for folder in folders))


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
