"""Shares GPU memory between processes. Call it with the GPU current.

Memory from cudaMalloc is shared by a legacy IPC handle. Memory from CUDA's virtual memory
management (VMM), such as torch's expandable segments, is shared by a file or a fabric handle.
"""

import contextlib
import ctypes
import os
from typing import Any, Literal, NamedTuple

import msgspec

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports.gpu.driver import call, driver
from kvfabric.transports.memory import Memory

HANDLE_BYTES = 64  # CUipcMemHandle and CUmemFabricHandle both have this size.


class Allocations(NamedTuple):
    """The allocations that hold one buffer: one from cudaMalloc, or a run of VMM mappings."""

    base: int
    sizes: tuple[int, ...]


class Export(msgspec.Struct, frozen=True):
    """An export tells a peer how to map a run of allocations. Each is mapped whole."""

    kind: Literal["legacy", "file", "fabric"]
    sizes: tuple[int, ...]
    handles: list[bytes]
    """Empty for the kind `file`, whose handles travel as open files."""

    @property
    def file_count(self) -> int:
        """The number of open files that travel with the export."""
        return len(self.sizes) if self.kind == "file" else 0


def _bytes_of(handle: Any) -> bytes:
    return ctypes.string_at(handle.getPtr(), HANDLE_BYTES)


def _filled(handle: Any, content: bytes) -> Any:
    if len(content) != HANDLE_BYTES:
        raise LaneUnavailable("the peer's CUDA handle is cut short")
    ctypes.memmove(handle.getPtr(), content, HANDLE_BYTES)
    return handle


def allocations_of(buffer: Memory) -> Allocations:
    """Find the consecutive allocations that cover a buffer."""
    base, size = call(driver().cuMemGetAddressRange, buffer.address)
    sizes = [size]
    end = int(base) + size
    while end < buffer.address + buffer.size:
        _, size = call(driver().cuMemGetAddressRange, end)
        sizes.append(size)
        end += size
    return Allocations(int(base), tuple(sizes))


def export(allocations: Allocations, *, across_hosts: bool = False) -> tuple[Export, list[int]]:
    """Return what a peer's `map_export` needs, and its files, which the caller must close.

    Only a fabric handle means anything on another host.
    """
    cuda = driver()
    start, sizes = allocations
    is_legacy = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
    if call(cuda.cuPointerGetAttribute, is_legacy, start):
        if across_hosts:
            raise LaneUnavailable("cudaMalloc's memory has no fabric handle")
        if len(sizes) > 1:
            raise LaneUnavailable("a buffer lies in more than one of cudaMalloc's allocations")
        handle = _bytes_of(call(cuda.cuIpcGetMemHandle, start))
        return Export("legacy", sizes, [handle]), []
    files: list[int] = []
    handles: list[bytes] = []
    with contextlib.ExitStack() as on_failure:
        for size in sizes:
            shared = _share_allocation(start, across_hosts)
            if isinstance(shared, int):
                files.append(shared)
                on_failure.callback(os.close, shared)
            else:
                handles.append(shared)
            start += size
        if files and handles:
            raise LaneUnavailable("its allocations are not all shared in the same way")
        on_failure.pop_all()
    return Export("file" if files else "fabric", sizes, handles), files


def _share_allocation(address: int, across_hosts: bool) -> int | bytes:
    """Export one VMM allocation as a file descriptor, or else as the bytes of a fabric handle."""
    cuda = driver()
    kinds = cuda.CUmemAllocationHandleType
    as_file = kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    as_fabric = kinds.CU_MEM_HANDLE_TYPE_FABRIC
    allocation = call(cuda.cuMemRetainAllocationHandle, address)
    try:
        properties = call(cuda.cuMemGetAllocationPropertiesFromHandle, allocation)
        # Read requestedHandleTypes as a number: the bindings' enum cannot hold both kinds at once.
        allowed = ctypes.c_int.from_address(properties.getPtr() + 4).value
        if allowed & as_file and not across_hosts:
            return int(call(cuda.cuMemExportToShareableHandle, allocation, as_file, 0))
        if allowed & as_fabric:
            return _bytes_of(call(cuda.cuMemExportToShareableHandle, allocation, as_fabric, 0))
    finally:
        call(cuda.cuMemRelease, allocation)
    if across_hosts:
        raise LaneUnavailable("its allocator asked for no fabric handle")
    raise LaneUnavailable(
        "its allocator made this GPU memory unshareable. Use cudaMalloc's memory, or with torch's "
        "expandable segments set TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"
    )


def map_export(peer: Export, files: list[int], ordinal: int, undo: contextlib.ExitStack) -> int:
    """Map a peer's export for our GPU, and return its address. Closing `undo` unmaps it."""
    cuda = driver()
    if peer.kind == "legacy":
        handle = _filled(cuda.CUipcMemHandle(), b"".join(peer.handles))
        flags = cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        base = int(call(cuda.cuIpcOpenMemHandle, handle, flags))
        undo.callback(cuda.cuIpcCloseMemHandle, base)
        return base
    kinds = cuda.CUmemAllocationHandleType
    total = sum(peer.sizes)
    fabric = [_filled(cuda.CUmemFabricHandle(), handle) for handle in peer.handles]
    if peer.kind == "file":
        handles = files
        kind = kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    else:
        handles = [handle.getPtr() for handle in fabric]
        kind = kinds.CU_MEM_HANDLE_TYPE_FABRIC
    if len(handles) != len(peer.sizes):
        raise LaneUnavailable("some of the peer's CUDA handles are missing")
    base = int(call(cuda.cuMemAddressReserve, total, 0, 0, 0))
    undo.callback(cuda.cuMemAddressFree, base, total)
    start = base
    for handle, size in zip(handles, peer.sizes, strict=True):
        allocation = call(cuda.cuMemImportFromShareableHandle, handle, kind)
        try:
            call(cuda.cuMemMap, start, size, 0, allocation, 0)
        finally:
            call(cuda.cuMemRelease, allocation)  # The mapping keeps the allocation alive.
        undo.callback(cuda.cuMemUnmap, start, size)
        start += size
    access = cuda.CUmemAccessDesc()
    access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = ordinal
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    call(cuda.cuMemSetAccess, base, total, [access], 1)
    return base
