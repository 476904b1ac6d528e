"""Starting agents, here or on the listening host, and talking to them."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.net import join_address, listen, reachable_address, split_address
from kvfabric.bench.transfer.agent import receive, send
from kvfabric.bench.transfer.contender import TURN_TIMEOUT_S
from kvfabric.launch.children import spawn, stop

ANSWER_TIMEOUT_S = TURN_TIMEOUT_S + 30
MAX_AGENTS = 32


class AgentFailed(KVFabricError):
    pass


def _spawn_agent(connection: socket.socket, host: str) -> "subprocess.Popen[bytes]":
    module = "kvfabric.bench.transfer.agent"
    command = [sys.executable, "-P", "-m", module, str(connection.fileno()), host]
    with connection:
        return spawn(
            command,
            pass_fds=[connection.fileno()],
            stdout=subprocess.DEVNULL,  # peers log there, and it is where the report goes
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # NumPy's idle threads spin
        )


class Side:
    def __init__(
        self, connection: socket.socket, process: "subprocess.Popen[bytes] | None" = None
    ) -> None:
        connection.settimeout(ANSWER_TIMEOUT_S)
        self._connection, self._process = connection, process

    @classmethod
    def here(cls, host: str) -> "Side":
        ours, theirs = socket.socketpair()
        return cls(ours, _spawn_agent(theirs, host))

    @classmethod
    def at(cls, address: str) -> "Side":
        try:
            connection = socket.create_connection(split_address(address), timeout=10)
        except OSError as error:
            raise KVFabricError(
                f"nothing listens at {address}: {describe(error)}. On that host, run: "
                f"kvfabric bench transfer --listen {address}"
            ) from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(connection)

    @property
    def our_address(self) -> str:
        return str(self._connection.getsockname()[0])

    def call(self, command: str, argument: Any = None) -> Any:
        try:
            send(self._connection, (command, argument))
            result, failure = receive(self._connection)
        except OSError as error:
            raise AgentFailed(f"its process ended or hung: {describe(error)}") from None
        if failure:
            raise AgentFailed(failure)
        return result

    def set_frozen(self, frozen: bool) -> None:
        if self._process:
            self._process.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def close(self) -> None:
        self._connection.close()
        if self._process:
            self._process.kill()
            self._process.wait()


def serve_sources(address: str, on_listening: Callable[[str], None]) -> None:
    """Gives each connection an agent, which ends with the connection."""
    host, port = split_address(address)
    host = reachable_address(host)
    agents: list[subprocess.Popen[bytes]] = []
    with listen(host, port) as listening:
        on_listening(join_address(host, listening.getsockname()[1]))
        try:
            while True:
                connection, _ = listening.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                agents = [agent for agent in agents if agent.poll() is None]
                if len(agents) < MAX_AGENTS:
                    agents.append(_spawn_agent(connection, host))
                connection.close()
        finally:
            stop(agents)
