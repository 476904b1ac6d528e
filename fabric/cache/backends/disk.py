"""A tier in a folder, which several workers may share, on one host or over a network."""

import contextlib
import os
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.folders import expand_home
from kvfabric.base.sizes import GIB
from kvfabric.cache.backends.tier import Bytes, Listed, ReadNext, Room, Tier

KEY_FILE = "key"
ABANDONED_S = 600
_UNFINISHED = ".unfinished-"
_PARTS_IN_A_CALL = os.sysconf("SC_IOV_MAX")
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(?://(?P<host>[^/]*)|(?=/))(?P<path>.*)", re.IGNORECASE)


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


def _write_all(file: int, parts: Iterable[Bytes]) -> None:
    """Write the parts end to end without copying them, as a rule in one system call."""
    unwritten = deque(memoryview(part).cast("B") for part in parts)
    while unwritten:
        written = os.writev(file, list(islice(unwritten, _PARTS_IN_A_CALL)))
        while unwritten and written >= len(unwritten[0]):
            written -= len(unwritten.popleft())
        if written:
            unwritten[0] = unwritten[0][written:]


@contextlib.contextmanager
def _temporary_file(folder: Path, parts: Sequence[Bytes], *, durable: bool) -> Iterator[Path]:
    """Write a private file under a temporary name, for the caller to rename or link."""
    path = folder / f"{_UNFINISHED}{secrets.token_hex(8)}"
    try:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            _write_all(file, parts)
            if durable:
                os.fsync(file)
        finally:
            os.close(file)
        yield path
    finally:
        path.unlink(missing_ok=True)


class _PerThread(threading.local):
    """Each thread keeps the buffers of its finished reads, and uses them for its next ones.

    Bytes that are read into the same memory each time are still in the core's cache when they are
    decrypted, and cause no page faults.
    """

    def __init__(self) -> None:
        self.spare_buffers: list[memoryview] = []


_per_thread = _PerThread()


@contextlib.contextmanager
def _reading_file(file: int, size: int) -> Iterator[ReadNext]:
    """Read the start of an open file in order. Each call overwrites the bytes of the last."""
    left = min(size, os.fstat(file).st_size)
    spare = _per_thread.spare_buffers
    buffer = spare.pop() if spare else memoryview(bytearray())

    def read_next(count: int) -> Bytes:
        nonlocal buffer, left
        count = min(count, left)
        if len(buffer) < count:
            buffer = np.empty(count, np.uint8).data
        filled = 0
        while filled < count and (received := os.readv(file, [buffer[filled:count]])):
            filled += received
        left -= filled
        return buffer[:filled]

    try:
        yield read_next
    finally:
        spare.append(buffer)


class FolderTier(Tier):
    """Keeps each entry in a file. It has no state of its own, so any thread may call it."""

    def __init__(self, place: str, namespace: str) -> None:
        super().__init__(place, namespace)
        self.index_folder = self._folder = Path(place, namespace)
        self.parallel_calls = max(len(os.sched_getaffinity(0)), 4)

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Write a temporary file and rename it, so that no reader sees half an entry."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        # An entry that a power cut tears fails its check and is a miss. A pin would be lost.
        with _temporary_file(self._folder, parts, durable=name.startswith("pin")) as path:
            path.replace(self._folder / name)

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Read a range of the entry's file, which is opened anew for each call."""
        with self._opened(name) as file:
            return None if file is None else os.pread(file, length, start)

    def delete(self, name: str) -> None:
        """Unlink the entry's file, if another worker has not done so already."""
        (self._folder / name).unlink(missing_ok=True)

    def names(self) -> Iterator[str]:
        """List the finished files, and delete those that a crashed writer left long ago."""
        try:
            listing = os.scandir(self._folder)
        except FileNotFoundError:
            return
        with listing:
            for file in listing:
                if file.name.startswith(_UNFINISHED):
                    self._delete_if_abandoned(file)
                else:
                    yield file.name

    def _delete_if_abandoned(self, file: os.DirEntry[str]) -> None:
        with contextlib.suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > ABANDONED_S:
                self.delete(file.name)

    def values_beside(self, is_wanted: Callable[[str], bool]) -> Iterator[Listed]:
        for folder in Path(self.place).iterdir():
            if is_wanted(folder.name) and folder.is_dir() and not folder.is_symlink():
                with os.scandir(folder) as files:
                    for file in files:
                        with contextlib.suppress(FileNotFoundError):
                            if file.is_file(follow_symlinks=False):
                                yield folder.name, file.name, file.stat().st_size

    def free_room(self, name: str) -> Room | None:
        """Leave a little of the disk, since the index needs room in order to evict."""
        try:
            disk = os.statvfs(self.place)
        except FileNotFoundError:
            return None
        size = disk.f_blocks * disk.f_frsize  # Some network file systems say 0.
        return Room(disk.f_bavail * disk.f_frsize, min(size // 16, GIB)) if size else None

    def holds(self, names: Sequence[str]) -> list[bool]:
        return [self._exists(name) for name in names]

    def _exists(self, name: str) -> bool:
        """Unlike `os.path.exists`, raise if the disk fails, so that no entry is taken for lost."""
        try:
            os.stat(f"{self._folder}/{name}")
        except FileNotFoundError:
            return False
        return True

    @contextlib.contextmanager
    def reading(self, name: str, size: int) -> Iterator[ReadNext]:
        with self._opened(name) as file:
            if file is None:
                yield lambda count: b""
                return
            # On a cold read, this makes the kernel read further ahead while we decrypt.
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            with _reading_file(file, size) as read_next:
                yield read_next

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[int | None]:
        """Yield the entry's open file, or None. A pipe in its place does not block the caller."""
        try:
            file = os.open(f"{self._folder}/{name}", os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            file = None
        try:
            yield file
        finally:
            if file is not None:
                os.close(file)


def check_writable(place: str) -> None:
    """Create the cache's folder if need be, and raise UsageError if we cannot write in it."""
    try:
        Path(place).mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {place} for the cache: {describe(error)}") from None
    if not os.access(place, os.W_OK | os.X_OK):
        raise UsageError(f"cannot use {place} for the cache: it is not writable")


def folder_secret(place: str, if_missing: str | None = None) -> str:
    """Return the secret in the folder's key file, which stands in for a cluster secret.

    The file is made on first use. If several workers start together, the first one's key wins.
    """
    check_writable(place)
    path = Path(place, KEY_FILE)
    try:
        if not path.exists():
            new = [(if_missing or secrets.token_hex(32)).encode()]
            with (
                _temporary_file(path.parent, new, durable=True) as file,
                contextlib.suppress(FileExistsError),
            ):
                os.link(file, path)
        if path.stat().st_mode & 0o077:
            raise UsageError(f"others can read the cache's key. Run: chmod 600 {path}")
        secret = path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot use the cache's key {path}: {describe(error)}") from None
    if len(secret) < 32:
        raise UsageError(f"the cache's key {path} is damaged. Restore it, or remove the folder.")
    return secret
