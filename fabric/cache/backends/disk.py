"""A tier in one folder or on several drives, which workers may share, also over a network."""

import contextlib
import errno
import logging
import os
import secrets
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvfabric.base import direct_io
from kvfabric.base.errors import describe
from kvfabric.base.event_loop import DaemonThreads
from kvfabric.base.folders import folders_named
from kvfabric.base.sizes import GIB
from kvfabric.cache.backends.tier import Bytes, Listed, ReadNext, Room, Tier, means_full

log = logging.getLogger(__name__)

ABANDONED_S = 600
SET_ASIDE_S = 30.0
"""A drive that has failed is left alone for this long, if there are others."""
_REQUESTS_A_DRIVE = 8
_ENTRIES_A_DRIVE = 4
_UNFINISHED = ".unfinished-"
_PARTS_IN_A_CALL = os.sysconf("SC_IOV_MAX")
_OUR_OWN_ERRORS = errno.EMFILE, errno.ENFILE, errno.ENOMEM


def _is_entry(name: str) -> bool:
    """Tell KV from the small records, such as pins."""
    return name.startswith("kv-")


def _write_all(file: int, parts: Iterable[Bytes], *, direct: bool) -> None:
    """Write the parts end to end without copying them. Only the first can go `direct`."""
    unwritten = deque(memoryview(part).cast("B") for part in parts)
    if direct and unwritten:
        unwritten[0] = unwritten[0][direct_io.write_blocks(file, unwritten[0]) :]
    while unwritten:
        written = os.writev(file, list(islice(unwritten, _PARTS_IN_A_CALL)))
        while unwritten and written >= len(unwritten[0]):
            written -= len(unwritten.popleft())
        if written:
            unwritten[0] = unwritten[0][written:]


@contextlib.contextmanager
def temporary_file(
    folder: Path, parts: Sequence[Bytes], *, durable: bool, direct: bool = False
) -> Iterator[Path]:
    """Write a private file under a temporary name, for the caller to rename or link."""
    path = folder / f"{_UNFINISHED}{secrets.token_hex(8)}"
    try:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            _write_all(file, parts, direct=direct)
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
def _reading_buffered(file: int, size: int) -> Iterator[ReadNext]:
    """Read the start of an open file in order. Each call overwrites the bytes of the last."""
    left = size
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


class _Copy(NamedTuple):
    """A range of one drive's file."""

    modified_ns: int
    size: int
    data: bytes


