"""Gives SGLang's prefill-decode transfer our engine, and leaves Mooncake's to all that borrows it.

The setting is SGLang's own choice of engine, which SGLang refuses unless these hooks are at work.
So a plug-in that is left out, or fails to load, stops the server.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_device, get_disagg, get_exec

from kvfabric.base.errors import UsageError

SETTING = "SGLANG_MOONCAKE_TRANSFER_ENGINE"
_SHARED = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine"
_MANAGER = "sglang.srt.disaggregation.mooncake.conn.MooncakeKVManager"

# SGLang bans a decode server after one failed write, until a probe passes. Our probes are cheap.
_PROBES = {
    "SGLANG_FAILED_SESSION_PROBE_INTERVAL_S": "0.5",
    "SGLANG_FAILED_SESSION_PROBE_MAX_INTERVAL_S": "2",
}


@cache
def _engine() -> Any:
    """Return the process's one engine, which outlasts a switch of roles."""
    from sglang.srt.utils.network import get_local_ip_auto

    from kvfabric.engines.sglang.transfer.engine import KVFabricTransferEngine

    ib_device = get_disagg().disaggregation_ib_device
    return KVFabricTransferEngine(get_local_ip_auto(), get_device().gpu_id, ib_device)


def _check_hooks() -> None:
    for target, _, _ in HOOKS:
        if target not in HookRegistry._patched:
            raise UsageError(
                f"{SETTING}=kvfabric cannot be mounted, because this SGLang lacks {target}"
            )


def _check_server() -> None:
    import torch

    backend, device = get_disagg().disaggregation_transfer_backend, get_device().device
    if backend != "mooncake":
        raise UsageError(
            f"{SETTING}=kvfabric cannot serve --disaggregation-transfer-backend {backend}. "
            "Leave that flag at mooncake."
        )
    if device not in ("cpu", "cuda") or (device == "cuda" and torch.version.hip):
        raise UsageError(f"{SETTING}=kvfabric needs NVIDIA's GPUs, or the CPU")


def _at_start(start_shared_engine: Callable[..., None], **arguments: Any) -> None:
    """SGLang starts Mooncake's engine only if something besides prefill-decode wants it."""
    _check_hooks()
    if get_exec().moe.enable_elastic_expert_backup:  # Its process loads no plug-ins.
        raise UsageError(f"{SETTING}=kvfabric cannot run with --enable-elastic-expert-backup")
    if get_disagg().disaggregation_mode != "null":
        _check_server()
        _engine()  # A wrong setting stops the server now, before it loads the model.
    with get_disagg().override(disaggregation_mode="null"):
        start_shared_engine(**arguments)


def _for_borrowers(start_engine: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
    _check_hooks()
    choice = getattr(envs, SETTING)
    with choice.override(choice.default):
        return start_engine(*arguments, **more)


def _for_manager(manager: Any) -> None:
    _check_hooks()
    manager.engine = _engine()


HOOKS: list[tuple[str, Callable[..., Any], Any]] = [
    (f"{_SHARED}.maybe_init_shared_mooncake_transfer_engine", _at_start, HookType.AROUND),
    (f"{_SHARED}.init_mooncake_transfer_engine", _for_borrowers, HookType.AROUND),
    (f"{_MANAGER}.init_engine", _for_manager, HookType.REPLACE),
]


def mount() -> None:
    """Register the hooks."""
    if not _PROBES.keys() & os.environ.keys():
        os.environ.update(_PROBES)
    for hook in HOOKS:
        HookRegistry.register(*hook)
