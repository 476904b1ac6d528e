"""Hearing of the calls that change an engine's weights. vLLM tells its connectors of none of them.

They all pass through four methods of its `EngineCore`, on the scheduler's thread and between steps.
Those methods are wrapped here, and stay as they were for an engine without our connector.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from kvfabric.engines.vllm.weights import Weights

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

_watched: WeakKeyDictionary[Any, Weights] = WeakKeyDictionary()


def watch_engine(kv_cache_manager: Any, weights: Weights) -> None:
    """Tell `weights` what happens to the engine whose scheduler has that manager."""
    _wrap_engine_core()
    _watched[kv_cache_manager] = weights


@functools.cache
def _wrap_engine_core() -> None:
    from vllm.v1.engine.core import EngineCore  # The ranks load this module too, and need none.

    for hook in (_collective_rpc, _set_weight_version, _add_lora, _remove_lora):
        name = hook.__name__.removeprefix("_")
        setattr(EngineCore, name, _wrapped(getattr(EngineCore, name), hook))


def _wrapped(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)  # vLLM decodes a call's arguments by the method's signature.
    def wrapper(core: Any, *arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(original, core, *arguments, **keywords)
        scheduler = getattr(core, "scheduler", None)  # An engine that is starting has none.
        manager = getattr(scheduler, "kv_cache_manager", None)
        if manager not in _watched:
            return call()
        return hook(_watched[manager], call, *arguments, **keywords)

    return wrapper


def _collective_rpc(
    weights: Weights, call: Callable[[], Any], method: Any, *_: Any, **__: Any
) -> Any:
    if method not in _HARMLESS_CALLS:  # A call that fails may have changed some of the weights.
        weights.on_update(method if isinstance(method, str) else "a function run in the workers")
    return call()


def _set_weight_version(weights: Weights, call: Callable[[], Any], weight_version: str) -> Any:
    weights.on_version(weight_version)
    return call()


def _add_lora(weights: Weights, call: Callable[[], Any], lora_request: Any) -> Any:
    with weights.loras.adding(lora_request):
        return call()


def _remove_lora(weights: Weights, call: Callable[[], Any], lora_id: int) -> Any:
    weights.loras.on_removed(lora_id)
    return call()
