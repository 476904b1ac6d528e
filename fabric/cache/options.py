"""Which tiers a worker has, and opening them."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvfabric.base.errors import UsageError
from kvfabric.base.folders import state_folder
from kvfabric.base.host_memory import total_memory
from kvfabric.base.secret import cluster_secret
from kvfabric.base.settings import flag
from kvfabric.base.sizes import GIB, format_size, parse_size
from kvfabric.cache.backends.disk import FolderTier, check_writable, folder_named, folder_secret
from kvfabric.cache.backends.redis import RedisTier
from kvfabric.cache.backends.s3 import S3Tier
from kvfabric.cache.backends.tier import Tier, plugged_in_tier
from kvfabric.cache.format.sealing import Seal
from kvfabric.cache.store.host_store import HOST, HostStore
from kvfabric.cache.store.index import place_for_index
from kvfabric.cache.store.store import Store
from kvfabric.scheduler.scheduler import POOL

OWN_TIERS = (POOL, HOST)
"""These tiers belong to one worker and end with it. All others are shared, and persistent."""


def _budget() -> Any:
    return flag(None, "Its budget, which it remembers. Default: as it was.", is_size=True, least=1)


@dataclass(frozen=True)
class CacheOptions:
    """The settings of a worker's tiers. Each field is a flag, and sizes are in bytes.

    A shared tier without a size keeps the budget that it remembers.
    """

    host_cache: int = flag(
        GIB, "Each worker's cache in host memory; 0 for none.", is_size=True, least=0
    )
    disk_cache: str | None = flag(None, "A folder to cache in.", metavar="DIR")
    disk_cache_size: int | None = _budget()
    redis: str | None = flag(None, "A Redis or Valkey to cache in.", metavar="URL", is_secret=True)
    redis_size: int | None = _budget()
    s3: str | None = flag(None, "An S3 bucket to cache in.", metavar="s3://BUCKET/PREFIX")
    s3_size: int | None = _budget()
    plugin_cache: str | None = flag(None, "A tier from a plug-in.", metavar="NAME:PLACE")
    plugin_cache_size: int | None = _budget()
    chunk_tokens: int = flag(256, "Tokens in one cache entry.")
    tenant_quota: float = flag(1.0, "The share of a tier that one tenant may fill.")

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
        if self.host_cache > total_memory():
            raise UsageError(
                f"--host-cache is {format_size(self.host_cache)}, but there is only "
                f"{format_size(total_memory())} of memory. Lower it, or give a container more."
            )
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
        self, name: str, kind: type[Tier], place: str, secret: str | None, size: int | None
    ) -> Store:
        if not secret:
            raise UsageError(
                f"the {name} tier needs a cluster secret to encrypt with. Make one with "
                "`openssl rand -hex 32`, and set KVFABRIC_SECRET or KVFABRIC_SECRET_FILE."
            )
        seal = Seal(secret)
        tier = kind(place, seal.namespace)
        index_place = place_for_index(tier, place, seal)
        return Store(name, tier, seal, size, self.tenant_quota, index_place, _default_size(kind))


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
