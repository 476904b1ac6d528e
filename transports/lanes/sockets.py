"""Frames on a blocking socket, and a listener whose tokens say which region a reader may read."""

import contextlib
import hmac
import logging
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from kvfabric.base.errors import LaneUnavailable, ProtocolError, describe

_LENGTH = struct.Struct("<I")


def receive_exactly(connection: socket.socket, size: int) -> bytearray:
    """Receive `size` bytes, or raise ConnectionError if the peer closes first."""
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionError("the peer closed the connection")
        rest = rest[count:]
    return data


def send_frame(connection: socket.socket, data: bytes) -> None:
    """Send the data with its length in front."""
    connection.sendall(_LENGTH.pack(len(data)) + data)


def receive_frame(connection: socket.socket, limit: int) -> bytes:
    """Receive one message, and refuse it if it is longer than `limit` bytes."""
    (length,) = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size))
    if length > limit:
        raise ProtocolError(f"the peer sent a frame of {length} bytes, and the limit is {limit}")
    return bytes(receive_exactly(connection, length))


def check_connected(connection: socket.socket) -> None:
    """Raise ConnectionError if the peer has hung up. This does not block."""
    hang_up = select.poll()
    hang_up.register(connection, select.POLLRDHUP)
    if hang_up.poll(0):
        raise ConnectionError("the peer has gone")


def shut_down(connection: socket.socket) -> None:
    """Shut the socket down, which wakes any thread that is blocked on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


log = logging.getLogger(__name__)

TOKEN_BYTES = 16
MAX_CONNECTIONS = 4096
GREETING_TIMEOUT_S = 5.0
_WELCOME = b"+"
_CHALLENGE_ME = b"kvfabric proof 1"
"""A reader sends this in place of a token, and then proves that it has one."""

Shared = TypeVar("Shared")


def _proof(token: bytes, challenge: bytes | bytearray) -> bytes:
    return hmac.digest(token, challenge, "sha256")[:TOKEN_BYTES]


def greet(connection: socket.socket, token: bytes, *, hides: bool = False) -> None:
    """Present a region's token to a `Listener`, and raise if the listener does not know it.

    A reader that `hides` the token answers a challenge with it, so that no watcher learns it.
    """
    if hides:
        connection.sendall(_CHALLENGE_ME)
        token = _proof(token, receive_exactly(connection, TOKEN_BYTES))
    connection.sendall(token)
    if connection.recv(1) != _WELCOME:
        raise LaneUnavailable(
            "the peer does not know the region. It may have closed it, or restarted."
        )


class Listener(Generic[Shared]):
    """A listener admits each connection that presents a known token, and serves it.

    It accepts on one thread, and runs `serve(connection, item)` on a new thread for each
    connection, with the item that the token names. Any thread may call its methods. `refusal` is
    what it logs of a connection with any other token.
    """

    def __init__(
        self,
        listening: socket.socket,
        serve: Callable[[socket.socket, Shared], None],
        refusal: str = "its token names no region",
    ) -> None:
        self._refusal = refusal
        self.address = listening.getsockname()
        self._listening = listening
        self._serve = serve
        self._shared: dict[bytes, tuple[object, Shared]] = {}
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._owners: dict[socket.socket, object] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, name="kvfabric-accept", daemon=True)
        self._acceptor.start()

    def share(self, owner: object, item: Shared, token: bytes | None = None) -> bytes:
        """Return a token, by default new, that gives `item` until its owner is withdrawn."""
        token = token or secrets.token_bytes(TOKEN_BYTES)
        with self._lock:
            self._shared[token] = owner, item
        return token

    def withdraw(self, owner: object) -> None:
        """End the connections to that owner's items, and return once no thread touches them."""
        with self._lock:
            self._shared = {
                token: (its_owner, item)
                for token, (its_owner, item) in self._shared.items()
                if its_owner is not owner
            }
            connections = [each for each, its_owner in self._owners.items() if its_owner is owner]
        self._end(connections)

    def _end(self, connections: list[socket.socket]) -> None:
        with self._lock:
            threads = {each: self._threads[each] for each in connections if each in self._threads}
            for connection in threads:
                shut_down(connection)
        for thread in threads.values():
            thread.join()

    def _admit(self, connection: socket.socket) -> Shared:
        given = receive_exactly(connection, TOKEN_BYTES)
        challenge = None
        if given == _CHALLENGE_ME:
            challenge = secrets.token_bytes(TOKEN_BYTES)
            connection.sendall(challenge)
            given = receive_exactly(connection, TOKEN_BYTES)
        with self._lock:
            known = [
                token
                for token in self._shared
                if hmac.compare_digest(_proof(token, challenge) if challenge else token, given)
            ]
            if not known:
                raise LaneUnavailable(self._refusal)
            owner, item = self._shared[known[0]]
            self._owners[connection] = owner
        return item

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._listening.accept()
            except OSError as error:
                if not self._closed:
                    log.warning("cannot accept a reader: %s", error)
                    # The process is probably out of descriptors, so trying at once would spin.
                    time.sleep(0.1)
                continue
            with self._lock:
                if len(self._threads) >= MAX_CONNECTIONS:
                    log.warning("refused a reader: %d connections are open", MAX_CONNECTIONS)
                    connection.close()
                    continue
                thread = threading.Thread(
                    target=self._run, args=[connection], name="kvfabric-serve", daemon=True
                )
                self._threads[connection] = thread
                thread.start()

    def _run(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(GREETING_TIMEOUT_S)
            item = self._admit(connection)
            connection.sendall(_WELCOME)
            connection.settimeout(None)
            self._serve(connection, item)
        except ConnectionError:
            pass
        except Exception as error:
            log.warning("dropped a peer: %s", describe(error))
        finally:
            with self._lock:
                del self._threads[connection]
                self._owners.pop(connection, None)
                connection.close()

    def close(self) -> None:
        """Stop accepting, end all connections, and return once no thread touches a shared item."""
        self._closed = True
        shut_down(self._listening)
        self._acceptor.join()
        self._listening.close()
        self._end(list(self._threads))
        self._shared.clear()
