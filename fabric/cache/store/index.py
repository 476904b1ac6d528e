"""What one tier holds, and what it evicts next, in a SQLite database.

The workers of a host share the file, so they share the tier's budget and pins. It shows no prompt,
key or tenant: names and numbers are keyed digests, and each entry's label is sealed.
"""

import contextlib
import fcntl
import json
import logging
import os
import sqlite3
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from kvfabric.base.errors import describe
from kvfabric.base.folders import state_folder
from kvfabric.cache.backends.tier import Tier, TierFull
from kvfabric.cache.format.chunks import Label
from kvfabric.cache.format.codecs import Codec
from kvfabric.cache.format.sealing import Seal
from kvfabric.cache.store.retention import (
    EXPIRED_AT_A_TIME,
    RETAINED_SHARE,
    RetainedEntries,
    Wish,
    Wisher,
)
from kvfabric.cache.store.schema import FILE_PREFIX, RETAINED_RANK, SCHEMA
from kvfabric.scheduler.eviction import REMEMBERED, Grace

log = logging.getLogger(__name__)

LOCK_TIMEOUT_S = 5.0
_LOCAL_FILE_SYSTEMS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_KEPT_CHANGES = 100_000
_KEPT_GHOSTS = 100_000
_LONGEST_LINEAGE = 1 << 20
"""Ends the walk through a damaged index whose entries follow each other in a circle."""

_ENTRY = "name, size, stop, codec, pins, tokens"
_LINK = "name, parent, hint, layout"
_IS_EXACT = "codec != 'int8'"
_LISTED = "(SELECT value FROM json_each(?))"
_PASSES = """(:tenant IS NULL OR tenant = :tenant) AND (:model IS NULL OR model = :model)
    AND (:before IS NULL OR created <= :before)"""


class Entry(NamedTuple):
    """What the index knows of one stored chunk."""

    name: str
    size: int
    """The bytes that it takes in the tier, header included."""
    stop: int
    """The length, in tokens, of the prefix that ends with it."""
    codec: Codec
    pins: int
    tokens: int


class NewEntry(NamedTuple):
    """The columns of a chunk that is being added."""

    name: str
    size: int
    stop: int
    codec: Codec
    parent: str
    created: float
    tenant: int | None
    model: int
    layout: int
    handle: int
    """Finds it by the first digits of its key."""
    hint: bytes
    """The router's hint for it, encrypted."""
    tokens: int
    sealed_label: bytes
    pages: Sequence[int] = ()
    """These numbers stand for the pages that its label lists."""

    def as_entry(self) -> Entry:
        """Return the columns that readers need."""
        return Entry(self.name, self.size, self.stop, self.codec, pins=0, tokens=self.tokens)


class Spared(NamedTuple):
    """The entries that a write does not evict, which are those of its own prompt."""

    names: set[str]
    written: Label | None = None
    """If it is given, those that end beyond this do go, when nothing else can. Writes overtake each
    other, and a chunk is of no use without those before it. No checkpoint goes for another."""


class Link(NamedTuple):
    """An entry's place in its prompt, for the routers' sake. They are told of no lossy entry."""

    name: str | None
    """None, like `parent`, if the entry has gone or is lossy."""
    parent: str | None
    hint: bytes
    layout: int


class Selection(NamedTuple):
    """Selects entries by tenant, model and the time of their creation. None selects all."""

    tenant: int | None = None
    model: int | None = None
    before: float | None = None


class Use(NamedTuple):
    """The last use of the prefix that ends with an entry. Hosts tell each other of these."""

    name: str
    time: float
    returned: int
    """1 if the prefix has ever been reused."""


class IndexState(NamedTuple):
    """The index's totals, and how its scans of the tier stand."""

    clock: int
    """Counts the entries that have been stored. Ranks are in its units."""
    used: int
    entries: int
    next_scan: float
    is_scanning: bool
    knows_pins: bool
    """False until the tier's pins have been looked for. Nothing is evicted until then."""


class _Tail(NamedTuple):
    name: str
    size: int
    returned: int
    rank: int


def _rank_by_age(when: float) -> int:
    """Rank what happened before the index began: in order, and below all that it has seen since."""
    return int(when * 1e6) - (1 << 60)


