"""A tier's pins, and the one record through which all workers learn of them without a listing."""

import math
import secrets
import threading
import time
from collections.abc import Iterable

import msgspec

from kvfabric.cache.index import Index
from kvfabric.cache.records import Records
from kvfabric.cache.sealing import SHORTEST_RECORD
from kvfabric.control.messages import Prompt
from kvfabric.kv.keys import Key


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


class _Listing(msgspec.Struct):
    """The stored directory."""

    life: str
    """This is drawn anew when the tier is found empty, and names the index of what it holds."""
    versions: dict[str, str] = {}
    """This maps the name of each pin's record to a digest of the pin."""


class Directory:
    """Keeps a tier's pins the same in the tier, in its index and in this process.

    A pin's own record decides whether it exists. The listing only says which records to read again,
    so if two workers write it at once, the next `sync` of either mends it.

    Any thread may use it. All but `live_pins` may block.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._name = records.seal.name("directory")
        self._pins: dict[str, Pin] = {}
        self._versions: dict[str, str] = {}
        self._listing = _Listing("")
        self._head = b""
        """These are the first bytes that the listing had when it was last read."""
        self._synced: Index | None = None
        """This index agrees with that listing."""
        self._next_expiry = math.inf
        self._lock = threading.RLock()

    def live_pins(self) -> list[Pin]:
        """Return the unexpired pins of all workers and models."""
        return [pin for pin in list(self._pins.values()) if not pin.has_expired]

    def read(self) -> str:
        """Read the listing, and return the tier's life. An emptied tier gets its pins back."""
        with self._lock:
            # Each write draws a new salt, so the record's first bytes tell whether it has changed.
            head = bytes(self._records.tier.get(self._name, 0, SHORTEST_RECORD) or b"")
            if self._synced is not None and head == self._head:
                return self._listing.life
            self._synced = None
            self._head = head
            earlier_life = self._listing.life
            found = self._records.read(self._name, _Listing)
            listing = found[0] if found else _Listing(secrets.token_hex(8))
            if listing.life != earlier_life:
                for name, pin in self._pins.items():
                    if not self._records.tier._holds([name])[0]:
                        self._records.write(name, pin)
            self._listing = listing
            if found is None:
                self._records.write(self._name, listing)
            return listing.life

    def begin_new_life(self) -> None:
        """Have every worker make the tier's index anew."""
        with self._lock:
            self._records.write(self._name, _Listing(secrets.token_hex(8), self._listing.versions))

    def sync(self, index: Index, also: Iterable[str] = ()) -> None:
        """Bring the three views together. `also` names records to read in any case."""
        with self._lock:
            self.read()
            doubtful = set(also)
            if time.time() > self._next_expiry:
                doubtful |= {name for name, pin in self._pins.items() if pin.has_expired}
            if self._synced is index and not doubtful:
                return
            listed, indexed = self._listing.versions, index.pin_versions()
            for name in {*listed, *indexed, *self._versions}:
                if not listed.get(name) == indexed.get(name) == self._versions.get(name):
                    doubtful.add(name)
            before = dict(listed)
            for name in doubtful:
                self._reread(name, index, indexed.get(name))
            if listed != before:
                self._records.write(self._name, self._listing)
            expiries = (pin.expires for pin in self._pins.values() if pin.expires is not None)
            self._next_expiry = min(expiries, default=math.inf)
            self._synced = index

    def _reread(self, name: str, index: Index, indexed_version: str | None) -> None:
        found = self._records.read(name, Pin)
        pin = found[0] if found else None
        if pin is not None and pin.has_expired:
            self._records.tier.delete(name)
            pin = None
        if pin is None:
            for view in (self._pins, self._versions, self._listing.versions):
                view.pop(name, None)
            index.set_pin(name, None)
            return
        version = f"{self._records.seal.number(msgspec.msgpack.encode(pin)):x}"
        self._pins[name] = pin
        self._versions[name] = self._listing.versions[name] = version
        if version != indexed_version:
            index.set_pin(name, version, [self._records.seal.name("kv", key) for key in pin.keys])

    def _name_of(self, pin: Pin) -> str:
        identity = pin.name, pin.tier, pin.worker, pin.model, pin.prompt.tenant
        return self._records.seal.name("pin", msgspec.msgpack.encode(identity))

    def has_record(self, pin: Pin) -> bool:
        """Tell whether the tier still has a pin's record."""
        return self._records.tier._holds([self._name_of(pin)])[0]

    def add(self, pin: Pin, index: Index) -> None:
        """Store a pin, in place of one with the same name, tier and owner."""
        name = self._name_of(pin)
        with self._lock:
            self._records.write(name, pin)
            self.sync(index, also=[name])
            self.sync(index)  # Another worker may have written the listing at the same moment.

    def remove(self, pin: Pin, index: Index) -> None:
        """Delete a pin. Its chunks stay until they are evicted."""
        name = self._name_of(pin)
        with self._lock:
            self._records.tier.delete(name)
            self.sync(index, also=[name])
