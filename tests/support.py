"""Waiting for conditions, and running the command as a user does."""

import asyncio
import contextlib
import fcntl
import functools
import os
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KVFABRIC = [sys.executable, "-m", "kvfabric"]
_PORTS = iter(random.SystemRandom().sample(range(20_000, 32_768), 5_000))


def eventually(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.03)
    return result


def comes_to(read, wanted, timeout=30):
    """Like `eventually`, but a failure shows what was read last."""
    deadline = time.monotonic() + timeout
    while (value := read()) != wanted:
        assert time.monotonic() < deadline, f"{value} never came to be {wanted}"
        time.sleep(0.03)


async def until(condition, timeout=30):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.005)


@functools.cache
def _claims():
    """A process locks one byte of this file for each of its ports, so suites can run at once."""
    return os.open(f"{tempfile.gettempdir()}/kvfabric-ports-{os.getuid()}", os.O_RDWR | os.O_CREAT)


def free_port():
    """Below the kernel's own range, where any socket could take it before a slow server starts."""
    claims = _claims()
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            return port


def python_path_with(*folders):
    """The environment in which a child process can import the tests, and from these folders."""
    paths = [*folders, Path(__file__).parents[1], os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}


def kvfabric(*arguments, env=None, timeout=240):
    return subprocess.run(
        [*KVFABRIC, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
    )


class HubCache:
    def __init__(self, folder):
        self.folder = folder

    def publish(self, name, files):
        """Move a repository's main branch to a new commit with that folder's files."""
        repository = Path(self.folder, f"models--{name.replace('/', '--')}")
        commit = secrets.token_hex(20)
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        for file in Path(files).iterdir():
            (snapshot / file.name).symlink_to(file)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return commit
