"""Starts runners, on this host or on a listening one, and talks to them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.net import join_address, listen, reachable_address, split_address
from kvfabric.bench.transfer.contender import TURN_TIMEOUT_S, Entrant, SideSetup
from kvfabric.bench.transfer.peers import PACKAGES
from kvfabric.bench.transfer.runner import receive, send
from kvfabric.launch.children import spawn, stop

ANSWER_TIMEOUT_S = TURN_TIMEOUT_S + 30
MAX_RUNNERS = 32


class RunnerFailed(KVFabricError):
    """A runner reported an error, ended or hung. The race goes on without its contender."""


def _spawn_runner(
    connection: socket.socket, host: str, program: str = "runner", inherited: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    module = f"kvfabric.bench.transfer.{program}"
    arguments = [str(connection.fileno()), host, *map(str, inherited)]
    command = [sys.executable, "-P", "-m", module, *arguments]
    with connection:
        return spawn(
            command,
            pass_fds=[connection.fileno(), *inherited],
            stdout=subprocess.DEVNULL,  # Peers log to stdout, which is where the report goes.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # NumPy's idle threads spin.
        )


class Side:
    """A side is the race's handle on one runner. It belongs to the thread that runs the race."""

    def __init__(
        self, connection: socket.socket, process: "subprocess.Popen[bytes] | None" = None
    ) -> None:
        connection.settimeout(ANSWER_TIMEOUT_S)
        self._connection = connection
        self._process = process

    @classmethod
    def here(cls, host: str, program: str = "runner", inherited: Sequence[int] = ()) -> "Side":
        """Start a runner as a child of this process. Its arguments name the `inherited` files."""
        ours, theirs = socket.socketpair()
        return cls(ours, _spawn_runner(theirs, host, program, inherited))

    @classmethod
    def at(cls, address: str) -> "Side":
        """Connect to a new runner on a host that runs `serve_sources`."""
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
        """The IP address from which this host reaches the runner."""
        return str(self._connection.getsockname()[0])

    def call(self, command: str, argument: Any = None) -> Any:
        """Send a command and return its result, or raise RunnerFailed."""
        self.order(command, argument)
        return self.result()

    def order(self, command: str, argument: Any = None) -> None:
        """Send a command without waiting for it. `result` must follow, and shows any failure."""
        with contextlib.suppress(OSError):
            send(self._connection, (command, argument))

    def result(self) -> Any:
        """Return the result of the last command, or raise RunnerFailed."""
        try:
            result, failure = receive(self._connection)
        except OSError as error:
            raise RunnerFailed(f"its process ended or hung: {describe(error)}") from None
        if failure:
            raise RunnerFailed(failure)
        return result

    def set_frozen(self, frozen: bool) -> None:
        """Stop or continue the process of a runner on this host."""
        if self._process:
            self._process.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def close(self) -> None:
        """End the runner."""
        self._connection.close()
        if self._process:
            self._process.kill()
            self._process.wait()


class Pair:
    """The source process and the reader process of one entrant, in either race."""

    def __init__(self, entry: Entrant, source: Side, reader: Side) -> None:
        self.entry = entry
        self.source = source
        self.reader = reader

    def start(self, setup: SideSetup) -> None:
        """Start the contender on both sides, and connect them. `setup` is the source's."""
        source_greeting = self.source.call("start", setup)
        reader_greeting = self.reader.call("start", replace(setup, is_source=False))
        with self.awake():
            self.source.call("connect", reader_greeting)
            self.reader.call("connect", source_greeting)

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Let a peer's processes run only within this block.

        A peer's threads may spin when idle, which would slow the contender whose turn it is.
        """
        sides = (self.source, self.reader) if self.entry.name in PACKAGES else ()
        for side in sides:
            side.set_frozen(False)
        yield
        for side in sides:
            side.set_frozen(True)

    @contextlib.contextmanager
    def dropped_on_failure(self, skipped: dict[Entrant, str]) -> Iterator[None]:
        """If a runner fails within this block, end both, and add the reason to `skipped`."""
        try:
            yield
        except RunnerFailed as error:
            skipped[self.entry] = str(error)
            self.source.close()
            self.reader.close()


def serve_sources(address: str, on_listening: Callable[[str], None]) -> None:
    """Listen, and give each connection a runner, which ends when the connection does."""
    host, port = split_address(address)
    host = reachable_address(host)
    runners: list[subprocess.Popen[bytes]] = []
    with listen(host, port) as listening:
        on_listening(join_address(host, listening.getsockname()[1]))
        try:
            while True:
                connection, _ = listening.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                runners = [runner for runner in runners if runner.poll() is None]
                if len(runners) < MAX_RUNNERS:
                    runners.append(_spawn_runner(connection, host))
                connection.close()
        finally:
            stop(runners)
