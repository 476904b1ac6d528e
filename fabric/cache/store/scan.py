"""Comparing a tier with its index, in the background. It is the only thing that lists a tier.

A scan finds what the index cannot have seen: the entries and pins of an earlier release, of other
hosts, and of a writer that crashed. One worker does it for all that share the index.
"""

import time
from collections.abc import Iterator
from itertools import islice

from kvfabric.cache.store.index import Index
from kvfabric.cache.store.store import Store

SHARE_OF_TIME = 0.005
"""Scans take at most this fraction of the time."""
PAUSE_S = 60.0
"""The shortest pause between two scans of a tier that other hosts may write to."""
LOCAL_PAUSE_S = 3600.0
_CLAIM_S = 15.0
_NAMES_A_BATCH = 5000
_HEADERS_A_BATCH = 500


def scan(store: Store, *, even_if_early: bool = False) -> None:
    """Scan a tier, unless that is not due yet, or another worker is at it. This blocks for long.

    In any case it then brings the tier within its budget.
    """
    index = store.sync()
    if index.claim_scan(_CLAIM_S, even_if_early=even_if_early):
        _compare(store, index)
    store.trim()


def _compare(store: Store, index: Index) -> None:
    is_first = not index.state().knows_pins
    started = time.monotonic()
    for are_listed, names in index.compare(_list_entries(store, index), _HEADERS_A_BATCH):
        if are_listed:
            store.adopt(names, by_age=is_first)
        else:  # A listing can miss a value that is being replaced.
            held = store.tier.holds(names)
            gone = [name for name, is_held in zip(names, held, strict=True) if not is_held]
            index.remove_evicted(gone, store.capacity())
        index.set_next_scan(_CLAIM_S, is_scanning=True)
    if index.state().entries:
        store.uses.exchange(index, store.capacity(), anew=True, by_age=is_first)
    shortest = LOCAL_PAUSE_S if store.sees_all_writers else PAUSE_S
    pause = (time.monotonic() - started) / SHARE_OF_TIME
    index.set_next_scan(max(pause, shortest), is_scanning=False)


def _list_entries(store: Store, index: Index) -> Iterator[list[str]]:
    """Yield the names of the tier's entries in batches, and finally take in its pins."""
    listing = iter(store.tier.names())
    pins = []
    while names := list(islice(listing, _NAMES_A_BATCH)):
        pins += [name for name in names if name.startswith("pin-")]
        yield [name for name in names if name.startswith("kv-")]
        index.set_next_scan(_CLAIM_S, is_scanning=True)
    store.directory.sync(index, also=[*pins, *index.pin_versions()])
    index.set_knows_pins()
