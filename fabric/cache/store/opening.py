"""Opening the tiers that a worker's settings name."""

import os
from collections.abc import Callable
from functools import partial

from kvfabric.base.errors import KVFabricError, UsageError, describe
from kvfabric.base.folders import folders_named, join_folders, state_folder
from kvfabric.base.host_memory import total_memory
from kvfabric.base.secret import cluster_secret
from kvfabric.base.sizes import GIB, format_size, parse_size
from kvfabric.cache.backends.disk import FolderTier
from kvfabric.cache.backends.redis import RedisTier
from kvfabric.cache.backends.s3 import S3Tier
from kvfabric.cache.backends.tier import Tier, plugged_in_tier
from kvfabric.cache.format.sealing import Seal
from kvfabric.cache.options import CacheOptions
from kvfabric.cache.store.disk_folders import common_secret, folder_secret, usable_folders
from kvfabric.cache.store.host_store import HOST, HostStore
from kvfabric.cache.store.index import place_for_index
from kvfabric.cache.store.store import Store
from kvfabric.scheduler.scheduler import POOL

OWN_TIERS = (POOL, HOST)
"""These tiers are memory of one worker or its host. All others are shared, and persistent."""


def open_stores(options: CacheOptions) -> list[Store]:
    """Open the configured tiers, fastest first. Raises UsageError for a wrong setting."""
    stores: list[Store] = []
    secret = cluster_secret()
    if options.host_cache > total_memory():
        raise UsageError(
            f"--host-cache is {format_size(options.host_cache)}, but there is only "
            f"{format_size(total_memory())} of memory. Lower it, or give a container more."
        )
    if options.host_cache:
        stores.append(HostStore(options.host_cache, options.tenant_quota))
    if options.disk_cache:
        stores.append(_disk_store(options, options.disk_cache, secret))
    if options.redis:
        stores.append(
            _sealed(options, "redis", RedisTier, options.redis, secret, options.redis_size)
        )
    if options.s3:
        stores.append(_sealed(options, "s3", S3Tier, options.s3, secret, options.s3_size))
    if options.plugin_cache:
        name, _, place = options.plugin_cache.partition(":")
        stores.append(
            _sealed(options, name, plugged_in_tier(name), place, secret, options.plugin_cache_size)
        )
    return stores


def _disk_store(options: CacheOptions, place: str, secret: str | None) -> Store:
    folders = folders_named(place)
    usable = usable_folders(folders)
    disk_secret = secret or common_secret(usable)
    # Without a host tier, only the page cache keeps a repeated hit in memory.
    kind = partial(FolderTier, direct=options.host_cache > 0)
    size = options.disk_cache_size
    store = _sealed(options, "disk", kind, join_folders(folders), disk_secret, size)
    if not secret:  # If the folders are removed, the next start must find the same key.
        store.on_emptied = partial(common_secret, folders, disk_secret)
    return store


def _sealed(
    options: CacheOptions,
    name: str,
    kind: Callable[[str, str], Tier],
    place: str,
    secret: str | None,
    size: int | None,
) -> Store:
    if not secret:
        raise UsageError(
            f"the {name} tier needs a cluster secret to encrypt with. Make one with "
            "`openssl rand -hex 32`, and set KVFABRIC_SECRET or KVFABRIC_SECRET_FILE."
        )
    seal = Seal(secret)
    try:
        tier = kind(place, seal.namespace)
    except KVFabricError:
        raise
    except Exception as error:
        raise UsageError(f"the {name} tier cannot be opened: {describe(error)}") from error
    index_place = place_for_index(tier, place, seal)
    return Store(
        name, tier, seal, size, options.tenant_quota, index_place, _default_size(type(tier))
    )


def _default_size(kind: type[Tier]) -> int:
    """Return the budget for a tier that remembers none. A deployment may know its volume's."""
    of_volume = os.environ.get("KVFABRIC_DISK_CACHE_DEFAULT_SIZE")
    if kind is FolderTier and of_volume:
        return parse_size(of_volume)
    return {RedisTier: 4 * GIB, S3Tier: 256 * GIB}.get(kind, 16 * GIB)


def state_store() -> Store:
    """Open the state folder as a store with no budget: it holds pins, and never KV."""
    seal = Seal(cluster_secret() or folder_secret(str(state_folder())))
    return Store("state", FolderTier(str(state_folder()), seal.namespace), seal, None)
