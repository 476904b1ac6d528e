"""Where entries are kept. A tier stores named bytes, and knows nothing of KV or of encryption."""

import contextlib
import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvfabric.base.errors import KVFabricError
from kvfabric.base.plug_ins import load_plug_in

GROUP = "kvfabric.tiers"

Bytes = bytes | memoryview
ReadNext = Callable[[int], Bytes]
"""Returns a value's next bytes: that many, or fewer at its end. They last until the next call."""
Listed = tuple[str, str, int | None]
"""A value's namespace, its name, and its size if we may know that."""


class TierFull(KVFabricError):
    """A tier has no room for a value. If `Tier.put` raises it, entries are evicted for a retry."""


class TierFailed(KVFabricError):
    """A tier raised an error, or did not deliver in time. A request treats this as a miss."""


def means_full(error: BaseException) -> bool:
    """Tell whether a tier's error says that it has no room. A file system's own error does too."""
    no_room = errno.ENOSPC, errno.EDQUOT
    return isinstance(error, TierFull) or (isinstance(error, OSError) and error.errno in no_room)


class Room(NamedTuple):
    """The bytes that a tier's storage can still take, and how many of them are for others."""

    free: int
    reserve: int


class Tier(ABC):
    """Storage for named byte strings, such as a folder or a Redis server.

    Its methods are called from several threads. They may block, and may raise anything, which
    counts as a miss.

    A plug-in is registered under the entry point `kvfabric.tiers`. It is made with the `place` that
    the user gave, and a `namespace` that must keep its names apart from all else there.
    """

    parallel_calls = 4
    """The tier is at its fastest when this many threads each read or write a whole entry."""
    index_folder: Path | None = None
    """A folder that all the tier's workers see. If it is local, they share one index in it."""
    why_deleted_values_stay: str | None = None
    """Set while `delete` can only hide values. Eviction goes on, but a clear fails with this."""

    def __init__(self, place: str, namespace: str) -> None:
        self.place = place
        self.namespace = namespace

    @abstractmethod
    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Store the parts end to end. A reader must see all of them, or what was there before.

        The parts may be views of a buffer that is used again once this returns.
        """

    @abstractmethod
    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Return up to `length` bytes from offset `start`, or None if there is no such name."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove what is stored under the name. A name that is not there is no error."""

    @abstractmethod
    def names(self) -> Iterable[str]:
        """List every name in the namespace, other workers' too. It may yield, and repeat names."""

    # ---- optional: faster ways, and further features ----

    def values_beside(self, is_wanted: Callable[[str], bool]) -> Iterator[Listed]:
        """Yield the values in those of the place's namespaces that are wanted."""
        raise NotImplementedError("this tier cannot list other namespaces")

    def free_room(self, name: str) -> Room | None:
        """Return the room where that name would be stored, or None if no limit is known."""
        return None

    def holds(self, names: Sequence[str]) -> list[bool]:
        """Tell for each name whether something is stored under it."""
        return [self.get(name, 0, 1) is not None for name in names]

    @contextlib.contextmanager
    def reading(self, name: str, size: int) -> Iterator[ReadNext]:
        """Read the first `size` bytes of one value, in order. A missing value has no bytes."""
        rest = memoryview(self.get(name, 0, size) or b"")

        def read_next(count: int) -> Bytes:
            nonlocal rest
            head, rest = rest[:count], rest[count:]
            return head

        yield read_next


def plugged_in_tier(name: str) -> type[Tier]:
    """Load the class that a package has registered under the entry point `kvfabric.tiers`."""
    kind: type[Tier] = load_plug_in("tier", GROUP, name)
    return kind
