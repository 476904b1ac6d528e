"""Finding the best way from a peer's region to one of ours."""

import contextlib
import copy
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from kvfabric.base.errors import (
    LaneNotApplicable,
    LaneUnavailable,
    ProtocolError,
    TransferError,
    describe,
)
from kvfabric.base.sizes import MIB
from kvfabric.transports.blocking import read_and_wait
from kvfabric.transports.connection import Opened
from kvfabric.transports.frames import receive_frame
from kvfabric.transports.gpu.device import device
from kvfabric.transports.gpu.staging import StagedLink, Stager
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.lanes import cuda, shm, tcp
from kvfabric.transports.lanes.encrypted import open_once
from kvfabric.transports.memory import Memory, memory_of
from kvfabric.transports.native_link import as_native
from kvfabric.transports.region import Descriptor, Region, decode_descriptor, this_machine
from kvfabric.transports.registry import SAME_HOST_LANES, Route
from kvfabric.transports.shared_memory import allocate
from kvfabric.transports.spans import Spans
from kvfabric.transports.verifying import VerifiedLink

log = logging.getLogger(__name__)

PROBE_BYTES = 4096
_CUDA, _MAPPED = Route("cuda", "cuda-ipc"), Route("shm", "mapped")


class _Way(NamedTuple):
    name: str
    route: Route
    staged: bool
    open: Callable[[Route, Descriptor, Region, float], Link]


class Dialer:
    """Tries an endpoint's routes in order, and takes the first that passes a probe read."""

    def __init__(
        self,
        routes: list[Route],
        required_lane: str | None,
        verifies: bool,
        transport: Callable[[Route], Transport],
        register: Callable[[Memory], Region],
        stager: Callable[[], Stager],
    ) -> None:
        self._routes, self._required, self._verifies = routes, required_lane, verifies
        self._transport, self._register, self._stager = transport, register, stager
        self._probe_targets: dict[int | None, Region] = {}
        self._lock = threading.Lock()

    def open(self, peer: Descriptor, into: Region, timeout: float) -> Opened:
        failures: dict[str, Exception] = {}
        for way in self._ways(peer.staging is not None, into.memory.gpu is not None):
            try:
                if way.route.lane in SAME_HOST_LANES and peer.machine != this_machine():
                    raise LaneNotApplicable("the peer is on another host")
                link = self._checked(way.open(way.route, peer, into, timeout), peer, into, timeout)
            except (TransferError, ProtocolError, OSError, msgspec.DecodeError) as error:
                failures[way.name] = error
                continue
            skipped = [f"{name}: {describe(error)}" for name, error in unexpected(failures).items()]
            if skipped:
                log.warning("falling back to %s, because %s", way.name, "; ".join(skipped))
            return Opened(way.route, link, skipped, way.staged)
        required = f"lane as fast as {self._required}" if self._required else "lane"
        raise TransferError(f"no {required} reaches the peer. {explain(failures)}")

    def _ways(self, from_gpu: bool, to_gpu: bool) -> Iterator[_Way]:
        for route in self._routes:
            yield _Way(str(route), route, False, self._direct)
            if route == _CUDA and from_gpu and not to_gpu:
                yield _Way(f"{route}, pinned", route, True, _pinned_destination)
            if route == _MAPPED and to_gpu and not from_gpu:
                yield _Way(f"{route}, pinned", route, True, _pinned_source)
        for route in self._routes if from_gpu or to_gpu else ():
            yield _Way(f"{route}, staged", route, True, self._through_rings)

    def _direct(self, route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
        if str(route) in peer.broken:
            raise LaneUnavailable(f"at the peer, {peer.broken[str(route)]}")
        if route in into._refusals:
            raise copy.copy(into._refusals[route])
        return self._transport(route).connect(_address_for(route, peer), route.lane, timeout)

    def _through_rings(self, route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
        if str(route) not in (peer.staging.routes if peer.staging else peer.addresses):
            raise LaneNotApplicable("the peer does not offer it for host memory")
        gatherer = ring = None
        with contextlib.ExitStack() as resources:
            if peer.staging:
                gatherer = resources.enter_context(tcp.dial(peer.staging.address, timeout))
                sealed = receive_frame(gatherer, MIB)
                peer = decode_descriptor(open_once(peer.staging.address.key, sealed))
            if into.memory.gpu is not None:
                ring = resources.enter_context(self._stager().ring(into.memory.gpu))
                into = ring.region
            lane = as_native(self._direct(route, peer, into, timeout))
            resources.callback(lane.close)
            return StagedLink(lane, gatherer, ring, resources)

    def _checked(self, link: Link, peer: Descriptor, into: Region, timeout: float) -> Link:
        """Adds checksums if the endpoint verifies, and probes. It closes the link if that fails."""
        try:
            if self._verifies:
                if peer.checker is None:
                    raise LaneUnavailable("the peer gives no checksums. Start it with --verify too")
                link = VerifiedLink(link, tcp.dial(peer.checker, timeout), peer.checker.key)
            spans = Spans(0, 0, min(PROBE_BYTES, peer.size))
            fault = read_and_wait(link, spans, self._probe_target(into.memory.gpu), timeout)
            if fault:
                raise LaneUnavailable(f"the probe read failed: {fault[1]}")
        except BaseException:
            link.close()
            raise
        return link

    def _probe_target(self, gpu: int | None) -> Memory:
        with self._lock:
            if gpu not in self._probe_targets:
                target = allocate(PROBE_BYTES) if gpu is None else device(gpu).allocate(PROBE_BYTES)
                self._probe_targets[gpu] = self._register(memory_of(target))
            return self._probe_targets[gpu].memory

    def close(self) -> None:
        self._probe_targets.clear()


def _pinned_source(route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
    assert into.memory.gpu is not None
    return shm.connect_to_gpu(_address_for(route, peer), into.memory.gpu, timeout)


def _pinned_destination(route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
    return cuda.connect_to_host(_address_for(route, peer), into.memory, timeout)


def _address_for(route: Route, peer: Descriptor) -> bytes:
    if str(route) not in peer.addresses:
        offered = ", ".join(peer.addresses) or "no lane"
        raise LaneNotApplicable(f"the peer offers {offered} for this memory")
    return peer.addresses[str(route)]


def unexpected(errors: dict[Any, Any]) -> dict[Any, Exception]:
    """Leaves out the lanes that were never meant for the case."""
    return {way: e for way, e in errors.items() if not isinstance(e, LaneNotApplicable)}


def explain(errors: dict[Any, Any]) -> str:
    return "; ".join(f"{way}: {describe(error)}" for way, error in errors.items())
