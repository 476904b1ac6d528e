"""The links in this module run their reads in the C core, without the GIL."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable, Iterable

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import MIB
from kvfabric.transports import _core
from kvfabric.transports.blocking import fault_of, read_and_wait
from kvfabric.transports.interface import Fault, Link, Transfer
from kvfabric.transports.lanes.encrypted import Sealing
from kvfabric.transports.lanes.sockets import shut_down
from kvfabric.transports.memory import Memory, Place, memory_map
from kvfabric.transports.spans import Spans


def file_of(connection: socket.socket | None) -> int:
    """Return a socket's file descriptor, or what tells the C core that there is no such socket."""
    return -1 if connection is None else connection.fileno()


def reader_threads() -> int:
    """Return how many threads a link copies with. Beyond eight, memory is the bottleneck."""
    return min(len(os.sched_getaffinity(0)), 8)


class _LifelineWatch:
    """Calls `on_cut`, on a thread of its own, once either side has ended a lifeline."""

    def __init__(self, lifeline: socket.socket, on_cut: Callable[[], None]) -> None:
        self._socket = socket.socket(fileno=os.dup(lifeline.fileno()))
        self._lock = threading.Lock()
        name = "kvfabric-lifeline"
        self._thread = threading.Thread(target=self._run, args=[on_cut], name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def _run(self, on_cut: Callable[[], None]) -> None:
        cut = select.poll()
        cut.register(self._socket, select.POLLIN)
        cut.poll()
        with self._lock:
            self._socket.close()
        on_cut()

    def stop(self) -> None:
        with self._lock:
            shut_down(self._socket)
        if threading.current_thread() is not self._thread:
            self._thread.join()


class NativeLink(Link):
    """A native link wraps a reader of the C core, which has threads of its own.

    Any thread may use the link. It takes over `resources`, such as sockets and mappings, and frees
    them once the reader has stopped. It closes itself as soon as the peer cuts its `lifeline`,
    because a mapping keeps the peer's memory allocated even while nothing is read.
    """

    def __init__(
        self,
        reader: "_core.Reader",
        resources: contextlib.ExitStack | None = None,
        lifeline: socket.socket | None = None,
    ) -> None:
        self.reader = reader
        self._closing = threading.Lock()
        self._watch = None if lifeline is None else _LifelineWatch(lifeline, self.close)
        self._resources = resources.pop_all() if resources else contextlib.ExitStack()
        if self._watch is not None:
            self._watch.start()

    def destination(self, into: Memory) -> "_core.MemoryMap":
        """Return the map through which this link's reader writes to that memory."""
        return into._map

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        return _core.read(self.reader, spans._table, self.destination(into), timeout)

    def close(self) -> None:
        with self._closing:  # No caller may return while another is still unmapping.
            _core.close_reader(self.reader)
            self._resources.close()
        if self._watch is not None:
            self._watch.stop()


class MemoryLink(NativeLink):
    """Copies on several threads from host memory that is mapped here, or else lies in `pid`."""

    def __init__(
        self,
        source: Iterable[Place],
        resources: contextlib.ExitStack | None = None,
        lifeline: socket.socket | None = None,
        *,
        pid: int = 0,
    ) -> None:
        reader = _core.shm_reader(memory_map(source), pid, file_of(lifeline), reader_threads())
        super().__init__(reader, resources, lifeline)


class StreamLink(NativeLink):
    """Reads over 2 to 64 blocking stream sockets, at whose other ends `serve_stream` runs.

    Small reads have one socket to themselves, and the others share each large read.
    """

    def __init__(
        self,
        streams: list[socket.socket],
        resources: contextlib.ExitStack | None = None,
        *,
        slice_bytes: int = 4 * MIB,
        sealing: Sealing | None = None,
    ) -> None:
        super().__init__(_core.stream_reader(streams, slice_bytes, sealing), resources)


def serve_stream(stream: socket.socket, memory: Memory, *, sealing: Sealing | None = None) -> None:
    """Answer a `StreamLink`'s requests for host memory, without the GIL, until the socket ends."""
    if memory.gpu is not None:
        raise UsageError("serve_stream takes host memory")
    _core.stream_serve(stream.fileno(), memory._map, sealing)


class _PythonLinkAdapter(NativeLink):
    """Lets the C core's threads read through a link that is written in Python."""

    def __init__(self, link: Link) -> None:
        destinations: dict[int, Memory] = {}

        def move(table: "_core.Measured", destination: int, timeout: float) -> Fault | None:
            try:
                spans = Spans._of_table(table)
                return read_and_wait(link, spans, destinations[destination], max(timeout, 1e-3))
            except Exception as error:
                return fault_of(error)

        super().__init__(_core.callback_reader(move))
        self._link = link
        self._destinations = destinations

    def destination(self, into: Memory) -> "_core.MemoryMap":
        self._destinations[_core.memory_id(into._map)] = into
        return into._map

    def close(self) -> None:
        self._link.close()  # Close it first, because the reader's threads may be waiting for it.
        super().close()


def as_native(link: Link) -> NativeLink:
    """Return the link in a form that other readers of the C core can build on."""
    return link if isinstance(link, NativeLink) else _PythonLinkAdapter(link)
