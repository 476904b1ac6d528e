"""The limit: a process that copies bytes between clients and one worker, and reads none of them."""

import asyncio
import socket
import sys
from typing import cast

import uvloop

from kvfabric.base.net import LOOPBACK


class _End(asyncio.Protocol):
    """One of the two connections of a relayed one."""

    def __init__(self, other: asyncio.Transport | None = None) -> None:
        self._other = other

    def data_received(self, data: bytes) -> None:
        assert self._other is not None
        self._other.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self._other is not None:
            self._other.close()


class _ClientEnd(_End):
    """Keeps what its client sends until it has a connection to the worker."""

    def __init__(self, worker_port: int) -> None:
        super().__init__()
        self._worker_port = worker_port
        self._early: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._dialing = asyncio.create_task(self._dial(cast(asyncio.Transport, transport)))

    def data_received(self, data: bytes) -> None:
        if self._other is None:
            self._early.append(data)
        else:
            self._other.write(data)

    async def _dial(self, client: asyncio.Transport) -> None:
        loop = asyncio.get_running_loop()
        worker, _ = await loop.create_connection(lambda: _End(client), LOOPBACK, self._worker_port)
        worker.writelines(self._early)
        self._other = worker


async def _serve(listening: socket.socket, worker_port: int) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: _ClientEnd(worker_port), sock=listening, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])))
