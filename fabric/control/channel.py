"""ZeroMQ sockets that carry messages. Sending never blocks: the protocols survive a loss."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from typing import NewType, cast

import zmq
from zmq.utils import z85

from kvfabric.base.errors import ProtocolError
from kvfabric.base.net import join_address, resolve, split_address
from kvfabric.base.secret import check_may_listen, cluster_secret, derive_key
from kvfabric.base.sizes import MIB
from kvfabric.control.messages import Message, decode, encode

log = logging.getLogger(__name__)

MAX_FRAME_BYTES = 32 * MIB
MAX_QUEUED_MESSAGES = 20_000

# As plain numbers, because arithmetic on pyzmq's enums is slow.
_AT_ONCE, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)

Sender = NewType("Sender", bytes)
"""This is ZeroMQ's routing id of the peer that a message came from."""


class Context(zmq.Context[zmq.Socket[bytes]]):
    """Owns ZeroMQ's I/O thread. Its `term` blocks until closed sockets have sent their queues."""

    _instance = None  # apart from that of an engine in this process, which may destroy its own


class _Channel:
    """The base of both sockets, each of which belongs to one event loop.

    It waits on the socket's descriptor itself, which takes a third less CPU than zmq.asyncio.
    """

    def __init__(self, kind: int, host: str, context: Context | None) -> None:
        self._socket: zmq.Socket[bytes] = (context or Context.instance()).socket(kind)
        self._descriptor = self._socket.fileno()
        self._watcher: asyncio.AbstractEventLoop | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.IPV6, ":" in host)
        self._socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        self._socket.setsockopt(zmq.SNDHWM, MAX_QUEUED_MESSAGES)
        self._socket.setsockopt(zmq.RCVHWM, MAX_QUEUED_MESSAGES)
        # TCP alone takes many minutes to give up a connection that a partition has cut.
        self._socket.setsockopt(zmq.HEARTBEAT_IVL, 2_000)
        self._socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 10_000)
        secret = cluster_secret()
        if secret:
            self._secure(z85.encode(derive_key(secret, "zeromq")), listens=kind == zmq.ROUTER)

    def _secure(self, private_key: bytes, *, listens: bool) -> None:
        """Encrypt the socket with CURVE.

        CURVE never sends the server's public key, and a client cannot say hello without it. As that
        key comes from the secret, the handshake proves both sides.
        """
        if listens:
            self._socket.curve_server = True
            self._socket.curve_secretkey = private_key
        else:
            self._socket.curve_serverkey = zmq.curve_public(private_key)
            self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()

    def _send(self, *route: bytes, message: Message) -> None:
        if self._socket.closed:
            return
        content = encode(message)
        try:
            for frame in route:
                self._socket.send(frame, _MORE)
            self._socket.send(content, _AT_ONCE)
        except zmq.Again:
            log.debug("dropped a %s: the queue is full", type(message).__name__)
        # Sending can use up the descriptor's signal for a message that has come.
        self._wake_if_readable()

    def _is_readable(self) -> bool:
        """Also resets the descriptor, which only signals that something has changed."""
        return bool(cast(int, self._socket.get(_EVENTS)) & _READABLE)

    def _wake_if_readable(self) -> None:
        if self._is_readable() and self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def _until_readable(self) -> None:
        while not self._is_readable():
            if not self._watcher:
                self._watcher = asyncio.get_running_loop()
                self._watcher.add_reader(self._descriptor, self._wake_if_readable)
            self._waiter = self._watcher.create_future()
            await self._waiter

    async def _receive(self) -> AsyncIterator[tuple[bytes, Message]]:
        while True:
            await self._until_readable()
            frames = self._socket.recv_multipart(_AT_ONCE)
            try:
                message = decode(frames[-1])
            except ProtocolError as error:
                log.warning("%s", error)
            else:
                yield frames[0], message
            await asyncio.sleep(0)  # a ready socket never suspends, and would starve other tasks

    def close(self, linger_ms: int = 0) -> None:
        """Close the socket. Messages that are still queued get that long to leave."""
        if self._watcher:
            self._watcher.remove_reader(self._descriptor)
            self._watcher = None
        if self._waiter:
            self._waiter.cancel()
        self._socket.close(linger_ms)


class RouterSocket(_Channel):
    """The side that listens. It takes over `listening`, whose errors the caller has explained."""

    def __init__(self, listening: socket.socket, context: Context | None = None) -> None:
        host, port = listening.getsockname()[:2]
        check_may_listen(host)
        super().__init__(zmq.ROUTER, host, context)
        self.address = join_address(host, port)
        listening.setblocking(False)
        self._socket.setsockopt(zmq.USE_FD, listening.detach())
        self._socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        self._socket.bind(f"tcp://{self.address}")

    def send(self, to: Sender, message: Message) -> None:
        """Queue a message for a peer. It is dropped if the peer is gone or far behind."""
        self._send(to, message=message)

    async def __aiter__(self) -> AsyncIterator[tuple[Sender, Message]]:
        async for sender, message in self._receive():
            yield Sender(sender), message


class DealerSocket(_Channel):
    """The side that connects, and reconnects for as long as it is open."""

    def __init__(
        self, address: str, name: str, context: Context | None = None, *, may_drop: bool = True
    ) -> None:
        host, port = split_address(address)
        host = resolve(host)
        super().__init__(zmq.DEALER, host, context)
        if not may_drop:
            self._socket.setsockopt(zmq.SNDHWM, 0)
        # With a name of its own it is the same sender after a reconnection.
        self._socket.setsockopt(zmq.ROUTING_ID, name.encode())
        self._socket.connect(f"tcp://{join_address(host, port)}")

    def send(self, message: Message) -> None:
        """Queue a message. It is dropped if the queue is full, and the socket `may_drop`."""
        self._send(message=message)

    async def __aiter__(self) -> AsyncIterator[Message]:
        async for _, message in self._receive():
            yield message
