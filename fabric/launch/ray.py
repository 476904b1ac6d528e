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
from kvfabric.base.secret import check_may_listen, cluster_secret
from kvfabric.launch.commands import Command, Workers, router_command, thread_limits
from kvfabric.launch.launcher import Deployment, Launcher
from kvfabric.launch.supervised import Child

RESTART_PAUSE_S = 2.0
_PASSED_ON = (
    "KVFABRIC_INSECURE",
    "KVFABRIC_LOG_LEVEL",
    "KVFABRIC_UCX_LIBRARY",
    "UCX_",
    "VLLM_",
    "HF_",
)


class Process:
    """The actor. When its process crashes it exits too, and Ray starts it again."""

    def __init__(
        self, name: str, command: Callable[[], Command], variables: dict[str, str], cpus: float
    ) -> None:
        os.environ.update(variables)
        self._child = Child(name, command, thread_limits(int(cpus)), partial(print, flush=True))
        self._error: KVFabricError | None = None
        self._is_draining = False
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        self._child.process.wait()
        if not self._is_draining:
            self._error = self._child.failure()
            print(f"{self._error}; Ray will start it again", flush=True)
            time.sleep(RESTART_PAUSE_S)  # in which a launcher that is starting hears of it
            os._exit(1)

    def failure(self) -> tuple[bool, str] | None:
        return (isinstance(self._error, UsageError), str(self._error)) if self._error else None

    def drain(self, timeout: float | None) -> None:
        self._is_draining = True
        self._child.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.process.wait(timeout)


def _worker_command(workers: Workers, name: str, role: str, router: str) -> Command:
    """Made on the worker's own node, whose address it needs."""
    return workers.command(name, role, router, address_towards(split_address(router)[0]))


class RayLauncher(Launcher):
    """The router runs on this node, so that its address outlasts any other."""

    def __init__(
        self,
        deployment: Deployment,
        on_line: Callable[[str], None],
        resources: dict[str, dict[str, float]],
    ) -> None:
        """`resources` are each worker's, by pool. They may include CPU and GPU."""
        super().__init__(deployment, on_line)
        if not find_spec("ray"):
            raise UsageError("--launcher ray needs Ray, on every node: pip install ray")
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")
        import ray

        self._ray, self._resources = ray, resources
        self._actors: dict[str, Any] = {}
        self._asked: dict[str, Any] = {}
        self._draining: dict[Any, Any] = {}

    def _start_router(self) -> int:
        ray, plan = self._ray, self.deployment
        try:
            ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level="ERROR")
        except ConnectionError as error:
            raise UsageError(
                f"cannot reach a Ray cluster: {describe(error)} Run this on one of its nodes."
            ) from None
        self._exit.callback(ray.shutdown)
        self._exit.callback(self._stop)
        node = ray.util.get_node_ip_address()
        ports = []
        for host, port in ((plan.host, plan.port), (node, 0)):
            check_may_listen(host)
            with listen(host, port) as probe:
                ports.append(probe.getsockname()[1])
        self._address = join_address(node, ports[1])
        flags = {
            "host": plan.host,
            "port": ports[0],
            "control-host": node,
            "control-port": ports[1],
        }
        flags["wait-for"] = plan.prefill + plan.decode
        command = partial(
            router_command, plan.workers.options.model, plan.routing, self._key, flags
        )
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        self._start("router", command, {"CPU": 0}, here)
        self._check_fit()
        return int(ports[0])

    def _needs(self, pool: str) -> dict[str, float]:
        workers = self.deployment.workers
        has_gpus = self._ray.cluster_resources().get("GPU") and workers.options.device != "cpu"
        return {"CPU": 1, "GPU": workers.gpus_each if has_gpus else 0, **self._resources[pool]}

    def _check_fit(self) -> None:
        counts = {"prefill": self.deployment.prefill, "decode": self.deployment.decode}
        needs, total = {pool: self._needs(pool) for pool in counts}, self._ray.cluster_resources()
        for name in {name for each in needs.values() for name in each}:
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
        if secret := cluster_secret():
            variables["KVFABRIC_SECRET"] = secret
        self._actors[name] = (
            self._ray.remote(Process)
            .options(
                num_cpus=needs["CPU"],
                num_gpus=needs.get("GPU", 0),
                resources={n: amount for n, amount in needs.items() if n not in ("CPU", "GPU")},
                scheduling_strategy=strategy,
                max_restarts=-1,
            )
            .remote(name, command, variables, needs["CPU"])
        )

    def _start_worker(self, name: str, role: str) -> None:
        command = partial(_worker_command, self.deployment.workers, name, role, self._address)
        self._start(
            name, command, self._needs("prefill" if role == "prefill" else "decode"), "SPREAD"
        )

    def _drain(self, name: str) -> None:
        actor = self._actors.pop(name)
        self._draining[actor.drain.remote(None)] = actor

    def _ready(self, references: list[Any]) -> list[Any]:
        return (
            list(self._ray.wait(references, num_returns=len(references), timeout=0)[0])
            if references
            else []
        )

    def _failure(self) -> KVFabricError | None:
        for name, actor in self._actors.items():
            if name not in self._asked:
                self._asked[name] = actor.failure.remote()
            if self._ready([self._asked[name]]):
                try:
                    failure = self._ray.get(self._asked.pop(name))
                except self._ray.exceptions.RayError as error:
                    return KVFabricError(f"Ray could not start {name}: {describe(error)[-600:]}")
                if failure:
                    return (UsageError if failure[0] else KVFabricError)(failure[1])
        return None

    def _maintain(self) -> None:
        for drained in self._ready(list(self._draining)):
            self._ray.kill(self._draining.pop(drained))

    def _stop(self) -> None:
        stopping = [actor.drain.remote(10) for actor in self._actors.values()]
        if stopping:
            self._ray.wait(stopping, num_returns=len(stopping), timeout=12)
