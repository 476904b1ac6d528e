"""The benchmark's processes: the routers, and the stubs behind them."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import psutil

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.net import LOOPBACK, join_address, listen
from kvfabric.base.sizes import KIB
from kvfabric.bench.router.stubs import Fleet
from kvfabric.control.routing import Role
from kvfabric.launch.children import exit_cause, kill, spawn
from kvfabric.launch.commands import router_command
from kvfabric.router.admin.client import RouterClient
from kvfabric.router.options import RouterOptions

START_TIMEOUT_S = 120
_ROLES: tuple[Role, ...] = ("prefill", "decode")


class RouterProcess(NamedTuple):
    """A process that takes requests at a port."""

    name: str
    port: int
    process: psutil.Process

    def cpu_seconds(self) -> float:
        """Return the CPU time that all its threads have had, in the kernel too."""
        return time.clock_gettime(~self.process.pid << 3 | 2)  # as clock_getcpuclockid(3) has it

    def memory_bytes(self) -> int:
        """Return its resident memory."""
        return int(self.process.memory_info().rss)

    def most_memory_bytes(self) -> int:
        """Return the most resident memory that it has had."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * KIB


def vllm_router_program() -> str:
    """Return the path of the peer's program, or raise UsageError."""
    program = shutil.which("vllm-router", path=Path(sys.executable).parent)
    program = program or shutil.which("vllm-router")
    if program is None:
        raise UsageError("the peer vllm-router is not on the PATH: pip install vllm-router")
    return program


class Rig:
    """Starts our router in front of `workers` stubs, half of which prefill.

    The routers get the last of this process's cores, and the stubs get the others. It belongs to
    the main thread, and leaving its `with` block ends all that it has started.
    """

    def __init__(self, model: str, workers: int, *, is_full: bool = False) -> None:
        self._model = model
        self._workers = workers
        self._is_full = is_full
        self._exit = contextlib.ExitStack()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._ports: dict[Role, list[int]] = {role: [] for role in _ROLES}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_error:
            on_error.push(self._exit)
            self._log = self._exit.enter_context(tempfile.TemporaryFile("a+", errors="replace"))
            cores = sorted(os.sched_getaffinity(0))
            self._router_cores = cores[-1:]
            os.sched_setaffinity(0, cores[:-1] or cores)
            self._exit.callback(os.sched_setaffinity, 0, cores)
            self._start_ours()
            on_error.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def _start_ours(self) -> None:
        with listen(LOOPBACK, 0) as http, listen(LOOPBACK, 0) as control:
            flags = {"sockets": f"{http.fileno()},{control.fileno()}"}
            options = RouterOptions(engine="vllm")
            arguments, variables = router_command([self._model], options, flags)
            variables["KVFABRIC_LOG_LEVEL"] = "WARNING"  # The peer logs no request either.
            process = self._start(arguments, [http, control], variables)
            self.ours = self._contender("kvfabric", http.getsockname()[1], process)
            address = join_address(*control.getsockname())
        self.router = RouterClient(join_address(LOOPBACK, self.ours.port))
        self._wait_until(lambda: self.router.ask("/live", timeout=1))
        self.empty_bytes = self.ours.memory_bytes()
        """Our router's memory before any worker has joined."""
        self._start_stubs(address)
        self._wait_until(lambda: len(self.router.status()["workers"]) == self._workers)

    def _start_stubs(self, router: str) -> None:
        fleet = Fleet(self._model, router, [], self._is_full)
        with contextlib.ExitStack() as opened:
            sockets = [opened.enter_context(listen(LOOPBACK, 0)) for _ in range(self._workers)]
            for number, listening in enumerate(sockets):
                role = _ROLES[number % 2]
                fleet.workers.append((f"{role}-{number // 2}", role, listening.fileno()))
                self._ports[role].append(listening.getsockname()[1])
            self._start(_module("stubs", msgspec.json.encode(fleet).decode()), sockets)

    def start_limit(self) -> RouterProcess:
        """Start the bare relay, in front of one decoder."""
        with listen(LOOPBACK, 0) as http:
            command = _module("relay", str(http.fileno()), str(self._ports["decode"][0]))
            return self._contender("limit", http.getsockname()[1], self._start(command, [http]))

    def start_vllm_router(self, name: str, policy: str) -> RouterProcess:
        """Start the peer, in front of the same stubs. It logs no line for a request."""
        with listen(LOOPBACK, 0) as http, listen(LOOPBACK, 0) as metrics:
            port, metrics_port = http.getsockname()[1], metrics.getsockname()[1]
        command = [vllm_router_program(), "--vllm-pd-disaggregation", "--log-level=warning"]
        command += [f"--host={LOOPBACK}", f"--port={port}"]
        command += [f"--prometheus-host={LOOPBACK}", f"--prometheus-port={metrics_port}"]
        command += [f"--policy={policy}", "--worker-startup-check-interval=1"]
        for role, ports in self._ports.items():
            for each in ports:
                command += [f"--{role}", f"http://{join_address(LOOPBACK, each)}"]
        # On one core it is cheapest with one thread.
        process = self._start(command, [], {"TOKIO_WORKER_THREADS": "1"})
        self._wait_until(lambda: _accepts(port))
        return self._contender(name, port, process)

    def log(self) -> str:
        """Return what all the processes have written."""
        self._log.seek(0)
        return self._log.read()

    def _contender(self, name: str, port: int, process: "subprocess.Popen[bytes]") -> RouterProcess:
        contender = RouterProcess(name, port, psutil.Process(process.pid))
        for thread in contender.process.threads():
            os.sched_setaffinity(thread.id, self._router_cores)
        return contender

    def _start(
        self,
        command: list[str],
        sockets: Sequence[socket.socket],
        variables: dict[str, str] | None = None,
    ) -> "subprocess.Popen[bytes]":
        # The settings of the user's own cluster, such as its keys, are not meant for this one.
        inherited = {n: value for n, value in os.environ.items() if not n.startswith("KVFABRIC_")}
        process = spawn(
            command,
            env=inherited | (variables or {}),
            pass_fds=[each.fileno() for each in sockets],
            stdout=self._log,
            stderr=self._log,
        )
        self._processes.append(process)
        self._exit.callback(kill, process)
        return process

    def _wait_until(self, is_ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline:
            with contextlib.suppress(KVFabricError):
                if is_ready():
                    return
            for status in (process.poll() for process in self._processes):
                if status is not None:
                    raise KVFabricError(f"a process {exit_cause(status)}: {self.log()[-1000:]}")
            time.sleep(0.1)
        raise KVFabricError(f"the benchmark's processes did not start: {self.log()[-1000:]}")


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _module(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", f"kvfabric.bench.router.{name}", *arguments]
