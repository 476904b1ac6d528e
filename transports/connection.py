"""Runs reads from one peer region, and retries a read whose lane breaks."""

import asyncio
import contextlib
import logging
import select
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Self

from kvfabric.base.errors import (
    KVFabricError,
    TransferCancelled,
    TransferError,
    TransferTimeout,
    UsageError,
    describe,
)
from kvfabric.transports import _core
from kvfabric.transports.blocking import Pending
from kvfabric.transports.events import DeferredRead, EventWaiter, Fence, fence_for
from kvfabric.transports.interface import Fault, Link, Transfer
from kvfabric.transports.memory import Memory
from kvfabric.transports.registry import Route
from kvfabric.transports.spans import Spans

log = logging.getLogger(__name__)

_ERRORS = {"cancelled": TransferCancelled, "timeout": TransferTimeout, "failed": TransferError}
_LONGEST_POLL_S = 3600.0
FIRST_BACKOFF_S = 1.0
LONGEST_BACKOFF_S = 60.0
"""A lane that should have worked is probed again after times that double between these two."""


class Opened(NamedTuple):
    """Describes a link that has passed its probe read."""

    route: Route
    link: Link
    skipped: list[str]
    """Each entry names a faster route that should have worked, and says why it did not."""
    staged: bool
    name: str = ""
    """Names the route, and the way in which it is used."""


