"""One side of one contender, as a process that obeys commands on a socket."""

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
from kvfabric.base.sizes import MIB, format_size
from kvfabric.bench.transfer import workload
from kvfabric.bench.transfer.contender import Contender, Setup
from kvfabric.bench.transfer.limits import GpuLimit, Limit
from kvfabric.bench.transfer.matmul import Matmul
from kvfabric.bench.transfer.ours import Ours
from kvfabric.bench.transfer.peers import PACKAGES, Mooncake, Nixl
from kvfabric.bench.transfer.workload import Workload
from kvfabric.transports import allocate
from kvfabric.transports.frames import receive_frame, send_frame
from kvfabric.transports.gpu.driver import gpu_package

_ALIGNMENT = 4096  # as an engine's pool has, and NumPy's arrays do not
_CONTENDERS: dict[str, type[Contender]] = {"limit": Limit, "nixl": Nixl, "mooncake": Mooncake}


class Turn(msgspec.Struct, frozen=True):
    workload: Workload
    seed: int
    one_by_one: bool = False
    """Time each page as a transfer of its own."""


def send(connection: socket.socket, content: Any) -> None:
    send_frame(connection, msgspec.msgpack.encode(content))


def receive(connection: socket.socket) -> Any:
    try:
        return msgspec.msgpack.decode(receive_frame(connection, MIB))
    except (ProtocolError, msgspec.DecodeError):
        raise ConnectionError("the other side is not a kvfabric benchmark") from None


def _private_memory() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


class Agent:
    def __init__(self, connection: socket.socket, host: str) -> None:
        self._connection, self._host = connection, host
        self._polling = False
        self._matmul: Matmul | None = None

    def run(self) -> None:
        while True:
            while self._polling and not select.select([self._connection], [], [], 0)[0]:
                for _ in range(20):
                    self._contender.poll()
            command, argument = receive(self._connection)
            try:
                send(self._connection, (getattr(self, f"on_{command}")(argument), None))
            except Exception as error:
                send(self._connection, (None, describe(error)))

    def on_start(self, argument: Any) -> bytes:
        self._setup = setup = msgspec.convert(argument, Setup)
        if setup.entry.name in PACKAGES and os.environ.get("KVFABRIC_LOG_LEVEL") != "DEBUG":
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # they log errors in a healthy run too
        self._pool = self._make_pool(setup)
        workload.fill(self._pool)  # the reader's too, so that no turn pays for first touches
        self._memory_at_start = _private_memory()
        self._wait_for_gpu()
        kind = _CONTENDERS.get(setup.entry.name, Ours)
        kind = GpuLimit if kind is Limit and setup.device != "cpu" else kind
        self._contender = kind(setup, self._pool, self._host)
        return self._contender.start()

    def _make_pool(self, setup: Setup) -> Any:
        if setup.is_on_gpu:
            return gpu_package("cupy").empty(setup.pool_bytes, np.uint8)
        if setup.entry.lane == "mapped":
            return allocate(setup.pool_bytes)
        if setup.pool_bytes > psutil.virtual_memory().available:
            raise UsageError(f"no memory for another pool of {format_size(setup.pool_bytes)}")
        unaligned = np.empty(setup.pool_bytes + _ALIGNMENT, np.uint8)
        return unaligned[-unaligned.ctypes.data % _ALIGNMENT :][: setup.pool_bytes]

    def _wait_for_gpu(self) -> None:
        """This also makes a context in a reader whose pool is on the host, as an engine has."""
        if self._setup.is_on_gpu or (self._setup.device != "cpu" and not self._setup.is_source):
            gpu_package("cupy").cuda.runtime.deviceSynchronize()

    def on_connect(self, other: bytes) -> None:
        self._contender.connect(other)

    def on_prepare(self, argument: Any) -> None:
        self._turn = turn = msgspec.convert(argument, Turn)
        self._remote, self._local = turn.workload.shuffle(self._setup.pool_bytes, turn.seed)
        if not self._contender.scatters:
            self._remote = self._local = np.arange(turn.workload.pages)
        if self._setup.is_source == self._setup.entry.pushes:
            self._contender.prepare(turn.workload)
        if not self._setup.is_source:
            self._pool[:] = 0
            self._wait_for_gpu()

    def on_stand_by(self, _: None) -> None:
        self._polling = self._contender.needs_polling
        self._cpu_at_start = time.process_time()

    def on_stand_down(self, _: None) -> float:
        self._polling = False
        return time.process_time() - self._cpu_at_start

    def on_move(self, _: None) -> tuple[list[float], float]:
        count = len(self._remote) if self._turn.one_by_one else 1
        batches = zip(np.split(self._remote, count), np.split(self._local, count), strict=True)
        move, page_bytes = self._contender.move, self._turn.workload.page_bytes
        seconds, cpu_at_start = [], time.process_time()
        for remote, local in batches:
            started = time.perf_counter()
            move(remote, local, page_bytes)
            seconds.append(time.perf_counter() - started)
        return seconds, time.process_time() - cpu_at_start

    def on_time_matmul(self, _: None) -> float:
        """Repeats the last turn's move beside matrix products."""
        self._matmul = self._matmul or Matmul()
        page_bytes = self._turn.workload.page_bytes
        move = partial(self._contender.move, self._remote, self._local, page_bytes)
        return self._matmul.slowdown_beside(move)

    def on_verify(self, _: None) -> bool:
        return workload.holds(self._pool, self._turn.workload.page_bytes, self._remote, self._local)

    def on_memory(self, _: None) -> int:
        return max(_private_memory() - self._memory_at_start, 0)


if __name__ == "__main__":
    try:
        Agent(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]).run()
    except ConnectionError:
        os._exit(0)  # NIXL can crash in an orderly exit
