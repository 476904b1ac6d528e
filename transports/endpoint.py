"""A process's door to the transports: it registers memory and finds the best way to a peer's."""

import atexit
import logging
import threading
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from kvfabric.base.errors import (
    LaneNotApplicable,
    LaneUnavailable,
    TransferError,
    UsageError,
    describe,
)
from kvfabric.base.net import LOOPBACK, reachable_address
from kvfabric.transports.connection import Connection, Opened
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.memory import Memory, memory_of
from kvfabric.transports.registry import SAME_HOST_LANES, Route, routes_for, transport_class
from kvfabric.transports.spans import Spans

log = logging.getLogger(__name__)

DESCRIPTOR_VERSION = 1
PROBE_BYTES = 4096


class Descriptor(msgspec.Struct, frozen=True):
    version: int
    machine: str
    size: int
    on_gpu: bool
    addresses: dict[str, bytes]
    """By route, as each transport's `register` gave it."""
    broken: dict[str, str]
    """Why a route that should be among the addresses is not."""


@dataclass(frozen=True, eq=False)
class Region:
    """Registered memory. It stays registered, and alive, until its endpoint closes."""

    descriptor: bytes = field(repr=False)
    """Give it to a peer, by any means. Whoever holds it can read the region."""
    memory: Memory
    _served: tuple[Route, ...]
    _refusals: dict[Route, LaneUnavailable] = field(repr=False)


