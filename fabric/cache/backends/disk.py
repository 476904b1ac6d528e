"""A tier in a folder, which several workers may share, on one host or over a network."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvfabric.base.errors import UsageError, describe
from kvfabric.cache.tier import Bytes, Tier

KEY_FILE = "key"
ABANDONED_S = 600
_UNFINISHED = ".unfinished-"


@contextlib.contextmanager
def _temporary_file(folder: Path, parts: Sequence[Bytes], *, durable: bool) -> Iterator[Path]:
    """Write a private file under a temporary name, for the caller to rename or link."""
    path = folder / f"{_UNFINISHED}{secrets.token_hex(8)}"
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        yield path
    finally:
        path.unlink(missing_ok=True)


class FolderTier(Tier):
    """Keeps each entry in a file. It has no state of its own, so any thread may call it."""

    def __init__(self, place: str, namespace: str) -> None:
        super().__init__(place, namespace)
        self._folder = Path(place, namespace)

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Write a temporary file and rename it, so that no reader sees half an entry."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        # An entry that a power cut tears fails its check and is a miss. A pin would be lost.
        with _temporary_file(self._folder, parts, durable=name.startswith("pin")) as path:
            path.replace(self._folder / name)

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Read a range of the entry's file, which is opened anew for each call."""
        try:
            file = os.open(f"{self._folder}/{name}", os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            return os.pread(file, length, start)
        finally:
            os.close(file)

    def delete(self, name: str) -> None:
        """Unlink the entry's file, if another worker has not done so already."""
        (self._folder / name).unlink(missing_ok=True)

    def names(self) -> set[str]:
        """List the finished files, and delete those that a crashed writer left long ago."""
        names = set(os.listdir(self._folder)) if self._folder.exists() else set()
        unfinished = {name for name in names if name.startswith(_UNFINISHED)}
        for name in unfinished:
            with contextlib.suppress(FileNotFoundError):
                if time.time() - (self._folder / name).stat().st_mtime > ABANDONED_S:
                    self.delete(name)
        return names - unfinished


def check_writable(place: str) -> None:
    """Create the cache's folder if need be, and raise UsageError if we cannot write in it."""
    try:
        Path(place).mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {place} for the cache: {describe(error)}") from None
    if not os.access(place, os.W_OK | os.X_OK):
        raise UsageError(f"cannot use {place} for the cache: it is not writable")


def folder_secret(place: str) -> str:
    """Return the secret in the folder's key file, which stands in for a cluster secret.

    The file is made on first use. If several workers start together, the first one's key wins.
    """
    check_writable(place)
    path = Path(place, KEY_FILE)
    try:
        if not path.exists():
            new = [secrets.token_hex(32).encode()]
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
