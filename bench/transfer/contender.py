"""What each contender of the transfer benchmark implements."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from kvfabric.bench.transfer.workload import Pages, PageWorkload

TURN_TIMEOUT_S = 300
DEVICES = ("cpu", "cuda", "cpu-to-cuda", "cuda-to-cpu")
"""A device says where both pools lie, or else where the source's and the reader's do."""


class Entrant(msgspec.Struct, frozen=True):
    """One contender in one setting.

    Entrants with the same name and lane share a row of the report, which shows the best of them.
    """

    name: str
    lane: str
    setting: str = ""
    pushes: bool = False
    """If this is set, the source starts and times each transfer, in place of the reader."""


class SideSetup(msgspec.Struct, frozen=True):
    """A setup tells a runner which side of which contender it is."""

    entry: Entrant
    is_source: bool
    pool_bytes: int
    device: str
    transports: str = ""
    """In the race of whole handoffs, our agents may use these."""

    @property
    def is_on_gpu(self) -> bool:
        """Whether this side's pool is in GPU memory."""
        if self.is_source:
            return self.device.startswith("cuda")
        return self.device.endswith("cuda")


class TransferContender(ABC):
    """A contender is one way to move pages. The source and the reader each have an instance.

    It belongs to its runner, which calls one method at a time.
    """

    needs_polling = False
    """If this is set, the passive side makes progress only while `poll` is called."""
    scatters = True
    """If this is false, the contender moves one contiguous range in place of shuffled pages."""

    def __init__(self, setup: SideSetup, pool: Any, host: str) -> None:
        self.setup = setup
        self.pool = pool
        self.host = host
        self.entry = setup.entry

    @abstractmethod
    def start(self) -> bytes:
        """Register the pool, and return what the other side's `connect` needs."""

    @abstractmethod
    def connect(self, other: bytes) -> None:
        """Connect to the other side, given what its `start` returned."""

    def prepare(self, workload: PageWorkload) -> None:  # noqa: B027
        """Do, untimed, the work that a deployment would do only once."""

    @abstractmethod
    def move(self, remote: Pages, local: Pages, page_bytes: int) -> None:
        """Copy the source's `remote` pages to the reader's `local` pages. This is timed."""

    def poll(self) -> None:  # noqa: B027
        """Make progress on the passive side. It is called in a loop if `needs_polling`."""
