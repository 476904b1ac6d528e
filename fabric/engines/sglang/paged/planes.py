"""Where the pages of an engine's host pool lie, and how a run of them becomes an entry's layers.

A plane is one part of every page, such as its K, or the V of one layer. An entry holds its pages'
first plane, then their second, and so on. So pages that are neighbours in the pool are neighbours
in the entry too, and the cipher can work on the pool itself.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import KVFabricError
from kvfabric.base.sizes import MIB
from kvfabric.cache.backends.tier import Bytes
from kvfabric.cache.format.sealing import Damaged, Fill

LAYER_BYTES = MIB
"""A plane is cut into layers of about this size, which stay in a core's cache."""

Plane = NDArray[np.uint8]
"""It has a row for each page of the pool."""
Slots = NDArray[np.int64]
"""The rows of some pages."""


class _Strip(NamedTuple):
    """One plane of an entry's pages from `start` to `stop`."""

    plane: Plane
    start: int
    stop: int


class PagesLent:
    """Some pages of a pool, which the tiers' threads may use until the `with` block ends.

    A thread that hangs in a tier may wake long after that, when the pages hold other KV. It then
    neither writes to them, nor stores what it has read from them.
    """

    def __init__(self, planes: Sequence[Plane], slots: Slots) -> None:
        self._planes = planes
        self._slots = slots
        self._stretch = np.cumsum(np.diff(slots, prepend=0) != 1)
        """Pages with the same number here follow each other in the pool."""
        self._changed = threading.Condition()
        self._writers = 0
        self._is_returned = False

    def __enter__(self) -> "PagesLent":
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_returned = True
            self._changed.wait_for(lambda: not self._writers)  # They only decrypt, and never hang.

    def check(self) -> None:
        """Raise unless the pages are still lent."""
        if self._is_returned:
            raise KVFabricError("its pages have gone back to the engine")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._changed:
            self.check()
            self._writers += 1
        try:
            yield
        finally:
            with self._changed:
                self._writers -= 1
                self._changed.notify()

    def _rows(self, start: int, stop: int) -> slice | Slots:
        """Return the rows of those pages. With a slice, NumPy gives a view and not a copy."""
        if self._stretch[start] != self._stretch[stop - 1]:
            return self._slots[start:stop]
        return slice(self._slots[start], self._slots[start] + stop - start)

    def layers(self, pages: range) -> list[Bytes]:
        """Return the layers of an entry with those pages. Only scattered pages are copied."""
        layers: list[Bytes] = []
        for plane in self._planes:
            step = max(LAYER_BYTES // plane.shape[1], 1)
            for start in pages[::step]:
                rows = self._rows(start, min(start + step, pages.stop))
                layers.append(plane[rows].ravel().data)
        return layers

    def filler(self, layer_bytes: Sequence[int], stored: range, wanted: range) -> Fill:
        """Say where an entry's layers go. It has the pages `stored`, of which we want some."""
        layers = list(self._strips_by_layer(layer_bytes, stored))

        @contextlib.contextmanager
        def fill(index: int) -> Iterator[memoryview | None]:
            strips = layers[index]
            if all(strip.stop <= wanted.start or wanted.stop <= strip.start for strip in strips):
                yield None
                return
            target = self._in_place(strips, wanted)
            with self._writing():
                buffer = np.empty(layer_bytes[index], np.uint8) if target is None else target
                yield buffer.data
                if target is None:
                    self._scatter(buffer, strips, wanted)

        return fill

    def _strips_by_layer(self, layer_bytes: Sequence[int], stored: range) -> Iterator[list[_Strip]]:
        """The first release stored a page as a single layer, so a layer may span several planes."""
        if sum(layer_bytes) != len(stored) * sum(plane.shape[1] for plane in self._planes):
            raise Damaged("its size does not fit its pages")
        number, start = 0, stored.start
        for size in layer_bytes:
            strips = []
            while size:
                plane = self._planes[number]
                count = min(size // plane.shape[1], stored.stop - start)
                if not count:
                    raise Damaged("one of its layers ends within a page")
                strips.append(_Strip(plane, start, start + count))
                size -= count * plane.shape[1]
                start += count
                if start == stored.stop:
                    number, start = number + 1, stored.start
            yield strips

    def _in_place(self, strips: list[_Strip], wanted: range) -> NDArray[np.uint8] | None:
        """Return the stretch of the pool that is exactly this layer, if there is one."""
        plane, start, stop = strips[0]
        if len(strips) > 1 or start < wanted.start or wanted.stop < stop:
            return None
        rows = self._rows(start, stop)
        is_dense = isinstance(rows, slice) and plane[rows].flags.c_contiguous
        return plane[rows].ravel() if is_dense else None

    def _scatter(self, layer: NDArray[np.uint8], strips: list[_Strip], wanted: range) -> None:
        for plane, start, stop in strips:
            size = (stop - start) * plane.shape[1]
            pages, layer = layer[:size].reshape(stop - start, -1), layer[size:]
            first, last = max(start, wanted.start), min(stop, wanted.stop)
            plane[self._slots[first:last]] = pages[first - start : last - start]
