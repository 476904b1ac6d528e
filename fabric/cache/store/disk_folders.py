"""Making the disk tier's folders ready, with the key that they share if there is no secret."""

import contextlib
import logging
import os
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from kvfabric.base.errors import UsageError, describe
from kvfabric.cache.backends.disk import temporary_file

log = logging.getLogger(__name__)

KEY_FILE = "key"


class UnusableFolder(UsageError):
    """A folder cannot be read or written. Its drive may be full, or have failed."""


def check_writable(place: str) -> None:
    """Create the cache's folder if need be, and raise UnusableFolder if we cannot write in it."""
    try:
        Path(place).mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UnusableFolder(f"cannot use {place} for the cache: {describe(error)}") from None
    if not os.access(place, os.W_OK | os.X_OK):
        raise UnusableFolder(f"cannot use {place} for the cache: it is not writable")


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
                temporary_file(path.parent, new, durable=True) as file,
                contextlib.suppress(FileExistsError),
            ):
                os.link(file, path)
        if path.stat().st_mode & 0o077:
            raise UsageError(f"others can read the cache's key. Run: chmod 600 {path}")
        secret = path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UnusableFolder(f"cannot use the cache's key {path}: {describe(error)}") from None
    if len(secret) < 32:
        raise UsageError(f"the cache's key {path} is damaged. Restore it, or remove the folder.")
    return secret


def usable_folders(folders: Sequence[str]) -> list[str]:
    """Create the folders, and return those that we can write in. There must be one."""
    usable = _in_each(folders, check_writable)
    for at, folder in enumerate(usable):
        for earlier in usable[:at]:
            if os.path.samefile(earlier, folder):
                raise UsageError(f"{earlier} and {folder} are one folder. Give each only once.")
    return usable


def common_secret(folders: Sequence[str], if_missing: str | None = None) -> str:
    """Return the key of the folders, and give it to each that has none, so that any may go."""
    keys: dict[str, str] = {}

    def take_key(folder: str) -> None:
        keys[folder] = folder_secret(folder, next(iter(keys.values()), if_missing))

    def lacks_key(folder: str) -> bool:
        return not os.path.exists(Path(folder, KEY_FILE))

    first, *others = _in_each(sorted(sorted(folders), key=lacks_key), take_key)
    for other in others:
        if keys[other] != keys[first]:
            raise UsageError(
                f"{first} and {other} hold caches with different keys. Empty one of them."
            )
    return keys[first]


def _in_each(folders: Sequence[str], prepare: Callable[[str], None]) -> list[str]:
    """Return the folders that could be prepared. It is an error only if none could."""
    errors = {}
    for folder in folders:
        try:
            prepare(folder)
        except UnusableFolder as error:
            errors[folder] = error
    if errors.keys() == set(folders):
        raise errors[folders[0]]
    for each in errors.values():
        log.warning("%s. The disk tier goes on with its other folders.", each)
    return [folder for folder in folders if folder not in errors]
