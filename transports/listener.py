"""A thread for each connection, and the greeting that says which region a connection may read."""

import hmac
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from kvfabric.base.errors import LaneUnavailable, describe
from kvfabric.transports.frames import receive_exactly, shut_down

log = logging.getLogger(__name__)

TOKEN_BYTES = 16
MAX_CONNECTIONS = 4096
GREETING_TIMEOUT_S = 5.0
_WELCOME = b"+"

Shared = TypeVar("Shared")


def greet(connection: socket.socket, token: bytes) -> None:
    connection.sendall(token)
    if connection.recv(1) != _WELCOME:
        raise LaneUnavailable("the peer does not know the region. It may have restarted.")


class Listener(Generic[Shared]):
    """Calls `serve` with each connection that greets with a token, and what that token names."""

    def __init__(
        self, listening: socket.socket, serve: Callable[[socket.socket, Shared], None]
    ) -> None:
        self.address = listening.getsockname()
        self._listening = listening
        self._serve = serve
        self._shared: dict[bytes, Shared] = {}
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, name="kvfabric-accept", daemon=True)
        self._acceptor.start()

    def share(self, item: Shared) -> bytes:
        token = secrets.token_bytes(TOKEN_BYTES)
        self._shared[token] = item
        return token

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._listening.accept()
            except OSError as error:
                if not self._closed:
                    log.warning("cannot accept a reader: %s", error)
                    time.sleep(0.1)  # out of descriptors, most likely; trying at once would spin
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
            given = receive_exactly(connection, TOKEN_BYTES)
            known = [token for token in list(self._shared) if hmac.compare_digest(token, given)]
            if not known:
                raise LaneUnavailable("its token names no region")
            connection.sendall(_WELCOME)
            connection.settimeout(None)
            self._serve(connection, self._shared[known[0]])
        except ConnectionError:
            pass
        except Exception as error:
            log.warning("dropped a reader: %s", describe(error))
        finally:
            with self._lock:
                del self._threads[connection]
                connection.close()

    def close(self) -> None:
        """Returns once no thread touches what was shared."""
        self._closed = True
        shut_down(self._listening)
        self._acceptor.join()
        self._listening.close()
        with self._lock:
            threads = list(self._threads.values())
            for connection in self._threads:
                shut_down(connection)
        for thread in threads:
            thread.join()
        self._shared.clear()
