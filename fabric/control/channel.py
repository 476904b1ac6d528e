"""ZeroMQ sockets that carry messages. Sending never blocks: the protocols survive a loss."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from typing import NewType

import zmq
import zmq.asyncio
from zmq.utils import z85

from kvfabric.base.errors import ProtocolError
from kvfabric.base.net import join_address, resolve, split_address
from kvfabric.base.secret import check_may_listen, cluster_secret, derive_key
from kvfabric.base.sizes import MIB
from kvfabric.control.messages import Message, decode, encode

log = logging.getLogger(__name__)

MAX_FRAME_BYTES = 32 * MIB
MAX_QUEUED_MESSAGES = 20_000

Sender = NewType("Sender", bytes)


class _Channel:
    def __init__(self, kind: int, host: str) -> None:
        self._socket = zmq.asyncio.Context.instance().socket(kind)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.IPV6, ":" in host)
        self._socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        self._socket.setsockopt(zmq.SNDHWM, MAX_QUEUED_MESSAGES)
        self._socket.setsockopt(zmq.RCVHWM, MAX_QUEUED_MESSAGES)
        # TCP alone takes many minutes to give up a connection that a partition has cut.
        self._socket.setsockopt(zmq.HEARTBEAT_IVL, 2_000)
        self._socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 10_000)
        if secret := cluster_secret():
            self._secure(z85.encode(derive_key(secret, "zeromq")), listens=kind == zmq.ROUTER)

    def _secure(self, private_key: bytes, *, listens: bool) -> None:
        """CURVE never sends the server's public key, and a client cannot say hello without it.
        As that key comes from the secret, the handshake proves both sides."""
        if listens:
            self._socket.curve_server, self._socket.curve_secretkey = True, private_key
        else:
            self._socket.curve_serverkey = zmq.curve_public(private_key)
            self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()

    def _send(self, *route: bytes, message: Message) -> None:
        if self._socket.closed:
            return
        frames = [*route, encode(message)]
        sent = asyncio.ensure_future(self._socket.send_multipart(frames, zmq.DONTWAIT))
        if sent.done() and sent.exception():
            log.debug("dropped a %s: the queue is full", type(message).__name__)

    async def _receive(self) -> AsyncIterator[tuple[bytes, Message]]:
        while True:
            frames = await self._socket.recv_multipart()
            try:
                message = decode(frames[-1])
            except ProtocolError as error:
                log.warning("%s", error)
            else:
                yield frames[0], message
            await asyncio.sleep(0)  # a ready socket never suspends, and would starve other tasks

    def close(self, linger_ms: int = 0) -> None:
        self._socket.close(linger_ms)


class Hub(_Channel):
    """The side that listens. It takes over `listening`, whose errors the caller has explained."""

    def __init__(self, listening: socket.socket) -> None:
        host, port = listening.getsockname()[:2]
        check_may_listen(host)
        super().__init__(zmq.ROUTER, host)
        self.address = join_address(host, port)
        listening.setblocking(False)
        self._socket.setsockopt(zmq.USE_FD, listening.detach())
        self._socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        self._socket.bind(f"tcp://{self.address}")

    def send(self, to: Sender, message: Message) -> None:
        self._send(to, message=message)

    async def __aiter__(self) -> AsyncIterator[tuple[Sender, Message]]:
        async for sender, message in self._receive():
            yield Sender(sender), message


class Spoke(_Channel):
    """The side that connects, and reconnects for as long as it is open."""

    def __init__(self, address: str, name: str) -> None:
        host, port = split_address(address)
        host = resolve(host)
        super().__init__(zmq.DEALER, host)
        # With a name of its own it is the same sender after a reconnection.
        self._socket.setsockopt(zmq.ROUTING_ID, name.encode())
        self._socket.connect(f"tcp://{join_address(host, port)}")

    def send(self, message: Message) -> None:
        self._send(message=message)

    async def __aiter__(self) -> AsyncIterator[Message]:
        async for _, message in self._receive():
            yield message
