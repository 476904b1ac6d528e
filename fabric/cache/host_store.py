"""The host tier, whose entries are slots of the slab."""

from collections.abc import Sequence

from kvfabric.cache.backends.host import HostTier
from kvfabric.cache.catalog import Label
from kvfabric.cache.form import Form
from kvfabric.cache.index import Entry
from kvfabric.cache.sealing import Header, Seal
from kvfabric.cache.slab import Slot
from kvfabric.cache.store import Store

HOST = "host"


class HostStore(Store):
    """A store that never blocks for long, so an event loop may call it too. It encrypts nothing."""

    tier: HostTier

    def __init__(self, budget: int, quota: float = 1.0) -> None:
        super().__init__(HOST, HostTier(), Seal(None), budget, quota)
        self.index.set_knows_pins()
        self.sees_all_writers = True

    def keep(
        self, chunks: Sequence[tuple[Label, Slot]], form: Form, spared: set[str]
    ) -> list[Entry]:
        """Make slots into entries, without copying them. If not all fit, it raises TierFull."""
        sizes, dtype = form.layer_bytes, form.dtype
        rows = []
        values = []
        for label, slot in chunks:
            name = self.seal.name("kv", label.key)
            header = Header(label, form.layout, dtype, "none", sizes, sizes, salt=b"")
            record = self.seal.pack_record(name, header)
            rows.append(self.describe(name, header, len(record)))
            values.append((name, record, slot))
        fitting = len(rows)
        with self._making_room:
            while fitting:
                if self.make_room(rows[0], sum(row.size for row in rows[:fitting]), spared):
                    break
                fitting -= 1
            for value in values[:fitting]:
                self.tier.keep(*value)
            self.index.add(rows[:fitting], self.capacity_for(rows[0].size))
        self.counters["writes"] += fitting
        if fitting < len(rows):
            raise self.full()
        return [row.as_entry() for row in rows]
