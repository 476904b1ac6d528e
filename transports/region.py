"""A region of registered memory, and the descriptor that peers get for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Self

import msgspec

from kvfabric.base.errors import LaneUnavailable, UsageError
from kvfabric.transports.checked import decode_checked
from kvfabric.transports.lanes import tcp
from kvfabric.transports.memory import Memory
from kvfabric.transports.registry import Route

DESCRIPTOR_VERSION = 2


class StagingOffer(msgspec.Struct, frozen=True):
    """Tells a reader where to ask for GPU memory to be gathered into a host ring.

    `routes` lists the routes over which that ring can then be read.
    """

    address: tcp.TcpAddress
    routes: list[str]


class Descriptor(msgspec.Struct, frozen=True):
    """A descriptor holds all that a peer needs to read a region. It travels with a checksum."""

    version: int
    machine: str
    size: int
    addresses: dict[str, bytes]
    """Maps each route to the address that its transport's `register` returned."""
    broken: dict[str, str]
    """Maps each route that should have worked at the owner to the reason why it did not."""
    staging: StagingOffer | None
    """Set if, and only if, the memory is on a GPU."""
    checker: tcp.TcpAddress | None
    """A reader asks for checksums here. It is None unless the owner's endpoint verifies."""
    namespaces: dict[str, str] = {}
    """Tells which same-host lanes can reach the owner. See `lanes/same_host.py`."""


@dataclass(frozen=True, eq=False)
class Region:
    """A region is memory that an endpoint has registered. Any thread may use or close it.

    The memory stays registered, and alive, until the region or its endpoint closes.
    """

    descriptor: bytes = field(repr=False)
    """Send these bytes to a peer by any means. Whoever holds them can read the region."""
    memory: Memory
    _served: tuple[Route, ...]
    _refusals: dict[Route, LaneUnavailable] = field(repr=False)
    _unregister: Callable[["Region"], None] = field(repr=False)

    def close(self) -> None:
        """Close the connections that read into the region, and stop serving it to peers.

        Peers' reads fail from then on, so the memory may be changed. It may be freed too, unless a
        reader has it mapped over CUDA IPC.
        """
        self._unregister(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@cache
def this_machine() -> str:
    """Return an id that all processes and containers on this host share: the kernel's boot id."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def decode_descriptor(descriptor: bytes) -> Descriptor:
    """Parse a peer's descriptor. Raise UsageError if it is damaged or of another version."""
    try:
        peer = decode_checked(descriptor, Descriptor)
    except ValueError as error:
        raise UsageError(f"that is not a region's descriptor: {error}") from None
    if peer.version != DESCRIPTOR_VERSION:
        raise UsageError(
            f"the descriptor has version {peer.version}, ours is {DESCRIPTOR_VERSION}. "
            "Run the same kvfabric on both sides."
        )
    return peer
