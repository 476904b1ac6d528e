"""The entry to the transports: it registers memory and connects to peers."""

import atexit
import copy
import dataclasses
import logging
import os
import threading
from functools import partial
from typing import Any, Self

from kvfabric.base.errors import (
    LaneNotApplicable,
    LaneUnavailable,
    TransferError,
    UsageError,
    describe,
)
from kvfabric.base.net import LOOPBACK, listen_for_peers, raise_open_file_limit, reachable_address
from kvfabric.transports.checked import encode_checked
from kvfabric.transports.connection import Connection, Opened
from kvfabric.transports.dialing import Dialer, explain, open_within, unexpected
from kvfabric.transports.events import EventWaiter
from kvfabric.transports.gpu.device import device
from kvfabric.transports.gpu.staging import Stager
from kvfabric.transports.interface import Transport
from kvfabric.transports.lanes import nics, tcp
from kvfabric.transports.lanes.same_host import own_namespaces
from kvfabric.transports.lanes.sockets import Listener
from kvfabric.transports.memory import Memory, memory_of
from kvfabric.transports.region import (
    DESCRIPTOR_VERSION,
    Descriptor,
    Region,
    StagingOffer,
    decode_descriptor,
    this_machine,
)
from kvfabric.transports.registry import Route, routes_for, transport_class
from kvfabric.transports.verifying import serve_checksums

log = logging.getLogger(__name__)


