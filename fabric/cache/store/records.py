"""The sealed records beside a tier's entries, through which all its workers agree.

They are the pins with their directory, the budget, and the latest uses. Each worker merges what it
knows into them, so they need no lock, and are written again if the tier loses them.
"""

import copy
import logging
import math
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from kvfabric.base.errors import describe
from kvfabric.base.sizes import format_size
from kvfabric.cache.backends.tier import Tier
from kvfabric.cache.format.sealing import SHORTEST_RECORD, Damaged, Record, Seal
from kvfabric.cache.store.index import Index, IndexState, Selection, Use
from kvfabric.control.routing import Manage, Prompt
from kvfabric.kv.identity.weights import name_in_keys
from kvfabric.kv.keys import Key

log = logging.getLogger(__name__)

_FIRST_READ = 4096
"""A record's length is not known in advance, and most fit in this many bytes."""
_REMEMBERED_UNPINS = 4096
_REMEMBERED_CLEARS = 64
_EPOCH_WITHOUT_A_LISTING = "unwritten"
MOST_USES = 20_000
_EXCHANGES_A_TURNOVER = 64
"""A use must be known everywhere before eviction comes to it, however quickly a tier turns over."""
_USES_A_TRANSACTION = 500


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

    def try_write(self, name: str, record: object) -> bool:
        """Store a record if the tier lets us. One that is full or read-only can still be read."""
        try:
            self.write(name, record)
        except Exception as error:
            log.debug("cannot write a tier's record %s: %s", name, describe(error))
            return False
        return True

    def discard(self, name: str) -> None:
        """Count and delete a damaged value."""
        self.counters["damaged"] += 1
        self.tier.delete(name)


# ---- pins ----


class Pin(msgspec.Struct, frozen=True):
    """The stored record of a prefix that eviction must spare in one tier."""

    name: str
    tier: str
    worker: str
    """The worker whose pool or host memory is meant. It is empty for a shared tier."""
    model: str
    """The root key of the model's scope, in hex."""
    prompt: Prompt
    keys: list[Key]
    expires: float | None
    created: float = 0.0
    """Of two pins with one name, the later counts. A directory sets this when it stores the pin."""
    role: str = ""
    """Its worker's role, which one that stands in for it must have too."""
    model_name: str = ""
    chunk_bytes: int = 0
    """What each of its keys stands for, or 0 if its record does not say."""

    @property
    def identity(self) -> bytes:
        """Two records with the same identity are versions of one pin."""
        parts = self.name, self.tier, self.worker, self.model, self.prompt.tenant
        return msgspec.msgpack.encode(parts)

    def columns(self) -> dict[str, Any]:
        """Describe it as the controller does, as far as its record tells."""
        return {
            "worker": self.worker or None,
            "tier": self.tier,
            "name": self.name,
            "tenant": self.prompt.tenant,
            "tokens": len(self.prompt.tokens),
            "expires": self.expires,
            "model": self.model_name or None,
        }

    def is_of(self, model: str | None) -> bool:
        """Tell whether a user's `model` selects it, as it does entries, or names its adapter."""
        adapter = self.prompt.adapter and self.prompt.adapter.name
        return model in (None, self.model_name, name_in_keys(self.model_name), adapter)

    def is_selected_by(self, job: Manage) -> bool:
        """Tell whether it has the job's tier, name, tenant and salt."""
        return (
            job.tier in (None, self.tier)
            and job.name in (None, self.name)
            and job.tenant in (None, self.prompt.tenant)
            and job.selects_salt(self.prompt.salt)
        )

    @property
    def has_expired(self) -> bool:
        """Whether the pin's time to live has run out, by the wall clock."""
        return self.expires is not None and self.expires < time.time()


