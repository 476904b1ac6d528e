"""A tier in host memory."""

import threading
from collections.abc import Sequence

from kvfabric.cache.backends.tier import Bytes, Tier
from kvfabric.cache.slab import Slot, room_for


class HostTier(Tier):
    """Keeps plain entries in the slab, and other values on the heap. Any thread may call it."""

    def __init__(self) -> None:
        super().__init__("", "")
        self._values: dict[str, tuple[bytes, Slot | None]] = {}
        self._by_offset: dict[int, str] = {}
        self._lock = threading.Lock()
        self.slot_bytes = 0
        """The entries take this much of the slab."""

    def keep(self, name: str, record: bytes, slot: Slot | None) -> None:
        """Store an entry whose layers lie in a slot, without copying them. It may have none."""
        with self._lock:
            self._set(name, (record, slot))

    def _set(self, name: str, value: tuple[bytes, Slot | None] | None) -> None:
        if earlier := self.slot_of(name):
            del self._by_offset[earlier.offset]
            self.slot_bytes -= room_for(len(earlier.data))
        if value is None:
            self._values.pop(name, None)
            return
        self._values[name] = value
        if value[1] is not None:
            self._by_offset[value[1].offset] = name
            self.slot_bytes += room_for(len(value[1].data))

    def slot_at(self, offset: int) -> Slot | None:
        """Return the slot that begins there, if an entry lies in it."""
        with self._lock:
            return self.slot_of(self._by_offset.get(offset, ""))

    def move(self, old: Slot, copy: Slot) -> None:
        """Have the entry that lies in a slot, if any still does, lie in its copy."""
        with self._lock:
            if name := self._by_offset.get(old.offset):
                self._set(name, (self._values[name][0], copy))

    def slot_of(self, name: str) -> Slot | None:
        """Return the slot of an entry that has one. It does not change while it is referred to."""
        return self._values.get(name, (b"", None))[1]

    def put(self, name: str, parts: Sequence[Bytes]) -> None:
        """Copy the parts to the heap."""
        self.keep(name, b"".join(parts), None)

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
        with self._lock:
            self._set(name, None)

    def names(self) -> set[str]:
        """List the values. No other process can write here."""
        return set(self._values)

    def holds(self, names: Sequence[str]) -> list[bool]:
        return list(map(self._values.__contains__, names))
