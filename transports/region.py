"""Registered memory, and what a peer is told of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Self

import msgspec

from kvfabric.base.errors import LaneUnavailable, UsageError
from kvfabric.transports.lanes import tcp
from kvfabric.transports.memory import Memory
from kvfabric.transports.registry import Route

DESCRIPTOR_VERSION = 2


class Staging(msgspec.Struct, frozen=True):
    """Where to ask for GPU memory to be gathered into a host ring, and the routes to that ring."""

    address: tcp.Address
    routes: list[str]


class Descriptor(msgspec.Struct, frozen=True):
    version: int
    machine: str
    size: int
    addresses: dict[str, bytes]
    """By route, as each transport's `register` gave it."""
    broken: dict[str, str]
    """Why a route that should be among the addresses is not."""
    staging: Staging | None
    """There if, and only if, the memory is on a GPU."""
    checker: tcp.Address | None
    """Where to ask for checksums, if its endpoint verifies."""


@dataclass(frozen=True, eq=False)
class Region:
    """Registered memory. It stays registered, and alive, until it or its endpoint closes."""

    descriptor: bytes = field(repr=False)
    """Give it to a peer, by any means. Whoever holds it can read the region."""
    memory: Memory
    _served: tuple[Route, ...]
    _refusals: dict[Route, LaneUnavailable] = field(repr=False)
    _unregister: Callable[["Region"], None] = field(repr=False)

    def close(self) -> None:
        """Closes the connections that read into the region, and stops serving it to peers.

        Their reads fail from then on, so the memory may be changed. It may be freed too, unless a
        reader has it mapped over CUDA IPC. A plug-in transport needs `unregister` to take part.
        """
        self._unregister(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@cache
def this_machine() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def decode_descriptor(descriptor: bytes) -> Descriptor:
    try:
        peer = msgspec.msgpack.decode(descriptor, type=Descriptor)
    except (msgspec.DecodeError, TypeError, RecursionError, UnicodeError) as error:
        raise UsageError(f"that is not a region's descriptor: {error}") from None
    if peer.version != DESCRIPTOR_VERSION:
        raise UsageError(
            f"the descriptor has version {peer.version}, ours is {DESCRIPTOR_VERSION}. "
            "Run the same kvfabric on both sides."
        )
    return peer
