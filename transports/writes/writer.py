"""The side that writes. It turns addresses into offsets, and asks the peer to read them.

Each request has a deadline on the reader's own clock, which is no later than ours. So a reader
that was frozen or cut off reads nothing for a call that has given up on it.
"""

import contextlib
import enum
import itertools
import logging
import socket
import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

from numpy.typing import ArrayLike

from kvfabric.base.errors import (
    LaneUnavailable,
    ProtocolError,
    TransferError,
    TransferTimeout,
    UsageError,
    describe,
)
from kvfabric.base.sizes import GIB
from kvfabric.transports import _core
from kvfabric.transports.gpu.packing import is_scattered
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.sockets import check_connected
from kvfabric.transports.spans import MAX_SPANS, Spans, _column
from kvfabric.transports.writes.directory import Buffers, Directory
from kvfabric.transports.writes.handshake import VERSION, Address, Handshake, Hello, Welcome, token

log = logging.getLogger(__name__)

REQUEST_BYTES = GIB
"""A write is cut into requests of this size, and each has a deadline of its own."""
ATTEMPTS = 8
"""A write starts over, this often at most, if its channel is cut or a region changes under it."""
_DRIFT = 1e-3
"""Two clocks part by less than this share of the time. NTP slews each by half as much at most."""
_REDIAL_S = 0.05

Columns = tuple[ArrayLike, ArrayLike, ArrayLike]


class Verdict(enum.IntEnum):
    """How a request has ended. native/writes.h has the same values, with their meanings."""

    WRITTEN = 0
    NOT_WRITTEN = 1
    OUTDATED = 2
    SILENT = 3
    CUT = 4


class _Refused(TransferError):
    """The peer has gone, or will have none of our writes. Either way it reads nothing."""


class _Lead(NamedTuple):
    """The reader's clock was at least `ns` ahead of ours, at our time `when`."""

    ns: int
    when: int


@dataclass
class _Channel:
    """A connection to one peer, which one call at a time uses."""

    number: int
    socket: socket.socket
    native: "_core.WriteChannel"
    ours: Directory
    their_entries: bytes
    lead: _Lead | None = None
    is_cut: bool = False
    """If so, the reader may still be at work on its last request."""


class _Deadline:
    """A call's deadline, which moves on with each request that has ended in time."""

    def __init__(self, timeout: float) -> None:
        self.timeout_ns = int(timeout * 1e9)
        self.ns = time.monotonic_ns() + self.timeout_ns

    def seconds_left(self) -> float:
        return (self.ns - time.monotonic_ns()) / 1e9

    def renew(self) -> None:
        now = time.monotonic_ns()
        if now < self.ns:
            self.ns = now + self.timeout_ns

    def passed(self) -> TransferTimeout:
        return TransferTimeout(f"it did not answer within {self.timeout_ns / 1e9:g} s")


