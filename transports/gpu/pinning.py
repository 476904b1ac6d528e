"""Pinning host memory, so that kernels reach it. Each range is pinned once, however many use it."""

import contextlib
import mmap
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports.gpu.device import Device
from kvfabric.transports.gpu.driver import call, driver
from kvfabric.transports.memory import Memory, Place

_users: Counter[range] = Counter()
"""For each range of addresses that we have pinned, how many use it."""
_lock = threading.Lock()


def pin_all(memory: Memory, gpu: Device, resources: contextlib.ExitStack) -> list[Place]:
    """Pins host memory until `resources` closes, and returns where kernels reach its buffers."""
    addresses: dict[Memory, int] = {}
    for group in _groups_that_share_pages(memory.buffers):
        start, end = group[0].address, max(each.address + each.size for each in group)
        whole = Memory(start, end - start, writable=memory.writable, owner=group)
        base = resources.enter_context(pinned(whole, gpu))
        addresses |= {each: base + each.address - start for each in group}
    return [(addresses[each], each.size) for each in memory.buffers]


def _groups_that_share_pages(buffers: Iterable[Memory]) -> list[list[Memory]]:
    """CUDA pins whole pages, and arrays from one heap can end and begin on the same one."""
    groups: list[list[Memory]] = []
    last_page = -1
    for buffer in sorted(buffers, key=lambda each: each.address):
        if _page_of(buffer.address) > last_page:
            groups.append([])
        groups[-1].append(buffer)
        last_page = max(last_page, _page_of(buffer.address + buffer.size - 1))
    return groups


@contextlib.contextmanager
def pinned(buffer: Memory, gpu: Device) -> Iterator[int]:
    """Gives the address at which that GPU's kernels reach one contiguous buffer of host memory."""
    with _lock, gpu.current():
        ours = _pin(buffer)
        if ours:
            _users[ours] += 1
    try:
        with gpu.current():
            address = int(call(driver().cuMemHostGetDevicePointer, buffer.address, 0))
        yield address
    finally:
        if ours:
            _release(ours, gpu)


def _pin(buffer: Memory) -> range | None:
    """Returns the range of ours that covers the buffer, or None if its owner has pinned it."""
    cuda, wanted = driver(), range(buffer.address, buffer.address + buffer.size)
    for ours in _users:
        if wanted[0] in ours and wanted[-1] in ours:
            return ours
    for ours in _users:
        # CUDA would take it for pinned, and it would stop being so when the other is released.
        if _page_of(wanted[0]) <= _page_of(ours[-1]) and _page_of(ours[0]) <= _page_of(wanted[-1]):
            raise LaneUnavailable("cannot pin host memory that shares a page with another buffer")
    if _is_pinned(wanted[0]) and _is_pinned(wanted[-1]):
        return None
    flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
    if not buffer.writable:
        flags |= cuda.CU_MEMHOSTREGISTER_READ_ONLY
    call(cuda.cuMemHostRegister, buffer.address, buffer.size, flags)
    return wanted


def _page_of(address: int) -> int:
    return address // mmap.PAGESIZE


def _is_pinned(address: int) -> bool:
    status, _ = driver().cuMemHostGetDevicePointer(address, 0)
    return not status


def _release(ours: range, gpu: Device) -> None:
    with _lock:
        _users[ours] -= 1
        if not _users[ours]:
            del _users[ours]
            with contextlib.suppress(LaneUnavailable), gpu.current():  # at exit, CUDA may go first
                driver().cuMemHostUnregister(ours.start)
