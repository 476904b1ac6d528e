"""Listing and removing a tier's entries by tenant, model and age. Each call may block for long."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvfabric.cache.format.chunks import Chain, Checkpoint, Form, Label
from kvfabric.cache.load import stored_checkpoints
from kvfabric.cache.manage.pool import ManagedPool
from kvfabric.cache.store.index import Entry, Selection
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import HANDLE_BYTES, Store
from kvfabric.control.routing import Manage
from kvfabric.kv.identity.weights import name_in_keys
from kvfabric.kv.keys import Key, Scope

MAX_LISTED = 10_000
SWEEP_TIMEOUT_S = 3000.0
"""An action that may go through all of a tier's entries gets this long."""
BATCH = 1000


class CachedPrefix(NamedTuple):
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


def prefix_of(store: Store, entries: list[Entry]) -> CachedPrefix | None:
    """Describe the prefix that those entries make up, unless its last has gone meanwhile."""
    last = store.label_of(entries[-1].name) if entries else None
    if last is None:
        return None
    size = sum(entry.size for entry in entries)
    return CachedPrefix(last, size, codecs_of(entries), entries[-1].pins > 0)


def _needs_labels(job: Manage) -> bool:
    """The index knows no salt, and cannot tell one folder from another."""
    return job.salt is not None or (job.model is not None and job.model != name_in_keys(job.model))


def _by_labels(store: Store, names: Iterable[str], job: Manage) -> Iterable[str]:
    """Narrow the index's selection to the job's salt and folder."""

    def is_selected(name: str) -> bool:
        label = store.label_of(name)
        return bool(label and label.scope.is_of(job.model) and job.selects_salt(label.scope.salt))

    return filter(is_selected, names) if _needs_labels(job) else names


def list_prefixes(store: Store, job: Manage, limit: int) -> list[CachedPrefix]:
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


class PrefixTree(Protocol):
    """Its nodes are a pool's blocks or a tier's chunks. A job selects by tenant, model and age."""

    def longest_prefix(self, chain: Chain) -> CachedPrefix | None:
        """Return as much of a prompt as is here without a gap, and can be resumed after."""

    def prefixes(self, job: Manage, limit: int) -> list[CachedPrefix]:
        """Return the selected prefixes that no other continues."""

    def children(self, key: Key) -> Iterator[Label]:
        """Yield the nodes that directly follow one in some prompt."""

    def lineages(self, digits: str, job: Manage) -> Iterator[list[Label]]:
        """Yield the unbroken run before each selected node whose key begins with the digits."""

    def remove(self, job: Manage, chain: Chain | None, *, with_longer: bool) -> Removed:
        """Remove the selected nodes: of a prompt and perhaps of all that continue it, or all."""


def _continuations(view: PrefixTree, chain: Chain) -> list[Key]:
    """Return the first node beyond the prompt's own, of each longer prompt that begins with it."""
    remainder = np.asarray(chain.tokens[len(chain) * chain.size :], "<u4").tobytes()
    children = view.children(chain.parent(len(chain)))
    return [
        child.key for child in children if (child.tokens + child.lookahead).startswith(remainder)
    ]


