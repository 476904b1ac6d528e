"""Where entries are kept. A tier stores named bytes, and knows nothing of KV or of encryption."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.metadata import entry_points

from kvfabric.base.errors import UsageError, describe

GROUP = "kvfabric.tiers"

Bytes = bytes | memoryview


class Tier(ABC):
    """A tier is storage for named byte strings, such as a folder or a Redis server.

    Its methods are called from several threads. They may block, and may raise anything, which
    counts as a miss.

    A plug-in is registered under the entry point `kvfabric.tiers`. It is made with the `place` that
    the user gave, and a `namespace` that must keep its names apart from all else there.
    """

    def __init__(self, place: str, namespace: str) -> None:
        self.place = place
        self.namespace = namespace

    @abstractmethod
    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Store the parts end to end. A reader must see all of them, or what was there before."""

    @abstractmethod
    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Return up to `length` bytes from offset `start`, or None if there is no such name."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove what is stored under the name. A name that is not there is no error."""

    @abstractmethod
    def names(self) -> set[str]:
        """List every name in the namespace, including those that other workers have stored."""


def plugged_in_tier(name: str) -> type[Tier]:
    """Load the class that a package has registered under the entry point `kvfabric.tiers`."""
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
