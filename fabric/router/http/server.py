"""The HTTP server, and how it stops without costing a request.

A general server and framework would cost a streamed token more than all the rest of the router.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable

from kvfabric.base.lifecycle import DRAIN_S, run_until_first_ends, stop_signal
from kvfabric.router.http.app import App
from kvfabric.router.http.connection import ClientConnection

log = logging.getLogger(__name__)

GRACE_S = 2
"""After SIGINT, or a second signal, the requests in progress get only this long."""
QUIET_S = 1.0
LONGEST_NOTICE_S = 5.0
"""A draining router listens until no request has come for `QUIET_S`, but at most for this long."""
KEEP_ALIVE_S = 620.0
"""This is longer than load balancers keep an idle connection. Google's does for 600 s."""
STALLED_S = 75.0
"""A client may stop for this long in the middle of a request, or of reading an answer."""
BACKLOG = 4096
_ACCEPTS_A_TURN = 512
_SWEEP_S = 1.0
_POLL_S = 0.05


class Server:
    """Takes over a listening socket, and accepts clients on it."""

    def __init__(self, app: App, listening: socket.socket, max_connections: int) -> None:
        """Beyond `max_connections`, each connection is closed after its answer."""
        self.app = app
        self._listening = listening
        self._max_connections = max_connections
        self._connections: set[ClientConnection] = set()
        self._adoptions: set[asyncio.Task[None]] = set()
        listening.setblocking(False)
        listening.listen(BACKLOG)

    @property
    def in_progress(self) -> int:
        """Counts the connections that wait for an answer, or for the rest of one."""
        return sum(
            bool(each.exchanges or each.transport.get_write_buffer_size())
            for each in self._connections
        )

    async def run(self) -> None:
        """Serve until cancelled, and then hang up on all clients."""
        try:
            while True:
                if self._listening.fileno() >= 0:
                    asyncio.get_running_loop().add_reader(self._listening.fileno(), self._accept)
                await asyncio.sleep(_SWEEP_S)
                self._close_idle()
        finally:
            self.stop_listening()
            for connection in list(self._connections):
                connection.transport.abort()
            await asyncio.sleep(0)

    def stop_listening(self) -> None:
        """Take no more connections. Those that are open go on."""
        if self._listening.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listening.fileno())
            self._listening.close()

    def _accept(self) -> None:
        """uvloop's own server takes one client a turn, so in an overload they would wait long."""
        for _ in range(_ACCEPTS_A_TURN):
            try:
                client, _ = self._listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # The process is out of descriptors. `run` tries again.
                log.warning("cannot accept a client: %s", error)
                asyncio.get_running_loop().remove_reader(self._listening.fileno())
                return
            adoption = asyncio.create_task(self._adopt(client))
            self._adoptions.add(adoption)
            adoption.add_done_callback(self._adoptions.discard)

    async def _adopt(self, client: socket.socket) -> None:
        connection = ClientConnection(self.app, self._connections, self._may_keep)
        with contextlib.suppress(OSError):  # The client has left already.
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client)

    def _may_keep(self) -> bool:
        return not self.app.is_draining and len(self._connections) <= self._max_connections

    def _close_idle(self) -> None:
        now = time.monotonic()
        for connection in list(self._connections):
            limit = KEEP_ALIVE_S if connection.is_between_requests else STALLED_S
            if connection.idle_for(now) > limit:
                connection.transport.abort()


async def serve_until_signal(server: Server, last_arrival: Callable[[], float]) -> None:
    """Serve until SIGINT, or until the requests have ended that were in progress at SIGTERM.

    `last_arrival` says when a client's request has last come, by `time.monotonic`.
    """

    async def drain() -> None:
        log.info("draining, with %d requests in progress", server.in_progress)
        server.app.is_draining = True
        # A load balancer needs a moment to see that `/health` fails.
        await asyncio.sleep(QUIET_S)
        notice_left = LONGEST_NOTICE_S - QUIET_S
        await _until(lambda: time.monotonic() > last_arrival() + QUIET_S, notice_left)
        server.stop_listening()
        await asyncio.sleep(_POLL_S)  # A client that has just connected sends its request now.
        await _until(lambda: not server.in_progress, DRAIN_S)

    async def stop_on_signal() -> None:
        await stop_signal(drain)
        server.app.is_draining = True
        server.stop_listening()
        await _until(lambda: not server.in_progress, GRACE_S)

    await run_until_first_ends(server.run(), stop_on_signal())


async def _until(condition: Callable[[], bool], longest_s: float) -> None:
    deadline = time.monotonic() + longest_s
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
