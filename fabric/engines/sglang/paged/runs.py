"""Runs of consecutive pages as a store's entries. Each call may block.

An entry is named after its first page, so any host finds it by asking the tier. Its label lists all
its pages, and so does the index. That finds the pages within a run, where two prompts part.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from kvfabric.cache.format.chunks import PAGE_ID_BYTES, Label
from kvfabric.cache.format.sealing import Damaged, Fill, Header
from kvfabric.cache.store.index import Entry, Spared
from kvfabric.cache.store.store import Store
from kvfabric.engines.sglang.paged.planes import PagesLent, Plane
from kvfabric.kv.keys import Key, Scope, bound_key


@dataclass(frozen=True)
class PagedForm:
    """Describes the pages of one host pool, and how many of them an entry takes."""

    layout: str
    """This text is hashed into each stored key."""
    dtype: str
    planes: Sequence[Plane]
    page_tokens: int
    entry_pages: int

    @property
    def page_bytes(self) -> int:
        """A page has this many bytes in all planes together."""
        return sum(plane.shape[1] for plane in self.planes)

    @property
    def entry_bytes(self) -> int:
        """The size of a whole entry. A pool that only counts tokens has 1."""
        return max(self.entry_pages * self.page_bytes, 1)


class Pages:
    """Consecutive pages of a prompt, known by the engine's hashes. Any thread may read it."""

    def __init__(
        self, form: PagedForm, scope: Scope, hashes: Sequence[str], before: Sequence[str] = ()
    ) -> None:
        """`before` has the hashes of all earlier pages, if the engine tells them."""
        self.form = form
        self.scope = scope
        self.root = scope.root()
        self._hashes = hashes
        self._pages_before = len(before)
        self._mask = np.frombuffer(bound_key(self.root, form.layout)[:PAGE_ID_BYTES], np.uint8)
        self._ids = self._ids_of(hashes)
        self.previous_id = self._ids_of(before[-1:])

    def _ids_of(self, hashes: Sequence[str]) -> bytes:
        joined = b"".join(map(xxhash.xxh3_128_digest, map(str.encode, hashes)))
        digests = np.frombuffer(joined, np.uint8)
        return (digests.reshape(-1, PAGE_ID_BYTES) ^ self._mask).tobytes()

    def __len__(self) -> int:
        return len(self._hashes)

    def ids(self, start: int, stop: int) -> bytes:
        """Return the ids of those pages. An id is bound to the scope and the layout."""
        return self._ids[start * PAGE_ID_BYTES : stop * PAGE_ID_BYTES]

    def key(self, at: int) -> Key:
        """Return the key of an entry that begins with that page."""
        return bound_key(self.root, f"{self.form.layout}\0{self._hashes[at]}")

    def label(self, run: range, parent: Key) -> Label:
        """Make the label for an entry with those pages, dated now."""
        key, size = self.key(run.start), self.form.page_tokens
        end = (self._pages_before + run.stop) * size
        ids = self.ids(run.start, run.stop)
        return Label(key, parent, key, self.scope, b"", end, time.time(), b"", ids, size)


class PageRun(NamedTuple):
    """An entry that has the pages `shared` of a prompt.

    It holds the pages `stored`, by the same numbers. Any beyond `shared` are another prompt's.
    """

    entry: Entry
    label: Label
    stored: range
    shared: range


def find_runs(store: Store, pages: Pages, start: int = 0) -> list[PageRun]:
    """Return the runs that the tier really holds of the pages from `start` on, up to a gap."""
    runs: list[PageRun] = []
    while start < len(pages):
        run = _indexed_run(store, pages, start) or _run_beginning_at(store, pages, start)
        if run is None:
            break
        runs.append(run)
        start = run.shared.stop
    return runs[: len(store.held([run.entry.name for run in runs]))]


def _indexed_run(store: Store, pages: Pages, at: int) -> PageRun | None:
    entry = store.entry_with_page(pages.ids(at, at + 1))
    return entry and _run_in(store, entry, pages, at)


def _run_beginning_at(store: Store, pages: Pages, at: int) -> PageRun | None:
    """Ask the tier itself. The runs that follow are probably whole, so they are asked for too."""
    entries = store.held(store.names_of([pages.key(at)]))
    if not entries:
        return None
    run = _run_in(store, entries[0], pages, at)
    if run is not None and len(run.shared) == pages.form.entry_pages:
        later = range(run.shared.stop, len(pages), pages.form.entry_pages)
        store.held(store.names_of([pages.key(each) for each in later]))
    return run


def _run_in(store: Store, entry: Entry, pages: Pages, at: int) -> PageRun | None:
    label = store.label_of(entry.name)
    if label is None or entry.codec == "int8":
        return None
    page_id = pages.ids(at, at + 1)
    theirs = label.pages or page_id  # An entry of the first release is one page, with no list.
    skipped, misalignment = divmod(theirs.find(page_id), PAGE_ID_BYTES)
    if misalignment:
        return None
    stored = range(at - skipped, at - skipped + len(theirs) // PAGE_ID_BYTES)
    ours = np.frombuffer(pages.ids(at, stored.stop), f"V{PAGE_ID_BYTES}")
    is_same = ours == np.frombuffer(theirs, ours.dtype)[skipped : skipped + len(ours)]
    count = len(ours) if is_same.all() else int(is_same.argmin())
    return PageRun(entry, label, stored, range(at, at + count))


class _Replaced(Exception):
    """Another host has stored another run that begins with the same page."""


def read_run(store: Store, run: PageRun, lent: PagesLent) -> None:
    """Decrypt the run's shared pages into the pool, or raise Damaged."""

    def into(header: Header) -> Fill:
        if header.label.pages != run.label.pages:
            raise _Replaced
        return lent.filler(header.layer_bytes, run.stored, run.shared)

    try:
        store.read(run.entry, into)
    except _Replaced:
        store.index.remove([run.entry.name])
        raise Damaged("it has been replaced") from None


def plan_runs(store: Store, pages: Pages) -> tuple[list[tuple[range, Label]], list[str]]:
    """Return the entries that the tier lacks for these pages, and the names of all theirs."""
    before = store.entry_with_page(pages.previous_id) if pages.previous_id else None
    label = before and store.label_of(before.name)
    parent = label.key if label else pages.root
    lacking, keys = [], []
    at = 0
    while at < len(pages):
        for run in find_runs(store, pages, at):
            at, parent = run.shared.stop, run.label.key
            keys.append(parent)
        is_known = store.knows_pages(pages.ids(at + 1, len(pages)))
        stop = at + 1 + int(is_known.argmax()) if is_known.any() else len(pages)
        for start in range(at, stop, pages.form.entry_pages):
            new = range(start, min(start + pages.form.entry_pages, stop))
            lacking.append((new, pages.label(new, parent)))
            parent = pages.key(start)
            keys.append(parent)
        at = stop
    return lacking, store.names_of(keys)


def write_run(
    store: Store, form: PagedForm, run: range, label: Label, lent: PagesLent, spared: set[str]
) -> None:
    """Encrypt those pages from the pool, and store them. It may raise TierFull."""
    lent.check()
    layers = lent.layers(run)
    # All of them stay, since a label's `end` counts from the prompt's start only if SGLang says.
    store.write(label, form.layout, form.dtype, layers, "none", Spared(spared), lent.check)