class Writer:
    """Keeps channels to peers, and makes calls on them. Any thread may use it."""

    def __init__(self, address: str, buffers: Buffers, verify: bool) -> None:
        self._address = address
        self._buffers = buffers
        self._verify = verify
        self._numbers = itertools.count()
        self._idle: dict[str, list[_Channel]] = {}
        self._logged: dict[str, set[str]] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self.totals: dict[str, tuple[int, int]] = {}
        """The bytes and nanoseconds of each route."""

    def write(self, peer: str, columns: Columns, timeout: float) -> None:
        """Do as `TransferEngine.write` says."""
        deadline = _Deadline(timeout)
        channel = self._take(peer)
        must_open = channel is None
        try:
            for attempts_left in reversed(range(ATTEMPTS + 1)):
                if channel is None or must_open or channel.ours is not self._buffers.directory:
                    old, channel, must_open = channel, None, True
                    channel = self._open_in_place_of(old, peer, deadline)
                if not attempts_left:
                    raise TransferError("its connection or its regions keep changing")
                if self._attempt(peer, channel, columns, deadline, is_new=must_open):
                    return
                must_open = True
        except TransferError as error:
            kind = TransferTimeout if isinstance(error, TransferTimeout) else TransferError
            raise kind(f"a write to {peer} failed: {error}") from None
        finally:
            if channel is not None:
                self._put_back(peer, channel)

    def _attempt(
        self, peer: str, channel: _Channel, columns: Columns, deadline: _Deadline, *, is_new: bool
    ) -> bool:
        """Return whether all has been written. If not, a new channel may do better."""
        try:
            tables = _locate(channel, columns)
        except LookupError as error:
            if is_new:
                raise UsageError(f"cannot write to {peer}: {error}") from None
            return False
        must_greet = not (tables and _knows_clock(channel, deadline))
        if must_greet and self._ask(channel, (0, 0, False), None, deadline) is None:
            return False
        for source, target, table in tables:
            for part in Spans._of_table(table).folded().slices(REQUEST_BYTES, _core.WRITE_ENTRIES):
                began = time.monotonic_ns()
                route = self._ask(channel, (source, target, is_scattered(part)), part, deadline)
                if route is None:
                    return False
                deadline.renew()
                self._count(peer, route, part.nbytes, time.monotonic_ns() - began)
        return True

    def _ask(
        self,
        channel: _Channel,
        link: tuple[int, int, bool],
        part: Spans | None,
        deadline: _Deadline,
    ) -> str | None:
        """Make one request, and return its route. None means that it needs a new channel."""
        now = time.monotonic_ns()
        if now >= deadline.ns:
            raise deadline.passed()
        known = channel.lead or _Lead(0, now)
        lead = known.ns - int((deadline.ns - known.when) * _DRIFT)
        table = None if part is None else part._table
        channel.is_cut = True
        verdict, text, lead = _core.write_ask(channel.native, link, table, deadline.ns, lead)
        if verdict == Verdict.CUT:
            return None
        if verdict == Verdict.SILENT:
            raise deadline.passed()
        channel.is_cut = False
        # An answer that has lain unread, as in a frozen process, makes the lead look too small.
        is_fresh = part is None or time.monotonic_ns() - now < deadline.timeout_ns / 4
        channel.lead = _Lead(lead, now) if is_fresh else None
        if verdict == Verdict.WRITTEN:
            return text
        if verdict == Verdict.OUTDATED or channel.ours is not self._buffers.directory:
            return None
        is_late = deadline.seconds_left() < deadline.timeout_ns / 1e10
        raise (TransferTimeout if is_late else TransferError)(f"its read ended: {text}")

    def _count(self, peer: str, route: str, moved: int, nanoseconds: int) -> None:
        with self._lock:
            before = self.totals.get(route, (0, 0))
            self.totals[route] = before[0] + moved, before[1] + nanoseconds
            logged = self._logged.setdefault(peer, set())
            if route not in logged:
                logged.add(route)
                log.info("kvfabric writes to %s over %s", peer, route)

    # ---- channels ----

    def _take(self, peer: str) -> _Channel | None:
        with self._lock:
            if self._is_closed:
                raise UsageError("the engine is closed")
            idle = self._idle.get(peer)
            return idle.pop() if idle else None

    def _put_back(self, peer: str, channel: _Channel) -> None:
        with self._lock:
            if channel.is_cut or self._is_closed:
                channel.socket.close()
            else:
                self._idle.setdefault(peer, []).append(channel)

    def _open_in_place_of(self, old: _Channel | None, peer: str, deadline: _Deadline) -> _Channel:
        """Even if this raises, the read of a channel that was cut has ended, or is out of time."""
        self._forget_the_dead()
        with old.socket if old else contextlib.nullcontext():
            while True:
                try:
                    return self._open(peer, old, deadline)
                except (OSError, ProtocolError) as error:
                    if deadline.seconds_left() <= 0:
                        raise deadline.passed() from None
                    if not (old and old.is_cut):
                        raise TransferError(describe(error)) from None
                time.sleep(_REDIAL_S)

    def _open(self, peer: str, old: _Channel | None, deadline: _Deadline) -> _Channel:
        host, port, _ = Address.parse(peer)
        port_with_token = tcp.TcpAddress(host, port, b"", hidden_token=token())
        try:
            connection = tcp.dial(port_with_token, max(deadline.seconds_left(), 1e-3))
        except ConnectionRefusedError:
            raise _Refused("it has gone") from None
        except LaneUnavailable:
            raise _Refused("it has another KVFABRIC_SECRET. Give both the same") from None
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(connection)
            talk, ours = Handshake(connection, serves=False), self._buffers.directory
            number, replaces = next(self._numbers), old.number if old else None
            regions = list(ours.regions)
            talk.send(Hello(VERSION, self._address, peer, number, replaces, regions, self._verify))
            welcome = talk.receive(Welcome)
            if welcome.refusal:
                raise _Refused(welcome.refusal)
            talk.send({each: ours.regions[each].region.descriptor for each in welcome.unknown})
            channel = _Channel(number, connection, talk.finish(), ours, welcome.entries)
            on_error.pop_all()
        return channel

    def _forget_the_dead(self) -> None:
        with self._lock:
            for peer, channels in list(self._idle.items()):
                for channel in list(channels):
                    try:
                        check_connected(channel.socket)
                    except ConnectionError:
                        channel.socket.close()
                        channels.remove(channel)
                        if not channels:
                            del self._idle[peer]
                            self._logged.pop(peer, None)

    def close(self) -> None:
        """Close the idle channels now, and the others when their calls return."""
        with self._lock:
            self._is_closed = True
            for channel in itertools.chain.from_iterable(self._idle.values()):
                channel.socket.close()
            self._idle.clear()


def _knows_clock(channel: _Channel, deadline: _Deadline) -> bool:
    """Tell whether allowing for drift would take only a small part of the call's time."""
    lead = channel.lead
    return lead is not None and (deadline.ns - lead.when) * _DRIFT < deadline.timeout_ns / 20


def _locate(channel: _Channel, columns: Columns) -> list[tuple[int, int, "_core.Measured"]]:
    """The C core reads a list's numbers several times faster than NumPy would."""
    sources, targets, lengths = (x if isinstance(x, list) else _column(x) for x in columns)
    count = len(lengths)
    if not len(sources) == len(targets) == count <= MAX_SPANS:
        raise UsageError(
            f"a write takes as many sources, targets and lengths, and at most {MAX_SPANS}, "
            f"not {len(sources)}, {len(targets)} and {count}"
        )
    ours, theirs = channel.ours.entries, channel.their_entries
    try:
        return _core.locate(ours, theirs, sources, targets, lengths, count)
    except (TypeError, OverflowError, ValueError) as error:
        raise UsageError(f"bad addresses or lengths: {error}") from None
