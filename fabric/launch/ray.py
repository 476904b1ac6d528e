"""A router, its pools and their nodes' caches on a Ray cluster. Each process has an actor."""

import contextlib
import os
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.base.net import address_towards, join_address, listen, reserve_port, split_address
from kvfabric.base.secret import check_may_listen, for_children
from kvfabric.base.settings import variable_of
from kvfabric.cache.options import AUTO
from kvfabric.cache.service.opening import host_has_service
from kvfabric.launch.commands import (
    Command,
    GpuShare,
    Workers,
    pool_of,
    router_command,
    thread_limits,
)
from kvfabric.launch.launcher import Deployment, Launcher, new_cache_name
from kvfabric.launch.node_caches import Node, NodeCaches
from kvfabric.launch.supervised import Child

RESTART_PAUSE_S = 2.0
RAN_WELL_S = 60.0
"""A process that crashes again within this time is left to Ray, which may find a better node."""
_PASSED_ON = (
    "KVFABRIC_DATA_PORTS",
    "KVFABRIC_INSECURE",
    "KVFABRIC_LOG_LEVEL",
    "KVFABRIC_UCX_LIBRARY",
    "UCX_",
    "VLLM_",
    "HF_",
    "AWS_",
)


class Standing(NamedTuple):
    """What an actor tells the launcher about its process."""

    node: Node
    cache: str | None
    """The process's `--cache-service`."""
    failure: KVFabricError | None
    """Why it has crashed, until it is started again."""
    has_left: bool
    """Whether it is a worker that has ended as it was told to."""


class ProcessActor:
    """The Ray actor that runs one process, and after a crash starts it again beside its cache.

    If it keeps crashing, the actor exits, and Ray restarts both. Ray calls its methods on one
    thread. A thread of its own waits for the process to end.
    """

    def __init__(
        self,
        name: str,
        command: Callable[[], Command],
        variables: dict[str, str],
        cpus: float,
        may_leave: bool,
    ) -> None:
        os.environ.update(variables)
        self._node = _this_node()
        self._command = command
        self._may_leave = may_leave
        self._cache: str | None = None
        self._error: KVFabricError | None = None
        self._is_draining = False
        self._has_left = False
        self._starting = threading.Lock()
        threads, on_line = thread_limits(int(cpus)), partial(print, flush=True)
        self._new_child = partial(Child, name, self._next_command, threads, on_line)
        self._child = self._new_child()
        threading.Thread(target=self._watch, daemon=True).start()

    def _next_command(self) -> Command:
        command = self._command()
        self._cache = command.environment.get(variable_of("cache_service"))
        return command

    def _watch(self) -> None:
        try:
            self._restart_after_crashes()
        except (KVFabricError, OSError) as error:
            print(f"{describe(error)}; Ray will start it again", flush=True)
            os._exit(1)

    def _restart_after_crashes(self) -> None:
        """Return when the process has ended as it should, or raise why it cannot run here."""
        on_trial_until = 0.0
        while True:
            self._has_left = self._child.process.wait() == 0 and self._may_leave
            if self._is_draining or self._has_left:
                return
            failure = self._error = self._child.failure()
            assert failure is not None
            time.sleep(RESTART_PAUSE_S)  # in which a launcher that is starting hears of it
            with self._starting:
                if self._is_draining:
                    return
                if time.monotonic() < on_trial_until:
                    raise failure
                print(f"{failure}; starting it again", flush=True)
                self._child, self._error = self._new_child(), None
            on_trial_until = time.monotonic() + RAN_WELL_S

    def standing(self) -> Standing:
        """Say where the process runs, and whether it has ended."""
        return Standing(self._node, self._cache, self._error, self._has_left)

    def drain(self, timeout: float | None) -> None:
        """Send the process SIGTERM, and wait for up to `timeout` seconds for it to exit."""
        with self._starting:
            self._is_draining = True
        self._child.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.process.wait(timeout)


def _this_node() -> Node:
    import ray

    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


def _cache_name(caches: str, node: Node) -> str:
    """Name a node's cache. One host may run several nodes."""
    return f"{caches}-{node.id[:8]}"


