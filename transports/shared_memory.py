"""Pools of host memory that a peer on this host can map."""

import ctypes
import fcntl
import math
import mmap
import os
import weakref

import numpy as np
import psutil
from numpy.typing import NDArray

from kvfabric.base.errors import UsageError
from kvfabric.base.sizes import MIB, format_size
from kvfabric.transports.memory import Memory

HUGE_PAGE = 2 * MIB
_MAP_FIXED, _MADV_POPULATE_READ, _MADV_COLLAPSE = 0x10, 22, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_files: dict[int, tuple[int, int]] = {}  # the address of a live allocation -> its size and file


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed host memory that `shm` can map. It has no name, so a crash leaves nothing behind."""
    if size <= 0:
        raise UsageError(f"cannot allocate {size} bytes")
    if size > (available := psutil.virtual_memory().available):
        raise UsageError(
            f"cannot allocate {format_size(size)}: only {format_size(available)} is available"
        )
    granule = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    padded = math.ceil(size / granule) * granule
    file = os.memfd_create("kvfabric", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.posix_fallocate(file, 0, padded)
        # A file that shrank would kill its readers with SIGBUS.
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        pool = map_file(file, padded, writable=True)[:size]
    except OSError as error:
        os.close(file)
        raise UsageError(f"cannot allocate {format_size(size)}: {error}") from None
    _files[pool.ctypes.data] = (size, file)
    weakref.finalize(pool.base, _forget, pool.ctypes.data).atexit = False
    return pool


def _forget(address: int) -> None:
    os.close(_files.pop(address)[1])


def backing_file(memory: Memory) -> tuple[int, int] | None:
    """The file and offset of memory that lies within something from `allocate`."""
    for address, (size, file) in _files.copy().items():  # a finalizer may change it meanwhile
        if address <= memory.address and memory.address + memory.size <= address + size:
            return file, memory.address - address
    return None


def map_file(file: int, size: int, *, writable: bool) -> NDArray[np.uint8]:
    """Maps at a huge-page boundary, which Python's mmap cannot, and takes the faults up front."""
    arena = np.frombuffer(mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
    start = -arena.ctypes.data % HUGE_PAGE
    address = arena.ctypes.data + start
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if _libc.mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, file, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # Both are hints, which older kernels refuse. Huge pages spare scattered reads a TLB miss each.
    _libc.madvise(address, size, _MADV_COLLAPSE)
    _libc.madvise(address, size, _MADV_POPULATE_READ)
    return arena[start : start + size]


def use_huge_pages(memory: Memory) -> None:
    """A hint, for resident host memory. A peer's `cma` read pins it page by page."""
    for buffer in memory.buffers if memory.gpu is None else ():
        skipped = -buffer.address % HUGE_PAGE
        size = (buffer.size - skipped) // HUGE_PAGE * HUGE_PAGE
        if size > 0:
            _libc.madvise(buffer.address + skipped, size, _MADV_COLLAPSE)
