"""This module pins host memory so that kernels can reach it. Any thread may call it.

Each range is pinned once and reference-counted, however many links use it.
"""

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
"""This counts the users of each range of addresses that this module has pinned."""
_lock = threading.Lock()


def pin_all(memory: Memory, gpu: Device, resources: contextlib.ExitStack) -> list[Place]:
    """Pin host memory until `resources` closes, and return where kernels reach its buffers."""
    addresses: dict[Memory, int] = {}
    for group in _groups_that_share_pages(memory.buffers):
        start = group[0].address
        end = max(each.address + each.size for each in group)
        whole = Memory(start, end - start, writable=memory.writable, owner=group)
        base = resources.enter_context(pinned(whole, gpu))
        addresses |= {each: base + each.address - start for each in group}
    return [(addresses[each], each.size) for each in memory.buffers]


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
def pinned(buffer: Memory, gpu: Device) -> Iterator[int]:
    """Pin one contiguous host buffer, and yield the address at which the GPU's kernels reach it."""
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
    """Return our pinned range that covers the buffer, or None if the buffer's owner pinned it."""
    cuda = driver()
    wanted = range(buffer.address, buffer.address + buffer.size)
    for ours in _users:
        if wanted[0] in ours and wanted[-1] in ours:
            return ours
    for ours in _users:
        # CUDA would see a shared page as pinned, but would unpin it along with the other range.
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
            # When the process exits, CUDA may have shut down already.
            with contextlib.suppress(LaneUnavailable), gpu.current():
                driver().cuMemHostUnregister(ours.start)
