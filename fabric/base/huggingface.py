"""Loading from the Hugging Face hub or a folder, with errors that say what to do."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvfabric.base.errors import UsageError, describe

_WEIGHT_FILES = ("config.json", "*.safetensors", "*.bin", "*.pt", "*.gguf")


@contextlib.contextmanager
def loading(model: str, what: str) -> Iterator[None]:
    """Wrap the loading of a part of a model, so that a failure is a UsageError that names it."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if model.startswith(("/", ".")) and not Path(model).is_dir():
        raise UsageError(f"cannot load the model {model!r}: there is no such folder")
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"cannot load the {what} of {model!r}. Give a hub name or a folder with a "
            f"config.json. The cause: {describe(error)[:400]}"
        ) from error


def identity(model: str, revision: str | None = None) -> tuple[str, str]:
    """Return the name and revision that a downloaded model has in keys.

    A folder is named by its contents alone, so that copies of it share their KV.
    """
    place = Path(model)
    if not place.exists():
        from transformers.utils.hub import cached_file

        config_file = cached_file(model, "config.json", revision=revision, local_files_only=True)
        return model, Path(str(config_file)).parent.name  # the snapshot's commit
    files = [path for pattern in _WEIGHT_FILES for path in place.glob(pattern)] or [place]
    with ThreadPoolExecutor() as threads:
        digests = b"".join(threads.map(_digest, sorted(files)))
    return "folder", hashlib.sha256(digests).hexdigest()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
