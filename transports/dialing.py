"""Finds the fastest working route from a peer's region to one of ours."""

import contextlib
import copy
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from kvfabric.base.errors import (
    LaneNotApplicable,
    LaneUnavailable,
    ProtocolError,
    TransferError,
    UsageError,
    describe,
)
from kvfabric.transports.blocking import read_and_wait
from kvfabric.transports.connection import Opened
from kvfabric.transports.gpu.copier import CopierLink
from kvfabric.transports.gpu.device import CopyPath, device
from kvfabric.transports.gpu.packing import PackingLink
from kvfabric.transports.gpu.pinning import pin_all, pin_in_segments
from kvfabric.transports.gpu.staging import StagedLink, Stager, dial_gatherer
from kvfabric.transports.interface import Link, Transport
from kvfabric.transports.lanes import cuda, shm, tcp
from kvfabric.transports.lanes.same_host import check_shared
from kvfabric.transports.memory import Memory, memory_of
from kvfabric.transports.native_link import MemoryLink, as_native
from kvfabric.transports.region import Descriptor, Region, this_machine
from kvfabric.transports.registry import GPU_ONLY_LANES, SAME_HOST_LANES, Route
from kvfabric.transports.shared_memory import allocate
from kvfabric.transports.spans import Spans
from kvfabric.transports.verifying import VerifiedLink

log = logging.getLogger(__name__)

PROBE_BYTES = 4096
_CUDA = Route("cuda", "cuda-ipc")
_MAPPED = Route("shm", "mapped")


class _Candidate(NamedTuple):
    """A candidate is one way to use a route: directly, from pinned memory, or through rings."""

    name: str
    route: Route
    staged: bool
    open: Callable[[Route, Descriptor, Region, float], Link]


