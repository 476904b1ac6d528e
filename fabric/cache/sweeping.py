"""Listing and removing a tier's entries by tenant, model and age. Each call may block for long."""

import time
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

from kvfabric.cache.catalog import Label
from kvfabric.cache.index import Entry, Selection
from kvfabric.cache.scanning import scan
from kvfabric.cache.store import Store
from kvfabric.control.routing import Manage
from kvfabric.kv.identity.weights import name_in_keys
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
        return self.columns() | {"tenant": scope.tenant, "model": scope.model_name, "age_s": age}


class Removed(NamedTuple):
    """Counts the tokens that a job has removed, and those that pins have kept."""

    tokens: int
    pinned_tokens: int


def codecs_of(entries: list[Entry]) -> str:
    """Name the codecs that a prefix's entries have."""
    return "+".join(sorted({entry.codec for entry in entries}))


def selection_of(store: Store, job: Manage) -> Selection:
    """Put a job's tenant, model and age into the index's terms, in which all folders are one."""
    return Selection(
        tenant=None if job.tenant is None else store.number_of(job.tenant),
        model=None if job.model is None else store.number_of(name_in_keys(job.model)),
        before=None if job.older_than is None else time.time() - job.older_than,
    )


def prefix_of(store: Store, entries: list[Entry]) -> Prefix | None:
    """Describe the prefix that those entries make up, unless its last has gone meanwhile."""
    last = store.label_of(entries[-1].name) if entries else None
    if last is None:
        return None
    size = sum(entry.size for entry in entries)
    return Prefix(last, size, codecs_of(entries), entries[-1].pins > 0)


def _needs_labels(job: Manage) -> bool:
    """The index knows no salt, and cannot tell one folder from another."""
    return job.salt is not None or (job.model is not None and job.model != name_in_keys(job.model))


def _by_labels(store: Store, names: Iterable[str], job: Manage) -> Iterable[str]:
    """Narrow the index's selection to the job's salt and folder."""

    def is_selected(name: str) -> bool:
        label = store.label_of(name)
        return bool(label and label.scope.is_of(job.model) and job.selects_salt(label.scope.salt))

    return filter(is_selected, names) if _needs_labels(job) else names


def list_prefixes(store: Store, job: Manage, limit: int) -> list[Prefix]:
    """Return the selected prefixes that no other continues."""
    leaves = store.index.leaves(selection_of(store, job), -1 if _needs_labels(job) else limit)
    lineages = map(store.index.lineage, islice(_by_labels(store, leaves, job), limit))
    return list(filter(None, (prefix_of(store, lineage) for lineage in lineages)))


def remove_selected(store: Store, job: Manage) -> Removed:
    """Remove all that the job selects and no pin keeps."""
    index, selection = store.sync(), selection_of(store, job)
    if not store.sees_all_writers and job.salt is not None:  # A note would select every salt.
        scan(store, even_if_early=True)
    elif not store.sees_all_writers:
        exact_model = None if job.model is None else store.number_of(job.model)
        store.note_clear(selection._replace(model=exact_model))
    return remove_among(store, index.selected(selection, BATCH), job)


def remove_among(store: Store, batches: Iterable[list[str]], job: Manage) -> Removed:
    """Remove those of the named entries that the job selects, and that no pin keeps."""
    selection = selection_of(store, job)
    removed = pinned = 0
    for batch in batches:
        entries = store.index.among(list(_by_labels(store, batch, job)), selection)
        store.delete([entry.name for entry in entries if not entry.pins])
        removed += sum(entry.tokens for entry in entries if not entry.pins)
        pinned += sum(entry.tokens for entry in entries if entry.pins)
    return Removed(removed, pinned)


def remove_scope(store: Store, scope: Scope) -> None:
    """Remove the entries of exactly these weights and this tenant."""
    scan(store, even_if_early=True)
    for names in store.index.selected(Selection(model=store.number_of(scope.model)), BATCH):
        labels = filter(None, map(store.label_of, names))
        store.delete(store.names_of([label.key for label in labels if label.scope == scope]))