def _cache_actor(node: Node) -> str:
    return f"the cache on {node.address} (node {node.id[:8]})"


def _worker_command(
    workers: Workers, name: str, role: str, router: str, gpus: float, caches: str | None
) -> Command:
    """Make a worker's command. This runs in its actor, which knows its node's address and GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Ray puts several actors on one GPU only if each has asked for a part of it.
    share = GpuShare(visible.split(","), gpus) if visible and 0 < gpus < 1 else None
    host = address_towards(split_address(router)[0])
    if caches and not host_has_service(workers.options.cache, workers.options.lanes):
        workers = workers.with_cache_named(_cache_name(caches, _this_node()))
    return workers.command(name, role, router, host, share=share)


def _cache_command(workers: Workers, count: int, router: str) -> Command:
    """Make the command of a node's cache. This runs in its actor."""
    return workers.cache_command(count, address_towards(split_address(router)[0]))


def _usable_port(host: str, port: int) -> int:
    """Check that the router may listen there, and return the port, which is chosen if it is 0."""
    check_may_listen(host)
    return reserve_port(listen(host, port))


class RayLauncher(Launcher):
    """Runs a deployment as actors of an existing Ray cluster. It belongs to the main thread.

    The router runs on this node, so that its address outlasts any other. `resources` says, for
    each pool, what one worker needs, and may include CPU and GPU.
    """

    def __init__(
        self,
        deployment: Deployment,
        on_line: Callable[[str], None],
        resources: dict[str, dict[str, float]],
    ) -> None:
        super().__init__(deployment, on_line)
        if not find_spec("ray"):
            raise UsageError("--launcher ray needs Ray, on every node: pip install ray")
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")
        import ray

        self._ray = ray
        self._resources = resources
        self._actors: dict[str, Any] = {}
        self._standing_calls: dict[str, Any] = {}
        """Each actor's pending call of `standing`."""
        self._standings: dict[str, Standing] = {}
        """What each actor has said last."""
        self._lost: dict[str, KVFabricError] = {}
        """Has the actors whose last call failed, as it does while Ray restarts them."""
        self._caches: str | None = None
        """The names of our own caches begin with this, if we start any."""
        self._node_caches = NodeCaches()
        self._draining: dict[Any, Any] = {}
        """Maps each pending call of `drain` to its actor."""

    def _start_router(self) -> int:
        ray = self._ray
        plan = self.deployment
        try:
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level="ERROR")
        except ConnectionError as error:
            raise UsageError(
                f"cannot reach a Ray cluster: {describe(error)} Run this on one of its nodes."
            ) from None
        self._exit.callback(ray.shutdown)
        self._exit.callback(self._stop)
        node = ray.util.get_node_ip_address()
        http_port = _usable_port(plan.host, plan.port)
        control_port = _usable_port(node, 0)
        self._address = join_address(node, control_port)
        flags = {
            "host": plan.host,
            "port": http_port,
            "control-host": node,
            "control-port": control_port,
            "wait-for": self._planned_workers,
        }
        command = partial(router_command, [plan.workers.options.model], plan.routing, flags)
        self._start("router", command, {"CPU": 0}, _this_node())
        self._check_fit()
        return http_port

    def _needs(self, pool: str) -> dict[str, float]:
        workers = self.deployment.workers
        has_gpus = self._ray.cluster_resources().get("GPU") and workers.options.device != "cpu"
        parallelism = self._parallelism[pool]
        gpus = parallelism.gpus if has_gpus and not parallelism.is_on_ray else 0
        return {"CPU": 1, "GPU": gpus, **self._resources[pool]}

    def _check_fit(self) -> None:
        """Warn if the pools need more of some resource than the Ray cluster has."""
        counts = self.deployment.pool_sizes
        needs = {pool: self._needs(pool) for pool in counts}
        total = self._ray.cluster_resources()
        for name in needs["prefill"] | needs["decode"]:
            needed = sum(count * needs[pool].get(name, 0) for pool, count in counts.items())
            if needed > total.get(name, 0):
                self._on_line(
                    f"The pools need {needed:g} of {name}, and the Ray cluster has "
                    f"{total.get(name, 0):g}. Some workers will wait for it to grow."
                )

    def _start(
        self, name: str, command: Callable[[], Command], needs: dict[str, float], node: Node | None
    ) -> None:
        """Start an actor on that node. Without one it is a worker, which Ray places."""
        on_node = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        variables = {n: value for n, value in os.environ.items() if n.startswith(_PASSED_ON)}
        variables |= for_children() | self._own_secret
        actor_class = self._ray.remote(ProcessActor).options(
            num_cpus=needs["CPU"],
            num_gpus=needs.get("GPU", 0),
            resources={n: amount for n, amount in needs.items() if n not in ("CPU", "GPU")},
            scheduling_strategy="SPREAD" if node is None else on_node(node.id, soft=False),
            max_restarts=-1,
        )
        self._actors[name] = actor_class.remote(
            name, command, variables, needs["CPU"], node is None
        )

    def _start_caches(self) -> None:
        """Only choose their name. Each starts once Ray has put workers on its node."""
        if self.deployment.workers.options.cache.service == AUTO:
            self._caches = new_cache_name()

    def _follow_workers(self) -> None:
        self._ask_actors()
        if self._caches is None:
            return
        workers: Counter[Node] = Counter()
        is_complete = True
        for pool, servers in self._pools.items():
            for standing in map(self._standings.get, servers):
                if standing is None:
                    is_complete = False
                elif standing.cache == _cache_name(self._caches, standing.node):
                    workers[standing.node] += self._parallelism[pool].data_parallel_size
        now = time.monotonic()
        for node in self._node_caches.to_start(workers, now, is_complete=is_complete):
            self._start_cache(_cache_name(self._caches, node), node, workers[node])
        for node in self._node_caches.to_stop(workers, now):
            self._drain(_cache_actor(node))

    def _start_cache(self, name: str, node: Node, count: int) -> None:
        workers = self.deployment.workers.with_cache_named(name)
        command = partial(_cache_command, workers, count, self._address)
        self._start(_cache_actor(node), command, {"CPU": 0}, node)

    def _start_worker(self, name: str, role: str) -> None:
        workers, needs = self.deployment.workers, self._needs(pool_of(role))
        parallelism = self._parallelism[pool_of(role)]
        # vLLM may then put its engines on nodes that we never hear of.
        is_scattered = parallelism.is_on_ray and parallelism.data_parallel_size > 1
        caches = None if is_scattered else self._caches
        command = partial(_worker_command, workers, name, role, self._address, needs["GPU"], caches)
        self._start(name, command, needs, None)

    def _drain(self, name: str) -> None:
        actor = self._actors.pop(name)
        for known in (self._standing_calls, self._standings, self._lost):
            known.pop(name, None)
        self._draining[actor.drain.remote(None)] = actor

    def _ready(self, calls: list[Any]) -> list[Any]:
        """Return the remote calls that have finished, without waiting for the others."""
        if not calls:
            return []
        finished, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        return list(finished)

    def _ask_actors(self) -> None:
        """Take the answers that have come, and ask again. An actor without a node gives none."""
        ready = set(self._ready(list(self._standing_calls.values())))
        for name, actor in self._actors.items():
            if self._standing_calls.get(name) in ready:
                self._standings.pop(name, None)
                self._lost.pop(name, None)
                try:
                    self._standings[name] = self._ray.get(self._standing_calls.pop(name))
                except self._ray.exceptions.RayError as error:
                    cause = describe(error)[-600:]
                    self._lost[name] = KVFabricError(f"Ray could not start {name}: {cause}")
            if name not in self._standing_calls:
                self._standing_calls[name] = actor.standing.remote()

    def _failure(self) -> KVFabricError | None:
        crashes = [each.failure for each in self._standings.values() if each.failure is not None]
        return next(iter([*crashes, *self._lost.values()]), None)

    def _has_left(self, name: str) -> bool:
        return name in self._standings and self._standings[name].has_left

    def _maintain(self) -> None:
        for drained in self._ready(list(self._draining)):
            self._ray.kill(self._draining.pop(drained))

    def _stop(self) -> None:
        stopping = [actor.drain.remote(10) for actor in self._actors.values()]
        if stopping:
            self._ray.wait(stopping, num_returns=len(stopping), timeout=12)
