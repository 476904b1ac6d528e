"""Appending lines to a file that may be slow or full, and that other processes append to."""

import fcntl
import logging
import os
import threading
import time
from collections import deque

from kvfabric.base.errors import describe

log = logging.getLogger(__name__)

MAX_WAITING_LINES = 8192
_WRITE_EVERY_S = 0.1
_WARN_EVERY_S = 60.0
_LAST_WRITE_S = 2.0


def open_for_appending(path: str) -> int:
    """Open or make the file, and return its descriptor. It can also be read, to check its end."""
    return os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)


class LineWriter:
    """Takes lines on the event loop, and writes them on a thread of its own.

    A line that cannot be written, or that finds too many others waiting, is dropped and counted.
    """

    def __init__(self, path: str) -> None:
        self.dropped = 0
        self._path = path
        self._waiting: deque[bytes] = deque()
        self._next_warning = 0.0
        self._counting = threading.Lock()
        self._closing = threading.Event()
        # As a daemon, a thread that hangs in a write does not keep the process from ending.
        self._thread = threading.Thread(target=self._run, name="line-writer", daemon=True)
        self._thread.start()

    def add(self, line: bytes) -> None:
        """Queue a line, which must end with a newline. This never waits for the file."""
        if len(self._waiting) < MAX_WAITING_LINES:
            self._waiting.append(line)
        else:
            self._drop(1, "it is too slow")

    def close(self) -> None:
        """Write the lines that still wait, unless the file takes too long over them."""
        self._closing.set()
        self._thread.join(_LAST_WRITE_S)
        if self._thread.is_alive():
            log.warning("%s lacks its last lines, because a write to it hangs", self._path)
        if self.dropped:
            log.warning("%s lacks %d lines that were dropped", self._path, self.dropped)

    def _run(self) -> None:
        while not self._closing.wait(_WRITE_EVERY_S):
            self._write_waiting()
        self._write_waiting()

    def _write_waiting(self) -> None:
        lines = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not lines:
            return
        unwritten = b"".join(lines)
        try:
            # Opening it each time follows a file that has been moved away or deleted.
            with open(open_for_appending(self._path), "wb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if _ends_within_a_line(file.fileno()):
                    file.write(b"\n")
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
        except OSError as error:
            self._drop(unwritten.count(b"\n"), describe(error))

    def _drop(self, lines: int, cause: str) -> None:
        now = time.monotonic()
        with self._counting:
            self.dropped += lines
            if now < self._next_warning:
                return
            self._next_warning = now + _WARN_EVERY_S
        log.warning("dropping lines of %s, %d so far: %s", self._path, self.dropped, cause)


def _ends_within_a_line(descriptor: int) -> bool:
    """Tell whether a crash or a full disk has cut the file's last line short."""
    size = os.fstat(descriptor).st_size
    return size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
