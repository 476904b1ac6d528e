"""A router, its pools and their cache, as processes on this machine."""

import itertools
import math
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable
from functools import partial

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.net import LOOPBACK, join_address, listen
from kvfabric.base.secret import check_may_listen
from kvfabric.cache.options import AUTO
from kvfabric.cache.service.opening import host_has_service
from kvfabric.launch.children import kill, stop
from kvfabric.launch.commands import GpuShare, pool_of, router_command, thread_limits
from kvfabric.launch.launcher import Deployment, Launcher
from kvfabric.launch.supervised import Child

STOP_GRACE_S = 15.0


class LocalLauncher(Launcher):
    """Runs a deployment as child processes of this one. It belongs to the main thread."""

    def __init__(self, deployment: Deployment, on_line: Callable[[str], None]) -> None:
        super().__init__(deployment, on_line)
        self._children: dict[str, Child] = {}
        self._slots: dict[str, int] = {}
        self._draining: list[Child] = []
        self._all_gpus = _visible_gpus() if deployment.workers.engine == "vllm" else []
        self._gpus: dict[str, list[str]] = {}
        """The GPUs of each vLLM server, until its process has ended."""
        for pool, size in deployment.pool_sizes.items():
            if size:
                self._check_fit(pool)

    def _check_fit(self, pool: str) -> None:
        parallelism = self._parallelism[pool]
        if 0 < len(self._all_gpus) < parallelism.gpus and not parallelism.is_on_ray:
            raise UsageError(
                f"each {pool} server needs {parallelism.gpus} GPUs for its tensor, pipeline and "
                f"data parallelism, and this machine has {len(self._all_gpus)}."
            )

    def _start_router(self) -> int:
        plan = self.deployment
        check_may_listen(plan.host)
        # Bound here, so that a port in use is reported before any model loads, and so that a
        # restarted router finds its ports waiting.
        http = self._exit.enter_context(listen(plan.host, plan.port))
        control = self._exit.enter_context(listen(LOOPBACK, 0))
        self._exit.callback(self._stop)
        self._address = join_address(*control.getsockname())
        files = [http.fileno(), control.fileno()]
        flags = {"sockets": ",".join(map(str, files)), "wait-for": self._planned_workers}
        command = router_command([plan.workers.options.model], plan.routing, flags)
        self._children["router"] = Child(
            "router", lambda: command, thread_limits(1) | self._own_secret, self._on_line, files
        )
        return int(http.getsockname()[1])

    def _start_caches(self) -> None:
        options = self.deployment.workers.options
        if options.cache.service != AUTO or host_has_service(options.cache, options.lanes):
            return
        workers = self._name_own_caches()
        command = workers.cache_command(self._planned_workers, LOOPBACK)
        environment = thread_limits(1) | self._own_secret
        self._children["cache"] = Child("cache", lambda: command, environment, self._on_line)

    def _start_worker(self, name: str, role: str) -> None:
        workers = self.deployment.workers
        slot = next(free for free in itertools.count() if free not in self._slots.values())
        self._slots[name] = slot
        self._gpus[name] = self._least_used_gpus(self._parallelism[pool_of(role)].gpus)
        ranks = self._ranks_with(pool_of(role))

        share = None
        if self._all_gpus:
            share = GpuShare(self._gpus[name], 1 / math.ceil(ranks / len(self._all_gpus)))
        command = partial(workers.command, name, role, self._address, LOOPBACK, slot, share)
        threads = thread_limits(len(os.sched_getaffinity(0)) // ranks)
        self._children[name] = Child(name, command, threads | self._own_secret, self._on_line)

    def _least_used_gpus(self, count: int) -> list[str]:
        users = Counter(gpu for gpus in self._gpus.values() for gpu in gpus)
        chosen = sorted(self._all_gpus, key=lambda gpu: users[gpu])[:count]
        return [gpu for gpu in self._all_gpus if gpu in chosen]

    def _ranks_with(self, growing_pool: str) -> int:
        """Count the ranks that share this machine, once the pool has one more server."""
        planned = running = 0
        for pool, size in self.deployment.pool_sizes.items():
            gpus = self._parallelism[pool].gpus
            planned += size * gpus
            running += (len(self._pools[pool]) + (pool == growing_pool)) * gpus
        return max(planned, running)

    def _drain(self, name: str) -> None:
        del self._slots[name]
        child = self._children.pop(name)
        self._draining.append(child)
        child.process.terminate()

    def _failure(self) -> KVFabricError | None:
        for child in self._children.values():
            failure = child.failure()
            if failure is not None:
                return failure
        return None

    def _has_left(self, name: str) -> bool:
        return self._children[name].process.poll() == 0

    def _maintain(self) -> None:
        for name, child in self._children.items():
            child.restart_if_crashed(or_stopped=name == "cache")
        for child in [child for child in self._draining if child.process.poll() is not None]:
            self._draining.remove(child)
            del self._gpus[child.name]
            kill(child.process)

    def _stop(self) -> None:
        children = [*self._children.values(), *self._draining]
        stop([child.process for child in children], STOP_GRACE_S)


def _visible_gpus() -> list[str]:
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    if given is not None:
        return [gpu for gpu in given.split(",") if gpu.strip()]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []
