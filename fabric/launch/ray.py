"""A router and its pools on a Ray cluster. Each is an actor that lives as long as its process."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.base.net import address_towards, join_address, listen, split_address
from kvfabric.base.secret import check_may_listen, for_children
from kvfabric.launch.commands import (
    Command,
    GpuShare,
    Workers,
    pool_of,
    router_command,
    thread_limits,
)
from kvfabric.launch.launcher import Deployment, Launcher
from kvfabric.launch.supervised import Child

RESTART_PAUSE_S = 2.0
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


class ProcessActor:
    """The Ray actor that runs one process. If that crashes it exits too, and Ray restarts both.

    Ray calls its methods on one thread. A thread of its own waits for the process to end.
    """

    def __init__(
        self, name: str, command: Callable[[], Command], variables: dict[str, str], cpus: float
    ) -> None:
        os.environ.update(variables)
        self._child = Child(name, command, thread_limits(int(cpus)), partial(print, flush=True))
        self._error: KVFabricError | None = None
        self._is_draining = False
        self._has_left = False
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        self._has_left = self._child.process.wait() == 0 and self._child.name != "router"
        if not (self._is_draining or self._has_left):
            self._error = self._child.failure()
            print(f"{self._error}; Ray will start it again", flush=True)
            time.sleep(RESTART_PAUSE_S)  # in which a launcher that is starting hears of it
            os._exit(1)

    def failure(self) -> KVFabricError | None:
        """Return why the process has crashed, or None if it has not."""
        return self._error

    def has_left(self) -> bool:
        """Tell whether the process is a worker that has ended as it was told to."""
        return self._has_left

    def drain(self, timeout: float | None) -> None:
        """Send the process SIGTERM, and wait for up to `timeout` seconds for it to exit."""
        self._is_draining = True
        self._child.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.process.wait(timeout)


def _worker_command(workers: Workers, name: str, role: str, router: str, gpus: float) -> Command:
    """Make a worker's command. This runs in its actor, which knows its node's address and GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Ray puts several actors on one GPU only if each has asked for a part of it.
    share = GpuShare(visible.split(","), gpus) if visible and 0 < gpus < 1 else None
    host = address_towards(split_address(router)[0])
    return workers.command(name, role, router, host, share=share)


def _usable_port(host: str, port: int) -> int:
    """Check that the router may listen there, and return the port, which is chosen if it is 0."""
    check_may_listen(host)
    with listen(host, port) as probe:
        return int(probe.getsockname()[1])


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
        self._failure_calls: dict[str, Any] = {}
        """Each actor's pending call of `failure`."""
        self._left_calls: dict[str, Any] = {}
        """Each worker's pending call of `has_left`."""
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
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        self._start("router", command, {"CPU": 0}, here)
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
        self, name: str, command: Callable[[], Command], needs: dict[str, float], strategy: Any
    ) -> None:
        variables = {n: value for n, value in os.environ.items() if n.startswith(_PASSED_ON)}
        variables |= for_children() | self._own_secret
        actor_class = self._ray.remote(ProcessActor).options(
            num_cpus=needs["CPU"],
            num_gpus=needs.get("GPU", 0),
            resources={n: amount for n, amount in needs.items() if n not in ("CPU", "GPU")},
            scheduling_strategy=strategy,
            max_restarts=-1,
        )
        self._actors[name] = actor_class.remote(name, command, variables, needs["CPU"])

    def _start_caches(self) -> None:
        pass

    def _start_worker(self, name: str, role: str) -> None:
        workers, needs = self.deployment.workers, self._needs(pool_of(role))
        command = partial(_worker_command, workers, name, role, self._address, needs["GPU"])
        self._start(name, command, needs, "SPREAD")

    def _drain(self, name: str) -> None:
        actor = self._actors.pop(name)
        self._draining[actor.drain.remote(None)] = actor

    def _ready(self, calls: list[Any]) -> list[Any]:
        """Return the remote calls that have finished, without waiting for the others."""
        if not calls:
            return []
        finished, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        return list(finished)

    def _failure(self) -> KVFabricError | None:
        for name, actor in self._actors.items():
            if name not in self._failure_calls:
                self._failure_calls[name] = actor.failure.remote()
            if self._ready([self._failure_calls[name]]):
                try:
                    failure: KVFabricError | None = self._ray.get(self._failure_calls.pop(name))
                except self._ray.exceptions.RayError as error:
                    return KVFabricError(f"Ray could not start {name}: {describe(error)[-600:]}")
                if failure is not None:
                    return failure
        return None

    def _has_left(self, name: str) -> bool:
        if name not in self._left_calls:
            self._left_calls[name] = self._actors[name].has_left.remote()
        if self._ready([self._left_calls[name]]):
            with contextlib.suppress(self._ray.exceptions.RayError):  # Ray is restarting it.
                return bool(self._ray.get(self._left_calls.pop(name)))
        return False

    def _maintain(self) -> None:
        for drained in self._ready(list(self._draining)):
            self._ray.kill(self._draining.pop(drained))

    def _stop(self) -> None:
        stopping = [actor.drain.remote(10) for actor in self._actors.values()]
        if stopping:
            self._ray.wait(stopping, num_returns=len(stopping), timeout=12)