class Index:
    """Any thread may use it. Each gets a connection of its own, so that reading never waits.

    Without a `path` it is private to this process, and lies in memory.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._uri = path and path.absolute().as_uri()
        self._per_thread = threading.local()
        self._in_memory = None if path else self._connect("file::memory:")
        self._turn = threading.RLock()
        self._grace: Grace | None = None
        self.retained = RetainedEntries(self._run)
        with self._turn:
            self._db.executescript(f"BEGIN IMMEDIATE; {SCHEMA} COMMIT;")

    @staticmethod
    def _connect(uri: str) -> sqlite3.Connection:
        db = sqlite3.connect(
            uri, LOCK_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True
        )
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        return db

    @property
    def _db(self) -> sqlite3.Connection:
        if self._in_memory is not None:
            return self._in_memory
        if not hasattr(self._per_thread, "db"):
            # In this mode a file that has been removed is not made anew, without its tables.
            self._per_thread.db = self._connect(f"{self._uri}?mode=rw")
        db: sqlite3.Connection = self._per_thread.db
        return db

    def _run(self, query: str, values: Any = ()) -> list[Any]:
        if self._in_memory is None:
            return self._db.execute(query, values).fetchall()
        with self._turn:
            return self._in_memory.execute(query, values).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the block's changes all at once, while no other thread or worker makes any.

        It raises TierFull if the disk is full, or if a frozen worker holds the lock. Either way the
        tier can still be read.
        """
        with self._turn:  # SQLite would make our own threads poll for the lock.
            db = self._db
            if db.in_transaction:
                yield
                return
            try:
                db.execute("BEGIN IMMEDIATE")
                with db:
                    yield
            except sqlite3.OperationalError as error:
                code = error.sqlite_errorcode & 0xFF
                if code == sqlite3.SQLITE_FULL:
                    with contextlib.suppress(sqlite3.OperationalError):
                        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # This frees the log's room.
                elif code != sqlite3.SQLITE_BUSY:
                    raise
                raise TierFull(f"its index cannot be changed: {error}") from error

    # ---- looking ----

    def state(self) -> IndexState:
        """Return the totals."""
        return IndexState(*self._run("SELECT * FROM state")[0])

    def used_by(self, tenant: int) -> int:
        """Count one tenant's bytes."""
        return sum(
            used for (used,) in self._run("SELECT used FROM tenants WHERE tenant = ?", [tenant])
        )

    def tenants_above(self, size: int) -> list[int]:
        """Return the tenants that have more bytes than that."""
        return [each for (each,) in self._run("SELECT tenant FROM tenants WHERE used > ?", [size])]

    def entries(self, names: Sequence[str]) -> dict[str, Entry]:
        """Return those of the named entries that are here."""
        rows = self._run(
            f"SELECT {_ENTRY} FROM entries WHERE name IN {_LISTED}", [json.dumps(names)]
        )
        return {row[0]: Entry._make(row) for row in rows}

    def lacking(self, names: Sequence[str]) -> list[int]:
        """Return the positions of the named entries that are not here."""
        query = """SELECT json_group_array(key) FROM json_each(?)
            WHERE NOT EXISTS (SELECT 1 FROM entries WHERE name = value)"""
        return sorted(json.loads(self._run(query, [json.dumps(names)])[0][0]))

    def sealed_label(self, name: str) -> bytes | None:
        """Return an entry's sealed label."""
        query = "SELECT note FROM entries JOIN notes ON entry = entries.rowid WHERE name = ?"
        return next((note for (note,) in self._run(query, [name])), None)

    def sealed_labels(self, handles: Sequence[int], layout: int) -> list[tuple[str, bytes]]:
        """Return the name and the sealed label of each exact entry with one of those handles."""
        query = f"""SELECT name, note FROM entries JOIN notes ON entry = entries.rowid
            WHERE handle IN {_LISTED} AND layout = ? AND {_IS_EXACT}"""
        return self._run(query, [json.dumps(handles), layout])

    def entry_with_page(self, number: int) -> Entry | None:
        """Return the entry that has a page. Of several, it is the one that was added last."""
        query = f"SELECT {_ENTRY} FROM pages JOIN entries ON entry = entries.rowid WHERE number = ?"
        return next(map(Entry._make, self._run(query, [number])), None)

    def known_among(self, numbers: Sequence[int]) -> list[int]:
        """Return the positions of those pages that some entry has."""
        query = "SELECT json_group_array(key) FROM json_each(?) CROSS JOIN pages ON number = value"
        return list(json.loads(self._run(query, [json.dumps(numbers)])[0][0]))

    def children(self, name: str) -> list[str]:
        """Return the entries that directly follow one in some prompt."""
        return self._names("SELECT name FROM entries WHERE parent = ?", [name])

    def subtree(self, name: str) -> list[str]:
        """Return an entry and all that follow it."""
        query = """WITH RECURSIVE below (name) AS (
            SELECT ? UNION SELECT entries.name FROM entries JOIN below ON parent = below.name
        ) SELECT name FROM below"""
        return self._names(query, [name])

    def lineage(self, name: str) -> list[Entry]:
        """Return the unbroken run of entries that ends with one, in the prompt's order."""
        query = f"""WITH RECURSIVE above (name, height) AS (
            SELECT ?, 0 UNION ALL SELECT parent, height + 1 FROM entries JOIN above USING (name)
            LIMIT {_LONGEST_LINEAGE}
        ) SELECT {_ENTRY} FROM above CROSS JOIN entries USING (name) ORDER BY height DESC"""
        return list(map(Entry._make, self._run(query, [name])))

    def with_handle(self, handle: int, selection: Selection) -> list[str]:
        """Return the entries whose keys may begin with the digits that the handle stands for."""
        query = f"SELECT name FROM entries WHERE handle = :handle AND {_PASSES}"
        return self._names(query, selection._asdict() | {"handle": handle})

    def leaves(self, selection: Selection, limit: int) -> list[str]:
        """Return the last entry of each prefix, newest first."""
        query = f"""SELECT name FROM entries AS leaf WHERE {_PASSES}
            AND NOT EXISTS (SELECT 1 FROM entries WHERE parent = leaf.name)
            ORDER BY rowid DESC LIMIT :limit"""
        return self._names(query, selection._asdict() | {"limit": limit})

    def selected(self, selection: Selection, batch: int) -> Iterator[list[str]]:
        """Yield the names of all selected entries, in batches that may be removed meanwhile."""
        query = f"""SELECT rowid, name FROM entries WHERE rowid < :below AND {_PASSES}
            ORDER BY rowid DESC LIMIT :batch"""
        below = 1 << 62
        while rows := self._run(query, selection._asdict() | {"below": below, "batch": batch}):
            below = rows[-1][0]
            yield [name for _, name in rows]

    def among(self, names: Sequence[str], selection: Selection) -> list[Entry]:
        """Return those of the named entries that are here and are selected."""
        query = f"""SELECT {_ENTRY} FROM entries
            WHERE name IN (SELECT value FROM json_each(:names)) AND {_PASSES}"""
        rows = self._run(query, selection._asdict() | {"names": json.dumps(names)})
        return list(map(Entry._make, rows))

    def _names(self, query: str, values: Any) -> list[str]:
        return [name for (name,) in self._run(query, values)]

    # ---- following changes ----

    def last_change(self) -> int:
        """Return the number of the last change. An entry's use is a change too."""
        number: int = self._run("SELECT COALESCE(MAX(number), 0) FROM changes")[0][0]
        return number

    def changes_after(self, number: int, limit: int) -> dict[int, Link]:
        """Return the entries of the later changes as they are now, by those changes' numbers."""
        query = f"""SELECT number, name, parent, changes.hint, changes.layout FROM changes
            LEFT JOIN entries ON (entries.hint, entries.layout) = (changes.hint, changes.layout)
                AND {_IS_EXACT}
            WHERE number > ? ORDER BY number LIMIT ?"""
        return {row[0]: Link._make(row[1:]) for row in self._run(query, [number, limit])}

    def last_used(self, batch: int) -> Iterator[list[Link]]:
        """Yield the ends of the prefixes that have been used, in batches, the latest first."""
        return self._descending("time", "uses CROSS JOIN entries USING (name)", batch)

    def last_added(self, batch: int) -> Iterator[list[Link]]:
        """Yield all entries, in batches, the latest first."""
        return self._descending("rowid", "entries", batch)

    def _descending(self, column: str, rows: str, batch: int) -> Iterator[list[Link]]:
        query = f"""SELECT {column}, {_LINK} FROM {rows}
            WHERE {column} < ? AND {_IS_EXACT} ORDER BY {column} DESC LIMIT ?"""
        below = 1 << 62
        while found := self._run(query, [below, batch]):
            below = found[-1][0]
            yield [Link._make(row[1:]) for row in found]

    def links_up_from(self, name: str, limit: int) -> list[Link]:
        """Return an entry and those before it, the last first, as far as there is no gap."""
        query = f"""WITH RECURSIVE above AS (
            SELECT {_LINK} FROM entries WHERE name = ? AND {_IS_EXACT}
            UNION ALL SELECT entries.name, entries.parent, entries.hint, entries.layout
            FROM above CROSS JOIN entries ON entries.name = above.parent AND {_IS_EXACT} LIMIT ?
        ) SELECT * FROM above"""
        return list(map(Link._make, self._run(query, [name, limit])))

    # ---- changing ----

    def add(self, entries: Sequence[NewEntry], capacity: int, *, by_age: bool = False) -> None:
        """Record entries as just stored. Those ranked `by_age` go before all that were used."""
        add = """INSERT INTO entries VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12,
            ?13, ?14, ?15, (SELECT COUNT(*) FROM pinned WHERE name = ?1))
            ON CONFLICT (name) DO UPDATE SET size = ?2, stop = ?3, codec = ?4, tokens = ?12,
            added = ?13"""
        add_pages = "REPLACE INTO pages SELECT value, entries.rowid FROM entries, json_each(?)"
        add_note = "REPLACE INTO notes SELECT rowid, ? FROM entries WHERE name = ?"
        with self.transaction():
            clock = self.state().clock + len(entries)
            self._run("UPDATE state SET clock = ?", [clock])
            returned = self._take_ghosts([entry.name for entry in entries], clock, capacity)
            rows = []
            for entry in entries:
                rank = _rank_by_age(entry.created) if by_age else clock
                rows.append((*entry[:-2], clock, rank, entry.name in returned))
            self._db.executemany(add, rows)
            # Another host may still list these from before their eviction, as its coldest.
            now = time.time()
            self._db.executemany("REPLACE INTO uses VALUES (?, ?, 1)", [(n, now) for n in returned])
            self._db.executemany(add_note, [(entry.sealed_label, entry.name) for entry in entries])
            paged = [(json.dumps(entry.pages), entry.name) for entry in entries if entry.pages]
            self._db.executemany(f"{add_pages} WHERE name = ?", paged)
            self._trim("changes", _KEPT_CHANGES)

    def _take_ghosts(self, names: list[str], clock: int, capacity: int) -> set[str]:
        """Return the names that were evicted lately, which are called ghosts. Tune the grace."""
        listed = [json.dumps(names)]
        ghosts = self._run(f"SELECT * FROM ghosts WHERE name IN {_LISTED}", listed)
        for _, had_returned, when in ghosts:
            self._grace_for(capacity).on_miss(had_returned, clock - when, capacity)
        if ghosts:
            self._run(f"DELETE FROM ghosts WHERE name IN {_LISTED}", listed)
        return {name for name, _, _ in ghosts}

    def _grace_for(self, capacity: int) -> Grace:
        self._grace = self._grace or Grace(capacity)
        return self._grace

    def advance_clock(self, clock: int) -> None:
        """Count entries that were stored without this index ever seeing them."""
        with self.transaction():
            self._run("UPDATE state SET clock = ?1 WHERE clock < ?1", [clock])

    def share_grace(self, shared: float | None, capacity: int) -> float:
        """Join the grace with the one that all hosts share, and return the new value."""
        with self._turn:
            return self._grace_for(capacity).join(shared, capacity)

    def _trim(self, table: str, kept: int) -> None:
        last = f"(SELECT MAX(rowid) FROM {table})"
        self._run(f"DELETE FROM {table} WHERE rowid <= {last} - ?", [kept])

    def touch(
        self, names: Sequence[str], capacity: int, *, hit: bool, is_chain: bool = True
    ) -> None:
        """Mark a prefix as just used. With `hit` it was reused, and so gets the grace.

        In a chain each entry is the parent of the next, and so outlasts it. It is then enough to
        rank the last that is here, and the last of those with the grace, however many there are.
        """
        rank = """UPDATE entries SET rank = MAX(rank, (SELECT clock FROM state) + returned * ?)
            WHERE name = ?"""
        note_use = "REPLACE INTO uses SELECT name, ?, returned FROM entries WHERE name = ?"
        with self.transaction():
            last = self._last_with("true", names)
            ranked = {last, self._last_with("returned", names)} if is_chain else set(names)
            if hit:
                self._mark_returned(list(filter(None, ranked)))
            grace = int(self._grace_for(capacity).value)
            self._db.executemany(rank, [(grace, name) for name in filter(None, ranked)])
            self._run(note_use, [time.time(), last])
            self._trim("changes", _KEPT_CHANGES)

    def _last_with(self, condition: str, names: Sequence[str]) -> str | None:
        """Return a prefix's last entry for which a condition holds, as it does for those before."""

        def fails(name: str) -> bool:
            return not self._run(f"SELECT 1 FROM entries WHERE name = ? AND {condition}", [name])

        if names and not fails(names[-1]):
            return names[-1]
        if not names or fails(names[0]):
            return None
        return names[bisect_left(names, True, key=fails) - 1]

    def latest_uses(self, limit: int) -> list[Use]:
        """Return the uses that other hosts should know of."""
        rows = self._run("SELECT * FROM uses ORDER BY time DESC LIMIT ?", [limit])
        return list(map(Use._make, rows))

    def add_uses(self, uses: Sequence[Use], capacity: int, *, by_age: bool) -> None:
        """Rank entries by those of other hosts' uses that are news here."""
        is_news = "name = ?1 AND NOT EXISTS (SELECT 1 FROM uses WHERE name = ?1 AND time >= ?2)"
        rank = f"UPDATE entries SET rank = MAX(rank, ?3) WHERE {is_news}"
        note = f"REPLACE INTO uses SELECT ?1, ?2, ?3 FROM entries WHERE {is_news}"
        with self.transaction():
            clock, grace = self.state().clock, int(self._grace_for(capacity).value)
            ranked = [
                (name, when, _rank_by_age(when) if by_age else clock + returned * grace)
                for name, when, returned in uses
            ]
            self._db.executemany(rank, ranked)
            self._db.executemany(note, uses)
            self._mark_returned([use.name for use in uses if use.returned])

    def _mark_returned(self, names: list[str]) -> None:
        """Mark the prefixes that end with these as reused, each up to the part that is already."""
        query = """WITH RECURSIVE above (name) AS (
            SELECT value FROM json_each(?)
            UNION SELECT parent FROM above CROSS JOIN entries USING (name) WHERE NOT returned
        ) UPDATE entries SET returned = 1 WHERE name IN above AND NOT returned"""
        self._run(query, [json.dumps(names)])

    def retain(self, wisher: Wisher, prefix: int, wish: Wish, anchors: Sequence[str]) -> None:
        """Do what `RetainedEntries.grant` does. The prefix ranks after all retained before it."""
        with self.transaction():
            self._run("UPDATE state SET clock = clock + 1")
            self.retained.grant(wisher, prefix, wish, anchors, self.state().clock)

    def remove(self, names: Sequence[str]) -> None:
        """Forget entries."""
        with self.transaction():
            self._run(f"DELETE FROM entries WHERE name IN {_LISTED}", [json.dumps(names)])
            self.retained.on_removed(names)
            self._trim("changes", _KEPT_CHANGES)

    def remove_tails(self, names: Sequence[str]) -> list[str]:
        """Forget each entry that is a tail when its turn comes, and return those."""
        query = "DELETE FROM entries WHERE name = (SELECT name FROM tails WHERE name = ?)"
        with self.transaction():
            removed = [name for name in names if self._db.execute(query, [name]).rowcount]
            self.retained.on_removed(removed)
            self._trim("changes", _KEPT_CHANGES)
        return removed

    def remove_evicted(self, names: Sequence[str], capacity: int) -> None:
        """Forget entries that another host has evicted. They get the grace if they come back.

        They count as evicted long ago, since it is for that host to tune the grace by them.
        """
        query = f"REPLACE INTO ghosts SELECT name, returned, ? FROM entries WHERE name IN {_LISTED}"
        with self.transaction():
            self._run(query, [_rank_by_age(0), json.dumps(names)])
            self._trim("ghosts", min(REMEMBERED * capacity, _KEPT_GHOSTS))
            self.remove(names)

    def evict(
        self,
        size: int,
        tenant: int | None,
        spared: Spared,
        capacity: int,
        on_retained: Callable[[], None] = lambda: None,
    ) -> dict[str, int]:
        """Forget the coldest tails until that many bytes are free, or none is left.

        An entry becomes a tail when all that follow it have gone. So a prefix lasts as long as its
        warmest continuation, whatever its own rank is. It returns each victim's size by its name,
        and calls `on_retained` for each that was retained.
        """
        victims: dict[str, int] = {}
        ghosts = []
        with self.transaction():
            db = self._db
            self.retained.end_expired(EXPIRED_AT_A_TIME)
            share = RETAINED_SHARE * (self.state().used if tenant is None else self.used_by(tenant))
            is_crowded = True
            while size > 0:
                is_crowded = is_crowded and self.retained.bytes_of(tenant) > share
                victim = self._next_victim(tenant, spared.names, is_crowded=is_crowded)
                if victim is None and spared.written is not None:
                    victim = self._farthest(tenant, spared.written)
                if victim is None:
                    break
                if victim.rank >= RETAINED_RANK and self.retained.end_expired(1):
                    continue
                victims[victim.name] = victim.size
                db.execute("DELETE FROM entries WHERE name = ?", [victim.name])
                if victim.rank >= RETAINED_RANK:
                    self.retained.on_removed([victim.name])
                    on_retained()
                ghosts.append((victim.name, victim.returned))
                self._grace_for(capacity).on_eviction(bool(victim.returned), capacity)
                size -= victim.size
            db.executemany("REPLACE INTO ghosts SELECT ?, ?, clock FROM state", ghosts)
            self._trim("ghosts", min(REMEMBERED * capacity, _KEPT_GHOSTS))
            self._trim("changes", _KEPT_CHANGES)
        return victims

    def _next_victim(
        self, tenant: int | None, spared: set[str], *, is_crowded: bool
    ) -> _Tail | None:
        """Choose a tail. A retained one goes if no other can, or by age if they crowd out others.

        It is then the one that was renewed longest ago, of the tenant that retains the most. So
        asking for more time, or for more sessions, takes nothing from anybody else's.
        """
        of_tenant = _tails_of(tenant)
        plain = self._coldest(f"{of_tenant} AND tails.rank < {RETAINED_RANK}", tenant, spared)
        if plain and not is_crowded:
            return plain
        for each in self.retained.tenants() if tenant is None else [tenant]:
            is_theirs = "tails.tenant IS NULL" if each is None else "tails.tenant = :tenant"
            retained = self._coldest(f"{is_theirs} AND tails.rank >= {RETAINED_RANK}", each, spared)
            if plain:
                return (
                    retained if retained and retained.rank - RETAINED_RANK < plain.rank else plain
                )
            if retained:
                return retained
        return plain

    def _coldest(self, condition: str, tenant: int | None, spared: set[str]) -> _Tail | None:
        query = f"""SELECT name, size, returned, tails.rank
            FROM tails CROSS JOIN entries USING (name)
            WHERE {condition} ORDER BY tails.rank, tails.stop DESC"""
        with contextlib.closing(self._db.execute(query, {"tenant": tenant})) as tails:
            return next((_Tail._make(row) for row in tails if row[0] not in spared), None)

    def _farthest(self, tenant: int | None, written: Label) -> _Tail | None:
        query = f"""SELECT name, size, returned, tails.rank
            FROM tails CROSS JOIN entries USING (name)
            WHERE {_tails_of(tenant)} AND tails.stop > :end AND (:is_chunk OR tokens)
            ORDER BY tails.stop DESC LIMIT 1"""
        values = {"tenant": tenant, "end": written.end, "is_chunk": written.token_count > 0}
        return next(map(_Tail._make, self._db.execute(query, values).fetchall()), None)

    # ---- pins ----

    def pin_versions(self) -> dict[str, float]:
        """Return the version of each pin that eviction spares."""
        return dict(self._run("SELECT * FROM pins"))

    def is_pinned(self, name: str) -> bool:
        """Tell whether a pin spares that entry, which need not be here."""
        return bool(self._run("SELECT 1 FROM pinned WHERE name = ?", [name]))

    def set_pin(self, pin: str, version: float | None, names: Sequence[str] = ()) -> None:
        """Spare the named entries, in place of the pin's earlier ones. No version ends the pin."""
        with self.transaction():
            self._run("DELETE FROM pinned WHERE pin = ?", [pin])
            self._run("DELETE FROM pins WHERE pin = ?", [pin])
            if version is not None:
                self._run("INSERT INTO pins VALUES (?, ?)", [pin, version])
                self._db.executemany("INSERT INTO pinned VALUES (?, ?)", [(n, pin) for n in names])

    # ---- scans ----

    def claim_scan(self, lease_s: float, *, even_if_early: bool) -> bool:
        """Become the one who scans the tier, if that is due. The claim lapses unless renewed."""
        with self.transaction():
            is_due = even_if_early or self.state().next_scan <= time.time()
            if is_due:
                self.set_next_scan(lease_s, is_scanning=True)
            return is_due

    def set_next_scan(self, seconds: float, *, is_scanning: bool) -> None:
        """Say when a scan is next due."""
        with self.transaction():
            query = "UPDATE state SET next_scan = ?, is_scanning = ?"
            self._run(query, [time.time() + seconds, is_scanning])

    def set_knows_pins(self) -> None:
        """Let eviction begin."""
        with self.transaction():
            self._run("UPDATE state SET knows_pins = 1")

    def compare(self, listed: Iterable[list[str]], batch: int) -> Iterator[tuple[bool, list[str]]]:
        """Yield where a listing of the tier differs, in batches, each with whether it is listed.

        The listing goes to a temporary table on disk, since it may have millions of names.
        """
        started = self.state().clock
        self._run("DROP TABLE IF EXISTS temp.listed")
        self._run("CREATE TEMP TABLE listed (name TEXT PRIMARY KEY) WITHOUT ROWID")
        for names in listed:
            self._run(f"INSERT OR IGNORE INTO temp.listed {_LISTED[1:-1]}", [json.dumps(names)])
        gone = f"entries WHERE added <= {started} AND name NOT IN temp.listed"
        new = "temp.listed WHERE name NOT IN (SELECT name FROM entries)"
        for is_listed, rows in ((False, gone), (True, new)):
            query = f"SELECT name FROM {rows} AND name > ? ORDER BY name LIMIT ?"
            names = [""]
            while names := self._names(query, [names[-1], batch]):
                yield is_listed, names
        self._run("DROP TABLE temp.listed")


