"""A lifeline over TCP tells a reader on another host that memory which it has mapped is withdrawn.

The reader's copier fails any copy after which the lifeline is readable. News takes time to cross a
network, so the owner waits until it has arrived. If the network is down, the reader's socket times
out, and the owner waits for longer than that. Both ends are the kernels' work, so a frozen reader
delays nothing.
"""

import contextlib
import socket
import time

from kvfabric.transports.lanes import tcp

SILENCE_S = 5
"""A reader's lifeline breaks once the owner's host has not answered for this long."""
_KEEPALIVE_S = 1
_TCP_FIN_WAIT1 = 4  # Our end is shut, and the other host has not acknowledged that.


def dial(address: tcp.TcpAddress, timeout: float) -> socket.socket:
    """Return the reader's end of a lifeline."""
    lifeline = tcp.dial(address, timeout)
    lifeline.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_S)
    lifeline.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
    lifeline.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_S)
    return lifeline


def serve(lifeline: socket.socket, _: object) -> None:
    """Hold the owner's end for a `Listener`. Return once no read of that reader can succeed."""
    tcp.tune(lifeline)
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    deadline = time.monotonic() + SILENCE_S + 2 * _KEEPALIVE_S
    while _state_of(lifeline) == _TCP_FIN_WAIT1 and time.monotonic() < deadline:
        time.sleep(0.002)


def _state_of(connection: socket.socket) -> int:
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]
