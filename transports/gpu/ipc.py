"""Sharing GPU memory between processes: by handle for cudaMalloc's, by file for VMM memory.

Call everything here with the GPU current.
"""

import contextlib
import ctypes
import os
import uuid
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from kvfabric.base.errors import LaneUnavailable
from kvfabric.transports.gpu.device import gpu_package
from kvfabric.transports.memory import Memory

HANDLE_BYTES = 64  # of CUipcMemHandle and of CUmemFabricHandle


class Export(msgspec.Struct, frozen=True):
    """Handles cover whole allocations, so the region starts `offset` bytes into the first."""

    kind: Literal["legacy", "file", "fabric"]
    gpu: str
    offset: int
    sizes: list[int]
    handles: list[bytes]
    """Empty for the kind `file`, whose handles travel as open files."""


def _driver() -> Any:
    return gpu_package("cuda.bindings.driver")


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != _driver().CUresult.CUDA_SUCCESS:
        raise LaneUnavailable(f"{function.__name__} gave {status.name}")
    return results[0] if len(results) == 1 else results


def gpu_name(ordinal: int) -> str:
    """Ordinals differ between processes under CUDA_VISIBLE_DEVICES. This name does not."""
    driver = _driver()
    identity = _call(driver.cuDeviceGetUuid, _call(driver.cuDeviceGet, ordinal))
    return f"GPU-{uuid.UUID(bytes=ctypes.string_at(identity.getPtr(), 16))}"


def _bytes_of(handle: Any) -> bytes:
    return ctypes.string_at(handle.getPtr(), HANDLE_BYTES)


def _filled(handle: Any, content: bytes) -> Any:
    if len(content) != HANDLE_BYTES:
        raise LaneUnavailable("the peer's CUDA handle is cut short")
    ctypes.memmove(handle.getPtr(), content, HANDLE_BYTES)
    return handle


def export(memory: Memory, ordinal: int) -> tuple[Export, list[int]]:
    """What `map_export` needs, and the files to go with it, which the caller must close."""
    driver, name = _driver(), gpu_name(ordinal)
    base, size = _call(driver.cuMemGetAddressRange, memory.address)
    offset = memory.address - int(base)
    is_legacy = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
    if _call(driver.cuPointerGetAttribute, is_legacy, memory.address):
        handle = _call(driver.cuIpcGetMemHandle, base)
        return Export("legacy", name, offset, [size], [_bytes_of(handle)]), []
    sizes: list[int] = []
    shared: list[int | bytes] = []
    with contextlib.ExitStack() as on_failure:
        # VMM memory is a run of mappings, each of an allocation of its own.
        while (start := int(base) + sum(sizes)) < memory.address + memory.size:
            sizes.append(_call(driver.cuMemGetAddressRange, start)[1])
            shared.append(item := _share_allocation(start))
            if isinstance(item, int):
                on_failure.callback(os.close, item)
        files = [item for item in shared if isinstance(item, int)]
        handles = [item for item in shared if isinstance(item, bytes)]
        if files and handles:
            raise LaneUnavailable("its allocations are not all shared in the same way")
        on_failure.pop_all()
    return Export("file" if files else "fabric", name, offset, sizes, handles), files


def _share_allocation(address: int) -> int | bytes:
    driver = _driver()
    kinds = driver.CUmemAllocationHandleType
    as_file, as_fabric = (
        kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        kinds.CU_MEM_HANDLE_TYPE_FABRIC,
    )
    allocation = _call(driver.cuMemRetainAllocationHandle, address)
    try:
        properties = _call(driver.cuMemGetAllocationPropertiesFromHandle, allocation)
        # Read as a number: the bindings' enum has no member for both kinds at once.
        allowed = ctypes.c_int.from_address(properties.getPtr() + 4).value
        if allowed & as_file:
            return int(_call(driver.cuMemExportToShareableHandle, allocation, as_file, 0))
        if allowed & as_fabric:
            return _bytes_of(_call(driver.cuMemExportToShareableHandle, allocation, as_fabric, 0))
    finally:
        _call(driver.cuMemRelease, allocation)
    raise LaneUnavailable(
        "its allocator made this GPU memory unshareable. Use cudaMalloc's memory, or with torch's "
        "expandable segments set TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"
    )


def map_export(peer: Export, files: list[int], ordinal: int, undo: contextlib.ExitStack) -> int:
    """The region's address for kernels on our GPU. Closing `undo` unmaps it."""
    driver = _driver()
    if peer.kind == "legacy":
        handle = _filled(driver.CUipcMemHandle(), b"".join(peer.handles))
        flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        base = int(_call(driver.cuIpcOpenMemHandle, handle, flags))
        undo.callback(driver.cuIpcCloseMemHandle, base)
        return base + peer.offset
    kinds, total = driver.CUmemAllocationHandleType, sum(peer.sizes)
    fabric = [_filled(driver.CUmemFabricHandle(), handle) for handle in peer.handles]
    handles, kind = (
        (files, kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        if peer.kind == "file"
        else ([handle.getPtr() for handle in fabric], kinds.CU_MEM_HANDLE_TYPE_FABRIC)
    )
    if len(handles) != len(peer.sizes):
        raise LaneUnavailable("some of the peer's CUDA handles are missing")
    start = base = int(_call(driver.cuMemAddressReserve, total, 0, 0, 0))
    undo.callback(driver.cuMemAddressFree, base, total)
    for handle, size in zip(handles, peer.sizes, strict=True):
        allocation = _call(driver.cuMemImportFromShareableHandle, handle, kind)
        try:
            _call(driver.cuMemMap, start, size, 0, allocation, 0)
        finally:
            _call(driver.cuMemRelease, allocation)  # the mapping holds it from here on
        undo.callback(driver.cuMemUnmap, start, size)
        start += size
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = ordinal
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    _call(driver.cuMemSetAccess, base, total, [access], 1)
    return base + peer.offset
