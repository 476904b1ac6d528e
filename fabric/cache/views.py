"""The pool and each tier as the controller sees them: as trees of cached prefixes."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Protocol

import numpy as np

from kvfabric.cache.catalog import Chain, Label
from kvfabric.cache.checkpoint import Checkpoint, stored_checkpoints
from kvfabric.cache.form import Form
from kvfabric.cache.index import Selection
from kvfabric.cache.pool import Pool
from kvfabric.cache.store import HANDLE_BYTES, Store
from kvfabric.cache.sweeping import (
    BATCH,
    Prefix,
    Removed,
    list_prefixes,
    prefix_of,
    remove_among,
    remove_selected,
    selection_of,
)
from kvfabric.control.routing import Manage
from kvfabric.kv.keys import Key


class View(Protocol):
    """Its pieces are a pool's blocks or a tier's chunks. A job selects by tenant, model and age."""

    def longest_prefix(self, chain: Chain) -> Prefix | None:
        """Return as much of a prompt as is here without a gap, and can be resumed after."""

    def prefixes(self, job: Manage, limit: int) -> list[Prefix]:
        """Return the selected prefixes that no other continues."""

    def children(self, key: Key) -> Iterator[Label]:
        """Yield the pieces that directly follow one in some prompt."""

    def lineages(self, digits: str, job: Manage) -> Iterator[list[Label]]:
        """Yield the unbroken run before each selected piece whose key begins with the digits."""

    def was_evicted(self, key: Key) -> bool:
        """Tell whether a piece has lately gone for lack of room."""

    def remove(self, job: Manage, chain: Chain | None, *, with_longer: bool) -> Removed:
        """Remove the selected pieces: of a prompt and perhaps of all that continue it, or all."""


def _continuations(view: View, chain: Chain) -> list[Key]:
    """Return the first piece beyond the prompt's own, of each longer prompt that begins with it."""
    remainder = np.asarray(chain.tokens[len(chain) * chain.size :], "<u4").tobytes()
    children = view.children(chain.parent(len(chain)))
    return [
        child.key for child in children if (child.tokens + child.lookahead).startswith(remainder)
    ]


class PoolView:
    """The `View` of an engine's pool. It belongs to the worker's event loop."""

    def __init__(self, pool: Pool, pinned: set[Key]) -> None:
        self._pool = pool
        self._catalog = pool.catalog
        self._pinned = pinned

    def _prefix(self, last: Label, blocks: int) -> Prefix:
        size = blocks * self._pool.block_tokens * self._pool.token_bytes
        return Prefix(last, size, "none", last.key in self._pinned)

    def longest_prefix(self, chain: Chain) -> Prefix | None:
        held = self._catalog.held(chain.keys)
        return self._prefix(self._catalog.labels[chain.keys[held - 1]], held) if held else None

    def prefixes(self, job: Manage, limit: int) -> list[Prefix]:
        leaves = islice((leaf for leaf in self._catalog.leaves() if _selects(job, leaf)), limit)
        return [self._prefix(leaf, len(self._catalog.lineage(leaf.key))) for leaf in leaves]

    def children(self, key: Key) -> Iterator[Label]:
        return iter(self._catalog.children(key))

    def lineages(self, digits: str, job: Manage) -> Iterator[list[Label]]:
        for label in self._catalog.labels.values():
            if label.hint.hex().startswith(digits) and _selects(job, label):
                yield self._catalog.lineage(label.key)

    def was_evicted(self, key: Key) -> bool:
        return self._pool.was_evicted(key)

    def remove(self, job: Manage, chain: Chain | None, *, with_longer: bool) -> Removed:
        labels = self._catalog.labels
        keys = list(labels) if chain is None else self._catalog.pieces_of(chain)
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
    """The `View` of a tier, through its index. Each call may block."""

    def __init__(self, store: Store, form: Form) -> None:
        self._store = store
        self._form = form

    def _labels(self, names: list[str]) -> Iterator[Label]:
        """Yield the labels of those entries that have not gone meanwhile."""
        return filter(None, map(self._store.label_of, names))

    def longest_prefix(self, chain: Chain) -> Prefix | None:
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

    def prefixes(self, job: Manage, limit: int) -> list[Prefix]:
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

    def was_evicted(self, key: Key) -> bool:
        return self._store.index.was_evicted(*self._store.names_of([key]))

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
