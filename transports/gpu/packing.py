"""Between two GPUs over RDMA, spans that are too small for the NIC are packed at the source."""

import logging
import threading
from collections.abc import Callable

from kvfabric.base.errors import describe
from kvfabric.base.sizes import KIB, MIB
from kvfabric.transports.interface import Link, Transfer
from kvfabric.transports.memory import Memory
from kvfabric.transports.spans import Spans

log = logging.getLogger(__name__)

SMALLEST_DIRECT_SPAN = 16 * KIB
"""At this size 400 Gbit/s takes 3 million gets a second, which is about what a NIC completes."""
SMALLEST_PACKED_READ = MIB
"""For less, the two kernels and the request to the source take longer than the gets would."""


def is_scattered(spans: Spans) -> bool:
    """Tell whether a NIC would move these spans faster if they were packed."""
    return SMALLEST_PACKED_READ <= spans.nbytes < len(spans) * SMALLEST_DIRECT_SPAN


class PackingLink(Link):
    """Gives each read to a direct link, or to a staged one on the same lane.

    The staged link holds a ring at each end, so it is opened only once a read could use it. Until
    then, and if that fails, all reads go directly. Any thread may use this link.
    """

    def __init__(self, direct: Link, open_staged: Callable[[], Link]) -> None:
        self.rails = direct.rails
        self._direct = direct
        self._open_staged = open_staged
        self._staged: Link | None = None
        self._is_wanted = False
        self._is_closed = False
        self._lock = threading.Lock()

    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        link, _ = self._carrier(is_scattered(spans))
        return link.read(spans, into, timeout)

    def _carrier(self, is_scattered: bool) -> tuple[Link, bool]:
        if is_scattered:
            if self._staged is not None:
                return self._staged, False
            self._start_opening()
        return self._direct, is_scattered

    def _start_opening(self) -> None:
        with self._lock:
            was_wanted, self._is_wanted = self._is_wanted, True
        if not was_wanted:
            threading.Thread(target=self._open, name="kvfabric-pack", daemon=True).start()

    def _open(self) -> None:
        try:
            staged = self._open_staged()
        except Exception as error:
            if not self._is_closed:
                log.warning("each small span stays a get of its own: %s", describe(error))
            return
        with self._lock:
            if self._is_closed:
                staged.close()
            else:
                self._staged = staged

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._direct.close()
        if self._staged is not None:
            self._staged.close()
