"""Child processes that cannot outlive us."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def end_with_parent(parent: int, orphaned: int = signal.SIGKILL) -> None:
    """Have a process that was just forked get the signal `orphaned` when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, orphaned)
    if os.getppid() != parent:
        os._exit(1)


def spawn(
    command: Sequence[str], *, orphaned: int = signal.SIGKILL, **options: Any
) -> "subprocess.Popen[Any]":
    """Start a child process in a process group of its own. `options` are those of Popen.

    Call it from the main thread: the child gets the signal `orphaned` when that thread ends.
    """
    prepare = partial(end_with_parent, os.getpid(), orphaned)
    options.setdefault("stdin", subprocess.DEVNULL)
    # In a session of its own it misses the terminal's Ctrl-C, so that we can stop it in order.
    return subprocess.Popen(command, preexec_fn=prepare, start_new_session=True, **options)


def stop(processes: "Iterable[subprocess.Popen[Any]]", grace_s: float = 5.0) -> None:
    """Send SIGTERM to each process, wait for up to `grace_s` in all, and kill what is left."""
    running = [process for process in processes if process.poll() is None]
    try:
        for process in running:
            process.terminate()
        deadline = time.monotonic() + grace_s
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
    finally:
        for process in running:
            kill(process)


def kill(process: "subprocess.Popen[Any]") -> None:
    """Kill a child from `spawn`, with all that it started, and wait for it to end."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def exit_cause(status: int) -> str:
    """Put a return code into words that follow the process's name."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
