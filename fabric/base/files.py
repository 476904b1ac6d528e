"""Reading files that a person wrote."""

import tomllib
from pathlib import Path
from typing import Any

from kvfabric.base.errors import UsageError, describe
from kvfabric.base.sizes import MIB

MAX_BYTES = 4 * MIB


def read_text(path: Path, most: int = MAX_BYTES) -> str:
    """Read at most `most` bytes of UTF-8, with or without a byte order mark.

    Line ends stay as they are. Any failure is a UsageError that names the file.
    """
    try:
        with path.open("rb") as file:
            content = file.read(most + 1)
        if len(content) > most:
            raise UsageError(f"{path} is larger than {most // MIB} MiB")
        return content.decode("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"cannot read {path}: it is not UTF-8. Save it as that.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {describe(error)}") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file, or raise a UsageError that names it."""
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
