"""Waiting for conditions, and running the command as a user does."""

import asyncio
import os
import socket
import subprocess
import sys
import time

KVFABRIC = [sys.executable, "-m", "kvfabric"]


def eventually(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.03)
    return result


async def until(condition, timeout=30):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def kvfabric(*arguments, env=None, timeout=240):
    return subprocess.run(
        [*KVFABRIC, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **(env or {})},
    )
