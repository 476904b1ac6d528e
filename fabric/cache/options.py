"""Which tiers a worker has. `store/opening.py` opens them."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kvfabric.base.errors import UsageError
from kvfabric.base.net import LOOPBACK
from kvfabric.base.settings import flag
from kvfabric.base.sizes import GIB

if TYPE_CHECKING:
    from kvfabric.transports import Endpoint

AUTO, OFF = "auto", "off"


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
    cache_service: str | None = flag(
        None, "The host's cache: auto (any that runs), off, or a name.", metavar="NAME"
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
        if not re.fullmatch(r"[\w.-]{1,32}", self.service, re.ASCII):
            raise UsageError(
                "--cache-service takes auto, off, or a name of up to 32 letters, digits, dots "
                f"and dashes, not {self.service[:100]!r}"
            )
        if not 0 < self.tenant_quota <= 1:
            raise UsageError(f"--tenant-quota is a share from 0 to 1, not {self.tenant_quota}")

    @property
    def shared_tiers(self) -> dict[str, str]:
        """Where each tier below host memory is, by its name."""
        places = {"disk": self.disk_cache, "redis": self.redis, "s3": self.s3}
        if self.plugin_cache:
            places[self.plugin_cache.partition(":")[0]] = self.plugin_cache
        return {name: place for name, place in places.items() if place}

    @property
    def service(self) -> str:
        """The `cache_service`. By default, a worker that is to have no tier looks for none."""
        return self.cache_service or (AUTO if self.host_cache or self.shared_tiers else OFF)


class Lanes(NamedTuple):
    """Says how other hosts reach a slab. These are the settings of an `Endpoint`."""

    host: str = LOOPBACK
    transport: str = "auto"
    require_lane: str | None = None
    encrypt: bool = False
    verify: bool = False

    def endpoint(self) -> "Endpoint":
        """Make an endpoint with these settings."""
        from kvfabric.transports import Endpoint  # Late, so that --help is quick.

        return Endpoint(**self._asdict())
