"""Where entries are kept. A tier stores named bytes, and knows nothing of KV or of encryption."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points

import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import UsageError, describe

GROUP = "kvfabric.tiers"

Bytes = bytes | memoryview


class Tier(ABC):
    """Called from several threads. It may block, and raise anything: that counts as a miss.

    A plug-in is registered under the entry point `kvfabric.tiers`, and made with the user's
    `place` and a `namespace` that must keep its names apart from all else there.
    """

    def __init__(self, place: str, namespace: str) -> None:
        self.place, self.namespace = place, namespace

    @abstractmethod
    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Stores the parts end to end. A reader must see all of it, or what was there before."""

    @abstractmethod
    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Fewer bytes at the end, and None if there is no such name."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """A name that is not there is no error."""

    @abstractmethod
    def names(self) -> set[str]: ...


class HostTier(Tier):
    def __init__(self, allocate: Callable[[int], NDArray[np.uint8]] | None = None) -> None:
        """An engine on a GPU gives a function that allocates pinned memory."""
        super().__init__("", "")
        self._allocate = allocate or (lambda size: np.empty(size, np.uint8))
        self._entries: dict[str, NDArray[np.uint8]] = {}

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        arrays = [np.frombuffer(part, np.uint8) for part in parts]
        self._entries[name] = np.concatenate(arrays, out=self._allocate(sum(map(len, arrays))))

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        entry = self._entries.get(name)
        return None if entry is None else entry[start : start + length].data

    def delete(self, name: str) -> None:
        self._entries.pop(name, None)

    def names(self) -> set[str]:
        return set(self._entries)


def plugged_in_tier(name: str) -> type[Tier]:
    found = entry_points(group=GROUP)
    if name not in found.names:
        raise UsageError(
            f"there is no tier {name!r}. Installed: {', '.join(found.names) or 'none'}."
        )
    try:
        kind: type[Tier] = found[name].load()
    except Exception as error:
        raise UsageError(f"the tier {name!r} failed to load: {describe(error)}") from error
    return kind
