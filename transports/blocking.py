"""Transfers written in Python, for transports whose own calls block."""

import os
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import TransferError, TransferTimeout, describe
from kvfabric.base.sizes import MIB
from kvfabric.transports.interface import Fault, Link, Transfer
from kvfabric.transports.memory import Memory
from kvfabric.transports.slices import cut
from kvfabric.transports.spans import Spans

CANCELLED: Fault = ("cancelled", "the read was cancelled")
CLOSED: Fault = ("cancelled", "the connection was closed")
LATE: Fault = ("timeout", "the peer did not deliver before the deadline")


def fault_of(error: Exception) -> Fault:
    if isinstance(error, TimeoutError | TransferTimeout):
        return LATE
    return "failed", describe(error)


def read_and_wait(link: Link, spans: Spans, into: Memory, timeout: float) -> Fault | None:
    transfer = link.read(spans, into, timeout)
    transfer.wait()
    return transfer.fault()


def read_through(link: Link, spans: Spans, into: Memory, timeout: float) -> None:
    """Makes one blocking read, for a link that is built on another."""
    fault = read_and_wait(link, spans, into, timeout)
    if fault:
        raise TimeoutError if fault[0] == "timeout" else TransferError(fault[1])


class Pending:
    """A `Transfer` that some thread will `finish`."""

    def __init__(self, timeout: float) -> None:
        self.deadline = time.monotonic() + timeout
        self.cancelled = False
        self._fault: Fault | None = None
        self._finished = threading.Event()
        self._lock = threading.Lock()
        self._descriptor: int | None = None

    def reason_to_stop(self) -> Fault | None:
        if self.cancelled:
            return CANCELLED
        return LATE if time.monotonic() > self.deadline else None

    def time_left(self) -> float:
        return max(self.deadline - time.monotonic(), 1e-3)

    def finish(self, fault: Fault | None) -> None:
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


class SlicedLink(Link):
    """A link whose reads take turns on one thread, slice by slice."""

    slice_bytes = 4 * MIB
    slice_spans = 4096

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kvfabric-read")
        self._broken: Fault | None = None

    @abstractmethod
    def _copy_slice(self, piece: Spans, into: Memory, timeout: float) -> None:
        """Does for one slice what `BlockingLink.copy` does for its rows."""

    def interrupt(self) -> None:
        """Called by `close`, from another thread. Override it to make a copy give up early."""

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        pending = Pending(timeout)
        self._queue_next(pending, cut(spans, self.slice_bytes, self.slice_spans), into)
        return pending

    def _queue_next(self, pending: Pending, slices: Iterator[Spans], into: Memory) -> None:
        def take_turn(piece: Spans) -> None:
            if fault := self._broken or pending.reason_to_stop():
                return pending.finish(fault)
            try:
                self._copy_slice(piece, into, pending.time_left())
            except Exception as error:
                self._broken = self._broken or fault_of(error)
                return pending.finish(self._broken)
            self._queue_next(pending, slices, into)

        piece = next(slices, None)
        if piece is None:
            return pending.finish(None)
        try:
            self._thread.submit(take_turn, piece)
        except RuntimeError:
            pending.finish(CLOSED)

    def close(self) -> None:
        self._broken = self._broken or CLOSED
        self.interrupt()
        self._thread.shutdown()


class BlockingLink(SlicedLink):
    """A link made from one blocking method. Reads take turns on a thread, slice by slice."""

    @abstractmethod
    def copy(self, rows: NDArray[np.int64], into: Memory, timeout: float) -> None:
        """Copies each (remote, local, length) row, or raises: TimeoutError when time runs out.

        Nothing may write after it has returned or raised. Once it raises, it is not called again.
        """

    def _copy_slice(self, piece: Spans, into: Memory, timeout: float) -> None:
        self.copy(piece.rows(), into, timeout)
