"""Which tiers a worker has, and opening them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import msgspec

from kvfabric.base.errors import UsageError
from kvfabric.base.secret import cluster_secret
from kvfabric.base.sizes import GIB, parse_size
from kvfabric.cache.backends.disk import FolderTier, check_writable, folder_named, folder_secret
from kvfabric.cache.backends.redis import RedisTier
from kvfabric.cache.backends.s3 import S3Tier
from kvfabric.cache.host_store import HOST, HostStore
from kvfabric.cache.index_place import place_for_index, state_folder
from kvfabric.cache.sealing import Seal
from kvfabric.cache.store import Store
from kvfabric.cache.tier import Tier, plugged_in_tier
from kvfabric.scheduler.scheduler import POOL

OWN_TIERS = (POOL, HOST)
"""These tiers belong to one worker and end with it. All others are shared, and persistent."""


@dataclass(frozen=True)
class CacheOptions:
    """The settings of a worker's tiers. Each field is a flag, and sizes are in bytes."""

    host_cache: int = GIB
    disk_cache: str | None = None
    disk_cache_size: int = 16 * GIB
    redis: str | None = field(default=None, repr=False)  # It may hold a password.
    redis_size: int = 4 * GIB
    s3: str | None = None
    s3_size: int = 256 * GIB
    plugin_cache: str | None = None
    plugin_cache_size: int = 16 * GIB
    chunk_tokens: int = 256
    tenant_quota: float = 1.0

    def __post_init__(self) -> None:
        if self.chunk_tokens < 16 or self.chunk_tokens % 16:
            raise UsageError(f"--chunk-tokens must be a multiple of 16, not {self.chunk_tokens}")
        if not 0 < self.tenant_quota <= 1:
            raise UsageError(f"--tenant-quota is a share from 0 to 1, not {self.tenant_quota}")

    def check(self) -> None:
        """Open each tier once, so that a wrong setting is refused before the model loads."""
        self.stores()

    def stores(self) -> list[Store]:
        """Open the configured tiers, fastest first."""
        stores: list[Store] = []
        secret = cluster_secret()
        if self.host_cache:
            stores.append(HostStore(self.host_cache, self.tenant_quota))
        if self.disk_cache:
            folder = folder_named(self.disk_cache)
            check_writable(folder)
            disk_secret = secret or folder_secret(folder)
            stores.append(
                self._sealed("disk", FolderTier, folder, disk_secret, self.disk_cache_size)
            )
            if not secret:  # If the folder is removed, the next start must find the same key.
                stores[-1].on_emptied = partial(folder_secret, folder, disk_secret)
        if self.redis:
            stores.append(self._sealed("redis", RedisTier, self.redis, secret, self.redis_size))
        if self.s3:
            stores.append(self._sealed("s3", S3Tier, self.s3, secret, self.s3_size))
        if self.plugin_cache:
            name, _, place = self.plugin_cache.partition(":")
            stores.append(
                self._sealed(name, plugged_in_tier(name), place, secret, self.plugin_cache_size)
            )
        return stores

    def _sealed(
        self, name: str, kind: type[Tier], place: str, secret: str | None, size: int
    ) -> Store:
        if not secret:
            raise UsageError(
                f"the {name} tier needs a cluster secret to encrypt with. Make one with "
                "`openssl rand -hex 32`, and set KVFABRIC_SECRET or KVFABRIC_SECRET_FILE."
            )
        seal = Seal(secret)
        tier = kind(place, seal.namespace)
        return Store(name, tier, seal, size, self.tenant_quota, place_for_index(tier, place, seal))


def cache_options_from(settings: Mapping[str, Any], **defaults: Any) -> CacheOptions:
    """Read each option from `settings`, else its KVFABRIC_* variable, else `defaults`."""
    values = dict(defaults)
    for name in (each.name for each in fields(CacheOptions)):
        variable = os.environ.get(f"KVFABRIC_{name.upper()}") or None
        given = settings.get(name, variable)
        if given is not None:
            is_size = name == "host_cache" or name.endswith("_size")
            values[name] = parse_size(str(given), 0) if is_size else given
    try:
        return msgspec.convert(values, CacheOptions, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"a setting of the cache is wrong: {error}") from None


def state_store() -> Store:
    """Open the state folder as a store with no budget: it holds pins, and never KV."""
    seal = Seal(cluster_secret() or folder_secret(str(state_folder())))
    return Store("state", FolderTier(str(state_folder()), seal.namespace), seal, 0)
