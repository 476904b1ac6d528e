"""An engine's buffers, which come and go, and the regions that hold them."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kvfabric.base.errors import UsageError
from kvfabric.transports import _core
from kvfabric.transports.endpoint import Endpoint
from kvfabric.transports.memory import Memory
from kvfabric.transports.region import Region


class Registered(NamedTuple):
    """A region, and the endpoint that has it."""

    endpoint: Endpoint
    region: Region


class Directory(NamedTuple):
    """The regions at one moment. A region's number is never used again."""

    regions: Mapping[int, Registered]
    entries: bytes
    """Lets `_core.locate` turn an address into a region and an offset, here or in a peer."""


def _entries_of(regions: Mapping[int, Registered]) -> bytes:
    """List each buffer by its address, but for those that lie within another."""
    rows = []
    for number, (_, region) in regions.items():
        offset = 0
        for address, size in region.memory.places:
            rows.append((address, size, number, offset))
            offset += size
    outer, end = [], 0
    for row in sorted(rows, key=lambda row: (row[0], -row[1])):
        if row[0] + row[1] > end:
            outer.append(row)
            end = row[0] + row[1]
    return np.array(outer, np.uint64).tobytes()


class Buffers:
    """Keeps a region for each device of each registration. Any thread may use it.

    Once a GPU has a buffer, host memory goes to the endpoint `beside_gpus`, if there is one.
    """

    def __init__(self, endpoint: Endpoint, beside_gpus: Callable[[], Endpoint] | None) -> None:
        self._endpoint = endpoint
        self._beside_gpus = beside_gpus
        self._numbers = itertools.count(1)
        self._changing = threading.Lock()
        self._is_closed = False
        self.directory = Directory({}, b"")
        """Each change replaces it whole."""

    def _by_address(self) -> dict[int, Memory]:
        regions = self.directory.regions.values()
        return {each.address: each for _, region in regions for each in region.memory.buffers}

    def add(self, buffers: list[Memory]) -> None:
        """Register all of them, or none."""
        with self._changing:
            if self._is_closed:
                raise UsageError("the engine is closed")
            known, new = self._by_address(), []
            for buffer in buffers:
                if buffer.address not in known:
                    known[buffer.address] = buffer
                    new.append(buffer)
                elif (size := known[buffer.address].size) != buffer.size:
                    raise UsageError(
                        f"{buffer.address:#x} is registered with {size} bytes, not {buffer.size}"
                    )
            has_gpu = any(buffer.gpu is not None for buffer in known.values())
            self._replace((), list(self._grouped(new, has_gpu)))

    def _grouped(
        self, buffers: list[Memory], has_gpu: bool
    ) -> Iterator[tuple[Endpoint, list[Memory]]]:
        for gpu, writable in dict.fromkeys((each.gpu, each.writable) for each in buffers):
            alike = [each for each in buffers if (each.gpu, each.writable) == (gpu, writable)]
            beside = self._beside_gpus if has_gpu and gpu is None else None
            for first in range(0, len(alike), _core.MAX_BUFFERS):
                endpoint = beside() if beside else self._endpoint
                yield endpoint, alike[first : first + _core.MAX_BUFFERS]

    def remove(self, addresses: set[int]) -> None:
        """Withdraw those buffers. A region cannot shrink, so a new one takes what is left of it."""
        with self._changing:
            if unknown := addresses - self._by_address().keys():
                raise UsageError(f"no registered buffer starts at {min(unknown):#x}")
            closing, rests = [], []
            for number, (endpoint, region) in self.directory.regions.items():
                rest = [each for each in region.memory.buffers if each.address not in addresses]
                if len(rest) < len(region.memory.buffers):
                    closing.append(number)
                    rests += [(endpoint, rest)] if rest else []
            self._replace(closing, rests)

    def _replace(self, closing: Collection[int], new: list[tuple[Endpoint, list[Memory]]]) -> None:
        """The old regions close last, so that a write which that breaks finds the new ones."""
        if not (closing or new):
            return
        old = self.directory.regions
        regions = {number: each for number, each in old.items() if number not in closing}
        with contextlib.ExitStack() as on_error:
            for endpoint, buffers in new:
                region = on_error.enter_context(endpoint.register(buffers))
                regions[next(self._numbers)] = Registered(endpoint, region)
            on_error.pop_all()
        self.directory = Directory(regions, _entries_of(regions))
        for number in closing:
            old[number].region.close()

    def close(self) -> None:
        """Withdraw every buffer, and take no more."""
        with self._changing:
            self._is_closed = True
            self._replace(list(self.directory.regions), [])
