"""One tier's entries and pins, kept within its budget."""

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
"""A record's length is not known in advance, and most fit in this many bytes."""


class TierFull(KVFabricError):
    """A tier cannot make room for an entry, because all the rest is pinned or in use."""


class Pin(msgspec.Struct, frozen=True):
    """The stored record of a prefix that eviction must spare in one tier."""

    name: str
    tier: str
    worker: str
    """This is the worker whose pool or host memory is meant. It is empty for a shared tier."""
    model: str
    """This is the root key of the model's scope, in hex."""
    prompt: Prompt
    keys: list[Key]
    expires: float | None

    @property
    def has_expired(self) -> bool:
        """Whether the pin's time to live has run out, by the wall clock."""
        return self.expires is not None and self.expires < time.time()


class Entry(msgspec.Struct):
    """One stored chunk whose header has been read. `Store.read` reads its layers."""

    name: str
    header: Header
    offsets: list[int]
    """These say where each layer begins, and finally where the last one ends."""
    damage: str | None = None
    """If it was removed as damaged, this says why, so reads of its other layers can say so too."""

    @property
    def size(self) -> int:
        """The number of bytes that it takes in the tier, header included."""
        return self.offsets[-1]


class Store:
    """Adds an index, sealing, eviction and pins to the plain storage of a `Tier`.

    Any thread may call it, and a method that reaches the tier may block. `budget` is in bytes, and
    `quota` is the fraction of it that one tenant may fill.
    """

    def __init__(self, name: str, tier: Tier, seal: Seal, budget: int, quota: float = 1.0) -> None:
        self.name = name
        self.budget = budget
        self.quota = quota
        self.catalog = Catalog()
        self.entries: dict[Key, Entry] = {}
        self.pins: dict[str, Pin] = {}
        self.used: Counter[str | None] = Counter()
        """This counts the stored bytes of each tenant."""
        self.counters: Counter[str] = Counter()
        self.on_change: Callable[[Header, bool], None] = lambda header, is_held: None
        self.pinned: Callable[[], set[Key]] = self._keys_of_live_pins
        """This returns the keys to spare. A store whose pins are recorded elsewhere replaces it."""
        self.lock = threading.RLock()
        """This guards the index alone. It is never held while the tier is called."""
        self._writing = threading.RLock()
        self._tier = tier
        self._seal = seal
        self._eviction: Eviction[Key] = Eviction(1)

    def _read_record(self, name: str, kind: type[Record]) -> tuple[Record, int] | None:
        """Return a header or a pin, and where it ends. A damaged one is counted and deleted."""
        try:
            data = self._tier.get(name, 0, _FIRST_READ)
            if data is None:
                return None
            end = self._seal.record_end(data)
            if end > len(data):
                data = self._tier.get(name, 0, end) or b""
            return self._seal.unpack_record(name, data, kind), end
        except Damaged:
            self.counters["damaged"] += 1
            self._tier.delete(name)
            return None

    # ---- entries ----

    def open(self, key: Key) -> Entry | None:
        """Read a chunk's header from the tier itself, where another worker may have put it."""
        entry = self._open(self._seal.name("kv", key))
        if entry is None and key in self.entries:
            with self.lock:  # what follows it has probably gone too, as when Redis restarts
                for each in self.catalog.subtree(key):
                    self._forget(each)
        return entry

    def _open(self, name: str) -> Entry | None:
        found = self._read_record(name, Header)
        if found is None:
            return None
        header, end = found
        return self._remember(name, header, end)

    def _remember(self, name: str, header: Header, start: int) -> Entry:
        entry = Entry(name, header, list(accumulate(header.stored_bytes, initial=start)))
        key = header.label.key
        with self.lock:
            known = self.entries.get(key)
            if known is not None:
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
            entry = self.entries.pop(key, None)
            if entry is not None:
                self.used[entry.header.label.scope.tenant] -= entry.size
                self.catalog.remove(key)
                self._eviction.forget(key)
                self.on_change(entry.header, False)
        return entry

    def read(self, entry: Entry, layer: int) -> Bytes:
        """Return one layer, authenticated and decoded. A damaged entry raises, and is deleted."""
        header = entry.header
        start, stop = entry.offsets[layer : layer + 2]
        try:
            sealed = self._tier.get(entry.name, start, stop - start)
            data = self._seal.unpack_layer(header, layer, sealed)
        except Damaged as error:
            if entry.damage:
                raise Damaged(entry.damage) from None
            # It is not damaged if it was only evicted or replaced as we read.
            current = self.open(header.label.key)
            if current is not None and current.header.salt == header.salt:
                entry.damage = str(error)
                self.counters["damaged"] += 1
                self.delete([header.label.key])
            raise
        return codecs.decode(header.codec, data, header.dtype, header.layer_bytes[layer])

    def write(
        self, label: Label, layout: str, dtype: str, layers: Sequence[Bytes], codec: Codec = "none"
    ) -> Entry:
        """Encode, seal and store one chunk, evicting others for room. It may raise TierFull."""
        encoded = [codecs.encode(codec, layer, dtype) for layer in layers]
        layer_bytes = [len(layer) for layer in layers]
        stored_bytes = [len(layer) + self._seal.tag_bytes for layer in encoded]
        salt = secrets.token_bytes(16)
        header = Header(label, layout, dtype, codec, layer_bytes, stored_bytes, salt)
        name = self._seal.name("kv", label.key)
        parts = [self._seal.pack_record(name, header), *self._seal.pack_layers(header, encoded)]
        with self._writing:
            self._make_room(label, sum(map(len, parts)))
            self._tier.put(name, parts)
            self.counters["writes"] += 1
            return self._remember(name, header, len(parts[0]))

    def touch(self, keys: Sequence[Key], *, hit: bool) -> None:
        """Mark a prefix as just used. With `hit` it was reused, which delays its eviction more."""
        with self.lock:
            for key in reversed(keys):  # so that the prefix loses its tail before its head
                if key not in self.entries:
                    continue
                if hit:
                    self._eviction.hit(key)
                else:
                    self._eviction.withdraw(key)
                self._eviction.offer(key)

    def was_evicted(self, key: Key) -> bool:
        """Return whether this worker has lately evicted the chunk to make room."""
        return self._eviction.was_evicted(key)

    def delete(self, keys: Iterable[Key]) -> int:
        """Remove chunks from the tier, pinned or not, and count those that were in the index."""
        count = 0
        for key in keys:
            self._tier.delete(self._seal.name("kv", key))
            if self._forget(key) is not None:
                count += 1
        return count

    def _make_room(self, label: Label, size: int) -> None:
        """Evict until a chunk of `size` bytes fits both the budget and its tenant's quota."""
        tenant = label.scope.tenant
        replaced = self.entries.get(label.key)
        needed = size - (replaced.size if replaced else 0)
        spared = None
        while True:
            over_quota = (
                tenant is not None and self.used[tenant] + needed > self.quota * self.budget
            )
            if not over_quota and self.used.total() + needed <= self.budget:
                return
            with self.lock:
                if spared is None:
                    ancestors = {each.key for each in self.catalog.lineage(label.parent)}
                    spared = self.pinned() | ancestors | {label.key}
                victims = self._victims(spared, tenant if over_quota else None)
            if not victims:
                raise TierFull(f"the {self.name} tier has no room beside what is pinned or in use")
            self.counters["evictions"] += self.delete(victims)

    def _victims(self, spared: set[Key], tenant: str | None) -> list[Key]:
        """Choose the next chunk to evict, with those that follow it, which are useless alone."""

        def may_go(key: Key) -> bool:
            return key not in spared and tenant in (None, self.catalog.labels[key].scope.tenant)

        key = self._eviction.evict_among(may_go)
        return [each for each in self.catalog.subtree(key) if each not in spared] if key else []

    def refresh(self) -> None:
        """Bring the index up to date with what other workers, or an earlier run, have stored."""
        with self.lock:
            known = {entry.name: key for key, entry in self.entries.items()}
            known_pins = set(self.pins)
        names = self._tier.names()
        for name in known.keys() - names:
            self._forget(known[name])
        new = [self._open(name) for name in names - known.keys() if name.startswith("kv-")]
        labels = [entry.header.label for entry in new if entry]
        # Queue them for eviction by age, and within one minute with tails before heads.
        for label in sorted(labels, key=lambda label: (label.created // 60, -label.end)):
            self.touch([label.key], hit=False)
        for name in known_pins | {name for name in names if name.startswith("pin-")}:
            self._reread_pin(name)

    # ---- pins ----

    def _reread_pin(self, name: str) -> None:
        with self._writing:
            found = self._read_record(name, Pin)
            if found is None:
                self.pins.pop(name, None)
                return
            pin, _ = found
            if pin.has_expired:
                self.pins.pop(name, None)
                self._tier.delete(name)
            else:
                self.pins[name] = pin

    def live_pins(self) -> list[Pin]:
        """Return the unexpired pins of all workers and models, without calling the tier."""
        return [pin for pin in list(self.pins.values()) if not pin.has_expired]

    def _keys_of_live_pins(self) -> set[Key]:
        keys: set[Key] = set()
        for pin in self.live_pins():
            keys.update(pin.keys)
        return keys

    def _pin_name(self, pin: Pin) -> str:
        identity = pin.name, pin.tier, pin.worker, pin.model, pin.prompt.tenant
        return self._seal.name("pin", msgspec.msgpack.encode(identity))

    def add_pin(self, pin: Pin) -> None:
        """Store a pin's record, in place of one with the same name, tier and owner."""
        name = self._pin_name(pin)
        with self._writing:
            self._tier.put(name, [self._seal.pack_record(name, pin)])
            self.pins[name] = pin

    def remove_pin(self, pin: Pin) -> None:
        """Delete a pin's record. Its chunks stay until they are evicted."""
        name = self._pin_name(pin)
        with self._writing:
            self._tier.delete(name)
            self.pins.pop(name, None)
