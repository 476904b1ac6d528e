"""A router and its pools, as processes on this machine."""

import itertools
import math
import os
import shutil
import subprocess
from collections.abc import Callable

from kvfabric.base.errors import KVFabricError
from kvfabric.base.net import LOOPBACK, join_address, listen
from kvfabric.base.secret import check_may_listen
from kvfabric.launch.children import kill, stop
from kvfabric.launch.commands import Command, router_command, thread_limits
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
        flags = {"sockets": ",".join(map(str, files)), "wait-for": plan.prefill + plan.decode}
        command = router_command(plan.workers.options.model, plan.routing, self._key, flags)
        self._children["router"] = Child(
            "router", lambda: command, thread_limits(1), self._on_line, files
        )
        return int(http.getsockname()[1])

    def _start_worker(self, name: str, role: str) -> None:
        workers = self.deployment.workers
        slot = next(free for free in itertools.count() if free not in self._slots.values())
        self._slots[name] = slot
        sharers = max(self.deployment.prefill + self.deployment.decode, len(self._slots))

        def command() -> Command:
            plain = workers.command(name, role, self._address, LOOPBACK, slot)
            if workers.engine == "vllm":
                return _on_gpus(plain, slot, workers.gpus_each, sharers)
            return plain

        threads = thread_limits(len(os.sched_getaffinity(0)) // sharers)
        self._children[name] = Child(name, command, threads, self._on_line)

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

    def _maintain(self) -> None:
        for child in self._children.values():
            child.restart_if_crashed()
        for child in [child for child in self._draining if child.process.poll() is not None]:
            self._draining.remove(child)
            kill(child.process)

    def _stop(self) -> None:
        children = [*self._children.values(), *self._draining]
        stop([child.process for child in children], STOP_GRACE_S)


def _on_gpus(command: Command, slot: int, gpus_each: int, workers: int) -> Command:
    """Give a vLLM worker its GPUs, in rotation. Workers that share a GPU split its memory."""
    gpus = _visible_gpus()
    if not gpus:
        return command
    assigned = [gpus[(slot * gpus_each + rank) % len(gpus)] for rank in range(gpus_each)]
    arguments = list(command.arguments)
    sharers = math.ceil(workers * gpus_each / len(gpus))
    if sharers > 1:
        # It goes before the user's own arguments, so that those win.
        after_model = arguments.index("serve") + 2
        arguments.insert(after_model, f"--gpu-memory-utilization={0.85 / sharers:.3f}")
    return Command(arguments, command.environment | {"CUDA_VISIBLE_DEVICES": ",".join(assigned)})


def _visible_gpus() -> list[str]:
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    if given is not None:
        return [gpu for gpu in given.split(",") if gpu.strip()]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []
