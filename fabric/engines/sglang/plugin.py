"""Our SGLang plug-in, which hooks what a storage backend must know of, and mounts our engine."""

import os
from functools import cache

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from kvfabric.engines.sglang.clearing import without_clears
from kvfabric.engines.sglang.identity import on_download
from kvfabric.engines.sglang.transfer import mount as transfer
from kvfabric.engines.sglang.weights import WEIGHTS

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_ROLE_SWITCH = "sglang.srt.disaggregation.role_switch"

HOOKS = [
    (f"{_UPDATER}.update_weights_from_disk", WEIGHTS.on_update, HookType.BEFORE),
    (f"{_UPDATER}.update_weights_from_ipc", WEIGHTS.on_update, HookType.BEFORE),
    (f"{_UPDATER}.update_weights_from_disk", WEIGHTS.on_outcome, HookType.AFTER),
    (f"{_UPDATER}.update_weights_from_ipc", WEIGHTS.on_outcome, HookType.AFTER),
    # All other kinds of update run within a session.
    (f"{_UPDATER}.begin_weight_update", WEIGHTS.on_begin, HookType.BEFORE),
    (f"{_UPDATER}.update_weights_from_distributed", WEIGHTS.on_part, HookType.AFTER),
    (f"{_UPDATER}.update_weights_from_tensor", WEIGHTS.on_part, HookType.AFTER),
    (f"{_UPDATER}.plugin_weight_update", WEIGHTS.on_part, HookType.AFTER),
    (f"{_UPDATER}.end_weight_update", WEIGHTS.on_end, HookType.AFTER),
    (f"{_UPDATER}.resume_memory_occupation", WEIGHTS.on_resume, HookType.BEFORE),
    (f"{_UPDATER}.check_weights", WEIGHTS.on_check, HookType.BEFORE),
    (f"{_SCHEDULER}.record_weight_version_change", WEIGHTS.on_new_version, HookType.BEFORE),
    (f"{_SCHEDULER}.flush_cache", WEIGHTS.on_flush, HookType.AFTER),
    (f"{_ROLE_SWITCH}._release_prefix_cache_for_role_switch", without_clears, HookType.AROUND),
    ("sglang.srt.model_loader.weight_utils.download_weights_from_hf", on_download, HookType.AFTER),
]


@cache
def watch() -> None:
    """Register the hooks. SGLang calls this as a plug-in, since a backend may be attached late."""
    for hook in HOOKS:
        HookRegistry.register(*hook)
    if os.environ.get(transfer.SETTING) == "kvfabric":
        transfer.mount()


def is_watching() -> bool:
    """Tell whether SGLang has called `watch`, and has found all that it hooks."""
    return watch.cache_info().currsize > 0 and all(
        hook[0] in HookRegistry._patched for hook in HOOKS
    )