class Connection:
    """A connection reads from one region of a peer into one region of ours.

    `Endpoint.connect` makes it. Any thread may use it, and concurrent reads share the link fairly.
    """

    def __init__(
        self,
        open_link: Callable[[float, Opened | None], Opened],
        remote_size: int,
        into: Memory,
        timeout: float,
        siblings: set["Connection"],
        waiter: EventWaiter,
        open_faster: Callable[[Opened], Opened | None] = lambda current: None,
    ) -> None:
        self._open_link = open_link
        self._open_faster = open_faster
        self._remote_size = remote_size
        self._into = into
        self._connect_timeout = timeout
        self._siblings = siblings  # These are all the open connections of the endpoint.
        self._waiter = waiter
        self._reopening = threading.Lock()
        self._probing = threading.Lock()
        self._closed = threading.Event()
        self._current = open_link(timeout, None)
        self._broken: Opened | None = None
        self._backoff_s = FIRST_BACKOFF_S
        self._next_probe = time.monotonic() + FIRST_BACKOFF_S
        self._latest_deadline = 0.0
        self._retired: list[Link] = []
        """A faster link has replaced these, and their last reads may still run."""
        siblings.add(self)

    @property
    def transport(self) -> str:
        """The name of the transport in use, such as `ucx`."""
        return self._current.route.transport

    @property
    def lane(self) -> str:
        """The name of the lane in use, such as `rdma`."""
        return self._current.route.lane

    @property
    def staged(self) -> bool:
        """Whether GPU memory is reached through pinned host memory."""
        return self._current.staged

    @property
    def fallbacks(self) -> list[str]:
        """Lists each faster lane that should have worked, and why it did not."""
        return list(self._current.skipped)

    def read(self, spans: Spans, *, timeout: float = 30.0, after: Any = None) -> "Read":
        """Start copying the spans, which must not overlap in our region.

        Nothing is copied until the event `after` has completed. Without an event, a read into GPU
        memory waits for the work that this thread has queued on its current streams.
        """
        if spans._remote_end > self._remote_size:
            raise _out_of_range("the peer's", spans._remote_end, self._remote_size)
        if spans._local_end > self._into.size:
            raise _out_of_range("our", spans._local_end, self._into.size)
        if self._closed.is_set():
            raise UsageError("the connection is closed")
        if not timeout > 0:
            raise UsageError(f"the timeout must be positive, not {timeout}")
        if self._current.skipped and time.monotonic() > self._next_probe:
            self._start_probe()
        gpu = self._into.gpu
        fence = None if after is None and gpu is None else fence_for(after, gpu)
        return Read(self, spans, timeout, fence)

    def _lend(self, broken: Opened | None, timeout: float) -> Opened:
        """Return the link to a caller that reads from it directly, and has found `broken` so.

        Each of its reads has at most `timeout` seconds. If the link has `skipped` a lane, the
        caller must ask again after `FIRST_BACKOFF_S`, so that a faster one can take over.
        """
        if broken is not None:
            self._reopen(broken, timeout)
        now = time.monotonic()
        self._latest_deadline = max(self._latest_deadline, now + FIRST_BACKOFF_S + timeout)
        if self._current.skipped and now > self._next_probe:
            self._start_probe()
        return self._current

    def _reopen(self, broken: Opened, timeout: float) -> Opened:
        """Replace a broken link, unless another read has replaced it already."""
        with self._reopening:
            if self._closed.is_set():
                raise TransferCancelled("the connection was closed")
            if self._current is broken:
                broken.link.close()
                self._current = self._open_link(min(timeout, self._connect_timeout), broken)
                log.warning("%s broke; reconnected over %s", broken.route, self._current.route)
                now = time.monotonic()
                if now > self._next_probe + LONGEST_BACKOFF_S:  # It has not broken lately.
                    self._backoff_s = FIRST_BACKOFF_S
                self._next_probe = now + self._backoff_s
            return self._current

    def _start_probe(self) -> None:
        """Look for a faster lane on a new thread, while the reads go on over this one."""
        if self._probing.acquire(blocking=False):
            threading.Thread(target=self._probe, name="kvfabric-probe", daemon=True).start()

    def _probe(self) -> None:
        slower = self._current
        try:
            # The endpoint may close at any time.
            with contextlib.suppress(KVFabricError):
                faster = None if self._closed.is_set() else self._open_faster(slower)
                if faster is not None:
                    self._switch(slower, faster)
        finally:
            self._backoff_s = min(2 * self._backoff_s, LONGEST_BACKOFF_S)
            self._next_probe = time.monotonic() + self._backoff_s
            self._probing.release()

    def _switch(self, slower: Opened, faster: Opened) -> None:
        with self._reopening:
            if self._closed.is_set() or self._current is not slower:
                faster.link.close()
                return
            self._current = faster
            self._retired.append(slower.link)
        log.warning("%s works again, and takes over from %s", faster.route, slower.route)
        time_left = min(self._latest_deadline - time.monotonic(), threading.TIMEOUT_MAX)
        name = "kvfabric-retire"
        threading.Thread(
            target=self._retire, args=[slower, time_left], name=name, daemon=True
        ).start()

    def _retire(self, slower: Opened, seconds: float) -> None:
        """Close a link once the deadlines of its reads have passed."""
        self._closed.wait(seconds)
        with self._reopening:
            slower.link.close()
            self._retired.remove(slower.link)

    def close(self) -> None:
        """End this connection's reads, and return once none of them can write."""
        self._closed.set()
        self._waiter.abandon(self)
        with self._reopening:
            for link in (self._current.link, *self._retired):
                link.close()
        self._siblings.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Read:
    """A `Read` is a copy in progress. Until it is done, it may write to its destination.

    If its lane breaks, the read is made once more, on the best lane that still works. The retry
    starts from `done`, so one thread at a time may poll or wait. Any thread may cancel.
    """

    __slots__ = (
        "_connection",
        "_deadline",
        "_may_retry",
        "_opened",
        "_retried",
        "_spans",
        "_transfer",
    )

    def __init__(
        self, connection: Connection, spans: Spans, timeout: float, fence: Fence | None
    ) -> None:
        self._connection = connection
        self._spans = spans
        self._deadline = time.monotonic() + timeout
        if self._deadline > connection._latest_deadline:
            connection._latest_deadline = self._deadline
        self._opened = connection._current
        self._may_retry = True
        self._retried = False
        self._transfer: Transfer
        if fence is None:
            self._start()
        else:
            deferred = DeferredRead(connection._waiter, fence, timeout)
            self._transfer = deferred
            connection._waiter.add(deferred, connection, self._start)

    def _start(self) -> None:
        """Issue the read and set `_transfer`. The event waiter's thread starts a deferred read."""
        connection = self._connection
        self._opened = connection._current
        if self._opened is connection._broken:
            self._retry("the link had broken")
        else:
            time_left = self._deadline - time.monotonic()
            self._transfer = self._opened.link.read(self._spans, connection._into, time_left)

    @property
    def transport(self) -> str:
        """The name of the transport that carries the read."""
        return self._opened.route.transport

    @property
    def lane(self) -> str:
        """The name of the lane that carries the read."""
        return self._opened.route.lane

    @property
    def retried(self) -> bool:
        """Whether the first lane broke and the read was made again."""
        return self._retried

    def done(self) -> bool:
        """Tell whether the read has ended, in success or failure. `wait` then says which."""
        transfer = self._transfer
        # A deferred read that has just started has put a new transfer in place of this one.
        if not transfer.done() or transfer is not self._transfer:
            return False
        fault = transfer.fault()
        # Another read that has found the link broken closes it, which cancels this one.
        is_wanted = self._may_retry and not self._connection._closed.is_set()
        if (
            fault
            and (fault[0] != "cancelled" or is_wanted)
            and not isinstance(transfer, DeferredRead)
        ):
            self._connection._broken = self._opened
            if self._may_retry and time.monotonic() < self._deadline:
                self._retry(fault[1])
                return False
        return True

    def cancel(self) -> None:
        """Stop issuing copies. Those in flight cannot be recalled, so still wait for the read."""
        self._may_retry = False
        transfer = self._transfer
        transfer.cancel()
        if transfer is not self._transfer:  # The read was deferred, and has just started.
            self._transfer.cancel()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the read is done. Raise TransferError unless every byte arrived.

        If `timeout` seconds pass first, this raises TransferTimeout, but the read goes on and may
        still write. Wait again, or cancel the read and then wait.
        """
        if timeout is None:
            while not self.done():
                self._transfer.wait()
        else:
            self._wait_at_most(timeout)
        fault = self._transfer.fault()
        if fault:
            outcome, reason = fault
            raise _ERRORS[outcome](f"a read over {self._opened.route} ended: {reason}")

    def _wait_at_most(self, timeout: float) -> None:
        if not timeout >= 0:
            raise UsageError(f"the timeout must not be negative, as {timeout} is")
        until = time.monotonic() + timeout
        while not self.done():
            time_left = until - time.monotonic()
            if time_left <= 0:
                raise TransferTimeout(
                    f"a read over {self._opened.route} is still under way after {timeout:g} s"
                )
            _wait_for(self._transfer, min(time_left, _LONGEST_POLL_S))

    def __await__(self) -> Generator[Any, None, None]:
        """Wait without blocking the event loop.

        Cancelling the task cancels the read. The task sees CancelledError only once the read is
        done.
        """
        return self._finish().__await__()

    async def _finish(self) -> None:
        interruption: asyncio.CancelledError | None = None
        while not self.done():
            try:
                await _readable(self._transfer)
            except asyncio.CancelledError as error:
                interruption = error
                self.cancel()
        if interruption:
            raise interruption
        self.wait()

    def _retry(self, cause: str) -> None:
        """Reconnect and read again on a new thread, because connecting blocks."""
        self._may_retry = False
        self._retried = True
        pending = Pending(self._deadline - time.monotonic())
        self._transfer = pending

        def run() -> None:
            try:
                pending.finish(self._read_again(pending))
            except Exception as error:
                pending.finish(("failed", f"{cause}. Since then, {describe(error)}"))

        threading.Thread(target=run, name="kvfabric-reconnect", daemon=True).start()

    def _read_again(self, pending: Pending) -> Fault | None:
        self._opened = self._connection._reopen(self._opened, pending.time_left())
        fault = pending.reason_to_stop()
        if fault:
            return fault
        again = self._opened.link.read(self._spans, self._connection._into, pending.time_left())
        while not again.done():
            _wait_for(again, 0.02)
            if pending.cancelled:
                again.cancel()
        return again.fault()


def _out_of_range(side: str, end: int, size: int) -> UsageError:
    return UsageError(f"a span ends at byte {end}, but {side} region has only {size}")


def _wait_for(transfer: Transfer, seconds: float) -> None:
    if isinstance(transfer, _core.Transfer):
        transfer.wait(seconds)  # A native transfer can wait without opening a file descriptor.
        return
    finished = select.poll()
    finished.register(transfer.fileno(), select.POLLIN)
    finished.poll(seconds * 1e3)


async def _readable(transfer: Transfer) -> None:
    descriptor = transfer.fileno()
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
