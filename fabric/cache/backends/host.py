"""A tier in the worker's own host memory."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from kvfabric.cache.tier import Bytes, Tier


class HostTier(Tier):
    """Keeps each entry in an array, which never changes once stored, so any thread may call it.

    An engine on a GPU passes an `allocate` that returns page-locked memory.
    """

    def __init__(self, allocate: Callable[[int], NDArray[np.uint8]] | None = None) -> None:
        super().__init__("", "")
        self._allocate = allocate or (lambda size: np.empty(size, np.uint8))
        self._entries: dict[str, NDArray[np.uint8]] = {}

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Copy the parts into one new array."""
        arrays = [np.frombuffer(part, np.uint8) for part in parts]
        entry = self._allocate(sum(map(len, arrays)))
        self._entries[name] = np.concatenate(arrays, out=entry)

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Return a view of the stored bytes, without copying them."""
        entry = self._entries.get(name)
        return None if entry is None else entry[start : start + length].data

    def delete(self, name: str) -> None:
        """Drop the array. Views that `get` has returned stay valid."""
        self._entries.pop(name, None)

    def names(self) -> set[str]:
        """List this worker's own entries, since no other can write here."""
        return set(self._entries)
