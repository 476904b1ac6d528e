"""Telling whether an engine of several processes still makes progress.

Its worker's heartbeat comes from a thread of one process, and so proves little. Time is counted in
ticks, so that a stall of that process itself condemns no other.
"""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

import psutil

from kvfabric.base.event_loop import EventLoop
from kvfabric.base.lifecycle import run_until_first_ends
from kvfabric.base.net import listen_for_peers, reachable_address
from kvfabric.control.channel import DealerSocket, RouterSocket
from kvfabric.control.ranks import Pulse
from kvfabric.control.records import Ping

TICK_S = 0.5
SILENT_TICKS = 12
"""A process that has been silent or stopped for longer than this is taken to be frozen."""

_SERVER_IS_SILENT = "its HTTP server does not answer"


class RankPulse:
    """Tells an engine's worker how far one rank's model has got, until `loop` cancels its tasks."""

    def __init__(self, loop: EventLoop, host: str) -> None:
        self.progress = 0
        """The model's thread adds to this at each step, and at each layer that it is told of."""
        self._socket = RouterSocket(listen_for_peers(reachable_address(host)))
        self.address = self._socket.address
        loop.spawn(self._answer())

    async def _answer(self) -> None:
        with contextlib.closing(self._socket):
            async for sender, _ in self._socket:
                self._socket.send(sender, Pulse(self.progress))


class EngineHealth:
    """Watches an engine's ranks and its HTTP server. It belongs to the worker's event loop.

    The engine has stalled if it `is_busy` and no rank makes progress for `stall_timeout` seconds.
    """

    def __init__(
        self, pulses: list[str], is_busy: Callable[[], bool], stall_timeout: float
    ) -> None:
        self.pulses = pulses
        """The addresses of the ranks' `RankPulse`. Put a new list here to change them."""
        self._is_busy = is_busy
        self._stall_timeout = stall_timeout
        self._stalled_ticks = 0
        self._silent_ticks = Counter[str]()
        """For each complaint, this counts the ticks for which it has been true."""

    @property
    def trouble(self) -> str | None:
        """Why the engine cannot serve, or None if it can."""
        for complaint, ticks in self._silent_ticks.items():
            if ticks > SILENT_TICKS:
                return complaint
        if self._stalled_ticks * TICK_S > self._stall_timeout:
            return f"it has requests, and has computed nothing for {self._stall_timeout:g} s"
        return None

    async def run(self, url: str, processes: Sequence[psutil.Process]) -> None:
        """Watch until cancelled. `processes` are further ones that requests depend on."""
        while True:
            self._silent_ticks.clear()
            ranks = [self._ask_rank(rank, address) for rank, address in enumerate(self.pulses)]
            others = [self._look_at(process) for process in processes]
            await run_until_first_ends(self._tick(self.pulses), self._knock(url), *ranks, *others)

    async def _tick(self, pulses: list[str]) -> None:
        while pulses is self.pulses:
            await asyncio.sleep(TICK_S)
            self._silent_ticks.update(list(self._silent_ticks))
            self._stalled_ticks = self._stalled_ticks + 1 if self._is_busy() else 0

    async def _ask_rank(self, rank: int, address: str) -> None:
        socket = DealerSocket(address, secrets.token_hex(8))
        complaint = f"its rank {rank} does not answer"

        async def ask() -> None:
            while True:
                socket.send(Ping())
                await asyncio.sleep(TICK_S)

        async def hear() -> None:
            progress = None
            async for message in socket:
                self._silent_ticks[complaint] = 0
                if isinstance(message, Pulse) and message.progress != progress:
                    progress = message.progress
                    self._stalled_ticks = 0

        self._silent_ticks[complaint] = 0
        with contextlib.closing(socket):
            await run_until_first_ends(ask(), hear())

    async def _knock(self, url: str) -> None:
        """Connect and hang up. A running server hangs up too, and writes no line to its log."""
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        while True:
            self._silent_ticks[_SERVER_IS_SILENT] = 0
            # A server that refuses is finishing its streams, and holds nobody up.
            with contextlib.suppress(OSError):
                reader, writer = await asyncio.open_connection(parts.hostname, port)
                with contextlib.closing(writer):
                    writer.write_eof()
                    await reader.read()
            self._silent_ticks[_SERVER_IS_SILENT] = 0
            await asyncio.sleep(TICK_S)

    async def _look_at(self, process: psutil.Process) -> None:
        complaint = f"its process {process.pid} is stopped"
        while True:
            try:
                is_stopped = process.status() == psutil.STATUS_STOPPED
            except psutil.Error:
                is_stopped = False  # The engine's own supervisor deals with a death.
            if not is_stopped or complaint not in self._silent_ticks:
                self._silent_ticks[complaint] = 0
            await asyncio.sleep(TICK_S)
