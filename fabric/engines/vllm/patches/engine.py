"""Hearing of what vLLM does not tell its connectors: new weights, pauses, its exit and more.

It all passes through a few methods of its `EngineCore` and its `Scheduler`, on the scheduler's
thread and between steps. They are wrapped here, and stay as they were for an engine in the same
process that has no connector of ours.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from kvfabric.engines.vllm.patches.patch import Needs, Patch

if TYPE_CHECKING:  # It imports vLLM's names, which have yet to be checked.
    from kvfabric.engines.vllm.scheduler_side import SchedulerSide

_CORE = "vllm.v1.engine.core:EngineCore"
_CORE_PROCESS = "vllm.v1.engine.core:EngineCoreProc"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"

Call = Callable[[], Any]

# Any other call into the workers may change the weights: trainers bring methods of their own.
_HARMLESS_CALLS = (
    "checkpoint_prepare",
    "checkpoint_restore",
    "compute_weight_checksums",
    "elastic_ep_execute",
    "flush_aux_output",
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


def _patch(name: str, wraps: Needs, *uses: Needs, loss: str, is_guard: bool = False) -> Patch:
    """Make a patch that puts the methods of `_Hooks` in place of the calls that `wraps` lists."""

    def apply() -> None:
        owner = pkgutil.resolve_name(wraps.owner)
        for call in wraps.calls:
            method = call.partition("(")[0]
            for holder in {owner, *_with_copies(owner, method, getattr(owner, method))}:
                setattr(holder, method, _wrapped(getattr(holder, method), method.lstrip("_")))

    to_the_manager = Needs(_CORE, "scheduler"), Needs(_SCHEDULER, "kv_cache_manager")
    return Patch(name, [wraps, *uses, *to_the_manager], loss, is_guard, apply)


WEIGHT_UPDATES = _patch(
    "weight updates",
    Needs(
        _CORE,
        calls=[
            "collective_rpc(method)",
            "set_weight_version(weight_version)",
            "add_lora(lora_request)",
            "remove_lora(lora_id)",
        ],
    ),
    loss="it might reuse KV that other weights or adapters have computed",
    is_guard=True,
)
NEW_MEMORY = _patch(
    "new memory",
    Needs(_CORE, calls=["resume_scheduler()"]),
    Needs(_CORE, calls=["_set_kv_connector_handshake_metadata()"]),
    loss="it might serve KV from memory that vLLM has given up",
    is_guard=True,
)
PAUSES = _patch(
    "pauses",
    Needs(_SCHEDULER, calls=["set_pause_state(pause_state)"]),
    Needs("vllm.v1.core.sched.interface:PauseState", "UNPAUSED PAUSED_NEW"),
    loss="a worker that is paused or asleep leaves the router only once it seems to hang",
)
FORCED_RESETS = _patch(
    "forced resets",
    Needs(_SCHEDULER, calls=["reset_prefix_cache(reset_running_requests=)"]),
    Needs(_SCHEDULER, "connector"),
    Needs("vllm.v1.core.kv_cache_manager:KVCacheManager", calls=["free(request)"]),
    loss="a sleep or a forced reset fails while blocks are pinned or lent",
)
DRAINING = _patch(
    "draining",
    Needs(_CORE_PROCESS, "shutdown_state", ["_handle_shutdown()"]),
    Needs("vllm.v1.engine.core:EngineShutdownState", "REQUESTED"),
    loss="the router goes on sending requests to a server that has had SIGTERM",
)
PARKING = _patch(
    "parking",
    Needs(_SCHEDULER, calls=["schedule()", "get_request_counts()"]),
    Needs(_SCHEDULER, "waiting async_kv_waiting deferred_waiting policy scheduler_config"),
    Needs(_SCHEDULER, "queued_workload_tally", since=(0, 35)),
    Needs(
        "vllm.v1.metrics.iteration_workload:QueuedWorkloadTally",
        calls=["add(queue, request)", "discard(queue, request)"],
        since=(0, 35),
    ),
    Needs(
        "vllm.v1.core.sched.request_queue:RequestQueue",
        calls=[
            "add_request(request)",
            "prepend_request(request)",
            "peek_request()",
            "pop_request()",
            "remove_requests(requests)",
        ],
    ),
    Needs("vllm.v1.core.sched.request_queue:SchedulingPolicy", "PRIORITY"),
    Needs("vllm.config:SchedulerConfig", "max_num_inflight_kv_loads"),
    Needs("vllm.config:SchedulerConfig", "max_async_kv_loads_per_step", since=(0, 35)),
    Needs("vllm.v1.request:Request", "arrival_time num_preemptions"),
    loss="each request that waits for its KV slows every step, by a lookup of its whole prefix",
)


def watch_engine(kv_cache_manager: Any, side: "SchedulerSide") -> None:
    """Tell `side` what happens to the engine whose scheduler has that manager."""
    _watched[kv_cache_manager] = _Hooks(side)


def unwatch_engine(kv_cache_manager: Any) -> None:
    """Leave that engine's calls alone from now on."""
    _watched.pop(kv_cache_manager, None)


