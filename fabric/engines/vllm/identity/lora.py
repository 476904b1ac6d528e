"""Which weights vLLM has under each LoRA adapter's id.

vLLM reads an adapter's files when it is added or first used, and keeps the weights by id. Once it
has met more adapters than `max_cpu_loras`, it may drop any of them and read its files again unseen.
"""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vllm.lora.utils import get_adapter_absolute_path

from kvfabric.engines.vllm.identity.tags import new_tag
from kvfabric.kv.identity.files import FileState, digest_of

log = logging.getLogger(__name__)

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
# These fields of vLLM's LoRAConfig change what the same files do to the KV. 0.34 lacks one.
_OPTIONS = (
    "lora_dtype",
    "enable_embedding_modules",
    "enable_tower_connector_lora",
    "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras",
)


class _Files:
    """An adapter's files, as they were when this was made."""

    def __init__(self, lora_path: str) -> None:
        self.lora_path = lora_path
        self._folder = Path(lora_path).expanduser()
        self._branch: Path | None = None
        if not self._folder.is_absolute() and not self._folder.exists():
            # It is a hub name. If the download fails, vLLM's own will fail too, and say why.
            with contextlib.suppress(Exception):
                self._folder = Path(get_adapter_absolute_path(lora_path))
            self._branch = self._folder.parent.parent / "refs" / "main"
        self._states = self._look()

    def _look(self) -> tuple[dict[Path, FileState], str | None]:
        states = {}
        for name in (_CONFIG, *_WEIGHTS):
            with contextlib.suppress(OSError):
                states[self._folder / name] = FileState.of(self._folder / name)
        with contextlib.suppress(OSError):
            return states, self._branch.read_text() if self._branch else None
        return states, None

    def have_changed(self) -> bool:
        """Tell whether vLLM might read something else from them now."""
        return self._look() != self._states

    def digest(self) -> str | None:
        """Return the digest of the files as they were, or None if that cannot be had."""
        files, _ = self._states
        if not any(file.name in _WEIGHTS for file in files):
            return None
        try:
            digest = digest_of(files)
        except OSError:
            return None
        return None if self.have_changed() else digest


@dataclass(eq=False)
class LoraVersion:
    """Stands for the weights behind an id. A new one takes its place when they may have changed."""

    files: _Files
    content: str | None
    """Names the weights in keys. It is None if they cannot be known."""
    is_loaded: bool
    """True if vLLM was seen to load these very files."""
    tag: bytes = field(default_factory=new_tag)
    """Keeps its blocks apart from earlier ones in vLLM's pool, which knows only the path."""


class Lora(NamedTuple):
    """An adapter, as vLLM's block hashes and KV events know it."""

    name: str
    number: int
    path: str
    tag: bytes


class LoraVersions:
    """Follows the adapters of one engine. It belongs to vLLM's scheduler thread.

    An adapter's files are hashed when vLLM loads them. A request at most looks at their times.
    If it `tags_all`, any adapter's blocks can be found in the pool by their tag.
    """

    def __init__(self, lora_config: Any, *, tags_all: bool) -> None:
        self._config = lora_config
        self._tags_all = tags_all
        self._versions: dict[int, LoraVersion] = {}
        self._first_versions: dict[tuple[str, str], LoraVersion] = {}
        self._ids: dict[str, int] = {}
        self.on_change: list[Callable[[dict[str, str]], None]] = []
        """Each gets the content of all adapters by name. What is not known is empty."""

    def may_read_files(self, lora: Any) -> bool:
        """Tell whether vLLM might read the adapter's files in the course of a step."""
        version = self._versions.get(lora.lora_int_id)
        if version is None or not version.is_loaded or lora.load_inplace:
            return True
        return bool(len(self._versions) > self._config.max_cpu_loras)

    def current(self, lora: Any) -> LoraVersion:
        """Return the version with which a request for that adapter would be computed now."""
        version = self._versions.get(lora.lora_int_id)
        if version is None:
            files = _Files(lora.lora_path)
            return self._record(lora, files, files.digest(), is_loaded=False)
        if not self.may_read_files(lora):
            return version
        if version.files.lora_path != lora.lora_path or version.files.have_changed():
            return self._record(lora, _Files(lora.lora_path), None, is_loaded=False)
        return version

    def tag_of(self, lora: Any) -> bytes:
        """Return the tag of an adapter's requests."""
        return self._tag(lora.lora_name, lora.lora_path, self._versions[lora.lora_int_id])

    def _tag(self, name: str, path: str, version: LoraVersion) -> bytes:
        """The first weights at a path need none."""
        is_first = self._first_versions.setdefault((name, path), version) is version
        return b"" if is_first and not self._tags_all else version.tag

    def by_content(self) -> dict[str, Lora]:
        """Return the adapters whose weights are known."""
        known = {}
        for name, number in self._ids.items():
            version = self._versions[number]
            if version.content is not None:
                path = version.files.lora_path
                known[version.content] = Lora(name, number, path, self._tag(name, path, version))
        return known

    @contextlib.contextmanager
    def adding(self, lora: Any) -> Iterator[None]:
        """Wrap vLLM's `add_lora`, which reads the files unless it has that id already."""
        is_known = lora.lora_int_id in self._versions
        if is_known and not lora.load_inplace:
            self.current(lora)
            yield
            self.current(lora)
            self._name(lora)
            return
        files = _Files(lora.lora_path)
        try:
            yield
        except Exception:
            if is_known:  # Some ranks may have the new weights, and others the old.
                self._record(lora, files, None, is_loaded=False)
            raise
        self._record(lora, files, files.digest(), is_loaded=True)

    def on_removed(self, lora_id: int) -> None:
        """Record that vLLM has dropped an adapter, and will read its files at its next use."""
        if lora_id in self._versions:
            self._versions[lora_id].is_loaded = False
            self._ids = {name: each for name, each in self._ids.items() if each != lora_id}
            self._publish()

    def _name(self, lora: Any) -> None:
        """List an adapter under the name by which it was last added or asked for."""
        self._ids[lora.lora_name] = lora.lora_int_id
        self._publish()

    def _publish(self) -> None:
        contents = {name: self._versions[each].content or "" for name, each in self._ids.items()}
        for tell in self.on_change:
            tell(contents)

    def _record(
        self, lora: Any, files: _Files, digest: str | None, *, is_loaded: bool
    ) -> LoraVersion:
        content = digest and self._content(lora, digest)
        earlier = self._versions.get(lora.lora_int_id)
        if content and earlier is not None and earlier.content == content:
            earlier.files, earlier.is_loaded = files, is_loaded
            self._name(lora)
            return earlier
        if content is None and (earlier is None or earlier.content is not None):
            log.warning(
                "cannot tell which weights vLLM has for the adapter %r, because the files in %s "
                "have changed or cannot be read. Its KV is neither stored nor handed over until "
                "it is loaded again.",
                lora.lora_name,
                lora.lora_path,
            )
        version = self._versions[lora.lora_int_id] = LoraVersion(files, content, is_loaded)
        self._name(lora)
        return version

    def _content(self, lora: Any, digest: str) -> str:
        options = [getattr(self._config, name, None) for name in _OPTIONS]
        modules = sorted(self._config.target_modules or ())
        text = json.dumps([digest, lora.is_3d_lora_weight, modules, options], default=str)
        return hashlib.sha256(text.encode()).hexdigest()
