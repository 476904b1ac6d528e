"""ZeroMQ's context, and how the cluster's secret protects its sockets."""

import contextlib
import hmac
import threading

import zmq
from zmq.utils import z85

from kvfabric.base.secret import derive_key

_ZAP_ADDRESS = "inproc://zeromq.zap.01"
_starting = threading.Lock()


class Context(zmq.Context[zmq.Socket[bytes]]):
    """Owns ZeroMQ's I/O thread. Its `term` blocks until closed sockets have sent their queues."""

    _instance = None  # apart from that of an engine in this process, which may destroy its own
    _checks_clients = False

    def secure(self, socket: zmq.Socket[bytes], secret: str, *, listens: bool) -> None:
        """Encrypt a socket with CURVE. Each side then has to prove a key that the secret gives."""
        server_key = z85.encode(derive_key(secret, "zeromq"))
        client_key = z85.encode(derive_key(secret, "zeromq client"))
        if listens:
            self._start_checking_clients()
            socket.curve_server = True
            socket.curve_secretkey = server_key
            socket.zap_domain = zmq.curve_public(client_key)
        else:
            socket.curve_serverkey = zmq.curve_public(server_key)
            socket.curve_publickey = zmq.curve_public(client_key)
            socket.curve_secretkey = client_key

    def _start_checking_clients(self) -> None:
        with _starting:
            if not self._checks_clients:
                handler = self.socket(zmq.REP)
                handler.linger = 0
                handler.bind(_ZAP_ADDRESS)
                name = "kvfabric-zap"
                threading.Thread(
                    target=_check_clients, args=[handler], name=name, daemon=True
                ).start()
                self._checks_clients = True


def _check_clients(handler: zmq.Socket[bytes]) -> None:
    """Answer ZAP's requests, as in ZeroMQ's RFC 27. A socket's domain is the key that it admits."""
    with handler, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, number, domain, _, _, mechanism, *keys = handler.recv_multipart()
            is_member = mechanism == b"CURVE" and hmac.compare_digest(z85.encode(keys[0]), domain)
            status = b"200" if is_member else b"400"
            handler.send_multipart([version, number, status, b"", b"", b""])
