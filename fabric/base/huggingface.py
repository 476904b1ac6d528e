"""Loading a part of a model from the Hugging Face hub or a folder, with errors that name it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kvfabric.base.errors import UsageError, describe

_NOT_RUN = "kvfabric does not run such code here. vLLM does, with its --trust-remote-code."


@contextlib.contextmanager
def loading(model: str, what: str, if_remote_code: str = _NOT_RUN) -> Iterator[None]:
    """Wrap the loading of a part of a model, so that a failure is a UsageError that names it.

    `if_remote_code` is the advice for a part that needs code from the model's repository.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if model.startswith(("/", ".")) and not Path(model).is_dir():
        raise UsageError(f"cannot load the model {model!r}: there is no such folder")
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):  # transformers advises its own argument
            cause = f"the {what} of {model!r} needs code that comes with the model"
            raise UsageError(f"{cause}. {if_remote_code}") from error
        raise UsageError(
            f"cannot load the {what} of {model!r}. Give a hub name or a folder with a "
            f"config.json. The cause: {describe(error)[:400]}"
        ) from error
