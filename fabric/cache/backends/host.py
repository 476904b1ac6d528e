"""A tier in the worker's own host memory."""

from collections.abc import Sequence

from kvfabric.cache.backends.tier import Bytes, Tier
from kvfabric.cache.slab import Slot


class HostTier(Tier):
    """Keeps plain entries in the slab, and other values on the heap. Any thread may call it."""

    def __init__(self) -> None:
        super().__init__("", "")
        self._values: dict[str, tuple[bytes, Slot | None]] = {}

    def keep(self, name: str, record: bytes, slot: Slot | None) -> None:
        """Store an entry whose layers lie in a slot, without copying them. It may have none."""
        self._values[name] = record, slot

    def slot_of(self, name: str) -> Slot | None:
        """Return the slot of an entry that has one. It does not change while it is referred to."""
        return self._values.get(name, (b"", None))[1]

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Copy the parts to the heap."""
        self._values[name] = b"".join(parts), None

    def get(self, name: str, start: int, length: int) -> Bytes | None:
        """Return a range of a value."""
        value = self._values.get(name)
        if value is None:
            return None
        head, slot = value
        if slot is None:
            return memoryview(head)[start : start + length]
        first, stop = max(start - len(head), 0), max(start + length - len(head), 0)
        return head[start : start + length] + slot.data[first:stop]

    def delete(self, name: str) -> None:
        """Drop a value. Its slot is free once nothing reads it any more."""
        self._values.pop(name, None)

    def names(self) -> set[str]:
        """List this worker's own values, since no other can write here."""
        return set(self._values)

    def holds(self, names: Sequence[str]) -> list[bool]:
        return list(map(self._values.__contains__, names))