def _machine() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Endpoint:
    """Serves registered memory to peers, and reads theirs.

    `transport` is `auto`, a name such as `ucx`, one lane such as `ucx:tcp`, or a comma-separated
    list of those in order of preference. `host` is the address that peers reach us at. With
    `require_lane`, that lane must work here, and no slower one is ever used.
    """

    def __init__(
        self, transport: str = "auto", *, host: str = LOOPBACK, require_lane: str | None = None
    ) -> None:
        self._routes = routes_for(transport, require_lane)
        self._required = require_lane
        self._host = reachable_address(host)
        self._transports: dict[str, Transport] = {}
        self._regions: list[Region] = []
        self._probe_targets: dict[int | None, Region] = {}
        self._connections: set[Connection] = set()
        self._lock = threading.RLock()
        self._closed = False
        # Native threads must stop before the interpreter frees the memory they write to.
        atexit.register(self.close)

    def register(self, data: Any) -> Region:
        """Registers a contiguous torch tensor, CuPy or NumPy array, or buffer."""
        region = self._register(memory_of(data))
        if not any(self._required in (None, route.lane) for route in region._served):
            what = f"the required lane {self._required}" if self._required else "any lane"
            raise LaneUnavailable(f"cannot use {what} here. {_explain(region._refusals)}")
        for route, refusal in region._refusals.items():
            expected = isinstance(refusal, LaneNotApplicable)
            log.log(logging.DEBUG if expected else logging.WARNING, "no %s: %s", route, refusal)
        return region

    def _register(self, memory: Memory) -> Region:
        addresses: dict[Route, bytes | None] = {}
        refusals: dict[Route, LaneUnavailable] = {}
        with self._lock:
            self._check_open()
            for route in self._routes:
                try:
                    addresses[route] = self._serve(route, memory)
                except LaneUnavailable as refusal:
                    refusals[route] = refusal
                except OSError as error:
                    refusals[route] = LaneUnavailable(describe(error))
            descriptor = Descriptor(
                DESCRIPTOR_VERSION,
                _machine(),
                memory.size,
                memory.gpu is not None,
                {str(route): address for route, address in addresses.items() if address},
                {str(route): str(refusal) for route, refusal in _unexpected(refusals).items()},
            )
            region = Region(msgspec.msgpack.encode(descriptor), memory, (*addresses,), refusals)
            self._regions.append(region)
        return region

    def _serve(self, route: Route, memory: Memory) -> bytes | None:
        transport = self._transport(route)
        if memory.gpu is not None and route.lane not in transport.gpu_lanes:
            raise LaneNotApplicable("it cannot reach GPU memory")
        return transport.register(memory, route.lane)

    def _transport(self, route: Route) -> Transport:
        with self._lock:
            self._check_open()
            if route.transport not in self._transports:
                self._transports[route.transport] = transport_class(route.transport)(self._host)
            return self._transports[route.transport]

    def connect(self, descriptor: bytes, into: Region, *, timeout: float = 10.0) -> Connection:
        """Connects a peer's region to one of ours, over the first lane that passes a probe read.

        It blocks, for at most `timeout` seconds a lane.
        """
        peer = _decode(descriptor)
        if into not in self._regions:
            self._check_open()
            raise UsageError("`into` must be a region that this endpoint's register() returned")
        if not into.memory.writable:
            raise UsageError("cannot read into read-only memory")
        connection = Connection(
            partial(self._open, peer, into), peer.size, into.memory, timeout, self._connections
        )
        if self._closed:
            connection.close()
            self._check_open()
        return connection

    def _open(self, peer: Descriptor, into: Region, timeout: float) -> Opened:
        failures: dict[Route, Exception] = {}
        for route in self._routes:
            try:
                link = self._probed_link(route, peer, into, timeout)
            except (TransferError, OSError, msgspec.DecodeError) as error:
                failures[route] = error
                continue
            skipped = [f"{r}: {describe(error)}" for r, error in _unexpected(failures).items()]
            if skipped:
                log.warning("falling back to %s, because %s", route, "; ".join(skipped))
            return Opened(route, link, skipped)
        required = f"lane as fast as {self._required}" if self._required else "lane"
        raise TransferError(f"no {required} reaches the peer. {_explain(failures)}")

    def _probed_link(self, route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
        if route.lane in SAME_HOST_LANES and peer.machine != _machine():
            raise LaneNotApplicable("the peer is on another host")
        if str(route) in peer.broken:
            raise LaneUnavailable(f"at the peer, {peer.broken[str(route)]}")
        if str(route) not in peer.addresses:
            offered = ", ".join(peer.addresses) or "no lane"
            raise LaneNotApplicable(f"the peer offers {offered} for this memory")
        transport = self._transport(route)
        if route in into._refusals:
            raise into._refusals[route]
        link = transport.connect(peer.addresses[str(route)], route.lane, timeout)
        try:
            spans = Spans(0, 0, min(PROBE_BYTES, peer.size))
            probe = link.read(spans, self._probe_target(into.memory.gpu), timeout)
            probe.wait()
            if fault := probe.fault():
                raise LaneUnavailable(f"the probe read failed: {fault[1]}")
        except BaseException:
            link.close()
            raise
        return link

    def _probe_target(self, gpu: int | None) -> Memory:
        with self._lock:
            if gpu not in self._probe_targets:
                self._probe_targets[gpu] = self._register(memory_of(bytearray(PROBE_BYTES)))
            return self._probe_targets[gpu].memory

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the endpoint is closed")

    def close(self) -> None:
        """Ends every read, and stops serving. Afterwards the registered memory may be freed."""
        with self._lock:
            self._closed = True
            transports, self._transports = self._transports, {}
        for connection in list(self._connections):
            connection.close()
        for transport in transports.values():
            transport.close()
        self._regions.clear()
        self._probe_targets.clear()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _decode(descriptor: bytes) -> Descriptor:
    try:
        peer = msgspec.msgpack.decode(descriptor, type=Descriptor)
    except (msgspec.DecodeError, TypeError, RecursionError, UnicodeError) as error:
        raise UsageError(f"that is not a region's descriptor: {error}") from None
    if peer.version != DESCRIPTOR_VERSION:
        raise UsageError(
            f"the descriptor has version {peer.version}, ours is {DESCRIPTOR_VERSION}. "
            "Run the same kvfabric on both sides."
        )
    return peer


def _unexpected(errors: dict[Route, Any]) -> dict[Route, Exception]:
    return {route: e for route, e in errors.items() if not isinstance(e, LaneNotApplicable)}


def _explain(errors: dict[Route, Any]) -> str:
    return "; ".join(f"{route}: {describe(error)}" for route, error in errors.items())
