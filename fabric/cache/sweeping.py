"""Listing and removing a tier's entries by tenant, model and age. Each call may block for long."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvfabric.cache.catalog import Label
from kvfabric.cache.index import Entry, Selection
from kvfabric.cache.scanning import scan
from kvfabric.cache.store import Store
from kvfabric.control.messages import Manage
from kvfabric.kv.keys import Scope

MAX_LISTED = 10_000
SWEEP_TIMEOUT_S = 3000.0
"""An action that may go through all of a tier's entries gets this long."""
BATCH = 1000


class Prefix(NamedTuple):
    """One cached prefix in one place."""

    last: Label
    size: int
    codec: str
    is_pinned: bool

    def columns(self) -> dict[str, Any]:
        """Describe it as the controller does."""
        return {
            "tokens": self.last.end,
            "key": self.last.hint.hex(),
            "pinned": self.is_pinned,
            "bytes": self.size,
            "codec": self.codec,
        }

    def listed(self) -> dict[str, Any]:
        """Describe it among the prefixes of others."""
        scope, age = self.last.scope, round(time.time() - self.last.created, 1)
        return self.columns() | {"tenant": scope.tenant, "model": scope.model, "age_s": age}


class Removed(NamedTuple):
    """Counts the tokens that a job has removed, and those that pins have kept."""

    tokens: int
    pinned_tokens: int


def codecs_of(entries: list[Entry]) -> str:
    """Name the codecs that a prefix's entries have."""
    return "+".join(sorted({entry.codec for entry in entries}))


def selection_of(store: Store, job: Manage) -> Selection:
    """Put a job's tenant, model and age into the index's terms."""
    return Selection(
        tenant=None if job.tenant is None else store.number_of(job.tenant),
        model=None if job.model is None else store.number_of(job.model),
        before=None if job.older_than is None else time.time() - job.older_than,
    )


def prefix_of(store: Store, entries: list[Entry]) -> Prefix | None:
    """Describe the prefix that those entries make up, unless its last has gone meanwhile."""
    last = store.label_of(entries[-1].name) if entries else None
    if last is None:
        return None
    size = sum(entry.size for entry in entries)
    return Prefix(last, size, codecs_of(entries), entries[-1].pins > 0)


def list_prefixes(store: Store, job: Manage, limit: int) -> list[Prefix]:
    """Return the selected prefixes that no other continues."""
    leaves = store.index.leaves(selection_of(store, job), limit if job.salt is None else -1)
    leaves = _with_salt(store, job, leaves)[:limit]
    return list(filter(None, (prefix_of(store, store.index.lineage(leaf)) for leaf in leaves)))


def remove_selected(store: Store, job: Manage) -> Removed:
    """Remove all that the job selects and no pin keeps."""
    index, selection = store.sync(), selection_of(store, job)
    if job.salt is not None:  # A note of the clear would select every salt.
        index_everything(store)
    elif not store.sees_all_writers:
        store.note_clear(selection)
    batches = (_with_salt(store, job, names) for names in index.selected(selection, BATCH))
    return remove_among(store, batches, selection)


def _with_salt(store: Store, job: Manage, names: list[str]) -> list[str]:
    """Keep the entries that have the job's salt. Only their labels tell, and not the index."""
    if job.salt is None:
        return names
    labels = zip(names, map(store.label_of, names), strict=True)
    return [name for name, label in labels if label and job.selects_salt(label.scope.salt)]


def remove_among(store: Store, batches: Iterable[list[str]], selection: Selection) -> Removed:
    """Remove those of the named entries that are selected, and that no pin keeps."""
    removed = pinned = 0
    for batch in batches:
        entries = store.index.among(batch, selection)
        store.delete([entry.name for entry in entries if not entry.pins])
        removed += sum(entry.tokens for entry in entries if not entry.pins)
        pinned += sum(entry.tokens for entry in entries if entry.pins)
    return Removed(removed, pinned)


def index_everything(store: Store) -> None:
    """Scan a tier now, if it may hold entries that its index lacks."""
    if store.sync().state().is_scanning or not store.sees_all_writers:
        scan(store, even_if_early=True)


def remove_scope(store: Store, scope: Scope) -> None:
    """Remove the entries of exactly these weights and this tenant."""
    index_everything(store)
    for names in store.index.selected(Selection(model=store.number_of(scope.model)), BATCH):
        labels = filter(None, map(store.label_of, names))
        store.delete(store.names_of([label.key for label in labels if label.scope == scope]))
