"""A router and its pools, as processes on this machine."""

import contextlib
import dataclasses
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.net import LOOPBACK, join_address, listen
from kvfabric.launch.children import exit_cause, spawn, stop
from kvfabric.router.client import Unreachable, fetch_status
from kvfabric.worker.options import WorkerOptions

log = logging.getLogger(__name__)

ERROR_PREFIX = "error: "
LONGEST_BACKOFF_S = 30.0
START_TIMEOUT_S = 3600.0


class _Child:
    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        environment: dict[str, str],
        on_line: Callable[[str], None],
        files: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.error: str | None = None
        # -P: a folder named like one of our modules may lie in the user's working directory.
        self._command = [sys.executable, "-P", "-m", "kvfabric", *arguments]
        self._environment, self._files, self._on_line = environment, files, on_line
        self._backoff_s = 0.5
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        self._started = time.monotonic()
        self.process = spawn(
            self._command,
            env=self._environment,
            pass_fds=self._files,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._relay = threading.Thread(target=self._relay_output, args=[self.process], daemon=True)
        self._relay.start()

    def _relay_output(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdout
        with process.stdout:
            for line in map(str.rstrip, process.stdout):
                if line.startswith(ERROR_PREFIX):
                    self.error = line.removeprefix(ERROR_PREFIX)
                else:
                    self._on_line(line)

    def failure(self) -> KVFabricError | None:
        if (status := self.process.poll()) is None:
            return None
        self._relay.join(2)
        kind = UsageError if status == 2 else KVFabricError
        return kind(
            f"{self.name}: {self.error}" if self.error else f"{self.name} {exit_cause(status)}"
        )

    def restart_if_crashed(self) -> None:
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._restart_at = self.error = None
                self._start()
        elif self.process.poll() != 0 and (failure := self.failure()):
            ran_well = now - self._started > 2 * LONGEST_BACKOFF_S
            self._backoff_s = 1.0 if ran_well else min(2 * self._backoff_s, LONGEST_BACKOFF_S)
            self._restart_at = now + self._backoff_s
            log.warning("%s; starting it again in %g s", failure, self._backoff_s)


class LocalCluster:
    """With no prefill workers, the decode workers do both jobs."""

    def __init__(
        self,
        options: WorkerOptions,
        *,
        prefill: int,
        decode: int,
        host: str,
        port: int,
        on_line: Callable[[str], None],
    ) -> None:
        self._on_line = on_line
        self._children: list[_Child] = []
        roles = {f"prefill-{index}": "prefill" for index in range(prefill)}
        roles |= {f"decode-{index}": "decode" if prefill else "both" for index in range(decode)}
        self.names = list(roles)
        with contextlib.ExitStack() as stack:
            # Bound here, so that a port in use is reported before any model loads, and so that
            # a restarted router finds its ports waiting.
            http = stack.enter_context(listen(host, port))
            control = stack.enter_context(listen(LOOPBACK, 0))
            stack.callback(self._stop_children)
            address, port = http.getsockname()[:2]
            address = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(address, address)
            self.url = f"http://{join_address(address, port)}"
            self._start_router(options.model, [http.fileno(), control.fileno()])
            self._start_workers(roles, options, join_address(*control.getsockname()))
            self._exit = stack.pop_all()

    def _start_router(self, model: str, files: list[int]) -> None:
        flags = _flags(model=model, sockets=",".join(map(str, files)), wait_for=len(self.names))
        self._children.append(
            _Child("router", ["router", *flags], _environment(1), self._on_line, files)
        )

    def _start_workers(self, roles: dict[str, str], options: WorkerOptions, router: str) -> None:
        environment = _environment(max(len(os.sched_getaffinity(0)) // len(roles), 1))
        for slot, (name, role) in enumerate(roles.items()):
            flags = _flags(
                id=name, role=role, router=router, slot=slot, **dataclasses.asdict(options)
            )
            self._children.append(_Child(name, ["worker", *flags], environment, self._on_line))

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
        stop(child.process for child in self._children)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()


def _flags(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={v}" for name, v in values.items() if v is not None]


def _environment(threads: int) -> dict[str, str]:
    ours = {"OMP_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "false"}
    return {**ours, **os.environ, "PYTHONUNBUFFERED": "1"}
