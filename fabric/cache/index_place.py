"""Where a tier's index lies, and opening it there."""

import contextlib
import fcntl
import logging
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from kvfabric.base.errors import describe
from kvfabric.base.folders import state_folder
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.index import LOCK_TIMEOUT_S, Index
from kvfabric.cache.index_schema import FILE_PREFIX
from kvfabric.cache.sealing import Seal
from kvfabric.cache.tier import Tier

log = logging.getLogger(__name__)

_LOCAL_FILE_SYSTEMS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


class IndexPlace(NamedTuple):
    """Names the folder of a tier's index. Without one, the index lies in this process's memory."""

    folder: Path | None = None
    sees_all_writers: bool = False
    """This is true if every worker that uses the tier uses this very index."""


def place_for_index(tier: Tier, place: str, seal: Seal) -> IndexPlace:
    """Put a local folder's index in that folder. Any other tier gets an index on each host.

    SQLite's write-ahead log needs shared memory, so it cannot lie on a network file system.
    """
    if isinstance(tier, FolderTier) and _is_local(place):
        return IndexPlace(Path(place, seal.namespace), sees_all_writers=True)
    folder = state_folder() / seal.name("indexes", os.fsencode(place))
    return IndexPlace(folder) if _is_local(folder) else IndexPlace()


def _is_local(folder: str | Path) -> bool:
    path = Path(folder).resolve()
    mounts = [
        each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)
    ]
    innermost = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return innermost is not None and innermost.fstype in _LOCAL_FILE_SYSTEMS


def open_index(place: IndexPlace, life: str) -> tuple[Index, Path | None]:
    """Return the index for one life of a tier, and its file if it has one."""
    if place.folder is None:
        return Index(), None
    path = place.folder / f"{FILE_PREFIX}{life}"
    try:
        place.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        place.folder.mkdir(0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            # Closing any descriptor of an existing file would drop this process's locks on it.
            os.mknod(path, 0o600)
        with _alone_in(place.folder):
            return Index(path), path
    except (OSError, sqlite3.OperationalError) as error:
        log.warning("keeping an index in memory, and not in %s: %s", path.parent, describe(error))
        return Index(), None


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Take turns with other workers. SQLite does not wait for its lock when it begins a new log."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + LOCK_TIMEOUT_S  # The one whose turn it is may be frozen.
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.005)
        yield
    finally:
        os.close(descriptor)


def remove_index(place: IndexPlace, life: str) -> None:
    """Delete the files of an index that is of no use any more."""
    if place.folder is not None:
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(OSError):
                (place.folder / f"{FILE_PREFIX}{life}{suffix}").unlink()
