"""The program that runs one side of a series of whole handoffs."""

import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.bench.transfer import workload
from kvfabric.bench.transfer.contender import SideSetup
from kvfabric.bench.transfer.peers import Nixl
from kvfabric.bench.transfer.runner import obey, receive, send, silence_peer
from kvfabric.handoff.agent import KVAgent
from kvfabric.handoff.handle import Handle
from kvfabric.transports import allocate
from kvfabric.transports.registry import routes_for

LAYERS, POOL_BLOCKS, BLOCKS, PAGE_BYTES = 80, 256, 2, 256
POOL_BYTES = LAYERS * POOL_BLOCKS * PAGE_BYTES
WORKLOAD = workload.PageWorkload(PAGE_BYTES, LAYERS * BLOCKS, LAYERS)
HANDOFFS_IN_A_TURN = 40
STEP_S = 0.001
TIMEOUT_S = 20.0

_LAYER_STARTS = np.arange(LAYERS)[:, None] * POOL_BLOCKS


class Timings(msgspec.Struct):
    """The reader's findings in one turn."""

    seconds: list[float]
    lane: str
    verified: bool


def _pages_of(blocks: list[int]) -> workload.Pages:
    pages: workload.Pages = (_LAYER_STARTS + blocks).ravel()
    return pages


def _step() -> None:
    """Run Python as an engine's step does, whose calls into torch briefly give the GIL away."""
    end = time.perf_counter() + STEP_S
    while time.perf_counter() < end:
        sum(range(1500))
        os.stat("/")


def _poll(is_done: Callable[[], object], is_busy: bool) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"a handoff took more than {TIMEOUT_S:g} s")
        _step() if is_busy else os.sched_yield()


class _Agents:
    """A `KVAgent`, used through the public API alone."""

    def __init__(self, pool: NDArray[np.uint8], host: str, transports: str) -> None:
        layers = pool.reshape(LAYERS, POOL_BLOCKS, PAGE_BYTES)
        self._agent = KVAgent(layers, block_axis=0, host=host, transport=transports)
        self.lane = ""

    def start(self) -> bytes:
        return b""

    def connect(self, other: bytes) -> None:
        """Agents meet by their first ticket."""

    def offer(self, blocks: list[int]) -> Any:
        self._offer = self._agent.offer(blocks)
        self._offer.ready()
        return self._offer.ticket

    def wait_until_read(self, is_busy: bool) -> None:
        self._wait(self._offer, is_busy)

    def load(self, ticket: Any, blocks: list[int], is_busy: bool) -> None:
        receipt = self._wait(self._agent.load(ticket, blocks), is_busy)
        self.lane = f"{receipt.transport}:{receipt.lane}"

    def _wait(self, handle: Handle[Any], is_busy: bool) -> Any:
        if is_busy:
            _poll(handle.done, is_busy)
        return handle.wait(TIMEOUT_S)


class _NotifyingNixl(Nixl):
    """Reads as vLLM's NixlConnector does. Its ticket is the source's block ids."""

    lane = "same-host"

    def connect(self, other: bytes) -> None:
        super().connect(other)
        self.prepare(WORKLOAD)

    def offer(self, blocks: list[int]) -> Any:
        return blocks

    def wait_until_read(self, is_busy: bool) -> None:
        _poll(self._agent.get_new_notifs, is_busy)

    def load(self, ticket: Any, blocks: list[int], is_busy: bool) -> None:
        ours, theirs = self._lists[PAGE_BYTES]
        here, there = _pages_of(blocks).astype(np.int32), _pages_of(ticket).astype(np.int32)
        request = self._agent.make_prepped_xfer(
            "READ", ours, here, theirs, there, notif_msg=b"read"
        )
        self._agent.transfer(request)
        _poll(lambda: self._agent.check_xfer_state(request) != "PROC", is_busy)
        self._agent.release_xfer_handle(request)


class HandoffRunner:
    """Obeys the race's commands, on its main thread. Tickets travel over `other_side`."""

    _contender: _Agents | _NotifyingNixl

    def __init__(self, host: str, other_side: socket.socket) -> None:
        self._host = host
        self._other_side = other_side
        self._random = np.random.default_rng()

    def on_start(self, argument: Any) -> bytes:
        """Make the pool and the contender, and return what the other side needs to connect."""
        setup = msgspec.convert(argument, SideSetup)
        name, transports = setup.entry.name, setup.transports
        silence_peer(name)
        # Both contenders get ordinary memory, unless the one lane asked for cannot read it.
        is_mapped = name != "nixl" and {each.lane for each in routes_for(transports)} == {"mapped"}
        self._pool = allocate(POOL_BYTES) if is_mapped else np.empty(POOL_BYTES, np.uint8)
        workload.fill(self._pool)
        if name == "nixl":
            self._contender = _NotifyingNixl(setup, self._pool, self._host)
        else:
            self._contender = _Agents(self._pool, self._host, transports)
        return self._contender.start()

    def on_connect(self, other: bytes) -> None:
        """Connect the contender to the other side."""
        self._contender.connect(other)

    def on_offer(self, is_busy: bool) -> None:
        """Be the source for a turn. A handoff begins once the reader has said that it waits."""
        try:
            for _ in range(HANDOFFS_IN_A_TURN):
                blocks = receive(self._other_side)
                began = time.perf_counter()  # On Linux, all processes share this clock.
                send(self._other_side, (self._contender.offer(blocks), began))
                self._contender.wait_until_read(is_busy)
        except Exception:
            self._other_side.close()  # The reader would wait for the next ticket.
            raise

    def on_load(self, is_busy: bool) -> Timings:
        """Be the reader for a turn, and check every byte."""
        seconds, verified = [], True
        for _ in range(HANDOFFS_IN_A_TURN):
            theirs, ours = self._random.choice(POOL_BLOCKS, (2, BLOCKS), replace=False).tolist()
            self._pool.reshape(-1, PAGE_BYTES)[_pages_of(ours)] = 0
            send(self._other_side, theirs)
            ticket, began = receive(self._other_side)
            self._contender.load(ticket, ours, is_busy)
            seconds.append(time.perf_counter() - began)
            verified &= workload.holds(self._pool, PAGE_BYTES, _pages_of(theirs), _pages_of(ours))
        return Timings(seconds, self._contender.lane, verified)


if __name__ == "__main__":
    race = socket.socket(fileno=int(sys.argv[1]))
    runner = HandoffRunner(sys.argv[2], socket.socket(fileno=int(sys.argv[3])))
    try:
        while True:
            obey(runner, race)
    except ConnectionError:
        os._exit(0)  # NIXL can crash in an orderly exit.
