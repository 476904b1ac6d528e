"""One tier's entries and pins, within its budget. Every method may block."""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import msgspec

from kvfabric.base.errors import KVFabricError
from kvfabric.cache import codecs
from kvfabric.cache.catalog import Catalog, Label
from kvfabric.cache.codecs import Codec
from kvfabric.cache.sealing import Damaged, Header, Record, Seal
from kvfabric.cache.tier import Bytes, Tier
from kvfabric.control.messages import Prompt
from kvfabric.kv.keys import Key
from kvfabric.scheduler.eviction import Eviction

_FIRST_READ = 4096


class TierFull(KVFabricError):
    pass


class Pin(msgspec.Struct, frozen=True):
    name: str
    tier: str
    worker: str
    """Empty in a shared tier."""
    model: str
    prompt: Prompt
    keys: list[Key]
    expires: float | None

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires < time.time()


class Entry(msgspec.Struct):
    name: str
    header: Header
    offsets: list[int]
    damage: str | None = None
    """Why it was removed, for the reads of its other layers, which only find it gone."""

    @property
    def size(self) -> int:
        return self.offsets[-1]


class Store:
    def __init__(self, name: str, tier: Tier, seal: Seal, budget: int, quota: float = 1.0) -> None:
        """`quota` is the share of the budget that one tenant may fill."""
        self.name, self.budget, self.quota = name, budget, quota
        self.catalog = Catalog()
        self.entries: dict[Key, Entry] = {}
        self.pins: dict[str, Pin] = {}
        self.used: Counter[str | None] = Counter()
        self.counters: Counter[str] = Counter()
        self.on_change: Callable[[Header, bool], None] = lambda header, is_held: None
        self.pinned: Callable[[], set[Key]] = lambda: {k for p in self.live_pins() for k in p.keys}
        self.lock = threading.RLock()
        """For the bookkeeping only. It is never held while the tier is called."""
        self._writing = threading.RLock()
        self._tier, self._seal = tier, seal
        self._eviction: Eviction[Key] = Eviction(1)

    def _record(self, name: str, kind: type[Record]) -> tuple[Record, int] | None:
        """A damaged one is counted and removed."""
        try:
            if (start := self._tier.get(name, 0, _FIRST_READ)) is None:
                return None
            if (end := self._seal.record_end(start)) > len(start):
                start = self._tier.get(name, 0, end) or b""
            return self._seal.unpack_record(name, start, kind), end
        except Damaged:
            self.counters["damaged"] += 1
            self._tier.delete(name)
            return None

    # ---- entries ----

    def open(self, key: Key) -> Entry | None:
        """Asks the tier, where another worker may have put it."""
        entry = self._open(self._seal.name("kv", key))
        if entry is None and key in self.entries:
            with self.lock:  # what follows it has probably gone too, as when Redis restarts
                for each in self.catalog.subtree(key):
                    self._forget(each)
        return entry

    def _open(self, name: str) -> Entry | None:
        if not (found := self._record(name, Header)):
            return None
        return self._remember(name, *found)

    def _remember(self, name: str, header: Header, start: int) -> Entry:
        entry = Entry(name, header, list(accumulate(header.stored_bytes, initial=start)))
        key = header.label.key
        with self.lock:
            if known := self.entries.get(key):
                self.used[known.header.label.scope.tenant] -= known.size
            else:
                self._eviction.capacity = max(self.budget // entry.size, 1)
                self._eviction.stored(key)
                self._eviction.offer(key)
                self.on_change(header, True)
            self.entries[key] = entry
            self.used[header.label.scope.tenant] += entry.size
            self.catalog.add(header.label)
        return entry

    def _forget(self, key: Key) -> Entry | None:
        with self.lock:
            if entry := self.entries.pop(key, None):
                self.used[entry.header.label.scope.tenant] -= entry.size
                self.catalog.remove(key)
                self._eviction.forget(key)
                self.on_change(entry.header, False)
        return entry

    def read(self, entry: Entry, layer: int) -> Bytes:
        """Only bytes that have been authenticated come out."""
        header, (start, stop) = entry.header, entry.offsets[layer : layer + 2]
        try:
            data = self._seal.unpack_layer(
                header, layer, self._tier.get(entry.name, start, stop - start)
            )
        except Damaged as error:
            if entry.damage:
                raise Damaged(entry.damage) from None
            # Unless it was only evicted or replaced as we read.
            if (now := self.open(header.label.key)) and now.header.salt == header.salt:
                entry.damage = str(error)
                self.counters["damaged"] += 1
                self.delete([header.label.key])
            raise
        return codecs.decode(header.codec, data, header.dtype, header.layer_bytes[layer])

    def write(
        self, label: Label, layout: str, dtype: str, layers: Sequence[Bytes], codec: Codec = "none"
    ) -> Entry:
        encoded = [codecs.encode(codec, layer, dtype) for layer in layers]
        sizes = [len(layer) for layer in layers], [len(e) + self._seal.tag_bytes for e in encoded]
        header = Header(label, layout, dtype, codec, *sizes, secrets.token_bytes(16))
        name = self._seal.name("kv", label.key)
        parts = [self._seal.pack_record(name, header), *self._seal.pack_layers(header, encoded)]
        with self._writing:
            self._make_room(label, sum(map(len, parts)))
            self._tier.put(name, parts)
            self.counters["writes"] += 1
            return self._remember(name, header, len(parts[0]))

    def touch(self, keys: Sequence[Key], *, hit: bool) -> None:
        """A prefix has just been used."""
        with self.lock:
            for key in (key for key in reversed(keys) if key in self.entries):
                (self._eviction.hit if hit else self._eviction.withdraw)(key)
                self._eviction.offer(key)

    def was_evicted(self, key: Key) -> bool:
        return self._eviction.was_evicted(key)

    def delete(self, keys: Iterable[Key]) -> int:
        count = 0
        for key in keys:
            self._tier.delete(self._seal.name("kv", key))
            count += self._forget(key) is not None
        return count

    def _make_room(self, label: Label, size: int) -> None:
        tenant, old = label.scope.tenant, self.entries.get(label.key)
        needed, spared = size - (old.size if old else 0), None
        while True:
            over_quota = (
                tenant is not None and self.used[tenant] + needed > self.quota * self.budget
            )
            if not over_quota and self.used.total() + needed <= self.budget:
                return
            with self.lock:
                if spared is None:
                    spared = self.pinned() | {
                        each.key for each in self.catalog.lineage(label.parent)
                    }
                    spared.add(label.key)
                victims = self._victims(spared, tenant if over_quota else None)
            if not victims:
                raise TierFull(f"the {self.name} tier has no room beside what is pinned or in use")
            self.counters["evictions"] += self.delete(victims)

    def _victims(self, spared: set[Key], tenant: str | None) -> list[Key]:
        """The next to go, with whatever follows it, which would be of no use without it."""

        def may_go(key: Key) -> bool:
            return key not in spared and tenant in (None, self.catalog.labels[key].scope.tenant)

        key = self._eviction.evict_among(may_go)
        return [each for each in self.catalog.subtree(key) if each not in spared] if key else []

    def refresh(self) -> None:
        """Catches up with what other workers, or an earlier life of this one, have done."""
        with self.lock:
            known, pins = {entry.name: key for key, entry in self.entries.items()}, set(self.pins)
        names = self._tier.names()
        for name in known.keys() - names:
            self._forget(known[name])
        new = [self._open(name) for name in names - known.keys() if name.startswith("kv-")]
        labels = [entry.header.label for entry in new if entry]
        for label in sorted(labels, key=lambda label: (label.created // 60, -label.end)):
            self.touch([label.key], hit=False)
        for name in pins | {name for name in names if name.startswith("pin-")}:
            self._reread_pin(name)

    # ---- pins ----

    def _reread_pin(self, name: str) -> None:
        with self._writing:
            found = self._record(name, Pin)
            if found and not found[0].has_expired:
                self.pins[name] = found[0]
            else:
                self.pins.pop(name, None)
                if found:
                    self._tier.delete(name)

    def live_pins(self) -> list[Pin]:
        return [pin for pin in list(self.pins.values()) if not pin.has_expired]

    def _pin_name(self, pin: Pin) -> str:
        identity = pin.name, pin.tier, pin.worker, pin.model, pin.prompt.tenant
        return self._seal.name("pin", msgspec.msgpack.encode(identity))

    def add_pin(self, pin: Pin) -> None:
        with self._writing:
            self._tier.put(name := self._pin_name(pin), [self._seal.pack_record(name, pin)])
            self.pins[name] = pin

    def remove_pin(self, pin: Pin) -> None:
        with self._writing:
            self._tier.delete(name := self._pin_name(pin))
            self.pins.pop(name, None)
