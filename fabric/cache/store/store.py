"""One tier's entries, kept within its budget.

Eviction is decided in two steps. `Store._evict` says how many bytes must go, for a write, for full
storage or for a trim. `Index.evict` then picks the entries.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvfabric.base.errors import KVFabricError, describe
from kvfabric.base.event_loop import DaemonThreads
from kvfabric.base.sizes import format_size
from kvfabric.cache.backends.tier import Bytes, Tier, TierFull, means_full
from kvfabric.cache.format import codecs
from kvfabric.cache.format.chunks import Content, Label
from kvfabric.cache.format.codecs import Codec
from kvfabric.cache.format.sealing import (
    SHORTEST_RECORD,
    Damaged,
    Fill,
    Header,
    Seal,
    cut_up,
    end_to_end,
)
from kvfabric.cache.slab import Slot
from kvfabric.cache.store.index import (
    Entry,
    Index,
    IndexPlace,
    NewEntry,
    Selection,
    Spared,
    open_index,
    remove_index,
)
from kvfabric.cache.store.records import Budget, Directory, Pin, Records, UseExchange
from kvfabric.cache.store.retention import WHOLE_SESSION, Effect, Wish, Wisher
from kvfabric.kv.keys import Key, Scope

log = logging.getLogger(__name__)

HANDLE_BYTES = 4
"""A user names an entry by at least this many of its key's bytes."""
_PROBE_GROWTH = 4
_ENTRIES_A_TRIM = 256
"""A trim holds the index's lock for about this many evictions at a time."""
_COMMIT_BYTES = 256 << 10
"""An index on the same disk may grow by this much while an entry is stored in place of others."""
_REFUSALS = 2
"""Entries are evicted for a write this many times, if the tier refuses it as full."""
_FUTILE_S = 10.0
"""If that has not helped, refusals evict nothing for this long. Some quotas are counted late."""
_IN_MEMORY = IndexPlace()

Result = TypeVar("Result")
Destination = memoryview | Callable[[Header], Fill]
"""A buffer for an entry's layers, end to end, or else says where each goes."""


class Filled(NamedTuple):
    """A chunk, or a piece of a checkpoint, that has been copied into a slot of the slab."""

    label: Label
    content: Content
    slot: Slot


