"""ZeroMQ sockets that carry messages. Sending never blocks: the protocols survive a loss."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from typing import NewType, cast

import msgspec
import zmq

from kvfabric.base.errors import ProtocolError
from kvfabric.base.net import join_address, resolve, split_address
from kvfabric.base.secret import check_may_listen, control_secret
from kvfabric.base.sizes import MIB
from kvfabric.control import frames
from kvfabric.control.context import Context
from kvfabric.control.frames import Message

log = logging.getLogger(__name__)

MAX_FRAME_BYTES = 32 * MIB
MAX_QUEUED_FRAMES = 20_000
TURN_S = 0.02
"""A socket that always has more to read keeps its event loop for this long at a time."""

# As plain numbers, because arithmetic on pyzmq's enums is slow.
_AT_ONCE, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _READABLE, _WRITABLE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT)
_HAS_MORE = int(zmq.RCVMORE)

Sender = NewType("Sender", bytes)
"""This is ZeroMQ's routing id of the peer that a message came from."""


class _BaseSocket:
    """The base of both sockets, each of which belongs to one event loop.

    It waits on the socket's descriptor itself, which takes a third less CPU than zmq.asyncio. Its
    owner either iterates over the messages, or has them handed to a function by `serve`.

    One that `is_lossless` queues without limit, and keeps its connection to a frozen peer. That is
    for the processes of one engine, which end together.
    """

    def __init__(self, kind: int, host: str, context: Context | None, is_lossless: bool) -> None:
        context = context or Context.instance()
        self._socket: zmq.Socket[bytes] = context.socket(kind)
        self._descriptor = self._socket.fileno()
        self._watcher: asyncio.AbstractEventLoop | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._has_senders = kind == zmq.ROUTER
        self._handle: Callable[[Sender, Message], None] | None = None
        self._is_serving = False
        """True while `_serve_turn` runs, or is due to. It looks at the socket last."""
        self._batches: dict[bytes | None, list[bytes]] = {}
        self.times_emptied = 0
        """Grows each time that all which had come has been read."""
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.IPV6, ":" in host)
        self._socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
        self._socket.setsockopt(zmq.SNDHWM, 0 if is_lossless else MAX_QUEUED_FRAMES)
        # With a full queue libzmq stops reading. It then misses the peer's heartbeats, and if that
        # peer dies, it aborts the process. What peers send is bounded by the jobs that they have.
        self._socket.setsockopt(zmq.RCVHWM, 0)
        # TCP alone takes many minutes to give up a connection that a partition has cut.
        self._socket.setsockopt(zmq.HEARTBEAT_IVL, 0 if is_lossless else 5_000)
        self._socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, 7_000)
        secret = control_secret()
        if secret:
            context.secure(self._socket, secret, listens=kind == zmq.ROUTER)

    def _send_frame(self, to: bytes | None, frame: bytes) -> None:
        """Queue a frame. The caller must then `_wake_if_readable`, as this can use up a signal."""
        if self._socket.closed:
            return
        try:
            if to is not None:
                self._socket.send(to, _MORE)
            self._socket.send(frame, _AT_ONCE)
        except zmq.Again:
            log.debug("dropped a frame: the peer is gone or far behind")

    def _send(self, to: bytes | None, message: Message) -> None:
        self._send_frame(to, frames.encode(message))
        self._wake_if_readable()

    def _send_soon(self, to: bytes | None, message: Message) -> None:
        if not self._batches:
            asyncio.get_running_loop().call_soon(self._send_batches)
        encoded = msgspec.msgpack.encode(message)
        self._batches.setdefault(to, []).append(encoded)

    def _send_batches(self) -> None:
        batches, self._batches = self._batches, {}
        for to, batch in batches.items():
            fits = sum(map(len, batch)) < MAX_FRAME_BYTES // 2
            for messages in [batch] if fits else ([each] for each in batch):
                self._send_frame(to, frames.join(messages))
        self._wake_if_readable()

    def _is_readable(self) -> bool:
        """Also resets the descriptor, which only signals that something has changed."""
        return bool(cast(int, self._socket.get(_EVENTS)) & _READABLE)

    def _wake_if_readable(self) -> None:
        if self._is_serving or self._socket.closed or not self._is_readable():
            return
        if self._handle is not None:
            self._serve_soon()
        elif self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def serve(self, handle: Callable[[Sender, Message], None]) -> None:
        """Call `handle` with each message, in the very turn of the loop in which it arrives."""
        self._handle = handle
        self._watcher = asyncio.get_running_loop()
        self._watcher.add_reader(self._descriptor, self._serve_unless_due)
        self._serve_soon()

    def _serve_unless_due(self) -> None:
        if not self._is_serving:
            self._serve_turn()

    def _serve_soon(self) -> None:
        if self._watcher is not None:
            self._is_serving = True
            self._watcher.call_soon(self._serve_turn)

    def _serve_turn(self) -> None:
        """Handle the messages that have come, for at most `TURN_S`."""
        assert self._handle is not None
        self._is_serving = True
        turn_ends = time.monotonic() + TURN_S
        try:
            while True:
                if self._socket.closed or not self._is_readable():
                    self._is_serving = False
                    return
                sender, messages = self._receive_frame()
                for message in messages:
                    self._handle(sender, message)
                if time.monotonic() > turn_ends:
                    return
        finally:
            if self._is_serving:  # The descriptor does not signal what is left a second time.
                self._serve_soon()

    async def _until_readable(self) -> None:
        """Wait for a frame. Call this only right after `_is_readable` has been false."""
        self.times_emptied += 1
        if not self._watcher:
            self._watcher = asyncio.get_running_loop()
            self._watcher.add_reader(self._descriptor, self._wake_if_readable)
        self._waiter = self._watcher.create_future()
        await self._waiter

    async def _receive(self) -> AsyncIterator[tuple[Sender, Message]]:
        """Yield the messages that have come, and let other tasks run after each `TURN_S`."""
        turn_ends = time.monotonic() + TURN_S
        while True:
            if not self._is_readable():
                await self._until_readable()
                turn_ends = time.monotonic() + TURN_S
            elif time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + TURN_S
            sender, messages = self._receive_frame()
            for message in messages:
                yield sender, message

    def _receive_frame(self) -> tuple[Sender, list[Message]]:
        receive = self._socket.recv
        try:
            sender = Sender(receive(_AT_ONCE) if self._has_senders else b"")
            frame = receive(_AT_ONCE)
        except zmq.Again:  # A dealer that waits for no peer loses unread frames with a connection.
            return Sender(b""), []
        while self._socket.get(_HAS_MORE):
            frame = receive(_AT_ONCE)
        try:
            return sender, frames.decode(frame)
        except ProtocolError as error:
            log.warning("%s", error)
            return sender, []

    def close(self, linger_ms: int = 0) -> None:
        """Close the socket. Messages that are still queued get that long to leave."""
        self._send_batches()
        if self._watcher:
            self._watcher.remove_reader(self._descriptor)
            self._watcher = None
        if self._waiter:
            self._waiter.cancel()
        self._socket.close(linger_ms)


