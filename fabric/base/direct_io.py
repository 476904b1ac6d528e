"""Reading and writing files past the page cache, or through it where the file system insists."""

import contextlib
import errno
import fcntl
import mmap
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, wait

from kvfabric.base.sizes import HUGE_PAGE, MIB

BLOCK = 4096
"""Direct I/O takes addresses, offsets and lengths that are multiples of this."""
REQUEST_BYTES = 4 * MIB

_spare_buffers: deque[memoryview] = deque()


@contextlib.contextmanager
def aligned_buffer(size: int) -> Iterator[memoryview]:
    """Lend memory that suits direct I/O. It is kept for the next borrower, on any thread.

    New memory would cost page faults. Huge pages also make each request cheaper for the kernel.
    """
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        buffer = memoryview(b"")
    if len(buffer) <= size:
        memory = mmap.mmap(-1, (size // HUGE_PAGE + 1) * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        buffer = memoryview(memory)
    try:
        yield buffer[:size]
    finally:
        _spare_buffers.append(buffer)


def set_direct(file: int, is_direct: bool) -> bool:
    """Turn direct I/O on or off for an open file, and tell whether its file system agreed."""
    flags = fcntl.fcntl(file, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT if is_direct else flags)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def write_blocks(file: int, data: memoryview) -> int:
    """Write the whole blocks of aligned data directly, and count the bytes that went that way.

    The caller writes the rest as usual, which is all of it if the file system refuses.
    """
    if len(data) < BLOCK or not set_direct(file, True):
        return 0
    try:
        return os.write(file, data[: len(data) - len(data) % BLOCK])
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0
    finally:
        set_direct(file, False)


def read_range(file: int, into: memoryview, start: int, size: int) -> int:
    """Read `size` bytes from `start`, or up to the file's end, and count them.

    For direct I/O, `into` must be aligned, and reach to the end of the last block.
    """
    filled = 0
    while filled < size:
        try:
            received = os.preadv(file, [into[filled:]], start + filled)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            set_direct(file, False)  # Some file systems take the flag, and then want other blocks.
            received = os.preadv(file, [into[filled:]], start + filled)
        if not received:
            break
        filled += received
    return min(filled, size)


class ReadAhead:
    """Reads the start of a file on other threads, while its one owner works on what has come.

    The kernel reads nothing ahead for direct I/O, so this is what keeps the drive's queue full.
    """

    def __init__(self, file: int, size: int, threads: Executor) -> None:
        self._file = file
        self._size = size
        self._threads = threads
        self._requests: deque[tuple[int, Future[int]]] = deque()
        self._arrived = 0
        self._taken = 0
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "ReadAhead":
        with contextlib.ExitStack() as cleanup:
            self._buffer = cleanup.enter_context(aligned_buffer(self._size + -self._size % BLOCK))
            cleanup.callback(self._abandon)
            for start in range(REQUEST_BYTES, self._size, REQUEST_BYTES):
                self._requests.append((start, self._threads.submit(self._read, start)))
            self._arrived = self._read(0)  # So a small file takes no other thread.
            self._cleanup = cleanup.pop_all()
        return self

    def _read(self, start: int) -> int:
        into = self._buffer[start : start + REQUEST_BYTES]
        return read_range(self._file, into, start, min(REQUEST_BYTES, self._size - start))

    def read_next(self, count: int) -> memoryview:
        """Return the next bytes: that many, or fewer at the end. They last as the `with` does."""
        start = self._taken
        while self._arrived < start + count and self._requests:
            next_start, request = self._requests[0]
            if next_start != self._arrived:  # The file has been cut short.
                break
            self._arrived += request.result()
            self._requests.popleft()
        self._taken = min(start + count, self._arrived)
        return self._buffer[start : self._taken]

    def _abandon(self) -> None:
        """No read may outlast the buffer or the descriptor, since both are used again."""
        wait([request for _, request in self._requests if not request.cancel()])

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
