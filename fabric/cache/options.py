"""Which tiers a worker has. `store/opening.py` opens them."""

from dataclasses import dataclass
from typing import Any

from kvfabric.base.errors import UsageError
from kvfabric.base.settings import flag
from kvfabric.base.sizes import GIB


def _budget() -> Any:
    return flag(None, "Its budget. Default: the one it remembers, if any.", is_size=True, least=1)


@dataclass(frozen=True)
class CacheOptions:
    """The settings of a worker's tiers. Each field is a flag, and sizes are in bytes.

    A shared tier without a size keeps the budget that it remembers.
    """

    host_cache: int = flag(
        GIB, "Each worker's cache in host memory; 0 for none.", is_size=True, least=0
    )
    disk_cache: str | None = flag(
        None, "A folder to cache in, or one for each drive.", metavar="DIR[,DIR...]"
    )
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
