"""Loading from the Hugging Face hub or a folder, with errors that say what to do."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kvfabric.base.errors import UsageError, describe


@contextlib.contextmanager
def loading(model: str, what: str) -> Iterator[None]:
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
