"""What changes a model's KV beside its weights and `config.json`: code, quantizers, preprocessors.

A hub model's commit covers its own files. Each function returns "" if there is nothing more.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvfabric.kv.identity.files import digest_as_loaded
from kvfabric.kv.identity.weights import cached_commit, is_from_hub, private_revision

log = logging.getLogger(__name__)

_QUANTIZERS = "*quant*config*.json"
_PREPROCESSORS = "*processor_config.json"


def quantizer(model: str, loaded_ns: int | None) -> str:
    """Name the settings that some quantizers keep in a file of their own."""
    return content(_own_files(model, _QUANTIZERS), loaded_ns)


def preprocessors(model: str, loaded_ns: int | None) -> str:
    """Name the settings by which images, audio and video become the model's input."""
    return content(_own_files(model, _PREPROCESSORS), loaded_ns)


def remote_code(
    model: str, revision: str | None, code_revision: str | None, loaded_ns: int | None
) -> str:
    """Name the code that `trust_remote_code` lets a model run, its own and other repositories'."""
    names: set[str] = set()
    files: set[Path] = set()
    for reference in _auto_map(model, revision):
        repository, _, its_class = reference.rpartition("--")
        module = f"{its_class.rpartition('.')[0]}.py"
        if repository or (code_revision and not Path(model).exists()):
            # Code that is not in the hub's cache has not been run.
            names.add(cached_commit(repository or model, code_revision, module) or "")
        elif not files:
            packages = (each.parent for each in _own_files(model, "*/__init__.py"))
            files.update(_own_files(model, "*.py"), *(each.rglob("*.py") for each in packages))
    return "".join(sorted(names)) + content(files, loaded_ns)


def content(files: Iterable[Path], loaded_ns: int | None) -> str:
    """Return the files' digest, or else a name of its own if they may not be what was loaded."""
    files = list(files)
    if not files:
        return ""
    digest = digest_as_loaded(files, loaded_ns)
    if digest is not None:
        return digest
    log.warning(
        "%s changed while the model loaded, so KV that depends on it is not shared beyond this "
        "process. Start it again.",
        " or ".join(map(str, sorted(files))),
    )
    return private_revision()


def _own_files(model: str, pattern: str) -> list[Path]:
    files = list(Path(model).glob(pattern)) if Path(model).is_dir() else []
    return [] if is_from_hub(Path(model), files) else files


def _auto_map(model: str, revision: str | None) -> Iterator[str]:
    """Yield the classes that the model's settings name, as in `org/repo--modeling.Model`."""
    from transformers.utils.hub import cached_file

    for name in ("config", "preprocessor_config", "processor_config", "video_preprocessor_config"):
        try:
            file = cached_file(model, f"{name}.json", revision=revision, local_files_only=True)
            classes = json.loads(Path(file or "").read_bytes())["auto_map"].values()
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue  # No engine can load code by this file.
        yield from (each for each in classes if isinstance(each, str))