class Dialer:
    """A dialer opens links for one endpoint. Any thread may use it."""

    def __init__(
        self,
        routes: list[Route],
        required_lane: str | None,
        verifies: bool,
        transport: Callable[[Route], Transport],
        register: Callable[[Memory], Region],
        stager: Callable[[], Stager],
    ) -> None:
        self._routes = routes
        self._required = required_lane
        self._verifies = verifies
        self._transport = transport
        self._register = register
        self._stager = stager
        self._probe_targets: dict[int | None, Region] = {}
        self._lock = threading.Lock()

    def open(
        self, peer: Descriptor, into: Region, timeout: float, last: Opened | None = None
    ) -> Opened:
        """Try the endpoint's routes in order, and return the first that passes a probe read.

        `last` is a link that has just broken.
        """
        candidates = list(self._candidates(peer, into))
        failures: dict[str, Exception] = {}
        if last is not None and last.route.lane == "rdma":
            # A NIC takes many seconds to give up, so `open_faster` had better find out if it works.
            candidates.sort(key=lambda candidate: candidate.route.lane == "rdma")
            failures[str(last.route)] = LaneUnavailable("it broke, and will be tried again")
        opened = self._open_first(candidates, failures, peer, into, timeout)
        if opened is None:
            required = f"lane as fast as {self._required}" if self._required else "lane"
            raise TransferError(f"no {required} reaches the peer. {explain(failures)}")
        if opened.skipped:
            log.warning("falling back to %s, because %s", opened.name, "; ".join(opened.skipped))
        return opened

    def open_faster(
        self, peer: Descriptor, into: Region, timeout: float, current: Opened
    ) -> Opened | None:
        """Return a link on a route that comes before the current one, if any works now."""
        faster = takewhile(lambda each: each.name != current.name, self._candidates(peer, into))
        return self._open_first(faster, {}, peer, into, timeout)

    def _open_first(
        self,
        candidates: Iterable[_Candidate],
        failures: dict[str, Exception],
        peer: Descriptor,
        into: Region,
        timeout: float,
    ) -> Opened | None:
        for candidate in candidates:
            try:
                if candidate.route.lane in SAME_HOST_LANES:
                    _check_near(candidate.route, peer)
                link = candidate.open(candidate.route, peer, into, timeout)
                link = self._checked(link, peer, into, timeout)
            except UsageError:
                raise
            # A ValueError is from a transport that cannot read the peer's address.
            except (
                TransferError,
                ProtocolError,
                OSError,
                ValueError,
                msgspec.DecodeError,
            ) as error:
                failures[candidate.name] = error
                continue
            failures.pop(candidate.name, None)
            skipped = [f"{name}: {describe(error)}" for name, error in unexpected(failures).items()]
            return Opened(candidate.route, link, skipped, candidate.staged, candidate.name)
        return None

    def _candidates(self, peer: Descriptor, into: Region) -> Iterator[_Candidate]:
        """Yield the candidates, fastest first. Staging through rings is the last resort."""
        from_gpu = peer.staging is not None
        to_gpu = into.memory.gpu is not None
        for route in self._routes:
            may_pack = route.lane == "rdma" and from_gpu and to_gpu
            yield _Candidate(str(route), route, False, self._packing if may_pack else self._direct)
            if route == _CUDA and from_gpu and not to_gpu:
                yield _Candidate(f"{route}, pinned", route, True, _pinned_destination)
            if route == _MAPPED and to_gpu and not from_gpu:
                yield _Candidate(f"{route}, pinned", route, True, _pinned_source)
        if from_gpu or to_gpu:
            for route in self._routes:
                if route.lane not in GPU_ONLY_LANES:
                    yield _Candidate(f"{route}, staged", route, True, self._through_rings)

    def _direct(self, route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
        if str(route) in peer.broken:
            raise LaneUnavailable(f"at the peer, {peer.broken[str(route)]}")
        if route in into._refusals:
            raise copy.copy(into._refusals[route])
        return self._transport(route).connect(_address_for(route, peer), route.lane, timeout)

    def _packing(self, route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
        """Open a link between two GPUs that takes small spans through rings, on the same lane."""

        def open_staged() -> Link:
            return self._probed(
                self._through_rings(route, peer, into, timeout), peer, into, timeout
            )

        return PackingLink(self._direct(route, peer, into, timeout), open_staged)

    def _through_rings(self, route: Route, peer: Descriptor, into: Region, timeout: float) -> Link:
        """Open a host lane, with a staging ring in place of each region that is on a GPU."""
        offered = peer.staging.routes if peer.staging else peer.addresses
        if str(route) not in offered:
            raise LaneNotApplicable("the peer does not offer it for host memory")
        gatherer = None
        ring = None
        with contextlib.ExitStack() as resources:
            if peer.staging:
                gatherer = dial_gatherer(peer.staging.address, timeout, resources)
                peer = gatherer.ring
            if into.memory.gpu is not None:
                ring = resources.enter_context(self._stager().ring(into.memory.gpu))
                into = ring.region
            lane = as_native(self._direct(route, peer, into, timeout))
            resources.callback(lane.close)
            staged = StagedLink(lane, gatherer, ring, resources)
            staged.rails = lane.rails
            return staged

    def _checked(self, link: Link, peer: Descriptor, into: Region, timeout: float) -> Link:
        """Add checksums if the endpoint verifies, and probe the link. Close it if that fails."""
        if self._verifies:
            with contextlib.ExitStack() as on_error:
                on_error.callback(link.close)
                if peer.checker is None:
                    raise LaneUnavailable("the peer gives no checksums. Start it with --verify too")
                checker = on_error.enter_context(tcp.dial(peer.checker, timeout))
                verified = VerifiedLink(link, checker, peer.checker)
                on_error.pop_all()
            verified.rails = link.rails
            link = verified
        return self._probed(link, peer, into, timeout)

    def _probed(self, link: Link, peer: Descriptor, into: Region, timeout: float) -> Link:
        spans = Spans(0, 0, min(PROBE_BYTES, peer.size))
        with contextlib.ExitStack() as on_error:
            on_error.callback(link.close)
            for _ in range(link.rails):
                fault = read_and_wait(link, spans, self._probe_target(into.memory.gpu), timeout)
                if fault:
                    raise LaneUnavailable(f"the probe read failed: {fault[1]}")
            on_error.pop_all()
        return link

    def _probe_target(self, gpu: int | None) -> Memory:
        with self._lock:
            if gpu not in self._probe_targets:
                target = allocate(PROBE_BYTES) if gpu is None else device(gpu).allocate(PROBE_BYTES)
                self._probe_targets[gpu] = self._register(memory_of(target))
            return self._probe_targets[gpu].memory

    def close(self) -> None:
        """Drop the memory that probe reads wrote to."""
        self._probe_targets.clear()


def _check_near(route: Route, peer: Descriptor) -> None:
    if peer.machine != this_machine():
        raise LaneNotApplicable("the peer is on another host")
    check_shared(route, peer.namespaces)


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
    """Return the failures worth reporting, without those of lanes that never applied."""
    return {way: e for way, e in errors.items() if not isinstance(e, LaneNotApplicable)}


def explain(errors: dict[Any, Any]) -> str:
    """Join the failure of each route into one line for an error message."""
    return "; ".join(f"{way}: {describe(error)}" for way, error in errors.items())


def open_within(source: Memory, into: Memory) -> Opened:
    """Open a link from `source` to `into`. If one is on a GPU, the other is pinned in segments."""
    route = Route("local", "cpu" if source.gpu is None and into.gpu is None else "gpu")
    return Opened(route, _link(source, into), skipped=[], staged=False)


def _link(source: Memory, into: Memory) -> Link:
    with contextlib.ExitStack() as resources:
        if into.gpu is not None:
            gpu = device(into.gpu)
            pin_in_segments(source, gpu, resources)
            return CopierLink(
                gpu.ordinal, CopyPath.FROM_HOST, pin_all(source, gpu, resources), resources
            )
        if source.gpu is not None:
            gpu = device(source.gpu)
            pin_in_segments(into, gpu, resources)
            return CopierLink(gpu.ordinal, CopyPath.TO_HOST, source.places, resources)
    return MemoryLink(source.places)
