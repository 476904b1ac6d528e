"""Allocates host memory that another process on this host can map."""

import ctypes
import fcntl
import math
import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import UsageError
from kvfabric.base.host_memory import available_memory
from kvfabric.base.sizes import HUGE_PAGE, format_size
from kvfabric.transports.memory import Memory

# Python's mmap module lacks these constants of Linux.
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_files: dict[int, tuple[int, int]] = {}
"""Maps the address of each live allocation to its size and its file descriptor."""


def allocate(size: int) -> NDArray[np.uint8]:
    """Allocate zeroed host memory that peers can read over `shm:mapped`, the fastest host lane.

    The file behind the memory has no name, so a crash leaves nothing behind.
    """
    if size <= 0:
        raise UsageError(f"cannot allocate {size} bytes")
    available = available_memory()
    if size > available:
        raise UsageError(
            f"cannot allocate {format_size(size)}: only {format_size(available)} is available"
        )
    file, padded = sparse_file(size)
    try:
        os.posix_fallocate(file, 0, padded)
        pool = map_file(file, padded, writable=True)[:size]
    except OSError as error:
        os.close(file)
        raise UsageError(f"cannot allocate {format_size(size)}: {error}") from None
    _files[pool.ctypes.data] = (size, file)
    weakref.finalize(pool.base, _forget, pool.ctypes.data).atexit = False
    return pool


def sparse_file(size: int) -> tuple[int, int]:
    """Return a nameless file in memory that has no pages yet, and its size in whole pages."""
    granule = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    padded = math.ceil(size / granule) * granule
    file = os.memfd_create("kvfabric", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(file, padded)
    # A file that shrank would kill its readers with SIGBUS.
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return file, padded


def _forget(address: int) -> None:
    _, file = _files.pop(address)
    os.close(file)


def backing_file(memory: Memory) -> tuple[int, int] | None:
    """Return the file and offset behind memory from `allocate`, or None for other memory."""
    for address, (size, file) in _files.copy().items():  # A finalizer may change _files meanwhile.
        if address <= memory.address and memory.address + memory.size <= address + size:
            return file, memory.address - address
    return None


def map_file(file: int, size: int, *, writable: bool, lazily: bool = False) -> NDArray[np.uint8]:
    """Map a file at a huge-page boundary, which Python's mmap cannot."""
    arena = np.frombuffer(mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
    start = -arena.ctypes.data % HUGE_PAGE
    address = arena.ctypes.data + start
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if _libc.mmap(address, size, access, mmap.MAP_SHARED | _MAP_FIXED, file, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if not lazily:
        fault_in(address, size)
    return arena[start : start + size]


def fault_in(address: int, size: int) -> None:
    """Have a mapped range's pages ready before their first use, as huge pages if possible."""
    # Both are hints, which older kernels refuse. Huge pages spare scattered reads a TLB miss each.
    _libc.madvise(address, size, _MADV_COLLAPSE)
    _libc.madvise(address, size, _MADV_POPULATE_READ)


def give_pages(memory: NDArray[np.uint8]) -> None:
    """Give pages to a part of a mapped file. It begins at a huge page's boundary."""
    # The kernel makes a huge page of any range that has one small page, and on that page's node.
    # That takes a seventh of the time that it needs to merge a range which has them all.
    memory[::HUGE_PAGE].max()
    fault_in(memory.ctypes.data, memory.size)
    memory[:: mmap.PAGESIZE].max()  # An older kernel has ignored those hints.


def use_huge_pages(memory: Memory) -> None:
    """Ask the kernel to move resident host memory onto huge pages. It may refuse.

    A peer's `cma` read pins the memory page by page, so larger pages make that read faster.
    """
    if memory.gpu is not None:
        return
    for buffer in memory.buffers:
        skipped = -buffer.address % HUGE_PAGE
        size = (buffer.size - skipped) // HUGE_PAGE * HUGE_PAGE
        if size > 0:
            _libc.madvise(buffer.address + skipped, size, _MADV_COLLAPSE)