class _Drive:
    """A namespace's files in one folder. Any thread may call it."""

    def __init__(self, place: str, namespace: str) -> None:
        self.place = place
        self.folder = Path(place, namespace)
        self.aside_until = 0.0
        self._readers = DaemonThreads("kvfabric-drive", _REQUESTS_A_DRIVE)
        weakref.finalize(self, self._readers.shutdown)

    def put(
        self,
        name: str,
        parts: Sequence[Bytes],
        *,
        direct: bool = False,
        modified_ns: int | None = None,
    ) -> None:
        """Write a temporary file and rename it, so that no reader sees half an entry."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        # An entry that a power cut tears fails its check and is a miss. A pin would be lost.
        durable = name.startswith("pin")
        with temporary_file(self.folder, parts, durable=durable, direct=direct) as path:
            if modified_ns is not None:
                os.utime(path, ns=(modified_ns, modified_ns))
            path.replace(self.folder / name)

    def get(self, name: str, start: int, length: int) -> _Copy | None:
        with self._opened(name) as file:
            if file is None:
                return None
            if _is_entry(name):  # Its header is wanted, so the kernel is not to read on.
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
            status = os.fstat(file)
            return _Copy(status.st_mtime_ns, status.st_size, os.pread(file, length, start))

    def delete(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def names(self) -> Iterator[str]:
        """List the finished files, and delete those that a crashed writer left long ago."""
        try:
            listing = os.scandir(self.folder)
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

    def free_room(self) -> Room | None:
        """Leave a little of the disk, since the index needs room in order to evict."""
        try:
            disk = os.statvfs(self.place)
        except FileNotFoundError:
            return None
        size = disk.f_blocks * disk.f_frsize  # Some network file systems say 0.
        return Room(disk.f_bavail * disk.f_frsize, min(size // 16, GIB)) if size else None

    def holds(self, name: str) -> bool:
        """Unlike `os.path.exists`, raise if the disk fails, so that no entry is taken for lost."""
        try:
            os.stat(f"{self.folder}/{name}")
        except FileNotFoundError:
            return False
        return True

    @contextlib.contextmanager
    def reading(self, name: str, size: int, *, direct: bool) -> Iterator[ReadNext | None]:
        """Yield what reads the file in order, or None if there is none."""
        with self._opened(name) as file:
            if file is None:
                yield None
                return
            # On a cold buffered read, this makes the kernel read further ahead while we decrypt.
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            size = min(size, os.fstat(file).st_size)
            if direct and direct_io.set_direct(file, True):
                with direct_io.ReadAhead(file, size, self._readers) as ahead:
                    yield ahead.read_next
            else:
                with _reading_buffered(file, size) as read_next:
                    yield read_next

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[int | None]:
        """Yield the entry's open file, or None. A pipe in its place does not block the caller."""
        try:
            file = os.open(f"{self.folder}/{name}", os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            file = None
        try:
            yield file
        finally:
            if file is not None:
                os.close(file)


class FolderTier(Tier):
    """Keeps each value in a file, in the folders that `place` lists. Any thread may call it.

    An entry lies on one drive, which its name picks. It is looked for on all, so a full drive can
    pass it on, and the list may change. A record lies on every drive, and its newest copy counts.
    With `direct`, entries bypass the page cache where the file system allows that.
    """

    def __init__(self, place: str, namespace: str, *, direct: bool = True) -> None:
        super().__init__(place, namespace)
        self._direct = direct
        self._drives = [_Drive(folder, namespace) for folder in sorted(folders_named(place))]
        self._setting_aside = threading.Lock()
        cores = len(os.sched_getaffinity(0))
        self.parallel_calls = max(cores, _ENTRIES_A_DRIVE * len(self._drives))
        if len(self._drives) == 1:  # On one of several, the index would fail with that drive.
            self.index_folder = self._drives[0].folder

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Store an entry on the first drive that takes it, and a record on each that does."""
        stored: list[_Drive] = []
        refusal = OSError(errno.EIO, "none of its drives works")
        for drive in self._by_room(name, parts):
            try:
                drive.put(name, parts, direct=self._direct and _is_entry(name))
            except OSError as error:
                if means_full(error):
                    refusal = error
                else:
                    self._set_aside(drive, error)
                continue
            stored.append(drive)
            if _is_entry(name):
                break
        if not stored:
            raise refusal
        for drive in self._working():
            if drive not in stored:  # It may have an earlier value.
                with self._sparing_others(drive):
                    drive.delete(name)

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Read a range of a value. A drive that lacks a record's newest copy gets it."""
        copies: dict[_Drive, _Copy | None] = {}
        for drive in self._working(name):
            with self._sparing_others(drive):
                copies[drive] = copy = drive.get(name, start, length)
                if copy is not None and _is_entry(name):
                    return copy.data
        found = {drive: copy for drive, copy in copies.items() if copy is not None}
        if not found:
            return None
        source = max(found, key=found.__getitem__)
        newest = found[source]
        for drive, copy in copies.items():
            if copy is None or copy.data != newest.data:
                with contextlib.suppress(OSError):
                    if whole := source.get(name, 0, newest.size):
                        _copy_to(drive, name, whole)
        return newest.data

    def delete(self, name: str) -> None:
        """Unlink the value's files, if another worker has not done so already."""
        for drive in self._working():
            with self._sparing_others(drive):
                drive.delete(name)
        failed = ", ".join(each.place for each in self._drives if each not in self._working())
        self.why_deleted_values_stay = (
            f"entries may stay in {failed}, which has failed. Mend it, and clear again."
            if failed
            else None
        )

    def names(self) -> Iterator[str]:
        for drive in self._working():
            with self._sparing_others(drive):
                yield from drive.names()

    def values_beside(self, is_wanted: Callable[[str], bool]) -> Iterator[Listed]:
        for drive in self._working():
            with self._sparing_others(drive):
                yield from drive.values_beside(is_wanted)

    def free_room(self, name: str) -> Room | None:
        """Return the room of the emptiest drive, so that nothing is evicted while one has some."""
        return max(self._rooms(name).values(), key=_spare, default=None)

    def holds(self, names: Sequence[str]) -> list[bool]:
        return [self._holds(name) for name in names]

    def _holds(self, name: str) -> bool:
        for drive in self._working(name):
            try:
                if drive.holds(name):
                    return True
            except OSError as error:
                self._set_aside(drive, error)
        return False

    @contextlib.contextmanager
    def reading(self, name: str, size: int) -> Iterator[ReadNext]:
        direct = self._direct and _is_entry(name)
        with contextlib.ExitStack() as opened:
            for drive in self._working(name):
                read_next = None
                with self._sparing_others(drive):
                    read_next = opened.enter_context(drive.reading(name, size, direct=direct))
                if read_next is not None:
                    yield partial(self._read_on, drive, read_next)
                    return
            yield lambda count: b""

    def _read_on(self, drive: _Drive, read_next: ReadNext, count: int) -> Bytes:
        """A drive that fails during a read ends the value, as if it had been evicted."""
        try:
            return read_next(count)
        except OSError as error:
            self._set_aside(drive, error)
            return b""

    def remove_empty_folders(self) -> None:
        """Remove the namespace's folder on each drive, unless somebody's file lies in it."""
        for drive in self._drives:
            with contextlib.suppress(OSError):
                drive.folder.rmdir()

    # ---- choosing drives ----

    def _working(self, name: str = "") -> list[_Drive]:
        """Return the drives that are not set aside, beginning with the one that a name picks."""
        first, now = zlib.crc32(name.encode()) % len(self._drives), time.monotonic()
        in_turn = self._drives[first:] + self._drives[:first]
        return [drive for drive in in_turn if drive.aside_until <= now]

    def _rooms(self, name: str) -> dict[_Drive, Room | None]:
        rooms = {}
        for drive in self._working(name):
            with self._sparing_others(drive):
                rooms[drive] = drive.free_room()
        return rooms

    def _by_room(self, name: str, parts: Sequence[Bytes]) -> list[_Drive]:
        """Return the working drives. Those that are short of room come last, the fullest last."""
        if len(self._drives) == 1:
            return self._drives
        size = sum(memoryview(part).nbytes for part in parts)
        rooms = self._rooms(name)
        return sorted(rooms, key=lambda drive: max(size - _spare(rooms[drive]), 0))

    def _set_aside(self, drive: _Drive, error: OSError) -> None:
        """Go on without a drive that has failed. If it is the last one, raise its error."""
        with self._setting_aside:
            working = self._working()
            if working == [drive] or error.errno in _OUR_OWN_ERRORS:
                raise error
            if drive in working:
                drive.aside_until = time.monotonic() + SET_ASIDE_S
                log.warning("the disk tier goes on without %s: %s", drive.place, describe(error))

    @contextlib.contextmanager
    def _sparing_others(self, drive: _Drive) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._set_aside(drive, error)


def _spare(room: Room | None) -> float:
    return float("inf") if room is None else room.free - room.reserve


def _copy_to(drive: _Drive, name: str, whole: _Copy) -> None:
    """The copy keeps its time, so it cannot outrank a record that is being written meanwhile."""
    if len(whole.data) == whole.size:
        drive.put(name, [whole.data], modified_ns=whole.modified_ns)