class PoolView:
    """The `PrefixTree` of an engine's pool. It belongs to the worker's event loop."""

    def __init__(self, pool: ManagedPool, pinned: set[Key]) -> None:
        self._pool = pool
        self._catalog = pool.catalog
        self._pinned = pinned

    def _prefix(self, last: Label, blocks: int) -> CachedPrefix:
        size = blocks * self._pool.block_tokens * self._pool.token_bytes
        return CachedPrefix(last, size, "none", last.key in self._pinned)

    def longest_prefix(self, chain: Chain) -> CachedPrefix | None:
        held = self._catalog.held(chain.keys)
        return self._prefix(self._catalog.labels[chain.keys[held - 1]], held) if held else None

    def prefixes(self, job: Manage, limit: int) -> list[CachedPrefix]:
        leaves = islice((leaf for leaf in self._catalog.leaves() if _selects(job, leaf)), limit)
        return [self._prefix(leaf, len(self._catalog.lineage(leaf.key))) for leaf in leaves]

    def children(self, key: Key) -> Iterator[Label]:
        return iter(self._catalog.children(key))

    def lineages(self, digits: str, job: Manage) -> Iterator[list[Label]]:
        for label in self._catalog.labels.values():
            if label.hint.hex().startswith(digits) and _selects(job, label):
                yield self._catalog.lineage(label.key)

    def remove(self, job: Manage, chain: Chain | None, *, with_longer: bool) -> Removed:
        labels = self._catalog.labels
        keys = list(labels) if chain is None else self._catalog.blocks_of(chain)
        if chain is not None and with_longer:
            for key in _continuations(self, chain):
                keys = self._catalog.subtree(key) + keys
        selected = [key for key in keys if _selects(job, labels[key])]
        unpinned = [key for key in selected if key not in self._pinned]
        self._pool.evict(unpinned)
        size = self._pool.block_tokens
        return Removed(size * len(unpinned), size * (len(selected) - len(unpinned)))


def _selects(job: Manage, label: Label) -> bool:
    return (
        job.tenant in (None, label.scope.tenant)
        and job.selects_salt(label.scope.salt)
        and label.scope.is_of(job.model)
        and (job.older_than is None or time.time() - label.created >= job.older_than)
    )


class TierView:
    """The `PrefixTree` of a tier, through its index. Each call may block."""

    def __init__(self, store: Store, form: Form) -> None:
        self._store = store
        self._form = form

    def _labels(self, names: list[str]) -> Iterator[Label]:
        """Yield the labels of those entries that have not gone meanwhile."""
        return filter(None, map(self._store.label_of, names))

    def longest_prefix(self, chain: Chain) -> CachedPrefix | None:
        chunks = self._store.held(self._store.names_of(chain.keys))
        if not self._form.checkpointed:
            return prefix_of(self._store, chunks)
        for checkpoint, pieces in stored_checkpoints(
            self._store, self._form, chain, 0, len(chunks)
        ):
            return prefix_of(self._store, pieces + chunks[: checkpoint.chunks])
        return None

    def _remove_checkpoints(self, chain: Chain, selection: Selection) -> None:
        """Remove the checkpoints within a prompt, as far as they are selected and not pinned."""
        store, form = self._store, self._form
        list(stored_checkpoints(store, form, chain, 0, len(chain)))  # This finds other hosts' too.
        for chunks in range(1, len(chain) + 1):
            names = store.names_of(Checkpoint(form, chain, chunks).keys)
            unpinned = [each.name for each in store.index.among(names, selection) if not each.pins]
            if unpinned:
                store.delete(unpinned)

    def prefixes(self, job: Manage, limit: int) -> list[CachedPrefix]:
        return list_prefixes(self._store, job, limit)

    def children(self, key: Key) -> Iterator[Label]:
        return self._labels(self._store.index.children(*self._store.names_of([key])))

    def lineages(self, digits: str, job: Manage) -> Iterator[list[Label]]:
        index = self._store.index
        handle = self._store.seal.number(bytes.fromhex(digits[: 2 * HANDLE_BYTES]))
        for name in index.with_handle(handle, selection_of(self._store, job)):
            labels = list(self._labels([entry.name for entry in index.lineage(name)]))
            if labels and labels[-1].hint.hex().startswith(digits) and _selects(job, labels[-1]):
                yield labels

    def remove(self, job: Manage, chain: Chain | None, *, with_longer: bool) -> Removed:
        store = self._store
        if chain is None:
            return remove_selected(store, job)
        index, selection = store.sync(), selection_of(store, job)
        if self._form.checkpointed:
            self._remove_checkpoints(chain, selection)
        names = store.names_of(chain.keys)
        store.held(names)  # This finds what another host has written since the last scan.
        for name in store.names_of(_continuations(self, chain) if with_longer else []):
            names += index.subtree(name)
        batches = (names[at : at + BATCH] for at in range(0, len(names), BATCH))
        return remove_among(store, batches, job)
