"""One way to move pages, as each of its two processes sees it."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from kvfabric.bench.transfer.workload import Pages, Workload

TURN_TIMEOUT_S = 300
DEVICES = ("cpu", "cuda", "cpu-to-cuda", "cuda-to-cpu")
"""Where both pools lie, or else the source's and the reader's."""


class Entry(msgspec.Struct, frozen=True):
    """Entries with one name and lane are settings of one row, and the best is reported."""

    name: str
    lane: str
    setting: str = ""
    pushes: bool = False
    """The source starts each transfer, and times it."""


class Setup(msgspec.Struct, frozen=True):
    entry: Entry
    is_source: bool
    pool_bytes: int
    device: str

    @property
    def is_on_gpu(self) -> bool:
        """Whether this side's pool is."""
        return (self.device.startswith if self.is_source else self.device.endswith)("cuda")


class Contender(ABC):
    needs_polling = False
    scatters = True

    def __init__(self, setup: Setup, pool: Any, host: str) -> None:
        self.setup, self.pool, self.host = setup, pool, host
        self.entry = setup.entry

    @abstractmethod
    def start(self) -> bytes:
        """Returns what the other side's `connect` needs."""

    @abstractmethod
    def connect(self, other: bytes) -> None: ...

    def prepare(self, workload: Workload) -> None:  # noqa: B027
        """Untimed work that a deployment would do once."""

    @abstractmethod
    def move(self, remote: Pages, local: Pages, page_bytes: int) -> None:
        """Timed: from page numbers to the last byte in place."""

    def poll(self) -> None:  # noqa: B027
        """Called in a loop on the passive side during a turn, if `needs_polling`."""
