"""Reading and writing the sealed records of a tier: entries' headers, pins and its directory."""

from collections import Counter

from kvfabric.cache.sealing import Damaged, Record, Seal
from kvfabric.cache.tier import Tier

_FIRST_READ = 4096
"""A record's length is not known in advance, and most fit in this many bytes."""


class Records:
    """A tier together with its seal. Any thread may use it, and each call may block."""

    def __init__(self, tier: Tier, seal: Seal) -> None:
        self.tier = tier
        self.seal = seal
        self.counters: Counter[str] = Counter()

    def read(self, name: str, kind: type[Record]) -> tuple[Record, int] | None:
        """Return a record, and where it ends. A damaged one is counted and deleted."""
        try:
            data = self.tier.get(name, 0, _FIRST_READ)
            if data is None:
                return None
            while (end := self.seal.record_end(data)) > len(data):
                longer = self.tier.get(name, 0, end)  # It may have been replaced meanwhile.
                if longer is None:
                    return None
                if longer[: len(data)] == data and len(longer) < end:
                    raise Damaged("it is cut short")
                data = longer
            return self.seal.unpack_record(name, data, kind), end
        except Damaged:
            self.discard(name)
            return None

    def write(self, name: str, record: object) -> None:
        """Store a record that has nothing after it."""
        self.tier.put(name, [self.seal.pack_record(name, record)])

    def discard(self, name: str) -> None:
        """Count and delete a damaged value."""
        self.counters["damaged"] += 1
        self.tier.delete(name)
