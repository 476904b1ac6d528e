"""What each transport implements, built in or not. `Endpoint` adds checks, probes and fallbacks."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, Protocol

from kvfabric.transports.memory import Memory
from kvfabric.transports.spans import Spans

Fault = tuple[Literal["cancelled", "timeout", "failed"], str]
"""A fault says how a read ended, and gives the reason in words."""


class Transfer(Protocol):
    """A transfer is one read on one link. It is done only once nothing can still write."""

    def done(self) -> bool:
        """Tell, without blocking, whether the transfer has ended."""

    def wait(self) -> None:
        """Block until the transfer is done. The read's deadline bounds the wait."""

    def cancel(self) -> None:
        """Stop issuing copies, and return at once."""

    def fileno(self) -> int:
        """Return a file descriptor that becomes readable when the transfer is done."""

    def fault(self) -> Fault | None:
        """Return why the transfer failed, or None if it succeeded. Call this once it is done."""


class Link(ABC):
    """A link reads from one region of one peer over one lane. Any thread may call it."""

    rails: int = 1
    """Small reads take turns on this many paths, so it takes as many probes to try them all."""

    @abstractmethod
    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        """Start a read. The spans have been merged, and they lie within both regions."""

    @abstractmethod
    def close(self) -> None:
        """End all reads, and return once none can write. This may be called more than once."""

    def _carrier(self, is_scattered: bool) -> tuple["Link", bool]:
        """Return the link that this one hands such reads to, and whether that may yet change."""
        return self, False


class Transport(ABC):
    """A transport serves memory and opens links, over one or more lanes.

    A package registers its subclass under the entry point `kvfabric.transports`, and users choose
    it by that entry's name. Each endpoint makes its own instance. The endpoint calls `register` and
    `unregister` under its lock, and `connect` from any thread.
    """

    lanes: ClassVar[tuple[str, ...]]
    """The names of the transport's lanes, fastest first."""

    gpu_lanes: ClassVar[tuple[str, ...]] = ()
    """The lanes that take GPU memory directly. The others reach it through staging."""

    def __init__(self, host: str) -> None:
        self.host = host
        """The transport listens on this IP address, and gives it to peers."""

    @abstractmethod
    def register(self, memory: Memory, lane: str) -> bytes | None:
        """Start serving `memory`. Return what a peer's `connect` needs, or raise LaneUnavailable.

        The memory is a whole region, which may have many `buffers`. The destinations of reads are
        registered here too. Return None for memory that this lane can read into but cannot serve.
        """

    @abstractmethod
    def unregister(self, memory: Memory, lane: str) -> None:
        """Stop serving `memory`. Once this returns, no read of it that is under way may succeed."""

    @abstractmethod
    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        """Open a link to the address from a peer's `register`, or raise LaneUnavailable."""

    @abstractmethod
    def close(self) -> None:
        """Stop serving. The endpoint has already closed this transport's own links."""