class _Listing(msgspec.Struct):
    """The stored directory. Pins are known by the names of their records."""

    epoch: str = msgspec.field(name="life")
    """Drawn anew whenever the tier is found empty. It names the index of what the tier holds."""
    pins: dict[str, float] = {}
    """Says when each pin was created."""
    unpinned: dict[str, float] = {}
    """Says when each pin that a user has lately removed had been created."""
    cleared: list[Selection] = []
    """These entries were cleared, though another host may have stored some that we never saw."""


class Directory:
    """Keeps a tier's pins the same in the tier, in its index and in this process.

    Every worker merges what it knows into the listing. So it is mended if two write it at once, or
    if the tier is emptied or goes back to a snapshot. A pin ends only by an unpin or by its time.

    Any thread may use it. Only `live_pins`, `has` and the `was_` methods never block.
    """

    def __init__(self, records: Records) -> None:
        self.losses = 0
        """Counts the pins whose records had to be written again."""
        self._records = records
        self._name = records.seal.name("directory")
        self._pins: dict[str, Pin] = {}
        self._known = _Listing("")
        self._stored: _Listing | None = None
        self._head = b""
        """The first bytes of the stored listing. Each write draws a new salt for them."""
        self._synced: Index | None = None
        """This index agrees with that listing."""
        self._next_expiry = math.inf
        self._lock = threading.RLock()

    def live_pins(self) -> list[Pin]:
        """Return the unexpired pins of all workers and models."""
        return [pin for pin in list(self._pins.values()) if not pin.has_expired]

    def has(self, pin: Pin) -> bool:
        """Tell whether some version of a pin is recorded here."""
        return self.name_of(pin) in self._pins

    def was_unpinned(self, pin: Pin) -> bool:
        """Tell whether a user has lately removed a pin, and not made it again."""
        return self.name_of(pin) in self._known.unpinned and not self.has(pin)

    def was_cleared(self, tenant: int | None, models: Iterable[int], created: float) -> bool:
        """Tell whether a recent clear has selected such an entry, by either name of its model."""
        return any(
            each.tenant in (None, tenant)
            and each.model in (None, *models)
            and created <= (each.before or 0)
            for each in self._known.cleared
        )

    def exists(self) -> bool:
        """Tell whether any worker with this secret has used the tier. It writes nothing."""
        tier = self._records.tier
        return bool(tier.get(self._name, 0, SHORTEST_RECORD) or next(iter(tier.names()), None))

    def read(self) -> str:
        """Take in the stored listing, and return the tier's epoch."""
        with self._lock:
            head = bytes(self._records.tier.get(self._name, 0, SHORTEST_RECORD) or b"")
            if head and head == self._head:
                return self._known.epoch
            found = self._records.read(self._name, _Listing)
            self._head, self._synced = head, None
            self._stored = found[0] if found else None
            if self._stored is not None:
                self._known.epoch = self._stored.epoch
                self._remember(self._stored.unpinned, self._stored.cleared)
            elif self._known.epoch != _EPOCH_WITHOUT_A_LISTING:
                self.begin_new_epoch()
            return self._known.epoch

    def _remember(self, unpinned: dict[str, float], cleared: list[Selection]) -> None:
        known = self._known
        by_age = sorted([*known.unpinned.items(), *unpinned.items()], key=lambda each: each[::-1])
        known.unpinned = dict(list(dict(by_age).items())[-_REMEMBERED_UNPINS:])
        clears = sorted({*known.cleared, *cleared}, key=lambda each: (each.before, str(each)))
        known.cleared = clears[-_REMEMBERED_CLEARS:]

    def begin_new_epoch(self) -> None:
        """Have every worker make the tier's index anew."""
        with self._lock:
            self._known.epoch = secrets.token_hex(8)
            if not self._write():
                self._known.epoch = _EPOCH_WITHOUT_A_LISTING

    def _write(self) -> bool:
        if not self._records.try_write(self._name, self._known):
            return False
        self._stored = copy.deepcopy(self._known)
        return True

    def sync(self, index: Index, also: Iterable[str] = ()) -> None:
        """Bring the three views together. `also` names records to read in any case."""
        with self._lock:
            self.read()
            doubtful = set(also)
            if time.time() > self._next_expiry:
                doubtful |= {name for name, pin in self._pins.items() if pin.has_expired}
            if self._synced is index and not doubtful:
                return
            listed = self._stored.pins if self._stored else {}
            indexed, known = index.pin_versions(), self._known.pins
            for name in {*listed, *indexed, *known}:
                agree = listed.get(name) == indexed.get(name) == known.get(name)
                if not agree or self._is_unpinned(name, known[name]):
                    doubtful.add(name)
            for name in doubtful:
                self._settle(name, index, indexed.get(name))
            expiries = (pin.expires for pin in self._pins.values() if pin.expires is not None)
            self._next_expiry = min(expiries, default=math.inf)
            if self._known == self._stored or self._write():
                self._synced = index

    def _is_unpinned(self, name: str, created: float) -> bool:
        return created <= self._known.unpinned.get(name, -1.0)

    def _settle(self, name: str, index: Index, indexed: float | None) -> None:
        """Decide between a pin's record and what we know of it, and make all views say that."""
        found = self._records.read(name, Pin)
        recorded = found[0] if found else None
        candidates = filter(None, [recorded, self._pins.get(name)])
        pin = max(candidates, key=lambda each: each.created, default=None)
        if pin is None or pin.has_expired or self._is_unpinned(name, pin.created):
            if recorded is not None:
                self._records.tier.delete(name)
            self._pins.pop(name, None)
            self._known.pins.pop(name, None)
            index.set_pin(name, None)
            return
        if pin is not recorded:
            log.warning("a tier has lost the record of the pin %r; writing it again", pin.name)
            self._records.write(name, pin)
            self.losses += 1
        self._pins[name] = pin
        self._known.pins[name] = pin.created
        if pin.created != indexed:
            index.set_pin(name, pin.created, [self._records.seal.name("kv", k) for k in pin.keys])

    def name_of(self, pin: Pin) -> str:
        """Return the name of a pin's record."""
        return self._records.seal.name("pin", pin.identity)

    def add(self, pin: Pin, index: Index) -> None:
        """Store a pin, in place of one with the same name, tier and owner."""
        name = self.name_of(pin)
        with self._lock:
            # It must count as the later one even if another host's clock is ahead of ours.
            latest = max(self._known.pins.get(name, 0), self._known.unpinned.get(name, 0))
            created = max(time.time(), math.nextafter(latest, math.inf))
            self._records.write(name, msgspec.structs.replace(pin, created=created))
            self.sync(index, also=[name])
            self.sync(index)  # Another worker may have written the listing at the same moment.

    def remove(self, pin: Pin, index: Index) -> None:
        """Delete a pin. Its chunks stay until they are evicted."""
        name = self.name_of(pin)
        with self._lock:
            if name in self._pins:
                self._remember({name: self._pins[name].created}, [])
                self._write()  # Or else another worker might take the missing record for a loss.
            self.sync(index, also=[name])

    def add_clear(self, selection: Selection) -> None:
        """Have entries deleted when they are found, if they are selected and exist by now."""
        with self._lock:
            self.read()
            self._remember({}, [selection._replace(before=selection.before or time.time())])
            self._write()


