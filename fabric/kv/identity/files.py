"""A local model's files: which hold its weights, their digest, and whether they have changed.

A file's digest is remembered for as long as the file stays as it is.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Collection, Iterable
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


_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
_RARER_WEIGHTS = ("*.pth", "*.tensors")
_SPLIT_GGUF = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


def weight_files(place: Path) -> set[Path]:
    """Return the files of weights that an engine may load from a folder, or from one GGUF file.

    Subfolders often hold a trainer's checkpoints, so they count only where an index names their
    files, or if the folder itself has no weights.
    """
    if not place.is_dir():
        return _parts_of(place)
    files = {path for pattern in _WEIGHTS for path in place.glob(pattern)} | _indexed_in(place)
    if not any(map(holds_base_weights, files)):
        files |= {path for pattern in _WEIGHTS + _RARER_WEIGHTS for path in place.rglob(pattern)}
    return {path for path in files if path.is_file()}


def holds_base_weights(file: Path) -> bool:
    """Tell a model's weights from an adapter's, and from the arguments that a trainer leaves."""
    return not file.name.startswith(("adapter_model", "training_args"))


def _parts_of(file: Path) -> set[Path]:
    split = _SPLIT_GGUF.fullmatch(file.name)
    if split is None:
        return {file}
    stem, count = split.groups()
    numbers = range(1, int(count) + 1)
    return {file.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in numbers}


def _indexed_in(folder: Path) -> set[Path]:
    files: set[Path] = set()
    for index in folder.glob("*.index.json"):
        try:
            files.update(
                folder / name for name in json.loads(index.read_bytes())["weight_map"].values()
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            continue  # No engine can load weights by this index.
    return files


def digest_as_loaded(files: Collection[Path], loaded_ns: int | None) -> str | None:
    """Return the files' digest, or None if one has changed since an engine began to read them."""
    try:
        digest = digest_of(files)
        is_as_loaded = loaded_ns is None or not any(has_changed(file, loaded_ns) for file in files)
    except FileNotFoundError:
        return None
    return digest if is_as_loaded else None


def has_changed(file: Path, since_ns: int) -> bool:
    """Tell whether the file was written after that time, or its path was led to another file."""
    if file.stat().st_ctime_ns > since_ns:
        return True
    links = [path for path in (file, *file.absolute().parents) if path.is_symlink()]
    if any(link.lstat().st_ctime_ns > since_ns for link in links):
        return True
    # A new entry, such as a log, sets both times of a folder. Renaming it sets only the one.
    folder = file.parent.stat()
    return folder.st_ctime_ns > max(since_ns, folder.st_mtime_ns)
