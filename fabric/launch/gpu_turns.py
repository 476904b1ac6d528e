"""Starting the vLLM servers that share a GPU one after the other.

vLLM sizes its KV cache by how far the GPU's free memory falls while it starts, so it would be
charged for whatever another server takes meanwhile. This program waits for its turn on each GPU,
and then becomes the server. So a restart takes its turn too, under any launcher:

    python -m kvfabric.launch.gpu_turns CLUSTER HOST PORT COMMAND...
"""

import contextlib
import errno
import hashlib
import os
import socket
import sys
import time

import httpx
import psutil

from kvfabric.base.net import local_url

POLL_S = 0.25
LONGEST_TURN_S = 1800.0
"""A server that hangs as it starts must not keep the others from starting for ever."""


def main() -> None:
    """Take a turn on each visible GPU, which lasts until the server is healthy or has ended."""
    cluster, host, port, *command = sys.argv[1:]
    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    with contextlib.ExitStack() as turns:
        for gpu in sorted(set(gpus)):  # In one order, so that no two wait for each other.
            turns.enter_context(_take_turn(cluster, gpu))
        server = psutil.Process()
        if os.fork() == 0:
            if os.fork() == 0:  # A grandchild keeps the turns, since vLLM would not reap a child.
                _wait_for_start(server, host, int(port))
            os._exit(0)
        os.wait()
    os.execv(command[0], command)


def _take_turn(cluster: str, gpu: str) -> socket.socket:
    """Bind a name in the abstract namespace, which is free again however its holder ends."""
    name = "\0kvfabric-gpu-" + hashlib.sha256(f"{cluster} {gpu}".encode()).hexdigest()
    turn, has_waited = socket.socket(socket.AF_UNIX), False
    while True:
        try:
            turn.bind(name)
            return turn
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        if not has_waited:
            print(f"waits for another server to finish starting on GPU {gpu}", flush=True)
        has_waited = True
        time.sleep(POLL_S)


def _wait_for_start(server: psutil.Process, host: str, port: int) -> None:
    deadline = time.monotonic() + LONGEST_TURN_S
    while time.monotonic() < deadline and _is_running(server) and not _is_healthy(host, port):
        time.sleep(POLL_S)


def _is_running(server: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return server.is_running() and server.status() != psutil.STATUS_ZOMBIE
    return False


def _is_healthy(host: str, port: int) -> bool:
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(f"{local_url(host, port)}/health", timeout=2, trust_env=False).is_success
    return False


if __name__ == "__main__":
    main()