# ---- the budget ----


class _StoredBudget(msgspec.Struct, frozen=True, order=True):
    """The stored budget. Of two, the greater counts, so a tier that loses it gets it back."""

    given: float
    """Says when a user gave the size. It is 0 if nobody has."""
    size: int


class Budget:
    """Follows one tier's budget. Any thread may read `size`, and one at a time may `sync`.

    A size that is `given` replaces the tier's, once. The `default` is for a tier that has none yet,
    and grows to what that tier holds already.
    """

    def __init__(self, tier: str, records: Records, given: int | None, default: int) -> None:
        self.size = default if given is None else given
        self.is_given = given is not None
        self._tier = tier
        self._records = records
        self._name = records.seal.name("budget")
        self._known: _StoredBudget | None = None

    @property
    def is_settled(self) -> bool:
        """Whether `size` is the tier's own, and no longer a default that may still grow."""
        return self._known is not None

    def sync(self, state: IndexState, *, has_written: bool) -> None:
        """Take in the stored budget, or store ours. One who only reads settles no default."""
        stored, _ = self._records.read(self._name, _StoredBudget) or (None, 0)
        ours = self._known
        if ours is None and self.is_given:
            # It must count as the later one even if another host's clock is ahead of ours.
            after = math.nextafter(stored.given, math.inf) if stored else 0
            ours = _StoredBudget(max(time.time(), after), self.size)
        elif ours is None and stored is None:
            self.size = max(self.size, state.used)
            if state.is_scanning or not has_written:
                return
            ours = _StoredBudget(0, self.size)
        latest = max(filter(None, [ours, stored]))
        before = self._known or stored
        if before is None:
            log.info("the %s tier's budget is %s", self._tier, format_size(latest.size))
        elif before.size != latest.size:
            sizes = format_size(before.size), format_size(latest.size)
            log.warning("the %s tier's budget changes from %s to %s", self._tier, *sizes)
        self._known, self.size = latest, latest.size
        if latest != stored:
            self._records.try_write(self._name, latest)


