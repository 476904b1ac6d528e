"""The pool and each tier as the controller sees them: as trees of cached prefixes."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvfabric.cache.format.chunks import Chain, Checkpoint, Form, Label
from kvfabric.cache.load import stored_checkpoints
from kvfabric.cache.manage.pool import Catalog
from kvfabric.cache.store.index import Entry, Selection
from kvfabric.cache.store.retention import Wish
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import HANDLE_BYTES, Store
from kvfabric.control.routing import Manage, WorkerInfo
from kvfabric.kv.identity.weights import name_in_keys
from kvfabric.kv.keys import Key

MAX_LISTED = 10_000
SWEEP_TIMEOUT_S = 3000.0
"""An action that may go through all of a tier's entries gets this long."""
BATCH = 1000
_RETAINED_CHECKPOINTS = 2
"""Those after the last answer and after its prompt. A session leaves two behind at each turn."""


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

    def __init__(
        self,
        catalog: Catalog,
        info: WorkerInfo,
        pinned: set[Key],
        evict: Callable[[list[Key]], None],
    ) -> None:
        self._catalog = catalog
        self._info = info
        self._pinned = pinned
        self._evict = evict

    def _prefix(self, last: Label, blocks: int) -> CachedPrefix:
        size = blocks * self._info.block_tokens * self._info.token_bytes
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
        self._evict(unpinned)
        size = self._info.block_tokens
        return Removed(size * len(unpinned), size * (len(selected) - len(unpinned)))


def _selects(job: Manage, label: Label) -> bool:
    return (
        job.tenant in (None, label.scope.tenant)
        and job.selects_salt(label.scope.salt)
        and label.scope.is_of(job.model)
        and (job.older_than is None or time.time() - label.created >= job.older_than)
    )


