"""A router and its pools, as processes on this machine."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import Self

from kvfabric.base.errors import KVFabricError
from kvfabric.base.net import LOOPBACK, join_address, listen
from kvfabric.base.secret import check_may_listen
from kvfabric.launch.children import stop
from kvfabric.launch.commands import Command, Workers, router_command
from kvfabric.launch.supervised import Child
from kvfabric.router.client import Unreachable, fetch_status
from kvfabric.router.options import RouterOptions

START_TIMEOUT_S = 3600.0
STOP_GRACE_S = 15.0


class LocalCluster:
    """With no prefill workers, the decode workers do both jobs."""

    def __init__(
        self,
        workers: Workers,
        routing: RouterOptions,
        *,
        prefill: int,
        decode: int,
        host: str,
        port: int,
        on_line: Callable[[str], None],
    ) -> None:
        self._workers, self._on_line = workers, on_line
        self._children: list[Child] = []
        roles = {f"prefill-{index}": "prefill" for index in range(prefill)}
        roles |= {f"decode-{index}": "decode" if prefill else "both" for index in range(decode)}
        self.names = list(roles)
        check_may_listen(host)
        with contextlib.ExitStack() as stack:
            # Bound here, so that a port in use is reported before any model loads, and so that
            # a restarted router finds its ports waiting.
            http = stack.enter_context(listen(host, port))
            control = stack.enter_context(listen(LOOPBACK, 0))
            stack.callback(self._stop_children)
            address, port = http.getsockname()[:2]
            address = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address)
            self.url = f"http://{join_address(address, port)}"
            self._router = join_address(*control.getsockname())
            files = [http.fileno(), control.fileno()]
            command = partial(router_command, workers.options.model, routing, files, len(roles))
            self._children.append(Child("router", command, _threads(1), on_line, files))
            for slot, (name, role) in enumerate(roles.items()):
                self._start_worker(name, role, slot)
            self._exit = stack.pop_all()

    def _start_worker(self, name: str, role: str, slot: int) -> None:
        def command() -> Command:
            plain = self._workers.command(name, role, self._router, LOOPBACK, slot)
            is_vllm = self._workers.engine == "vllm"
            return (
                _on_gpus(plain, slot, self._workers.gpus_each, len(self.names))
                if is_vllm
                else plain
            )

        environment = _threads(max(len(os.sched_getaffinity(0)) // len(self.names), 1))
        self._children.append(Child(name, command, environment, self._on_line))

    def wait_until_ready(self, on_progress: Callable[[list[str]], None]) -> None:
        """`on_progress` is told which workers are still loading."""
        deadline = time.monotonic() + START_TIMEOUT_S
        loading = self.names
        while loading:
            on_progress(loading)
            time.sleep(0.2)
            for child in self._children:
                if failure := child.failure():
                    raise failure
            if time.monotonic() > deadline:
                raise KVFabricError(f"{', '.join(loading)} did not start within an hour")
            with contextlib.suppress(Unreachable):
                joined = {worker["id"] for worker in fetch_status(self.url, timeout=1)["workers"]}
                loading = [name for name in self.names if name not in joined]

    def supervise(self) -> None:
        while True:
            time.sleep(0.25)
            for child in self._children:
                child.restart_if_crashed()

    def _stop_children(self) -> None:
        stop((child.process for child in self._children), STOP_GRACE_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()


def _threads(count: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(count),
        "TOKENIZERS_PARALLELISM": "false",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each engine would take every core
    }


def _on_gpus(command: Command, slot: int, each: int, workers: int) -> Command:
    """Deals a vLLM worker its GPUs. Workers that have to share one share its memory."""
    if not (gpus := _visible_gpus()):
        return command
    ours = ",".join(gpus[(slot * each + rank) % len(gpus)] for rank in range(each))
    sharers = -(-workers * each // len(gpus))
    # Before the user's own arguments, which then win.
    at = command.arguments.index("serve") + 2
    share = [f"--gpu-memory-utilization={0.85 / sharers:.3f}"] if sharers > 1 else []
    arguments = command.arguments[:at] + share + command.arguments[at:]
    return Command(arguments, command.environment | {"CUDA_VISIBLE_DEVICES": ours})


def _visible_gpus() -> list[str]:
    if (given := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in given.split(",") if gpu.strip()]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []
