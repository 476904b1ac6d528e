"""Hearing of what vLLM does not tell its connectors: new weights, sleep, its exit and more.

It all passes through a few methods of its `EngineCore` and its `Scheduler`, on the scheduler's
thread and between steps. They are wrapped here, and stay as they were without our connector.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from kvfabric.engines.vllm.scheduler_side import SchedulerSide

Call = Callable[[], Any]

# Any other call into the workers may change the weights: trainers bring methods of their own.
_HARMLESS_CALLS = (
    "checkpoint_prepare",
    "checkpoint_restore",
    "compute_weight_checksums",
    "elastic_ep_execute",
    "get_model_inspection",
    "handle_ft_command",
    "has_incomplete_weight_update",
    "init_weight_transfer_engine",
    "notify_kv_cache_ready",
    "release_late_interaction_query_cache",
    "save_sharded_state",
    "set_kv_cache_reclaimable",
    "shutdown_weight_transfer_engine",
    "synchronize_device",
    "update_max_model_len",
)

_watched: WeakKeyDictionary[Any, "_Hooks"] = WeakKeyDictionary()


def watch_engine(kv_cache_manager: Any, side: SchedulerSide) -> None:
    """Tell `side` what happens to the engine whose scheduler has that manager."""
    _wrap_methods()
    _watched[kv_cache_manager] = _Hooks(side)


def unwatch_engine(kv_cache_manager: Any) -> None:
    """Leave that engine's calls alone from now on."""
    _watched.pop(kv_cache_manager, None)


@functools.cache
def _wrap_methods() -> None:
    # The ranks load this module too, and need neither.
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore, EngineCoreProc

    of_weights = "collective_rpc", "set_weight_version", "add_lora", "remove_lora"
    for name in (*of_weights, "sleep", "release_kv_cache_memory", "resume_scheduler"):
        setattr(EngineCore, name, _wrapped(getattr(EngineCore, name), name))
    for name in ("add_request", "set_pause_state", "reset_prefix_cache"):
        setattr(Scheduler, name, _wrapped(getattr(Scheduler, name), name))
    EngineCoreProc._handle_shutdown = _wrapped(EngineCoreProc._handle_shutdown, "handle_shutdown")


def _wrapped(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(original)  # vLLM decodes a call's arguments by the method's signature.
    def wrapper(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(original, owner, *arguments, **keywords)
        scheduler = getattr(owner, "scheduler", owner)
        manager = getattr(scheduler, "kv_cache_manager", None)  # An engine that starts has none.
        if manager not in _watched:
            return call()
        return getattr(_watched[manager], name)(owner, call, *arguments, **keywords)

    return wrapper


class _Hooks:
    """Each method runs in place of vLLM's of the same name, whose arguments follow `call`."""

    def __init__(self, side: SchedulerSide) -> None:
        self._side = side
        self._weights = side.weights

    def collective_rpc(self, core: Any, call: Call, method: Any, *_: Any, **__: Any) -> Any:
        if method not in _HARMLESS_CALLS:  # A call that fails may have changed some weights.
            cause = method if isinstance(method, str) else "a function run in the workers"
            self._weights.on_update(cause)
        return call()

    def set_weight_version(self, core: Any, call: Call, weight_version: str) -> Any:
        self._weights.on_version(weight_version)
        return call()

    def add_lora(self, core: Any, call: Call, lora_request: Any) -> Any:
        with self._weights.loras.adding(lora_request):
            return call()

    def remove_lora(self, core: Any, call: Call, lora_id: int) -> Any:
        self._weights.loras.on_removed(lora_id)
        return call()

    def sleep(self, core: Any, call: Call, level: int = 1, *_: Any, **__: Any) -> Any:
        if level == 0:  # That is a pause, in which requests wait and the KV cache stays.
            return call()
        return self.release_kv_cache_memory(core, call)

    def release_kv_cache_memory(self, core: Any, call: Call, *_: Any, **__: Any) -> Any:
        with self._side.sleep.falling_asleep():
            return call()

    def resume_scheduler(self, core: Any, call: Call) -> Any:
        # An update of the weights may have borrowed the KV cache's memory. vLLM then has the ranks
        # register it anew, but does not pass their handshakes on.
        core._set_kv_connector_handshake_metadata()
        return call()

    def handle_shutdown(self, core: Any, call: Call) -> Any:
        if core.shutdown_state.name == "REQUESTED":
            adapter = self._side.adapter
            adapter.worker.loop.post(adapter.server.on_shutdown)
        return call()

    def add_request(self, scheduler: Any, call: Call, request: Any) -> Any:
        # Under MultiConnector, the scheduler has read its policy from another configuration.
        scheduler.recompute_kv_load_failures |= self._side.recomputes
        self._side.recomputes = scheduler.recompute_kv_load_failures
        return call()

    def set_pause_state(self, scheduler: Any, call: Call, pause_state: Any) -> Any:
        self._side.sleep.on_pause(pause_state.name != "UNPAUSED")
        return call()

    def reset_prefix_cache(
        self, scheduler: Any, call: Call, reset_running_requests: bool = False, *_: Any, **__: Any
    ) -> Any:
        if not reset_running_requests:
            return call()
        with self._side.sleep.emptying_pool():
            return call()