class Store:
    """Adds an index, sealing, eviction and pins to the plain storage of a `Tier`.

    The tier decides what exists. The index only says what is there to ask for, and what goes next.
    Any thread may call a store, and each call may block. A `budget`, in bytes, replaces the one
    that the tier remembers. `quota` is the fraction of it that one tenant may fill.
    """

    def __init__(
        self,
        name: str,
        tier: Tier,
        seal: Seal,
        budget: int | None,
        quota: float = 1.0,
        place: IndexPlace = _IN_MEMORY,
        default_budget: int = 0,
    ) -> None:
        self.name = name
        self.quota = quota
        self.tier = tier
        self.seal = seal
        self.records = Records(tier, seal)
        self.counters = self.records.counters
        self.directory = Directory(self.records)
        self.uses = UseExchange(self.records)
        self.epoch: str | None = None
        """Drawn anew whenever the tier is found empty."""
        self.on_emptied: Callable[[], object] = lambda: None
        self.sees_all_writers = False
        self.number_of: Callable[[str], int] = lru_cache(1024)(
            lambda text: seal.number(text.encode())
        )
        """Gives the number that stands for a tenant, a model or a layout in the index."""
        self._budget = Budget(name, self.records, budget, default_budget)
        self._place = place
        self._index: Index | None = None
        self._index_file: Path | None = None
        self._opening = threading.Lock()
        self._making_room = threading.Lock()
        self._bytes_on_their_way = 0
        self._futile_until = 0.0

    @property
    def budget(self) -> int:
        """The tier may hold this many bytes, as of the last `sync`."""
        return self._budget.size

    # ---- the index ----

    @property
    def index(self) -> Index:
        """The index of the tier's present epoch."""
        return self._index or self.sync()

    def sync(self) -> Index:
        """Learn of the budget, of other workers' pins, and of whether the tier has been emptied."""
        index = self._sync_directory()
        with self._opening:
            self._budget.sync(index.state(), has_written=self.counters["writes"] > 0)
        return index

    def _sync_directory(self) -> Index:
        with self._opening:
            if self._index_file is not None and not self._index_file.exists():
                self._index_file = None
                if self.directory.read() == self.epoch:
                    self.directory.begin_new_epoch()
            epoch = self.directory.read()
            if epoch != self.epoch:
                self._open_index(epoch)
            assert self._index is not None
            self.directory.sync(self._index)
            return self._index

    def discard_index(self) -> None:
        """Have every worker make an index that is corrupt anew."""
        with self._opening:
            remove_index(self._place, self.directory.read())
            self.directory.begin_new_epoch()

    def _open_index(self, epoch: str) -> None:
        if self.epoch is not None:
            log.warning("the %s tier was emptied, or its index was lost", self.name)
            remove_index(self._place, self.epoch)
            try:
                self.on_emptied()
            except KVFabricError as error:
                log.warning("%s", error)
        self._index, self._index_file = open_index(self._place, epoch)
        self.sees_all_writers = self._place.sees_all_writers and self._index_file is not None
        if self.epoch is not None:
            self._index.set_next_scan(0, is_scanning=True)
        self.epoch = epoch

    def names_of(self, keys: Sequence[Key]) -> list[str]:
        """Return the names that those chunks are stored under."""
        return self.seal.names("kv", keys)

    def label_of(self, name: str) -> Label | None:
        """Return an entry's label from the index, without asking the tier."""
        sealed = self.index.sealed_label(name)
        return None if sealed is None else self.seal.unpack_label(name, sealed)

    def labels_of(self, hints: bytes, layout: str) -> list[Label]:
        """Return the labels that the index has for some packed hints, without asking the tier."""
        wanted = {hints[at : at + 8] for at in range(0, len(hints), 8)}
        handles = [self.seal.number(hint[:HANDLE_BYTES]) for hint in wanted]
        labels = []
        for name, sealed in self.index.sealed_labels(handles, self.number_of(layout)):
            with contextlib.suppress(Damaged):
                labels.append(self.seal.unpack_label(name, sealed))
        return [label for label in labels if label.hint[:8] in wanted]

    def entry_with_page(self, page_id: bytes) -> Entry | None:
        """Return the entry whose label lists that page, without asking the tier."""
        return self.index.entry_with_page(*self.seal.page_numbers(page_id))

    def knows_pages(self, ids: bytes) -> NDArray[np.bool_]:
        """Tell for each page whether the index has an entry with it."""
        numbers = self.seal.page_numbers(ids)
        is_known = np.zeros(len(numbers), bool)
        is_known[self.index.known_among(numbers)] = True
        return is_known

    def room_for(self, header: Header) -> int:
        """Count the bytes of the budget that an entry's layers take."""
        return sum(header.stored_bytes)

    def describe(self, name: str, header: Header, header_bytes: int) -> NewEntry:
        """Return an entry's row for the index."""
        label = header.label
        tenant = label.scope.tenant
        return NewEntry(
            name=name,
            size=header_bytes + self.room_for(header),
            stop=label.end,
            codec=header.codec,
            parent=self.seal.name("kv", label.parent),
            created=label.created,
            tenant=None if tenant is None else self.number_of(tenant),
            model=self.number_of(label.scope.model),
            layout=self.number_of(header.layout),
            handle=self.seal.number(label.hint[:HANDLE_BYTES]),
            hint=self.seal.encrypt_hint(label.hint),
            tokens=label.token_count,
            sealed_label=self.seal.pack_label(name, label),
            pages=self.seal.page_numbers(label.pages) if label.pages else [],
        )

    def _discover(self, name: str) -> NewEntry | None:
        """Read the header of an entry that the index lacks, and return its row."""
        found = self.records.read(name, Header)
        if found is None:
            return None
        row = self.describe(name, *found)
        models = row.model, self.number_of(found[0].label.scope.model_name)
        was_cleared = self.directory.was_cleared(row.tenant, models, row.created)
        if was_cleared and not self.index.is_pinned(name):
            self.tier.delete(name)
            return None
        return row

    def capacity_for(self, size: int) -> int:
        """Count the entries of that size that the budget has room for."""
        return max(self.budget // size, 1)

    def capacity(self) -> int:
        """Count the entries that the budget has room for, if they are like the present ones."""
        state = self.index.state()
        return self.capacity_for(max(state.used // max(state.entries, 1), 1))

    def add_pin(self, pin: Pin) -> None:
        """Store a pin, in place of one with the same name, tier and owner."""
        self.directory.add(pin, self.sync())

    def check_pin(self, pin: Pin) -> None:
        """Write a pin's record again if the tier has lost it."""
        self.directory.sync(self.sync(), also=[self.directory.name_of(pin)])

    def remove_pin(self, pin: Pin) -> None:
        """Delete a pin. Its chunks stay until they are evicted."""
        self.directory.remove(pin, self.sync())

    def note_clear(self, selection: Selection) -> None:
        """Have the selected entries that the index lacks deleted when they are found.

        The pinned ones are indexed now. Found after their pin's end, they would count as cleared.
        """
        self.directory.add_clear(selection)
        for pin in self.directory.live_pins():
            names = self.names_of(pin.keys)
            known = self.index.entries(names)
            self.adopt([name for name in names if name not in known])

    # ---- reading ----

    def held(self, names: Sequence[str]) -> list[Entry]:
        """Return the leading entries that the tier really holds, up to the first that it lacks."""
        found: list[Entry] = []
        probes = 1
        while len(found) < len(names):
            rest = names[len(found) :]
            known = self.index.entries(rest)
            # Beyond what the index knows, another host may have written more.
            asked = rest[: sum(1 for _ in takewhile(known.__contains__, rest)) + probes]
            gone = self._gone(asked, known)
            there = asked[: asked.index(gone[0])] if gone else asked
            known |= self.adopt([name for name in there if name not in known])
            run = [known[name] for name in takewhile(known.__contains__, there)]
            found += run
            if len(run) < len(asked):
                break
            probes *= _PROBE_GROWTH
        return found

    def lacking(self, names: Sequence[str]) -> list[int]:
        """Return the positions of the entries that the index lacks, without asking the tier."""
        return self.index.lacking(names)

    def each_held(self, names: Sequence[str]) -> Iterator[str]:
        """Yield the names that the tier really holds. It asks for few more than are taken."""
        start, probes = 0, 1
        while asked := names[start : start + probes]:
            gone = set(self._gone(asked, self.index.entries(asked)))
            yield from (name for name in asked if name not in gone)
            start += probes
            probes *= _PROBE_GROWTH

    def _gone(self, names: Sequence[str], known: dict[str, Entry]) -> list[str]:
        """Return the names that the tier lacks. The index forgets any that are `known`."""
        is_held = self.tier.holds(names)
        gone = [name for name, held in zip(names, is_held, strict=True) if not held]
        if known.keys() & gone:
            self.index.remove_evicted(gone, self.capacity())
        return gone

    def adopt(self, names: list[str], *, by_age: bool = False) -> dict[str, Entry]:
        """Index entries that the tier has and the index lacks, and return those that are whole."""
        rows = [row for row in self.in_parallel(self._discover, names) if row is not None]
        if rows:
            self.index.add(rows, self.capacity_for(rows[0].size), by_age=by_age)
        return {row.name: row.as_entry() for row in rows}

    def read(self, entry: Entry, into: Destination) -> Header:
        """Fill `into` with an entry's layers, authenticated and decoded, and return its header.

        It raises Damaged for an entry that has gone or is damaged. The latter is deleted.
        """
        try:
            header = self._read(entry, into)
        except Damaged:
            self.records.discard(entry.name)
            self.index.remove([entry.name])
            raise
        if header is not None:
            return header
        self.index.remove([entry.name])
        current = self.adopt([entry.name]).get(entry.name)
        if current is None or (current.size, current.codec) == (entry.size, entry.codec):
            raise Damaged("it has gone")
        if current.codec == "int8" and entry.codec != "int8":
            raise Damaged("it has just been made lossy")
        return self.read(current, into)

    def _read(self, entry: Entry, into: Destination) -> Header | None:
        """Return None if the entry has gone, or has been written anew."""
        with self.tier.reading(entry.name, entry.size) as read_next:
            record = bytes(read_next(SHORTEST_RECORD))
            if not record:
                return None
            record += read_next(self.seal.record_end(record) - SHORTEST_RECORD)
            header = self.seal.unpack_record(entry.name, record, Header)
            if (header.codec, len(record) + self.room_for(header)) != (entry.codec, entry.size):
                return None
            fill = end_to_end(into, header) if isinstance(into, memoryview) else into(header)
            try:
                self.seal.unpack_layers(header, read_next, fill)
            except Damaged:
                if self.tier.get(entry.name, 0, SHORTEST_RECORD) != record[:SHORTEST_RECORD]:
                    return None  # It was only evicted or replaced as we read.
                raise
            return header

    def touch(
        self, names: Sequence[str], chunk_bytes: int, *, hit: bool, is_chain: bool = True
    ) -> None:
        """Mark a prefix as just used. With `hit` it was reused, which delays its eviction more."""
        self.index.touch(names, self.capacity_for(chunk_bytes), hit=hit, is_chain=is_chain)
        self._keep_up_with_uses()

    def _keep_up_with_uses(self) -> None:
        if not self.sees_all_writers and not self.index.state().is_scanning:
            self.uses.count(self.index, self.capacity())

    # ---- retaining ----

    def retain(self, wish: Wish, scope: Scope, layout: str, anchors: Sequence[str]) -> None:
        """Have the prefixes that end with the anchors evicted last. The first is the last chunk.

        A wish of no seconds releases its session. Any other needs an anchor to change anything.
        """
        named = wish.session is not None
        session = self._session_number(wish.session or "", scope.model, layout) if named else 0
        tenant = 0 if scope.tenant is None else self.number_of(scope.tenant)
        wisher = Wisher(session, tenant, self.number_of(scope.salt or ""))
        if wish.seconds and anchors:
            is_lease = named and wish.effect is Effect.EXTEND
            prefix = WHOLE_SESSION if is_lease else self.seal.number(anchors[0].encode())
            self.index.retain(wisher, prefix, wish, anchors)
        elif named and not wish.seconds:
            with self.index.transaction():
                released = self.index.retained.release(wisher, wish.made)
            if wish.effect is Effect.DELETE:
                self.in_parallel(self.tier.delete, self.index.remove_tails(released))

    def release_sessions(
        self, session: str, model: str, layout: str, tenant: str | None, salt: str | None
    ) -> None:
        """Release the sessions of that name. A tenant or a salt that is None selects all."""
        numbers = (None if text is None else self.number_of(text) for text in (tenant, salt))
        like = Wisher(self._session_number(session, model, layout), *numbers)
        with self.index.transaction():
            for wisher in self.index.retained.wishers(like):
                self.index.retained.release(wisher, time.time())

    def release_prompt(self, names: Sequence[str]) -> None:
        """Release what was retained of a prompt without a session, and of its later turns."""
        with self.index.transaction():
            self.index.retained.release_prefix(names)

    def _session_number(self, session: str, model: str, layout: str) -> int:
        """An agent may use two models in one session, and releases each by itself."""
        parts = [part.encode(errors="surrogatepass") for part in (session, model, layout)]
        return self.seal.number(b"session", msgspec.msgpack.encode(parts))

    # ---- writing ----

    def write(
        self,
        label: Label,
        layout: str,
        dtype: str,
        layers: Sequence[Bytes],
        codec: Codec = "none",
        spared: Spared | None = None,
        before_put: Callable[[], None] = lambda: None,
    ) -> Entry:
        """Encode, seal and store one chunk, evicting others for room. It may raise TierFull.

        By default, the chunks before it are `spared`.
        `before_put` is called once the layers have been read, and may raise.
        """
        encoded = layers
        if codec != "none":
            encoded = [codecs.encode(codec, layer, dtype) for layer in layers]
        layer_bytes = [len(layer) for layer in layers]
        stored_bytes = [len(layer) + self.seal.tag_bytes for layer in encoded]
        salt = secrets.token_bytes(16)
        header = Header(label, layout, dtype, codec, layer_bytes, stored_bytes, salt)
        name = self.seal.name("kv", label.key)
        record = self.seal.pack_record(name, header)
        row = self.describe(name, header, len(record))
        if spared is None:
            spared = self._prefix_of(label)
        growth = row.size - sum(entry.size for entry in self.index.entries([name]).values())
        if row.size > self._limit(row.tenant):
            raise self.full()
        with self._making_room:
            if self.make_room(row.tenant, growth, spared) < growth:
                raise self.full()
            self._bytes_on_their_way += growth
        try:
            with self.seal.packed(record, header, encoded) as parts:
                before_put()
                self._put(row, parts, spared)
        except BaseException:
            with self._making_room:
                self._bytes_on_their_way -= growth
            raise
        with self._making_room:  # No other write may see these bytes twice, or not at all.
            self._bytes_on_their_way -= growth
            self.index.add([row], self.capacity_for(row.size))
        self.counters["writes"] += 1
        return row.as_entry()

    def write_slot(
        self, chunk: Filled, layout: str, codec: Codec = "none", spared: Spared | None = None
    ) -> Entry:
        """Store a chunk that lies in the slab, as `write` does."""
        label, (dtype, layer_bytes), slot = chunk
        return self.write(label, layout, dtype, cut_up(slot.data, layer_bytes), codec, spared)

    def _prefix_of(self, label: Label) -> Spared:
        """Only tails are evicted, so sparing a chunk's parent spares all before it."""
        return Spared(set(self.names_of([label.key, label.parent])))

    def full(self) -> TierFull:
        """Return the error for a write that no eviction can make room for."""
        return TierFull(f"the {self.name} tier has no room beside what is pinned or in use")

    def _put(self, row: NewEntry, parts: Sequence[Bytes], spared: Spared) -> None:
        """Store an entry in storage that may be full before the budget is."""
        self._make_room_in_storage(row, spared)
        for refusals in count():
            try:
                return self.tier.put(row.name, parts)
            except Exception as refusal:
                if not means_full(refusal):
                    raise
                if refusals == _REFUSALS:
                    self._futile_until = time.monotonic() + _FUTILE_S
                if time.monotonic() < self._futile_until or not self._free(row.size, spared):
                    raise self._storage_full(row, refusal) from refusal

    def _storage_full(self, row: NewEntry, refusal: Exception | None = None) -> TierFull:
        cause = f"its storage is full, and eviction makes no room for {format_size(row.size)}"
        return TierFull(f"{cause}: {describe(refusal)}" if refusal else cause)

    def _make_room_in_storage(self, row: NewEntry, spared: Spared) -> None:
        """Evict before the storage is full. In its reserve, a write frees more than it takes."""
        room = self.tier.free_room(row.name)
        if room is None:
            return
        lacking = max(self._bytes_on_their_way, row.size) - room.free
        if lacking > self.index.state().used:
            raise self._storage_full(row)
        if room.free < row.size and time.monotonic() < self._futile_until:
            raise self._storage_full(row)
        needed = lacking + min(room.reserve, _COMMIT_BYTES)
        has_evicted = self._excess(None, row.size) > 0  # At its budget, it has done so already.
        wanted = min(lacking + room.reserve, row.size // 2 + (0 if has_evicted else row.size))
        if self._free(max(needed, wanted), spared) < min(wanted, row.size):
            raise self._storage_full(row)
        if needed > 0:  # The victims may live on in a snapshot, or have lain on other nodes.
            room = self.tier.free_room(row.name)
            if room is not None and room.free < row.size:
                self._futile_until = time.monotonic() + _FUTILE_S
                raise self._storage_full(row)

    # ---- evicting ----

    def make_room(self, tenant: int | None, size: int, spared: Spared) -> int:
        """Evict for `size` more bytes of a tenant, and return how many of them may be written.

        It frees no more than they take. Whatever else is over the budget is left to `trim`.
        """
        freed = 0
        for each in dict.fromkeys([tenant, None]):
            freed += sum(self._evict(size - freed, each, spared, incoming=size).values())
            if freed < size:
                size = max(size - max(self._excess(each, size), 0), freed)
        return size

    def limit_of(self, tenant: str | None) -> int:
        """Return the bytes that a tenant may fill. This never blocks."""
        return self._limit(None if tenant is None else self.number_of(tenant))

    def _limit(self, tenant: int | None) -> int:
        return self.budget if tenant is None else int(self.quota * self.budget)

    def _excess(self, tenant: int | None, size: int) -> int:
        used = self.index.state().used if tenant is None else self.index.used_by(tenant)
        return used + self._bytes_on_their_way + size - self._limit(tenant)

    def trim(self) -> None:
        """Evict what is over the budget, after it was lowered or several hosts have passed it.

        One who has given no size and stored nothing, such as a command, leaves that to the others.
        """
        index = self.sync()
        may_trim = self._budget.is_given or (self._budget.is_settled and self.counters["writes"])
        if not may_trim or index.state().is_scanning:
            return
        step = _ENTRIES_A_TRIM * self.budget // self.capacity() or 1
        trimmed = 0
        for tenant in [*index.tenants_above(int(self.quota * self.budget)), None]:
            while victims := self._evict(step, tenant, Spared(set()), incoming=0):
                trimmed += sum(victims.values())
        if trimmed:
            sizes = format_size(trimmed), format_size(self.budget)
            log.info("evicted %s to keep the %s tier within %s", sizes[0], self.name, sizes[1])

    def _free(self, size: int, spared: Spared) -> int:
        """Evict until that many bytes of the storage are free, or nothing is left. Count them."""
        freed = 0
        while victims := self._evict(size - freed, None, spared, incoming=None):
            freed += sum(victims.values())
        return freed

    def _evict(
        self, most: int, tenant: int | None, spared: Spared, *, incoming: int | None
    ) -> dict[str, int]:
        """Evict up to `most` bytes, and return each victim's size by its name.

        It stops once `incoming` more bytes fit the budget. With None it is for the storage's sake,
        and a victim that another host had taken already has the size 0.
        """

        def needed() -> int:
            return most if incoming is None else min(most, self._excess(tenant, incoming))

        def count_retained() -> None:
            self.counters["retained_evictions"] += 1

        def delete() -> None:
            if incoming is None:
                victims.update(dict.fromkeys(self._gone(list(victims), {}), 0))
            self.in_parallel(self.tier.delete, list(victims))

        if needed() <= 0:
            return {}
        index = self._sync_directory()  # Another host may have pinned what is coldest here.
        self._keep_up_with_uses()
        with index.transaction():
            state = index.state()
            # Until a scan has found what follows an entry, that entry looks like a tail.
            may_grow = incoming is not None and state.is_scanning and not self._budget.is_settled
            size = needed() if state.knows_pins and not may_grow else 0
            victims = index.evict(size, tenant, spared, self.capacity(), count_retained)
            if self.sees_all_writers:
                # Nobody can pin these before they are gone, and a full disk gets room for the
                # commit. A remote tier is too slow for that.
                delete()
        if not self.sees_all_writers:
            delete()
        self.counters["evictions"] += len(victims)
        return victims

    def delete(self, names: Sequence[str]) -> None:
        """Remove entries from the tier, pinned or not."""
        self.in_parallel(self.tier.delete, names)
        self.index.remove(names)
        if self.tier.why_deleted_values_stay is not None:
            raise KVFabricError(self.tier.why_deleted_values_stay)

    def in_parallel(self, call: Callable[[str], Result], names: Sequence[str]) -> list[Result]:
        """Make a small call for each name, side by side if each takes a round trip."""
        if self.sees_all_writers or min(len(names), self.tier.parallel_calls) < 2:
            return list(map(call, names))
        with DaemonThreads(f"kvfabric-{self.name}", self.tier.parallel_calls) as threads:
            return list(threads.map(call, names))
