"""A process's door to the transports: it registers memory and finds the best way to a peer's."""

import atexit
import contextlib
import logging
import threading
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import msgspec

from kvfabric.base.errors import (
    LaneNotApplicable,
    LaneUnavailable,
    ProtocolError,
    TransferError,
    UsageError,
    describe,
)
from kvfabric.base.net import LOOPBACK, listen, reachable_address
from kvfabric.base.sizes import MIB
from kvfabric.transports import tcp
from kvfabric.transports.connection import Connection, Opened
from kvfabric.transports.encrypted import open_once
from kvfabric.transports.frames import receive_frame
from kvfabric.transports.gpu.device import device
from kvfabric.transports.gpu.staging import Ring, StagedLink, Stager
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.listener import Listener
from kvfabric.transports.memory import Memory, memory_of
from kvfabric.transports.region import (
    DESCRIPTOR_VERSION,
    Descriptor,
    Region,
    Staging,
    decode_descriptor,
    this_machine,
)
from kvfabric.transports.registry import SAME_HOST_LANES, Route, routes_for, transport_class
from kvfabric.transports.spans import Spans
from kvfabric.transports.verifying import VerifiedLink, serve_checksums

log = logging.getLogger(__name__)

PROBE_BYTES = 4096


class Endpoint:
    """Serves registered memory to peers, and reads theirs.

    `transport` is `auto`, a name such as `ucx`, one lane such as `ucx:tcp`, or a comma-separated
    list of those in order of preference. `host` is the address that peers reach us at. With
    `require_lane`, that lane must work here, and no slower one is ever used. With
    `encrypt`, bytes leave the host only encrypted. With `verify`, on both sides, each read is
    compared with the source's checksum.
    """

    def __init__(
        self,
        transport: str = "auto",
        *,
        host: str = LOOPBACK,
        require_lane: str | None = None,
        encrypt: bool = False,
        verify: bool = False,
    ) -> None:
        self._routes = routes_for(transport, require_lane, encrypt)
        self._required = require_lane
        self._host = reachable_address(host)
        self._transports: dict[str, Transport] = {}
        self._regions: list[Region] = []
        self._probe_targets: dict[int | None, Region] = {}
        self._stager: Stager | None = None
        self._checker: Listener[tuple[Memory, bytes]] | None = None
        if verify:
            self._checker = Listener(listen(self._host, 0), partial(serve_checksums, self._ring))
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
            if memory.gpu is not None:
                device(memory.gpu)  # without CuPy no lane can work, and this says so once
            for route in self._routes:
                try:
                    addresses[route] = self._serve(route, memory)
                except LaneUnavailable as refusal:
                    refusals[route] = refusal
                except (TransferError, OSError) as error:
                    refusals[route] = LaneUnavailable(describe(error))
            served, staging = [*addresses], None
            if memory.gpu is not None:
                with self._ring(memory.gpu) as ring:
                    served += ring.region._served
                    staging = Staging(self._rings().share(memory), [*map(str, ring.region._served)])
            descriptor = Descriptor(
                DESCRIPTOR_VERSION,
                this_machine(),
                memory.size,
                {str(route): address for route, address in addresses.items() if address},
                {str(route): str(refusal) for route, refusal in _unexpected(refusals).items()},
                staging,
                tcp.share(self._checker, self._host, memory) if self._checker else None,
            )
            region = Region(msgspec.msgpack.encode(descriptor), memory, (*served,), refusals)
            self._regions.append(region)
        return region

    def _rings(self) -> Stager:
        with self._lock:
            self._check_open()
            self._stager = self._stager or Stager(self._host, self._register)
            return self._stager

    def _ring(self, gpu: int) -> AbstractContextManager[Ring]:
        return self._rings().ring(gpu)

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
        peer = decode_descriptor(descriptor)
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
        ways = [(route, False) for route in self._routes]
        if peer.staging or into.memory.gpu is not None:
            ways += [(route, True) for route in self._routes]
        failures: dict[str, Exception] = {}
        for route, staged in ways:
            name = f"{route}, staged" if staged else str(route)
            try:
                link = (self._staged_link if staged else self._link)(route, peer, into, timeout)
                link = self._verified(link, peer, timeout) if self._checker else link
                self._probe(link, peer, into, timeout)
            except (TransferError, ProtocolError, OSError, msgspec.DecodeError) as error:
                failures[name] = error
                continue
            skipped = [f"{r}: {describe(error)}" for r, error in _unexpected(failures).items()]
            if skipped:
                log.warning("falling back to %s, because %s", name, "; ".join(skipped))
            return Opened(route, link, skipped, staged)
        required = f"lane as fast as {self._required}" if self._required else "lane"
        raise TransferError(f"no {required} reaches the peer. {_explain(failures)}")

    def _link(self, route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
        _check_in_reach(route, peer)
        if str(route) in peer.broken:
            raise LaneUnavailable(f"at the peer, {peer.broken[str(route)]}")
        if route in into._refusals:
            raise into._refusals[route]
        if str(route) not in peer.addresses:
            offered = ", ".join(peer.addresses) or "no lane"
            raise LaneNotApplicable(f"the peer offers {offered} for this memory")
        return self._transport(route).connect(peer.addresses[str(route)], route.lane, timeout)

    def _staged_link(self, route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
        _check_in_reach(route, peer)
        if str(route) not in (peer.staging.routes if peer.staging else peer.addresses):
            raise LaneNotApplicable("the peer does not offer it for host memory")
        gatherer = ring = None
        with contextlib.ExitStack() as resources:
            if peer.staging:
                gatherer = resources.enter_context(tcp.dial(peer.staging.address, timeout))
                peer = decode_descriptor(
                    open_once(peer.staging.address.key, receive_frame(gatherer, MIB))
                )
            if into.memory.gpu is not None:
                ring = resources.enter_context(self._ring(into.memory.gpu))
                into = ring.region
            inner = self._link(route, peer, into, timeout)
            resources.callback(inner.close)
            return StagedLink(inner, gatherer, ring, resources)

    def _verified(self, link: Link, peer: Descriptor, timeout: float) -> Link:
        try:
            if peer.checker is None:
                raise LaneUnavailable("the peer gives no checksums. Start it with --verify too")
            return VerifiedLink(link, tcp.dial(peer.checker, timeout), peer.checker.key, self._ring)
        except BaseException:
            link.close()
            raise

    def _probe(self, link: Link, peer: Descriptor, into: Region, timeout: float) -> None:
        try:
            spans = Spans(0, 0, min(PROBE_BYTES, peer.size))
            probe = link.read(spans, self._probe_target(into.memory.gpu), timeout)
            probe.wait()
            if fault := probe.fault():
                raise LaneUnavailable(f"the probe read failed: {fault[1]}")
        except BaseException:
            link.close()
            raise

    def _probe_target(self, gpu: int | None) -> Memory:
        with self._lock:
            if gpu not in self._probe_targets:
                target = (
                    bytearray(PROBE_BYTES) if gpu is None else device(gpu).allocate(PROBE_BYTES)
                )
                self._probe_targets[gpu] = self._register(memory_of(target))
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
        if self._checker:
            self._checker.close()
        if self._stager:
            self._stager.stop_serving()
        for transport in transports.values():
            transport.close()
        if self._stager:
            self._stager.unpin()
        self._regions.clear()
        self._probe_targets.clear()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_in_reach(route: Route, peer: Descriptor) -> None:
    if route.lane in SAME_HOST_LANES and peer.machine != this_machine():
        raise LaneNotApplicable("the peer is on another host")


def _unexpected(errors: dict[Any, Any]) -> dict[Any, Exception]:
    return {way: e for way, e in errors.items() if not isinstance(e, LaneNotApplicable)}


def _explain(errors: dict[Any, Any]) -> str:
    return "; ".join(f"{way}: {describe(error)}" for way, error in errors.items())