def _with_copies(owner: Any, name: str, original: Any) -> Iterator[type]:
    """Yield the subclasses that would call the original of a method, and not what replaces it.

    Ray makes such a class for an actor, as for a data-parallel rank, before we are loaded.
    """
    for subclass in owner.__subclasses__():
        copy = vars(subclass).get(name)
        if copy is not None and inspect.unwrap(copy) is inspect.unwrap(original):
            yield subclass
        yield from _with_copies(subclass, name, original)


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

    def __init__(self, side: "SchedulerSide") -> None:
        self._side = side
        self._weights = side.weights

    def collective_rpc(self, core: Any, call: Call, method: Any, *_: Any, **__: Any) -> Any:
        if method not in _HARMLESS_CALLS:  # A call that fails may have changed some weights.
            cause = method if isinstance(method, str) else "a function run in the workers"
            self._weights.on_update(cause)
        return call()

    def set_weight_version(
        self, core: Any, call: Call, weight_version: str, *_: Any, **__: Any
    ) -> Any:
        self._weights.on_version(weight_version)
        return call()

    def add_lora(self, core: Any, call: Call, lora_request: Any, *_: Any, **__: Any) -> Any:
        with self._weights.loras.adding(lora_request):
            return call()

    def remove_lora(self, core: Any, call: Call, lora_id: int, *_: Any, **__: Any) -> Any:
        self._weights.loras.on_removed(lora_id)
        return call()

    def resume_scheduler(self, core: Any, call: Call, *_: Any, **__: Any) -> Any:
        # An update of the weights may have borrowed the KV cache's memory. vLLM then has the ranks
        # register it anew, but does not pass their handshakes on.
        core._set_kv_connector_handshake_metadata()
        return call()

    def handle_shutdown(self, core: Any, call: Call, *_: Any, **__: Any) -> Any:
        if core.shutdown_state.name == "REQUESTED":
            adapter = self._side.adapter
            adapter.worker.loop.post(adapter.server.on_shutdown)
        return call()

    def schedule(self, scheduler: Any, call: Call, *_: Any, **__: Any) -> Any:
        self._side.before_step(scheduler)
        return call()

    def get_request_counts(self, scheduler: Any, call: Call, *_: Any, **__: Any) -> Any:
        running, waiting = call()
        return running, waiting + len(self._side.parking)

    def set_pause_state(
        self, scheduler: Any, call: Call, pause_state: Any, *_: Any, **__: Any
    ) -> Any:
        if pause_state.name == "UNPAUSED":
            self._side.sleep.on_resume()
        else:
            self._side.sleep.on_pause(keeps_requests=pause_state.name != "PAUSED_NEW")
        return call()

    def reset_prefix_cache(
        self, scheduler: Any, call: Call, reset_running_requests: bool = False, *_: Any, **__: Any
    ) -> Any:
        if not reset_running_requests:
            return call()
        is_ours = getattr(scheduler.connector, "_scheduler_side", None) is self._side
        with self._side.sleep.emptying_pool(is_only_connector=is_ours):
            return call()
