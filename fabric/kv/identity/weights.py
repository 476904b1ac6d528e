"""The name and the revision that a model's weights have in keys, as an engine has loaded them."""

import logging
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

from kvfabric.kv.identity.files import digest_as_loaded, holds_base_weights, weight_files

log = logging.getLogger(__name__)

_PRIVATE = "unnamed-"
_FOLDER = "folder"
_DIGEST = re.compile(r"[0-9a-f]{64}")
_SNAPSHOT = re.compile(r"/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})$")


def identity(
    model: str,
    revision: str | None = None,
    *,
    named: str | None = None,
    loaded_ns: int | None = None,
    needs_weights: bool = True,
) -> tuple[str, str]:
    """Return the name and revision that a model has in keys, once an engine has loaded it.

    A hub model is named by its commit. A branch may move, so `revision` should be the commit that
    was loaded. A folder is named by its contents alone, so that copies of it share their KV.
    `named` is the user's `weights_revision`, and `loaded_ns` is the time at which the engine began
    to read the files.
    """
    place = Path(model)
    if not place.exists():
        commit = cached_commit(model, revision)
        if commit is None:
            return unreadable(model, "it is neither a folder nor in the hub's cache", named)
        return model, _with_name(commit, named)

    weights = weight_files(place)
    files = weights | set(place.glob("config.json"))
    snapshot = _SNAPSHOT.search(str(place.absolute()))
    if snapshot and is_from_hub(place, files):  # With HF_HUB_OFFLINE, vLLM swaps a name for it.
        return snapshot["name"].replace("--", "/"), _with_name(snapshot["commit"], named)
    if needs_weights and not any(map(holds_base_weights, weights)):
        return unreadable(model, "its folder has no file of weights", named)
    digest = digest_as_loaded(files, loaded_ns)
    if digest is None:
        log.warning(
            "the files of %s changed while it loaded, so its KV is not shared beyond this "
            "process. Start it again.",
            model,
        )
        return model, private_revision()
    return _FOLDER, _with_name(digest, named)


def is_from_hub(folder: Path, files: Iterable[Path]) -> bool:
    """Tell whether files of a folder are as a hub's commit has them. The hub makes only links."""
    return bool(_SNAPSHOT.search(str(folder.absolute()))) and all(map(Path.is_symlink, files))


def unreadable(model: str, cause: str, named: str | None) -> tuple[str, str]:
    """Do what `identity` does, for weights whose content cannot be known."""
    if named:
        return model, _with_name("named", named)
    log.warning(
        "cannot tell which weights %s has, because %s. Its KV is not shared beyond this process, "
        "nor handed over. To share it, name the weights with KVFABRIC_WEIGHTS_REVISION.",
        model,
        cause,
    )
    return model, private_revision()


def private_revision(first: str = "") -> str:
    """Return a revision that no other process has, and that this one has not had before.

    It ends with the engine's `first` revision, so that its entries keep their `model_name`.
    """
    return f"{_PRIVATE}{secrets.token_hex(16)}-{first}"


def model_name(model: str, revision: str) -> str:
    """Return the name under which users list and clear entries. In keys, all folders share one."""
    digest = _DIGEST.search(revision) if model == _FOLDER else None
    return f"{_FOLDER}:{digest[0][:16]}" if digest else model


def name_in_keys(name: str) -> str:
    """Undo `model_name`, as far as the model's name goes."""
    return _FOLDER if name.startswith(f"{_FOLDER}:") else name


def is_private(revision: str) -> bool:
    """Tell whether a revision comes from `private_revision`, and so ends with its process."""
    return revision.startswith(_PRIVATE)


def _with_name(revision: str, named: str | None) -> str:
    return f"{revision}@{named}" if named else revision


def cached_commit(repository: str, revision: str | None, file: str = "config.json") -> str | None:
    """Return the commit that a revision stands for, by a file of it in the hub's cache."""
    from transformers.utils.hub import cached_file

    # vLLM resolves a branch before it loads, and the cache's own record may have moved on since.
    commit: str = getattr(revision, "resolved", None) or revision or ""
    if re.fullmatch("[0-9a-f]{40}", commit):
        return commit
    try:
        path = cached_file(repository, file, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return None
    return Path(path).parent.name if path else None