class Endpoint:
    """An endpoint serves this process's registered memory to peers, and reads their memory.

    Any thread may use it. `transport` is `auto`, a name such as `ucx`, one lane such as `ucx:tcp`,
    or a comma-separated list of those in order of preference. `host` is the address at which peers
    reach this process.

    With the cluster's secret, `auto` has no plain TCP lane. With `encrypt`, bytes leave the host
    only encrypted, so RDMA and NVLink are left out too. With `require_lane`, that lane must work
    here, and no slower one is ever used. With `verify` on both sides, each read is compared with
    the source's checksum.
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
        raise_open_file_limit()  # Each reader takes a socket and a pipe for each of its streams.
        self._transports: dict[str, Transport] = {}
        self._regions: dict[Memory, Region] = {}
        self._stager: Stager | None = None
        self._checker: Listener[tcp.Grant] | None = None
        if verify:
            self._checker = Listener(listen_for_peers(self._host), serve_checksums)
        self._dialer = Dialer(
            self._routes, require_lane, verify, self._transport, self._register, self._staging
        )
        self._connections: set[Connection] = set()
        self._waiter = EventWaiter()
        self._lock = threading.RLock()
        self._closed = False
        self._pid = os.getpid()
        # Native threads must stop before the interpreter frees the memory they write to.
        atexit.register(self.close)

    def register(self, data: Any) -> Region:
        """Register a torch tensor, a CuPy or NumPy array, a buffer, or a list of those.

        Offsets run through a list's buffers end to end. Each buffer must be dense, as a permuted
        view of a contiguous tensor is. A buffer's offsets follow the order of its bytes in memory.
        """
        region = self._register(memory_of(data))
        if not any(self._required in (None, route.lane) for route in region._served):
            region.close()
            what = f"the required lane {self._required}" if self._required else "any lane"
            raise LaneUnavailable(f"cannot use {what} here. {explain(region._refusals)}")
        _log_refusals(region)
        return region

    def _register(self, memory: Memory) -> Region:
        """Offer the memory on every route, and record why any route refuses it."""
        addresses: dict[Route, bytes | None] = {}
        refusals: dict[Route, LaneUnavailable] = {}
        with self._lock:
            self._check_open()
            if memory in self._regions:  # Transports tell regions apart by their Memory object.
                memory = dataclasses.replace(memory, owner=memory)
            if memory.gpu is not None:
                device(memory.gpu)  # If CUDA is missing, fail once here and not on every route.
            for route in self._routes:
                try:
                    addresses[route] = self._serve(route, memory)
                except LaneUnavailable as refusal:
                    refusals[route] = copy.copy(refusal)  # The copy has no traceback to keep alive.
                except (TransferError, OSError) as error:
                    refusals[route] = LaneUnavailable(describe(error))
            served = list(addresses)
            staging = None
            if memory.gpu is not None:
                stager = self._staging()
                ring_routes = stager.routes(memory.gpu)
                served += ring_routes
                staging = StagingOffer(stager.share(memory), [str(route) for route in ring_routes])
            descriptor = Descriptor(
                version=DESCRIPTOR_VERSION,
                machine=this_machine(),
                size=memory.size,
                addresses={str(route): address for route, address in addresses.items() if address},
                broken={str(route): str(error) for route, error in unexpected(refusals).items()},
                staging=staging,
                checker=tcp.share(self._checker, self._host, memory) if self._checker else None,
                namespaces=own_namespaces(),
            )
            encoded = encode_checked(descriptor)
            region = Region(encoded, memory, tuple(served), refusals, self._unregister)
            self._regions[memory] = region
        return region

    def _unregister(self, region: Region) -> None:
        memory = region.memory
        with self._lock:
            if self._regions.get(memory) is not region:
                return
            del self._regions[memory]
        # These calls run without the lock, because they wait for threads that may need it.
        for connection in list(self._connections):
            if connection._into is memory:
                connection.close()
        for server in (self._checker, self._stager):
            if server:
                server.withdraw(memory)
        with self._lock:
            for route in self._routes:
                if route not in region._refusals and not self._closed:
                    self._transport(route).unregister(memory, route.lane)

    def _staging(self) -> Stager:
        with self._lock:
            self._check_open()
            self._stager = self._stager or Stager(self._host, self._register)
            return self._stager

    def _serve(self, route: Route, memory: Memory) -> bytes | None:
        transport = self._transport(route)
        if memory.gpu is not None and route.lane not in transport_class(route.transport).gpu_lanes:
            raise LaneNotApplicable("it cannot reach GPU memory")
        return transport.register(memory, route.lane)

    def _transport(self, route: Route) -> Transport:
        with self._lock:
            self._check_open()
            if route.transport not in self._transports:
                self._transports[route.transport] = transport_class(route.transport)(self._host)
            return self._transports[route.transport]

    def connect(self, descriptor: bytes, into: Region, *, timeout: float = 10.0) -> Connection:
        """Connect a peer's region to one of ours, over the first lane that passes a probe read.

        This call blocks for at most `timeout` seconds for each lane that it tries.
        """
        peer = decode_descriptor(descriptor)
        self._check_registered(into)
        if not into.memory.writable:
            raise UsageError("cannot read into read-only memory")
        open_link = partial(self._dialer.open, peer, into)
        open_faster = partial(self._dialer.open_faster, peer, into, timeout)
        connection = Connection(
            open_link, peer.size, into.memory, timeout, self._connections, self._waiter, open_faster
        )
        try:
            self._check_registered(into)  # Another thread may have closed the region meanwhile.
        except UsageError:
            connection.close()
            raise
        return connection

    def _connect_within(self, source: Memory, into: Memory) -> Connection:
        """Connect two memories of this process, of which at most one is on a GPU."""
        self._check_open()

        def open_link(timeout: float, _: Opened | None) -> Opened:
            return open_within(source, into)

        return Connection(open_link, source.size, into, 1.0, self._connections, self._waiter)

    def _check_registered(self, region: Region) -> None:
        self._check_open()
        if not isinstance(region, Region) or self._regions.get(region.memory) is not region:
            raise UsageError(
                "`into` must be a region that this endpoint's register() returned, "
                "and that has not been closed"
            )

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the endpoint is closed")

    def close(self) -> None:
        """End every read and stop serving. Afterwards the registered memory may be freed."""
        if os.getpid() != self._pid:
            return  # A forked child would shut down the sockets that it shares with its parent.
        with self._lock:
            self._closed = True
            transports = self._transports
            self._transports = {}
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
        self._dialer.close()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _log_refusals(region: Region) -> None:
    for route, refusal in region._refusals.items():
        if isinstance(refusal, LaneNotApplicable):
            log.debug("no %s: %s", route, refusal)
        elif route.lane == "rdma" and (ports := [p.name for p in nics.rdma_ports() if p.active]):
            log.warning(
                "RDMA IS OFF. This host has the active port %s, but KV will cross hosts over TCP: "
                "%s. `kvfabric doctor` checks what RDMA needs.",
                ports[0],
                refusal,
            )
        else:
            log.warning("no %s: %s", route, refusal)
