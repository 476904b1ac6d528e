"""The host tier, whose entries are slots of the slab."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from kvfabric.cache.backends.host import HostTier
from kvfabric.cache.format.chunks import Content, Label
from kvfabric.cache.format.sealing import Header, Seal
from kvfabric.cache.slab import Slot
from kvfabric.cache.store.index import Entry
from kvfabric.cache.store.store import Store

HOST = "host"


class HostStore(Store):
    """A store that never blocks for long, so an event loop may call it too. It encrypts nothing."""

    tier: HostTier

    def __init__(self, budget: int, quota: float = 1.0) -> None:
        super().__init__(HOST, HostTier(), Seal(None), budget, quota)
        self.index.set_knows_pins()
        self.sees_all_writers = True
        self._slot_bytes = 0

    def room_for(self, header: Header) -> int:
        """Count a whole slot for an entry that lies in one, although a piece may not fill it."""
        size = super().room_for(header)
        return max(size, self._slot_bytes) if size and header.codec == "none" else size

    def keep(
        self, chunks: Sequence[tuple[Label, Content, Slot]], layout: str, spared: set[str]
    ) -> list[Entry]:
        """Make slots into entries, without copying them. If not all fit, it raises TierFull."""
        rows = []
        values = []
        for label, (dtype, sizes), slot in chunks:
            self._slot_bytes = len(slot.data)
            name = self.seal.name("kv", label.key)
            header = Header(label, layout, dtype, "none", sizes, sizes, salt=b"")
            record = self.seal.pack_record(name, header)
            rows.append(self.describe(name, header, len(record)))
            values.append((name, record, slot if sizes else None))
        tenant = rows[0].tenant
        totals = list(accumulate((row.size for row in rows), initial=0))
        wanted = totals[bisect_right(totals, self._limit(tenant)) - 1]
        with self._making_room:
            fitting = bisect_right(totals, self.make_room(tenant, wanted, spared)) - 1
            for value in values[:fitting]:
                self.tier.keep(*value)
            self.index.add(rows[:fitting], self.capacity_for(rows[0].size))
        self.counters["writes"] += fitting
        if fitting < len(rows):
            raise self.full()
        return [row.as_entry() for row in rows]
