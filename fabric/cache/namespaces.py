"""What other secrets, or other versions of the format, have stored in a tier's place.

No budget counts it. Only a user removes it, since another live cluster may share the place.
"""

import contextlib
import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from kvfabric.base.errors import KVFabricError
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.store import Store
from kvfabric.cache.tier import Tier

_NAMESPACE = re.compile(r"v\d+-[0-9a-f]{16}")
_NAME = re.compile(
    r"(kv|pin|directory|budget|uses)-[0-9a-f]{40}"
    r"|index\d*-([0-9a-f]{16}|unwritten)(-wal|-shm)?"
    r"|\.unfinished-[0-9a-f]{16}"
)
_BATCH = 1000


class _Value(NamedTuple):
    namespace: str
    name: str
    size: int | None


def _values(store: Store) -> Iterator[_Value]:
    """Yield only what has our own kind of names, since the rest is another program's."""

    def is_other(namespace: str) -> bool:
        return namespace != store.seal.namespace and bool(_NAMESPACE.fullmatch(namespace))

    found = map(_Value._make, store.tier._values_beside(is_other))
    return (value for value in found if _NAME.fullmatch(value.name))


def _count(rows: dict[str, dict[str, Any]], value: _Value) -> None:
    empty = {"namespace": value.namespace, "entries": 0, "bytes": 0}
    row = rows.setdefault(value.namespace, empty)
    row["entries"] += value.name.startswith("kv-")
    row["bytes"] = None if None in (value.size, row["bytes"]) else row["bytes"] + value.size


def list_others(store: Store) -> list[dict[str, Any]]:
    """Count the entries and the bytes of each other namespace. A plug-in tier shows none."""
    rows: dict[str, dict[str, Any]] = {}
    with contextlib.suppress(NotImplementedError):
        for value in _values(store):
            _count(rows, value)
    return list(rows.values())


def remove_others(store: Store) -> list[dict[str, Any]]:
    """Delete all that `list_others` counts, pins included, and return the same rows."""
    rows: dict[str, dict[str, Any]] = {}
    tiers: dict[str, Tier] = {}
    values = _values(store)
    while batch := sorted(islice(values, _BATCH), key=lambda value: value.namespace):
        for namespace, its_values in groupby(batch, lambda value: value.namespace):
            if namespace not in tiers:
                tiers[namespace] = type(store.tier)(store.tier.place, namespace)
            store.in_parallel(tiers[namespace].delete, [value.name for value in its_values])
        for value in batch:
            _count(rows, value)
    for tier in tiers.values():
        tier.names()  # A bucket's listing also deletes the versions that were hidden earlier.
        if tier._why_deleted_values_stay is not None:
            raise KVFabricError(tier._why_deleted_values_stay)
        if isinstance(tier, FolderTier):
            with contextlib.suppress(OSError):  # Somebody else's file may lie in it.
                Path(tier.place, tier.namespace).rmdir()
    return list(rows.values())
