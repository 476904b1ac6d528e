"""Digests of large files, which are remembered for as long as a file stays as it is."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from kvfabric.base.folders import state_folder

SETTLED_NS = 2 * 10**9
"""A younger file's digest is not remembered, since a coarse clock could hide its next change."""


class FileState(NamedTuple):
    """These change whenever a file is written or replaced. No program can set `ctime_ns` back."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        """Return the state of a file, or of the file that a link leads to."""
        status = path.stat()
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def digest_of(files: Iterable[Path]) -> str:
    """Return one SHA-256 for the contents of the files, in the order of their paths."""
    with ThreadPoolExecutor() as threads:
        digests = b"".join(threads.map(_file_digest, sorted(files)))
    return hashlib.sha256(digests).hexdigest()


def _file_digest(path: Path) -> bytes:
    state = FileState.of(path)
    note = _note_for(path)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        noted_state, digest = msgspec.json.decode(note.read_bytes(), type=tuple[FileState, bytes])
        if noted_state == state:
            return digest
    is_settled = time.time_ns() - state.ctime_ns > SETTLED_NS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if is_settled and FileState.of(path) == state:
        # A note that is missing or torn only costs the time to read the file again.
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(msgspec.json.encode((state, digest)))
    return digest


def _note_for(path: Path) -> Path:
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    return state_folder() / "digests" / name