class RouterSocket(_BaseSocket):
    """The side that listens. It takes over `listening`, whose errors the caller has explained."""

    def __init__(
        self, listening: socket.socket, context: Context | None = None, *, is_lossless: bool = False
    ) -> None:
        host, port = listening.getsockname()[:2]
        check_may_listen(host)
        super().__init__(zmq.ROUTER, host, context, is_lossless)
        self.address = join_address(host, port)
        listening.setblocking(False)
        self._socket.setsockopt(zmq.USE_FD, listening.detach())
        self._socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        self._socket.bind(f"tcp://{self.address}")

    def send(self, to: Sender, message: Message) -> None:
        """Queue a message for a peer. It is dropped if the peer is gone or far behind."""
        self._send(to, message)

    def send_soon(self, to: Sender, message: Message) -> None:
        """Send a message in one frame with the peer's others of this turn of the event loop."""
        self._send_soon(to, message)

    def __aiter__(self) -> AsyncIterator[tuple[Sender, Message]]:
        return self._receive()


class DealerSocket(_BaseSocket):
    """The side that connects, and reconnects for as long as it is open."""

    def __init__(
        self,
        address: str,
        name: str,
        context: Context | None = None,
        *,
        is_lossless: bool = False,
        waits_for_peer: bool = True,
    ) -> None:
        """Unless it `waits_for_peer`, it drops what is sent while there is no connection."""
        host, port = split_address(address)
        host = resolve(host)
        super().__init__(zmq.DEALER, host, context, is_lossless)
        self._socket.setsockopt(zmq.IMMEDIATE, not waits_for_peer)
        # With a name of its own it is the same sender after a reconnection.
        self._socket.setsockopt(zmq.ROUTING_ID, name.encode())
        self._socket.connect(f"tcp://{join_address(host, port)}")

    def send(self, message: Message) -> None:
        """Queue a message. It is dropped if the queue is full."""
        self._send(None, message)

    def send_soon(self, message: Message) -> None:
        """Send a message in one frame with the others of this turn of the event loop."""
        self._send_soon(None, message)

    def takes_messages(self) -> bool:
        """Tell whether a message that is sent now would be queued, and not dropped."""
        is_writable = bool(cast(int, self._socket.get(_EVENTS)) & _WRITABLE)
        self._wake_if_readable()
        return is_writable

    async def __aiter__(self) -> AsyncIterator[Message]:
        async for _, message in self._receive():
            yield message
