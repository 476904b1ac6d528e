"""Listing, clearing and unpinning in the shared tiers themselves, for a site with no router."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.base.folders import expand_home, folders_named
from kvfabric.base.secret import cluster_secret
from kvfabric.base.settings import read
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.backends.tier import Tier
from kvfabric.cache.manage.views import MAX_LISTED, TierView
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.disk_folders import KEY_FILE
from kvfabric.cache.store.opening import open_stores
from kvfabric.cache.store.scan import scan
from kvfabric.cache.store.store import Store
from kvfabric.control.routing import Manage
from kvfabric.kv.identity.weights import identity, model_name

Row = dict[str, Any]


def run(settings: Mapping[str, Any], job: Manage) -> dict[str, list[Row]]:
    """Answer as the controller would. It fails for a tier in which it cannot see the cache."""
    stores = _open(settings, job.tier)
    job = replace(job, tier=None, model=job.model and _name_in_tiers(job.model))
    answer: dict[str, list[Row]] = {}
    for store in stores:
        with _failing_as(store):
            scan(store, even_if_early=True)
            for field, rows in _act(store, job).items():
                answer.setdefault(field, []).extend(rows)
    if job.name is not None and not answer["pins"]:
        raise KVFabricError(f"there is no pin {job.name!r}")
    return answer


def clear_other_secrets(settings: Mapping[str, Any], tier: str | None) -> dict[str, list[Row]]:
    """Remove all that lies in the tiers under another secret than the one that has used them."""
    rows = []
    for store in _open(settings, tier):
        with _failing_as(store):
            rows += [{"tier": store.name} | row for row in remove_others(store)]
    return {"cleared": [], "other_secrets": rows}


def _open(settings: Mapping[str, Any], tier: str | None) -> list[Store]:
    """Open the tiers, and refuse a mistyped place or secret before anything is made there."""
    # A size in the environment is for the servers. No command changes a budget.
    sizes = dict.fromkeys(["disk_cache_size", "redis_size", "s3_size", "plugin_cache_size"])
    options = CacheOptions(
        **read(CacheOptions, "the cache", {**settings, **sizes, "host_cache": 0})
    )
    if options.disk_cache:
        folders = folders_named(options.disk_cache)
        for folder in folders:
            if not os.path.isdir(folder):
                raise UsageError(f"there is no folder {folder}")
        if not (cluster_secret() or any(os.path.exists(Path(each, KEY_FILE)) for each in folders)):
            raise UsageError(
                f"{folders[0]} has no key of its own. If it is a cache, set KVFABRIC_SECRET or "
                "KVFABRIC_SECRET_FILE as its servers do."
            )
    stores = [store for store in open_stores(options) if tier in (None, store.name)]
    if not stores:
        raise UsageError("there is no such tier to open. Give --disk-cache, --redis or --s3")
    for store in stores:
        with _failing_as(store):
            is_in_use = store.directory.exists()
        if not is_in_use:
            raise UsageError(
                f"no server with this secret has used that {store.name} tier. Check its place, "
                "and set KVFABRIC_SECRET or KVFABRIC_SECRET_FILE as its servers do."
            )
    return stores


@contextlib.contextmanager
def _failing_as(store: Store) -> Iterator[None]:
    """A tier may raise anything, so name it in the error."""
    try:
        yield
    except Exception as error:
        raise KVFabricError(f"the {store.name} tier failed: {describe(error)}") from None


def _name_in_tiers(model: str) -> str:
    """A folder's entries are known by its content, so that is read as a worker reads it."""
    path = Path(expand_home(model))
    if path.exists():
        return model_name(*identity(str(path)))
    if model.startswith(("/", ".", "~")):
        raise UsageError(f"there is no folder {model}. Give the model's name as `list` shows it.")
    return model


def _act(store: Store, job: Manage) -> dict[str, list[Row]]:
    place = {"worker": None, "tier": store.name}
    view = TierView(store)
    if job.action == "clear":
        return {"cleared": [place | view.remove(job, None, with_longer=True)._asdict()]}
    pins = [
        pin
        for pin in store.directory.live_pins()
        if pin.is_selected_by(job) and pin.is_of(job.model)
    ]
    answer = {"pins": [pin.columns() for pin in pins]}
    if job.action == "unpin":
        for pin in pins:
            store.remove_pin(pin)
        return answer
    answer["other_secrets"] = [{"tier": store.name} | row for row in list_others(store)]
    prefixes = view.prefixes(job, MAX_LISTED)
    return {"entries": [place | prefix.listed() for prefix in prefixes]} | answer


# ---- what other secrets, or other versions of the format, have stored in a tier's place ----
# No budget counts it. Only a user removes it, since another live cluster may share the place.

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

    found = map(_Value._make, store.tier.values_beside(is_other))
    return (value for value in found if _NAME.fullmatch(value.name))


def _count(rows: dict[str, dict[str, Any]], value: _Value) -> None:
    empty = {"namespace": value.namespace, "entries": 0, "bytes": 0}
    row = rows.setdefault(value.namespace, empty)
    row["entries"] += value.name.startswith("kv-")
    row["bytes"] = None if None in (value.size, row["bytes"]) else row["bytes"] + value.size


def list_others(store: Store) -> list[dict[str, Any]]:
    """Count the entries and the bytes of each other namespace. Not every tier can list them."""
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
        set(tier.names())  # A bucket's listing also deletes the versions that were hidden earlier.
        if tier.why_deleted_values_stay is not None:
            raise KVFabricError(tier.why_deleted_values_stay)
        if isinstance(tier, FolderTier):
            tier.remove_empty_folders()
    return list(rows.values())
