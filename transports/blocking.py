"""Builds asynchronous reads in Python, for transports whose own calls block."""

import os
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from kvfabric.base.errors import TransferError, TransferTimeout, describe
from kvfabric.base.sizes import MIB
from kvfabric.transports.interface import Fault, Link, Transfer
from kvfabric.transports.memory import Memory
from kvfabric.transports.spans import Spans

CANCELLED: Fault = ("cancelled", "the read was cancelled")
CLOSED: Fault = ("cancelled", "the connection was closed")
LATE: Fault = ("timeout", "the peer did not deliver before the deadline")


def fault_of(error: Exception) -> Fault:
    """Convert an exception into the fault that a transfer reports."""
    if isinstance(error, TimeoutError | TransferTimeout):
        return LATE
    return "failed", describe(error)


def read_and_wait(link: Link, spans: Spans, into: Memory, timeout: float) -> Fault | None:
    """Make one read and block until it ends. Return its fault, or None if it succeeded."""
    transfer = link.read(spans, into, timeout)
    transfer.wait()
    return transfer.fault()


def read_through(link: Link, spans: Spans, into: Memory, timeout: float) -> None:
    """Make one blocking read, and raise if it fails. A link that wraps another link uses this."""
    fault = read_and_wait(link, spans, into, timeout)
    if fault is None:
        return
    outcome, reason = fault
    if outcome == "timeout":
        raise TimeoutError
    raise TransferError(reason)


class Pending:
    """A `Pending` is a `Transfer` whose work is done in Python.

    The thread that does the work calls `finish`. Any thread may wait for it or cancel it.
    """

    def __init__(self, timeout: float) -> None:
        self.deadline = time.monotonic() + timeout
        self.cancelled = False
        self._fault: Fault | None = None
        self._finished = threading.Event()
        self._lock = threading.Lock()
        self._descriptor: int | None = None

    def reason_to_stop(self) -> Fault | None:
        """Return a fault if the read has been cancelled or has passed its deadline."""
        if self.cancelled:
            return CANCELLED
        return LATE if time.monotonic() > self.deadline else None

    def time_left(self) -> float:
        """Return the seconds until the deadline, but at least a millisecond."""
        return max(self.deadline - time.monotonic(), 1e-3)

    def finish(self, fault: Fault | None) -> None:
        """End the transfer and wake its waiters. A fault of None means success."""
        with self._lock:
            self._fault = fault
            self._finished.set()
            if self._descriptor is not None:
                os.eventfd_write(self._descriptor, 1)

    def done(self) -> bool:
        return self._finished.is_set()

    def wait(self) -> None:
        self._finished.wait()

    def cancel(self) -> None:
        self.cancelled = True

    def fileno(self) -> int:
        with self._lock:
            if self._descriptor is None:
                self._descriptor = os.eventfd(self.done())
            return self._descriptor

    def fault(self) -> Fault | None:
        return self._fault

    def __del__(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


class BlockingLink(Link):
    """Makes a link of one blocking method, `copy`, and adds deadlines, cancelling and fair turns.

    Any thread may start a read. The link cuts it into slices, and copies them one by one on its own
    thread. Concurrent reads take turns slice by slice, so a small read does not wait for a huge
    one. After one slice has failed, every later read fails too.
    """

    slice_bytes = 4 * MIB
    slice_spans = 4096

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kvfabric-read")
        self._broken: Fault | None = None

    @abstractmethod
    def copy(self, spans: Spans, into: Memory, timeout: float) -> None:
        """Copy one slice, or raise. Raise TimeoutError if time runs out.

        Nothing may write to `into` after this method has returned or raised. Once it has raised, it
        is not called again.
        """

    def interrupt(self) -> None:
        """Make a copy in progress give up early. `close` calls this hook from another thread."""

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        pending = Pending(timeout)
        self._queue_next(pending, spans.slices(self.slice_bytes, self.slice_spans), into)
        return pending

    def _queue_next(self, pending: Pending, slices: Iterator[Spans], into: Memory) -> None:
        """Put the read's next slice at the back of the queue, or finish the read."""

        def take_turn(part: Spans) -> None:
            fault = self._broken or pending.reason_to_stop()
            if fault:
                pending.finish(fault)
                return
            try:
                self.copy(part, into, pending.time_left())
            except Exception as error:
                self._broken = self._broken or fault_of(error)
                pending.finish(self._broken)
                return
            self._queue_next(pending, slices, into)

        part = next(slices, None)
        if part is None:
            pending.finish(None)
            return
        try:
            self._thread.submit(take_turn, part)
        except RuntimeError:  # The executor has been shut down.
            pending.finish(CLOSED)

    def close(self) -> None:
        self._broken = self._broken or CLOSED
        self.interrupt()
        self._thread.shutdown()