# ---- uses ----


class _StoredUses(msgspec.Struct):
    uses: list[Use] = []
    grace: float | None = None
    """All hosts tune this one value, or the one with the least would evict for all."""
    writes: int = 0
    """Counts all hosts' writes. A scan misses those that were evicted before it came."""


class UseExchange:
    """Tells other hosts which prefixes were used here, or each would evict what others read.

    All hosts merge their latest uses into one record. If two write it at once, the loser's next
    exchange adds its uses again. Any thread may call it, and wait.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._name = records.seal.name("uses")
        self._taken: set[Use] = set()
        self._events = 0
        self._writes_told = 0
        self._clock_offset = 0
        self._clock_of: Index | None = None
        self._turn = threading.Lock()

    def count(self, index: Index, capacity: int) -> None:
        """Count a use or an eviction, and exchange uses after so many of them."""
        self._events += 1
        if self._events * _EXCHANGES_A_TURNOVER >= capacity and not self._turn.locked():
            self.exchange(index, capacity)

    def exchange(
        self, index: Index, capacity: int, *, anew: bool = False, by_age: bool = False
    ) -> None:
        """Merge the record with the index. After a scan, take all of its uses `anew`."""
        with self._turn:
            self._events = 0
            stored, _ = self._records.read(self._name, _StoredUses) or (_StoredUses(), 0)
            theirs = stored.uses
            grace = index.share_grace(stored.grace, capacity)
            writes = self._share_clock(index, stored.writes)
            news = [use for use in theirs if anew or use not in self._taken]
            for at in range(0, len(news), _USES_A_TRANSACTION):
                index.add_uses(news[at : at + _USES_A_TRANSACTION], capacity, by_age=by_age)
            most = min(capacity, MOST_USES)
            by_time = sorted({*theirs, *index.latest_uses(most)}, key=lambda use: use.time)
            self._taken = set(by_time)
            latest = {use.name: use for use in by_time}.values()
            merged = sorted(latest, key=lambda use: use.time)[-most:]
            if set(merged) != set(theirs) or writes != stored.writes:
                self._records.try_write(self._name, _StoredUses(merged, grace, writes))

    def _share_clock(self, index: Index, writes: int) -> int:
        """Add our writes to those of all hosts, and keep the index's clock in step with the sum."""
        ours = self._records.counters["writes"]
        writes += ours - self._writes_told
        self._writes_told = ours
        if index is not self._clock_of:
            self._clock_of, self._clock_offset = index, index.state().clock - writes
        index.advance_clock(writes + self._clock_offset)
        return writes
