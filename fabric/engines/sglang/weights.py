"""Noticing that SGLang's weights change, of which it tells a storage backend nothing.

Nothing is deleted when that happens. The scope moves on, and what was stored under the old one is
no longer found here, while it stays right for the servers that still have the old weights.
"""

import json
from functools import cache
from typing import Any, NamedTuple

import msgspec
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_serving

from kvfabric.base.huggingface import private_revision
from kvfabric.kv.keys import Scope

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


class _Changed(NamedTuple):
    """Weights other than those that the server has started with."""

    private: str
    version: str | None = None
    """This is SGLang's `weight_version`, if it is new and no older KV is left in the server."""


class Weights:
    """Follows this process's weights. SGLang's scheduler thread changes it, and any reads it."""

    def __init__(self) -> None:
        self._changed: _Changed | None = None
        self._has_old_kv = False
        self._is_in_session = False
        self._used_versions: set[str] = set()

    def scope(self, first: Scope, named: str | None) -> Scope:
        """Return the present scope. Runs reuse their versions, so one needs the user's name too."""
        changed = self._changed
        if changed is None:
            return first
        is_shared = named and changed.version is not None
        revision = json.dumps([first.revision, changed.version]) if is_shared else changed.private
        return msgspec.structs.replace(first, revision=revision)

    def leave_behind(self) -> None:
        """Make sure that nothing which is stored now is found again."""
        self._changed = _Changed(private_revision())

    def _on_update(self, *_: Any, **__: Any) -> None:
        if not self._has_old_kv:
            self._used_versions.add(get_serving().weight_version)
        self._has_old_kv = True
        self.leave_behind()

    def _on_begin(self, *_: Any, **__: Any) -> None:
        self._is_in_session = True
        self._on_update()

    def _on_end(self, *_: Any, **__: Any) -> None:
        self._is_in_session = False

    def _on_version(self, scheduler: Any, new_version: str | None) -> None:
        if new_version not in (None, get_serving().weight_version):
            self._on_update()

    def _on_resume(self, updater: Any, request: Any) -> None:
        """Weights that SGLang has given up come back as garbage, until they are updated."""
        if "weights" in updater.offload_tags and "weights" in (request.tags or ["weights"]):
            self._on_update()

    def _on_flush(self, has_flushed: bool, *_: Any, **__: Any) -> None:
        """Until a flush, SGLang may still give us pages that the old weights have computed."""
        if not has_flushed or not self._has_old_kv:
            return
        version = get_serving().weight_version
        self._has_old_kv = self._is_in_session
        is_new = not self._is_in_session and version not in self._used_versions
        self._changed = _Changed(private_revision(), version if is_new else None)


WEIGHTS = Weights()
HOOKS = [
    (f"{_UPDATER}.update_weights_from_disk", WEIGHTS._on_update, HookType.BEFORE),
    (f"{_UPDATER}.update_weights_from_ipc", WEIGHTS._on_update, HookType.BEFORE),
    # All other kinds of update run between these two.
    (f"{_UPDATER}.begin_weight_update", WEIGHTS._on_begin, HookType.BEFORE),
    (f"{_UPDATER}.end_weight_update", WEIGHTS._on_end, HookType.AFTER),
    (f"{_UPDATER}.resume_memory_occupation", WEIGHTS._on_resume, HookType.BEFORE),
    (f"{_SCHEDULER}.record_weight_version_change", WEIGHTS._on_version, HookType.BEFORE),
    (f"{_SCHEDULER}.flush_cache", WEIGHTS._on_flush, HookType.AFTER),
]


@cache
def watch() -> None:
    """Register the hooks. SGLang calls this as a plug-in, since a backend may be attached late."""
    for hook in HOOKS:
        HookRegistry.register(*hook)


def is_watching() -> bool:
    """Tell whether SGLang has called `watch`, and has found all that it hooks."""
    return watch.cache_info().currsize > 0 and all(
        hook[0] in HookRegistry._patched for hook in HOOKS
    )
