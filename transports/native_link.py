"""A link whose reads run in the C core."""

import os
from collections.abc import Callable, Sequence
from socket import socket

from kvfabric.transports import _core
from kvfabric.transports.interface import Link, Transfer
from kvfabric.transports.memory import Memory
from kvfabric.transports.spans import Spans


def reader_threads() -> int:
    """Beyond eight threads a copy is bound by memory, not by cores."""
    return min(len(os.sched_getaffinity(0)), 8)


class NativeLink(Link):
    def __init__(
        self,
        reader: "_core.Reader",
        sockets: Sequence[socket] = (),
        on_closed: Callable[[], None] = lambda: None,
    ) -> None:
        self._reader = reader
        self._sockets, self._on_closed = sockets, on_closed

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        return _core.read(self._reader, spans._table, into.address, 0, timeout)

    def close(self) -> None:
        _core.close_reader(self._reader)
        for connection in self._sockets:
            connection.close()
        self._on_closed()
