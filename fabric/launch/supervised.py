"""A process whose output we relay, and that we start again when it crashes."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from kvfabric.base.errors import KVFabricError, UsageError
from kvfabric.base.secret import for_children
from kvfabric.launch.children import exit_cause, kill, spawn
from kvfabric.launch.commands import Command

log = logging.getLogger(__name__)

ERROR_PREFIX = "error: "
LONGEST_BACKOFF_S = 30.0


class Child:
    """Runs one process, passes its output to `on_line`, and restarts it with a growing backoff.

    One thread uses it at a time. A relay thread of its own calls `on_line` and sets `error`.
    `environment` holds defaults, which the user's own variables override.
    """

    def __init__(
        self,
        name: str,
        command: Callable[[], Command],
        environment: dict[str, str],
        on_line: Callable[[str], None],
        files: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.error: str | None = None
        self.restarts = 0
        self._command = command
        self._environment = environment
        self._files = files
        self._on_line = on_line
        self._backoff_s = 0.5
        self._restart_at: float | None = None
        """After a crash, this is when to start it again. Otherwise it is None."""
        self._start()

    def _start(self) -> None:
        self._started = time.monotonic()
        arguments, variables = self._command()
        variables = variables | for_children()
        self._is_kvfabric = "kvfabric" in arguments
        self.process = spawn(
            arguments,
            # vLLM has children of its own, which only it can stop.
            orphaned=signal.SIGKILL if self._is_kvfabric else signal.SIGTERM,
            env={**self._environment, **os.environ, **variables, "PYTHONUNBUFFERED": "1"},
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
                    self._on_line(line if self._is_kvfabric else f"{self.name} {line}")

    def failure(self) -> KVFabricError | None:
        """Return None while the process runs. Otherwise kill its leftovers and say why it ended."""
        status = self.process.poll()
        if status is None:
            return None
        kill(self.process)
        self._relay.join(2)
        kind = UsageError if status == 2 else KVFabricError
        if self.error:
            return kind(f"{self.name}: {self.error}")
        return kind(f"{self.name} {exit_cause(status)}")

    def restart_if_crashed(self, *, or_stopped: bool = False) -> None:
        """Notice a crash, and restart the process once its backoff is over. Call this regularly.

        One that has ended as it was told to stays so, unless `or_stopped`.
        """
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._restart_at = None
                self.error = None
                self.restarts += 1
                self._start()
            return
        status = self.process.poll()
        if status is None or (status == 0 and not or_stopped):
            return
        failure = self.failure()
        ran_well = now - self._started > 2 * LONGEST_BACKOFF_S
        self._backoff_s = 1.0 if ran_well else min(2 * self._backoff_s, LONGEST_BACKOFF_S)
        self._restart_at = now + self._backoff_s
        log.warning("%s; starting it again in %g s", failure, self._backoff_s)