# ---- where an index lies ----


class IndexPlace(NamedTuple):
    """Names the folder of a tier's index. Without one, the index lies in this process's memory."""

    folder: Path | None = None
    sees_all_writers: bool = False
    """True if every worker that uses the tier uses this very index."""


def place_for_index(tier: Tier, place: str, seal: Seal) -> IndexPlace:
    """Put a local folder's index in that folder. Any other tier gets an index on each host.

    SQLite's write-ahead log needs shared memory, so it cannot lie on a network file system.
    """
    if tier.index_folder is not None and _is_local(tier.index_folder):
        return IndexPlace(tier.index_folder, sees_all_writers=True)
    folder = state_folder() / seal.name("indexes", os.fsencode(place))
    return IndexPlace(folder) if _is_local(folder) else IndexPlace()


def _is_local(folder: Path) -> bool:
    path = folder.resolve()
    mounts = [
        each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)
    ]
    innermost = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return innermost is not None and innermost.fstype in _LOCAL_FILE_SYSTEMS


def open_index(place: IndexPlace, epoch: str) -> tuple[Index, Path | None]:
    """Return the index for one epoch of a tier, and its file if it has one."""
    if place.folder is None:
        return Index(), None
    path = place.folder / f"{FILE_PREFIX}{epoch}"
    try:
        place.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        place.folder.mkdir(0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            # Closing any descriptor of an existing file would drop this process's locks on it.
            os.mknod(path, 0o600)
        with _alone_in(place.folder):
            return Index(path), path
    except (OSError, sqlite3.OperationalError) as error:
        log.warning("keeping an index in memory, and not in %s: %s", path.parent, describe(error))
        return Index(), None


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Take turns with other workers. SQLite does not wait for its lock when it begins a new log."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + LOCK_TIMEOUT_S  # The one whose turn it is may be frozen.
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.005)
        yield
    finally:
        os.close(descriptor)


def remove_index(place: IndexPlace, epoch: str) -> None:
    """Delete the files of an index that is of no use any more."""
    if place.folder is not None:
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(OSError):
                (place.folder / f"{FILE_PREFIX}{epoch}{suffix}").unlink()


def _tails_of(tenant: int | None) -> str:
    return "true" if tenant is None else "tails.tenant = :tenant"
