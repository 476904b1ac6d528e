"""The program that runs one side of one contender, in a process of its own."""

import os
import select
import socket
import sys
import time
from functools import partial
from typing import Any

import msgspec
import numpy as np
import psutil

from kvfabric.base.errors import ProtocolError, UsageError, describe
from kvfabric.base.host_memory import available_memory
from kvfabric.base.sizes import MIB, format_size
from kvfabric.bench.transfer import workload
from kvfabric.bench.transfer.contender import SideSetup, TransferContender
from kvfabric.bench.transfer.limits import GpuLimit, Limit
from kvfabric.bench.transfer.matmul import Matmul
from kvfabric.bench.transfer.ours import KVFabric
from kvfabric.bench.transfer.peers import PACKAGES, Mooncake, Nixl
from kvfabric.bench.transfer.workload import PageWorkload
from kvfabric.transports import allocate
from kvfabric.transports.gpu.driver import gpu_package
from kvfabric.transports.lanes.sockets import receive_frame, send_frame

_ALIGNMENT = 4096  # An engine's pool has this alignment, and NumPy's arrays do not.
_CONTENDERS: dict[str, type[TransferContender]] = {
    "limit": Limit,
    "nixl": Nixl,
    "mooncake": Mooncake,
}


class TimedMove(msgspec.Struct, frozen=True):
    """A turn is one timed move of a workload. Both sides shuffle their pages from `seed`."""

    workload: PageWorkload
    seed: int
    one_by_one: bool = False
    """If this is set, each page is timed as a transfer of its own."""


def send(connection: socket.socket, content: Any) -> None:
    """Send a command or an answer between the race and a runner."""
    send_frame(connection, msgspec.msgpack.encode(content))


def receive(connection: socket.socket) -> Any:
    """Receive a message from `send`, or raise ConnectionError."""
    try:
        return msgspec.msgpack.decode(receive_frame(connection, MIB))
    except (ProtocolError, msgspec.DecodeError):
        raise ConnectionError("the other side is not a kvfabric benchmark") from None


def _private_memory() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def obey(runner: object, connection: socket.socket) -> None:
    """Answer one command `x` by the runner's method `on_x`, with a result and an error text."""
    command, argument = receive(connection)
    try:
        result = getattr(runner, f"on_{command}")(argument)
        send(connection, (result, None))
    except Exception as error:
        send(connection, (None, describe(error)))


def silence_peer(name: str) -> None:
    """Discard a peer's stderr, because the peers log errors even in a healthy run."""
    if name in PACKAGES and os.environ.get("KVFABRIC_LOG_LEVEL") != "DEBUG":
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class SideRunner:
    """A runner obeys the commands that arrive on a socket, on the main thread of its process."""

    def __init__(self, connection: socket.socket, host: str) -> None:
        self._connection = connection
        self._host = host
        self._polling = False
        self._matmul: Matmul | None = None

    def run(self) -> None:
        """Answer commands until the connection closes, which raises ConnectionError."""
        while True:
            while self._polling and not self._has_command():
                for _ in range(20):
                    self._contender.poll()
            obey(self, self._connection)

    def _has_command(self) -> bool:
        readable, _, _ = select.select([self._connection], [], [], 0)
        return bool(readable)

    def on_start(self, argument: Any) -> bytes:
        """Make the pool and the contender, and return what the other side needs to connect."""
        setup = msgspec.convert(argument, SideSetup)
        self._setup = setup
        silence_peer(setup.entry.name)
        self._pool = self._make_pool(setup)
        workload.fill(self._pool)  # The reader fills too, so that no turn pays for page faults.
        self._memory_at_start = _private_memory()
        self._wait_for_gpu()
        kind = _CONTENDERS.get(setup.entry.name, KVFabric)
        if kind is Limit and setup.device != "cpu":
            kind = GpuLimit
        self._contender = kind(setup, self._pool, self._host)
        return self._contender.start()

    def _make_pool(self, setup: SideSetup) -> Any:
        if setup.is_on_gpu:
            return gpu_package("cupy").empty(setup.pool_bytes, np.uint8)
        if setup.entry.lane == "mapped":
            return allocate(setup.pool_bytes)
        if setup.pool_bytes > available_memory():
            raise UsageError(f"no memory for another pool of {format_size(setup.pool_bytes)}")
        unaligned = np.empty(setup.pool_bytes + _ALIGNMENT, np.uint8)
        start = -unaligned.ctypes.data % _ALIGNMENT
        return unaligned[start : start + setup.pool_bytes]

    def _wait_for_gpu(self) -> None:
        """Wait for queued GPU work, if this side uses a GPU.

        This also makes a CUDA context in a reader whose pool is on the host, as an engine has one.
        """
        if self._setup.is_on_gpu or (self._setup.device != "cpu" and not self._setup.is_source):
            gpu_package("cupy").cuda.runtime.deviceSynchronize()

    def on_connect(self, other: bytes) -> None:
        """Connect the contender to the other side."""
        self._contender.connect(other)

    def on_prepare(self, argument: Any) -> None:
        """Choose the turn's pages, and clear the reader's pool. This is not timed."""
        turn = msgspec.convert(argument, TimedMove)
        self._turn = turn
        self._remote, self._local = turn.workload.shuffle(self._setup.pool_bytes, turn.seed)
        if not self._contender.scatters:
            self._remote = self._local = np.arange(turn.workload.pages)
        starts_transfers = self._setup.is_source == self._setup.entry.pushes
        if starts_transfers:
            self._contender.prepare(turn.workload)
        if not self._setup.is_source:
            self._pool[:] = 0
            self._wait_for_gpu()

    def on_stand_by(self, _: None) -> None:
        """Begin a turn as the passive side."""
        self._polling = self._contender.needs_polling
        self._cpu_at_start = time.process_time()

    def on_stand_down(self, _: None) -> float:
        """End a turn as the passive side, and return the CPU seconds that it took."""
        self._polling = False
        return time.process_time() - self._cpu_at_start

    def on_move(self, _: None) -> tuple[list[float], float]:
        """Move the turn's pages. Return the seconds of each transfer, and the CPU seconds."""
        count = len(self._remote) if self._turn.one_by_one else 1
        batches = zip(np.split(self._remote, count), np.split(self._local, count), strict=True)
        move = self._contender.move
        page_bytes = self._turn.workload.page_bytes
        seconds = []
        cpu_at_start = time.process_time()
        for remote, local in batches:
            started = time.perf_counter()
            move(remote, local, page_bytes)
            seconds.append(time.perf_counter() - started)
        return seconds, time.process_time() - cpu_at_start

    def on_time_matmul(self, _: None) -> float:
        """Repeat the last turn's move beside matrix products, and return their slowdown."""
        self._matmul = self._matmul or Matmul()
        page_bytes = self._turn.workload.page_bytes
        move = partial(self._contender.move, self._remote, self._local, page_bytes)
        return self._matmul.slowdown_beside(move)

    def on_verify(self, _: None) -> bool:
        """Tell whether the reader's pool holds the right bytes after a turn."""
        return workload.holds(self._pool, self._turn.workload.page_bytes, self._remote, self._local)

    def on_memory(self, _: None) -> int:
        """Return the bytes of private memory that the contender has added to this process."""
        return max(_private_memory() - self._memory_at_start, 0)


if __name__ == "__main__":
    try:
        SideRunner(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]).run()
    except ConnectionError:
        os._exit(0)  # NIXL can crash in an orderly exit.
