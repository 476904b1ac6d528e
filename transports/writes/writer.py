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
from kvfabric.transports import _core
from kvfabric.transports.gpu.packing import is_scattered
from kvfabric.transports.lanes import tcp
from kvfabric.transports.lanes.sockets import check_connected
from kvfabric.transports.spans import MAX_SPANS, Spans, _column
from kvfabric.transports.writes.directory import Buffers, Directory
from kvfabric.transports.writes.handshake import VERSION, Address, Handshake, Hello, Welcome, token

log = logging.getLogger(__name__)

MOST_CUTS = 4
"""A write starts over if its channel is cut, but only this often."""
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


@dataclass(eq=False)
class _Call:
    """One write. Its times are nanoseconds on our clock."""

    peer: str
    columns: Columns
    timeout: int
    deadline: int
    source: int | None = None
    """The region of ours that the peer may be reading for it."""
    has_begun: bool = False

    def seconds_left(self) -> float:
        return (self.deadline - time.monotonic_ns()) / 1e9

    def timed_out(self) -> TransferTimeout:
        return TransferTimeout(f"it did not answer within {self.timeout / 1e9:g} s")


class Writer:
    """Keeps channels to peers, and makes calls on them. Any thread may use it."""

    def __init__(self, address: str, buffers: Buffers, verify: bool) -> None:
        self._address = address
        self._buffers = buffers
        self._verify = verify
        self._numbers = itertools.count()
        self._idle: dict[str, list[_Channel]] = {}
        self._logged: dict[str, set[str]] = {}
        self._calls: set[_Call] = set()
        self._lock = threading.Condition()
        self._is_closed = False
        self.totals: dict[str, tuple[int, int]] = {}
        """The bytes and nanoseconds of each route."""

    def write(self, peer: str, columns: Columns, timeout: float) -> None:
        """Do as `TransferEngine.write` says."""
        timeout_ns = int(timeout * 1e9)
        call = _Call(peer, columns, timeout_ns, time.monotonic_ns() + timeout_ns)
        channel = self._begin(call)
        must_open, cuts = False, 0
        try:
            while True:
                if channel is None or must_open or channel.ours is not self._buffers.directory:
                    old, channel, must_open = channel, None, True
                    cuts += bool(old and old.is_cut)
                    channel = self._open_in_place_of(old, call)
                    self._may_read(call, None)
                if cuts > MOST_CUTS:
                    raise TransferError("its connection keeps breaking")
                if self._attempt(call, channel, is_new=must_open):
                    return
                must_open = True
        except TransferError as error:
            kind = TransferTimeout if isinstance(error, TransferTimeout) else TransferError
            raise kind(f"a write to {peer} failed: {error}") from None
        finally:
            self._end(call, channel)

    def _attempt(self, call: _Call, channel: _Channel, *, is_new: bool) -> bool:
        """Return whether all has been written. If not, a new channel may do better."""
        try:
            tables = _locate(channel, call.columns)
        except LookupError as error:
            if not is_new:
                return False
            if call.has_begun:
                raise TransferError(f"a buffer was withdrawn under it, and {error}") from None
            raise UsageError(f"cannot write to {call.peer}: {error}") from None
        must_greet = not (tables and _knows_clock(channel, call))
        if must_greet and self._ask(call, channel, (0, 0, False), None) is None:
            return False
        for source, target, table in tables:
            spans = Spans._of_table(table).folded()
            for part in spans.slices(spans.nbytes, _core.WRITE_ENTRIES):
                if not self._may_read(call, source):
                    return False
                began = time.monotonic_ns()
                route = self._ask(call, channel, (source, target, is_scattered(part)), part)
                if route is None:
                    return False
                self._count(call.peer, route, part.nbytes, time.monotonic_ns() - began)
        return True

    def _ask(
        self, call: _Call, channel: _Channel, link: tuple[int, int, bool], part: Spans | None
    ) -> str | None:
        """Make one request, and return its route. None means that it needs a new channel."""
        now = time.monotonic_ns()
        if now >= call.deadline:
            raise call.timed_out()
        known = channel.lead or _Lead(0, now)
        lead = known.ns - int((call.deadline - known.when) * _DRIFT)
        table = None if part is None else part._table
        channel.is_cut = True
        verdict, text, lead = _core.write_ask(channel.native, link, table, call.deadline, lead)
        call.has_begun |= part is not None
        if verdict == Verdict.CUT:
            return None
        if verdict == Verdict.SILENT:
            raise call.timed_out()
        channel.is_cut = False
        # An answer that has lain unread, as in a frozen process, makes the lead look too small.
        is_fresh = part is None or time.monotonic_ns() - now < call.timeout / 4
        channel.lead = _Lead(lead, now) if is_fresh else None
        if verdict == Verdict.WRITTEN:
            return text
        if verdict == Verdict.OUTDATED or channel.ours is not self._buffers.directory:
            return None
        is_late = call.deadline - time.monotonic_ns() < call.timeout / 10
        raise (TransferTimeout if is_late else TransferError)(f"its read ended: {text}")

    def _count(self, peer: str, route: str, moved: int, nanoseconds: int) -> None:
        with self._lock:
            before = self.totals.get(route, (0, 0))
            self.totals[route] = before[0] + moved, before[1] + nanoseconds
            logged = self._logged.setdefault(peer, set())
            if route not in logged:
                logged.add(route)
                log.info("kvfabric writes to %s over %s", peer, route)

    # ---- calls under way ----

    def _begin(self, call: _Call) -> _Channel | None:
        with self._lock:
            if self._is_closed:
                raise UsageError("the engine is closed")
            self._calls.add(call)
            idle = self._idle.get(call.peer)
            return idle.pop() if idle else None

    def _may_read(self, call: _Call, source: int | None) -> bool:
        """Note which region the peer reads next. Return False if that has been withdrawn."""
        with self._lock:
            is_open = source in self._buffers.directory.regions
            call.source = source if is_open else None
            self._lock.notify_all()
            return is_open

    def _end(self, call: _Call, channel: _Channel | None) -> None:
        with self._lock:
            self._calls.remove(call)
            self._lock.notify_all()
            if channel and (channel.is_cut or self._is_closed):
                channel.socket.close()
            elif channel:
                self._idle.setdefault(call.peer, []).append(channel)

    def wait_for_readers(self) -> None:
        """Return once no peer reads a region that has been withdrawn."""

        def are_done() -> bool:
            regions = self._buffers.directory.regions
            return all(call.source is None or call.source in regions for call in self._calls)

        with self._lock:
            self._lock.wait_for(are_done)

    # ---- channels ----

    def _open_in_place_of(self, old: _Channel | None, call: _Call) -> _Channel:
        """Even if this raises, the read of a channel that was cut has ended, or is out of time."""
        self._forget_the_dead()
        may_read = bool(old and old.is_cut)
        grace_s = _core.WRITE_GRACE_NS / 1e9 if may_read else 0
        with old.socket if old else contextlib.nullcontext():
            while (seconds := call.seconds_left() + grace_s) > 0:
                try:
                    return self._open(call.peer, old, seconds)
                except TimeoutError:
                    pass
                except (OSError, ProtocolError, LaneUnavailable) as error:
                    if not may_read:
                        raise TransferError(describe(error)) from None
                    time.sleep(_REDIAL_S)
        raise call.timed_out()

    def _open(self, peer: str, old: _Channel | None, seconds: float) -> _Channel:
        host, port, _ = Address.parse(peer)
        port_with_token = tcp.TcpAddress(host, port, b"", hidden_token=token())
        try:
            connection = tcp.dial(port_with_token, seconds)
        except ConnectionRefusedError:
            raise TransferError("it has gone") from None
        except LaneUnavailable:
            raise LaneUnavailable("it refuses us. Give both the same KVFABRIC_SECRET") from None
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(connection)
            talk, ours = Handshake(connection, serves=False), self._buffers.directory
            number, replaces = next(self._numbers), old.number if old else None
            regions = list(ours.regions)
            talk.send(Hello(VERSION, self._address, peer, number, replaces, regions, self._verify))
            welcome = talk.receive(Welcome)
            if welcome.refusal:
                raise TransferError(welcome.refusal)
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


def _knows_clock(channel: _Channel, call: _Call) -> bool:
    """Tell whether allowing for drift would take only a small part of the call's time."""
    lead = channel.lead
    return lead is not None and (call.deadline - lead.when) * _DRIFT < call.timeout / 20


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
