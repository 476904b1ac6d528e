"""Pins host memory so that kernels can reach it. Any thread may call it.

Each range is pinned once and reference-counted, however many links use it.
"""

import contextlib
import mmap
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvfabric.base.errors import LaneUnavailable
from kvfabric.base.sizes import MIB
from kvfabric.transports.gpu.device import Device
from kvfabric.transports.gpu.driver import call, driver
from kvfabric.transports.memory import Memory, Place

SEGMENT_BYTES = 256 * MIB
"""Pinning holds a lock that an engine's launches need too, and one call for 512 GiB fails."""


@dataclass(eq=False)
class _PinnedRange:
    """A range of addresses that we have pinned, with one call for each `segment_bytes`."""

    addresses: range
    segment_bytes: int
    users: int = 0

    @property
    def starts(self) -> range:
        return self.addresses[:: self.segment_bytes]


_pins: list[_PinnedRange] = []
_lock = threading.Lock()


def pin_all(memory: Memory, gpu: Device, resources: contextlib.ExitStack) -> list[Place]:
    """Pin host memory until `resources` closes, and return where kernels reach its bytes."""
    pins: dict[Memory, _PinnedRange | None] = {}
    for group in _groups_that_share_pages(memory.buffers):
        start = group[0].address
        end = max(each.address + each.size for each in group)
        whole = Memory(start, end - start, writable=memory.writable, owner=group)
        pins |= dict.fromkeys(group, resources.enter_context(_pinned(whole, gpu, whole.size)))
    with gpu.current():
        return [place for each in memory.buffers for place in _places(each, pins[each])]


def pin_in_segments(mapping: Memory, gpu: Device, resources: contextlib.ExitStack) -> None:
    """Pin a large mapping of our own until `resources` closes. `pin_all` then finds it pinned.

    This is not for a caller's memory, because cudaMemcpy may refuse to cross between two segments.
    """
    resources.enter_context(_pinned(mapping, gpu, SEGMENT_BYTES))


def _places(buffer: Memory, pin: _PinnedRange | None) -> list[Place]:
    """Return where kernels reach a pinned buffer. CUDA need not put its segments end to end."""
    end = buffer.address + buffer.size
    borders = [start for start in (pin.starts if pin else ()) if buffer.address < start < end]
    places: list[Place] = []
    for start, stop in zip([buffer.address, *borders], [*borders, end], strict=True):
        address, size = int(call(driver().cuMemHostGetDevicePointer, start, 0)), stop - start
        if places and sum(places[-1]) == address:
            address, earlier = places.pop()
            size += earlier
        places.append((address, size))
    return places


def _groups_that_share_pages(buffers: Iterable[Memory]) -> list[list[Memory]]:
    """Group the buffers that must be pinned together.

    CUDA pins whole pages, and two arrays from one heap can end and begin on the same page.
    """
    groups: list[list[Memory]] = []
    last_page = -1
    for buffer in sorted(buffers, key=lambda each: each.address):
        if _page_of(buffer.address) > last_page:
            groups.append([])
        groups[-1].append(buffer)
        last_page = max(last_page, _page_of(buffer.address + buffer.size - 1))
    return groups


@contextlib.contextmanager
def _pinned(buffer: Memory, gpu: Device, segment_bytes: int) -> Iterator[_PinnedRange | None]:
    """Yield our pin that covers a contiguous buffer, or None if the buffer's owner pinned it."""
    with _lock, gpu.current():
        pin = _pin(buffer, segment_bytes)
        if pin:
            pin.users += 1
    try:
        yield pin
    finally:
        if pin:
            _release(pin, gpu)


def _pin(buffer: Memory, segment_bytes: int) -> _PinnedRange | None:
    cuda = driver()
    wanted = range(buffer.address, buffer.address + buffer.size)
    for pin in _pins:
        if wanted[0] in pin.addresses and wanted[-1] in pin.addresses:
            return pin
    for ours in (pin.addresses for pin in _pins):
        # CUDA would see a shared page as pinned, but would unpin it along with the other range.
        if _page_of(wanted[0]) <= _page_of(ours[-1]) and _page_of(ours[0]) <= _page_of(wanted[-1]):
            raise LaneUnavailable("cannot pin host memory that shares a page with another buffer")
    if _is_pinned(wanted[0]) and _is_pinned(wanted[-1]):
        return None
    flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
    if not buffer.writable:
        flags |= cuda.CU_MEMHOSTREGISTER_READ_ONLY
    pin = _PinnedRange(wanted, segment_bytes)
    with contextlib.ExitStack() as on_failure:
        for start in pin.starts:
            call(cuda.cuMemHostRegister, start, min(segment_bytes, wanted.stop - start), flags)
            on_failure.callback(cuda.cuMemHostUnregister, start)
        on_failure.pop_all()
    _pins.append(pin)
    return pin


def _page_of(address: int) -> int:
    return address // mmap.PAGESIZE


def _is_pinned(address: int) -> bool:
    status, _ = driver().cuMemHostGetDevicePointer(address, 0)
    return not status


def _release(pin: _PinnedRange, gpu: Device) -> None:
    with _lock:
        pin.users -= 1
        if not pin.users:
            _pins.remove(pin)
            # When the process exits, CUDA may have shut down already.
            with contextlib.suppress(LaneUnavailable), gpu.current():
                for start in pin.starts:
                    driver().cuMemHostUnregister(start)
