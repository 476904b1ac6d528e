"""What a transport implements. `Endpoint` adds checking, probing and falling back."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, Protocol

from kvfabric.transports.memory import Memory
from kvfabric.transports.spans import Spans

Fault = tuple[Literal["cancelled", "timeout", "failed"], str]


class Transfer(Protocol):
    """A read under way. It is done only once nothing can still write to the destination."""

    def done(self) -> bool: ...

    def wait(self) -> None:
        """Blocks until it is done, which the read's deadline bounds."""

    def cancel(self) -> None:
        """Stops issuing, and returns at once."""

    def fileno(self) -> int:
        """A descriptor that becomes readable when it is done."""

    def fault(self) -> Fault | None:
        """Once it is done: why it did not complete, if it did not."""


class Link(ABC):
    """A connection to one region of one peer."""

    @abstractmethod
    def read(self, spans: Spans, into: Memory, timeout: float) -> Transfer:
        """Starts a read, from any thread. The spans are merged, and lie within both regions."""

    @abstractmethod
    def close(self) -> None:
        """Ends all reads, and returns once none can write. May be called again."""


class Transport(ABC):
    """Registered under the `kvfabric.transports` entry point, whose name users then give."""

    lanes: ClassVar[tuple[str, ...]]
    """Fastest first."""

    gpu_lanes: ClassVar[tuple[str, ...]] = ()
    """The lanes that take GPU memory directly. The others reach it through staging."""

    _takes_buffer_lists: ClassVar[bool] = False
    """The built-in transports set this. The others are given one contiguous buffer at a time."""

    def __init__(self, host: str) -> None:
        self.host = host
        """The IP address to listen on, and to tell peers."""

    @abstractmethod
    def register(self, memory: Memory, lane: str) -> bytes | None:
        """Serves `memory` until `close`. Returns what `connect` needs, or raises LaneUnavailable.

        A read's destination comes through here too. Return None if it can be nothing else.
        """

    def unregister(self, memory: Memory, lane: str) -> None:  # noqa: B027
        """Stops serving `memory`, so that peers' reads of it fail. `Region.close` calls this.

        If a transport leaves it out, the memory is kept, and stays readable, until `close`.
        """

    @abstractmethod
    def connect(self, address: bytes, lane: str, timeout: float) -> Link:
        """Reaches the memory that a peer's `register` described, or raises LaneUnavailable."""

    @abstractmethod
    def close(self) -> None:
        """Stops serving. Our own links have been closed already."""