class TierView:
    """The `PrefixTree` of a tier, through its index. Each call may block for long.

    The `form` is needed only for a prompt of a model with checkpoints.
    """

    def __init__(self, store: Store, form: Form | None = None) -> None:
        self._store = store
        self._checkpoint_form = form if form and form.checkpointed else None

    def _selection(self, job: Manage) -> Selection:
        """Put a job's tenant, model and age in the index's terms, in which all folders are one."""
        number_of = self._store.number_of
        return Selection(
            tenant=None if job.tenant is None else number_of(job.tenant),
            model=None if job.model is None else number_of(name_in_keys(job.model)),
            before=None if job.older_than is None else time.time() - job.older_than,
        )

    def _narrowed(self, names: list[str], job: Manage) -> Iterable[str]:
        """Narrow the index's selection to the job's salt and folder."""

        def is_selected(name: str) -> bool:
            label = self._store.label_of(name)
            scope = label and label.scope
            return bool(scope and scope.is_of(job.model) and job.selects_salt(scope.salt))

        return filter(is_selected, names) if _needs_labels(job) else names

    def _labels(self, names: list[str]) -> Iterator[Label]:
        """Yield the labels of those entries that have not gone meanwhile."""
        return filter(None, map(self._store.label_of, names))

    def _prefix(self, entries: list[Entry]) -> CachedPrefix | None:
        """Describe the prefix that those entries make up, unless its last has gone meanwhile."""
        last = self._store.label_of(entries[-1].name) if entries else None
        if last is None:
            return None
        size = sum(entry.size for entry in entries)
        return CachedPrefix(last, size, codecs_of(entries), entries[-1].pins > 0)

    def longest_prefix(self, chain: Chain) -> CachedPrefix | None:
        store, form = self._store, self._checkpoint_form
        chunks = store.held(store.names_of(chain.keys))
        if form is None:
            return self._prefix(chunks)
        for checkpoint, pieces in stored_checkpoints(store, form, chain, 0, len(chunks)):
            return self._prefix(pieces + chunks[: checkpoint.chunks])
        return None

    def retained_s(self, prefix: CachedPrefix) -> float | None:
        """Return how long all of a prefix stays retained, if it is."""
        left = self._store.index.retained.seconds_left(*self._store.names_of([prefix.last.key]))
        return left and round(left, 1)

    def retain(self, wish: Wish, chains: list[Chain], form: Form) -> None:
        """Apply a wish to a prompt's chunks and checkpoints, as far as they are here."""
        store = self._store
        chunks: list[str] = []
        for chain in chains:  # A lossy prompt goes on where its exact chunks end.
            names = store.names_of(chain.keys)
            chunks += [entry.name for entry in store.held(names[len(chunks) :])]
            if not wish.seconds and wish.session is None:
                store.release_prompt(names)
        anchors = chunks[-1:]
        for chain in chains if form.checkpointed else ():
            stored = stored_checkpoints(store, form, chain, 0, len(chunks))
            anchors += [pieces[-1].name for _, pieces in islice(stored, _RETAINED_CHECKPOINTS)]
        store.retain(wish, chains[-1].scope, form.layout, anchors)

    def release(self, job: Manage, model: str, form: Form) -> None:
        """Release the job's session, in the tenants and salts that the job selects."""
        assert job.retention and job.retention.session is not None
        session = job.retention.session
        self._store.release_sessions(session, model, form.layout, job.tenant, job.salt)

    def prefixes(self, job: Manage, limit: int) -> list[CachedPrefix]:
        index = self._store.index
        leaves = index.leaves(self._selection(job), -1 if _needs_labels(job) else limit)
        lineages = map(index.lineage, islice(self._narrowed(leaves, job), limit))
        return list(filter(None, map(self._prefix, lineages)))

    def children(self, key: Key) -> Iterator[Label]:
        return self._labels(self._store.index.children(*self._store.names_of([key])))

    def lineages(self, digits: str, job: Manage) -> Iterator[list[Label]]:
        index = self._store.index
        handle = self._store.seal.number(bytes.fromhex(digits[: 2 * HANDLE_BYTES]))
        for name in index.with_handle(handle, self._selection(job)):
            labels = list(self._labels([entry.name for entry in index.lineage(name)]))
            if labels and labels[-1].hint.hex().startswith(digits) and _selects(job, labels[-1]):
                yield labels

    def remove(self, job: Manage, chain: Chain | None, *, with_longer: bool) -> Removed:
        store, index = self._store, self._store.sync()
        if chain is None:
            selection = self._selection(job)
            self._reach_other_hosts_entries(job, selection)
            return self._remove_among(index.selected(selection, BATCH), job)
        if self._checkpoint_form is not None:
            self._remove_checkpoints(self._checkpoint_form, chain, job)
        names = store.names_of(chain.keys)
        store.held(names)  # This finds what another host has written since the last scan.
        for name in store.names_of(_continuations(self, chain) if with_longer else []):
            names += index.subtree(name)
        batches = (names[at : at + BATCH] for at in range(0, len(names), BATCH))
        return self._remove_among(batches, job)

    def _reach_other_hosts_entries(self, job: Manage, selection: Selection) -> None:
        store = self._store
        if not store.sees_all_writers and job.salt is not None:  # A note would select every salt.
            scan(store, even_if_early=True)
        elif not store.sees_all_writers:
            exact_model = None if job.model is None else store.number_of(job.model)
            store.note_clear(selection._replace(model=exact_model))

    def _remove_checkpoints(self, form: Form, chain: Chain, job: Manage) -> None:
        """Remove the checkpoints within a prompt, as far as they are selected and not pinned."""
        store, selection = self._store, self._selection(job)
        list(stored_checkpoints(store, form, chain, 0, len(chain)))  # This finds other hosts' too.
        for chunks in range(1, len(chain) + 1):
            names = store.names_of(Checkpoint(form, chain, chunks).keys)
            unpinned = [each.name for each in store.index.among(names, selection) if not each.pins]
            if unpinned:
                store.delete(unpinned)

    def _remove_among(self, batches: Iterable[list[str]], job: Manage) -> Removed:
        """Remove those of the named entries that the job selects, and that no pin keeps."""
        store, selection = self._store, self._selection(job)
        removed = pinned = 0
        for batch in batches:
            entries = store.index.among(list(self._narrowed(batch, job)), selection)
            store.delete([entry.name for entry in entries if not entry.pins])
            removed += sum(entry.tokens for entry in entries if not entry.pins)
            pinned += sum(entry.tokens for entry in entries if entry.pins)
        return Removed(removed, pinned)


def _needs_labels(job: Manage) -> bool:
    """The index knows no salt, and cannot tell one folder from another."""
    return job.salt is not None or (job.model is not None and job.model != name_in_keys(job.model))
